"""llama.cpp runs what `--as llama.cpp` and `--quantize` write, and computes what transformers does."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from support import CORPUS, hashes, llama_cpp, run, run_json

TEXT = "It's 2026: the quick brown fox doesn't jump over 1234567 lazy dogs.\n\n  Naïve café, 東京!  " * 8
SIZES = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=1)
COMMON = SIZES | dict(
    vocab_size=320, max_position_embeddings=512, initializer_range=0.06, bos_token_id=0, eos_token_id=1
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=256)
LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=5e4)
WINDOWED = dict(head_dim=32, query_pre_attn_scalar=32, sliding_window=8, attn_implementation="eager")
TWO_BASES = dict(
    full_attention=dict(rope_type="linear", factor=8.0, rope_theta=2e4),
    sliding_attention=dict(rope_type="default", rope_theta=300.0),
)
LONG = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 32, long_factor=[1 + at / 4 for at in range(32)])
MODELS = {
    "llama": dict(model_type="llama", attention_bias=True, mlp_bias=True, head_dim=32),
    "llama 3": dict(
        model_type="llama",
        tie_word_embeddings=True,
        rope_parameters=LLAMA_3 | dict(original_max_position_embeddings=32),
    ),
    "linear": dict(model_type="llama", rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=1e4)),
    "mistral": dict(model_type="mistral", sliding_window=None),
    "mixtral": dict(model_type="mixtral", num_local_experts=4),
    "qwen2": dict(
        model_type="qwen2",
        rope_parameters=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128, rope_theta=1e4),
    ),
    "qwen2_moe": dict(model_type="qwen2_moe", shared_expert_intermediate_size=256, **EXPERTS),
    "qwen3": dict(model_type="qwen3", head_dim=32),
    "qwen3_moe": dict(model_type="qwen3_moe", norm_topk_prob=True, **EXPERTS),
    "gemma": dict(model_type="gemma", head_dim=32),
    "gemma2": dict(model_type="gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0, **WINDOWED),
    "gemma3": dict(model_type="gemma3_text", num_hidden_layers=6, rope_parameters=TWO_BASES, **WINDOWED),
    "phi3": dict(model_type="phi3", pad_token_id=2, partial_rotary_factor=0.75),
    "long phi3": dict(model_type="phi3", pad_token_id=2, original_max_position_embeddings=16, rope_parameters=LONG),
    "gpt2": dict(model_type="gpt2", n_inner=384),
    "gpt_neox": dict(model_type="gpt_neox", rotary_pct=0.5, rotary_emb_base=500),
    "serial gpt_neox": dict(model_type="gpt_neox", use_parallel_residual=False),
}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MIXES = "Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4_MOE".split()
MIXES += "Q3_K_L Q3_K_M Q3_K_S Q2_K".split()


def trained(kind):
    steps, trainers = tokenizers.pre_tokenizers, tokenizers.trainers
    special = ["<s>", "</s>", "<unk>"]
    if kind == "sentencepiece":
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
        tokenizer.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
        every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
        words = TEXT.replace("\n", " ").split()
        tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=316, special_tokens=special + every_byte))
        described = json.loads(tokenizer.to_str())
        described["added_tokens"] = described["added_tokens"][:3]
        return tokenizers.Tokenizer.from_str(json.dumps(described))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind == "llama-bpe"))
    digits = {"llama-bpe": r"\p{N}{1,3}", "dbrx": r"\p{N}{1,3}", "qwen2": r"\p{N}"}.get(kind)
    first = [steps.Split(tokenizers.Regex(WORDS.replace("DIGITS", digits)), "isolated")] if digits else []
    first += [steps.Digits(individual_digits=True)] * (kind == "smollm")
    tokenizer.pre_tokenizer = steps.Sequence([*first, steps.ByteLevel(add_prefix_space=False, use_regex=not digits)])
    trainer = trainers.BpeTrainer(vocab_size=310, special_tokens=special, initial_alphabet=steps.ByteLevel.alphabet())
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


def save(folder, name, kind="gpt-2", **changes):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**COMMON | MODELS[name] | changes)).eval()
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)
    tokenizer = trained(kind)
    if kind in ("llama-bpe", "sentencepiece"):
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return model, tokenizer


def tokens(path, text):
    return json.loads(
        llama_cpp("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable").stdout
    )


def last_logits(path, text):
    out = path.parent / "logits"
    exact = "-t 1 -fa off -ctk f32 -ctv f32".split()
    flags = ["--no-escape", "--save-logits", "--logits-output-dir", out, *exact]
    llama_cpp("llama-debug", "-m", path, "-p", text, *flags)
    return torch.from_numpy(np.fromfile(out / f"llamacpp-{path.stem}.bin", np.float32))


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_transformers_logits(tmp_path, name):
    model, tokenizer = save(tmp_path / "hf", name)
    run("convert", tmp_path / "hf", tmp_path / "model.gguf", "--as", "llama.cpp", "--dtype", "f32")
    text = TEXT[:200]
    with torch.no_grad():
        wanted = model(torch.tensor([tokenizer.encode(text).ids])).logits[0, -1]
    # ggml looks GELU up in a table of F16.
    tolerance = 1e-2 if "gemma" in name or "gpt" in name else 2e-3
    torch.testing.assert_close(last_logits(tmp_path / "model.gguf", text), wanted, rtol=0, atol=tolerance)
    run("diff", tmp_path / "hf", tmp_path / "model.gguf", "--atol", "1e-6")


def test_gpt_2_as_published(tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(hf_hub_download("openai-community/gpt2", name))
    run("convert", tmp_path, tmp_path / "out/model.gguf", "--as", "llama.cpp", "--dtype", "f32")
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT[:200]).ids
    with torch.no_grad():
        wanted = hf.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([ids])).logits[0, -1]
    torch.testing.assert_close(last_logits(tmp_path / "out/model.gguf", TEXT[:200]), wanted, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "sentencepiece"])
def test_llama_cpp_gives_the_tokenizers_tokens(tmp_path, kind):
    _, tokenizer = save(tmp_path / "hf", "llama", kind)
    run("convert", tmp_path / "hf", tmp_path / "model.gguf", "--as", "llama.cpp")
    text = TEXT[:200] + ("" if kind == "sentencepiece" else "<tool>a</s>")
    assert tokens(tmp_path / "model.gguf", text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("case", ["llama", "llama3", "mistral", "mixtral"])
def test_the_keys_are_those_of_llama_cpps_converter(tmp_path, case):
    folder = CORPUS / "hf-and-gguf" / case
    run("convert", folder / "hf", tmp_path / "model.gguf", "--as", "llama.cpp", "--dtype", "f16")
    ours, theirs = (gguf.GGUFReader(path).fields for path in (tmp_path / "model.gguf", folder / "f16.gguf"))
    for key, field in theirs.items():
        if not key.startswith(("GGUF.", "general.")) or key in ("general.architecture", "general.file_type"):
            assert (ours[key].types, ours[key].contents()) == (field.types, field.contents()), key


@pytest.mark.parametrize("name", ["llama 3", "mixtral"])
def test_each_mix_has_llama_quantizes_types_and_no_more_error(tmp_path, name):
    save(
        tmp_path / "hf",
        name,
        num_hidden_layers=8 if name == "llama 3" else 1,
        num_local_experts=8,
        intermediate_size=288,
    )
    source = tmp_path / "f16.gguf"
    run("convert", tmp_path / "hf", source, "--as", "llama.cpp")
    for mix in MIXES:
        ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
        run("convert", source, ours, "--quantize", mix, "--force")
        llama_cpp("llama-quantize", source, theirs, mix, 2)
        assert types(ours) == types(theirs), mix
        errors = [json.loads(run("diff", source, it, "--json", code=1).stdout)["rel_l2"] for it in (ours, theirs)]
        assert errors[0] <= errors[1] * 1.0001, mix


def test_an_importance_matrix_and_types_of_ones_own(tmp_path):
    save(tmp_path / "hf", "qwen3_moe")
    source, text, matrix = tmp_path / "f16.gguf", tmp_path / "text", tmp_path / "imatrix.gguf"
    run("convert", tmp_path / "hf", source, "--as", "llama.cpp")
    text.write_text(TEXT)
    llama_cpp("llama-imatrix", "-m", source, "-f", text, "-o", matrix, "-c", 64, "-t", 1)
    flags = ["--imatrix", matrix, "--tensor-type", "attn_q=q8_0"]
    llama_cpp("llama-quantize", *flags, source, tmp_path / "theirs.gguf", "Q2_K_S", 2)
    assert "warning" not in run("convert", source, tmp_path / "ours.gguf", "--quantize", "Q2_K_S", *flags).stderr
    assert types(tmp_path / "ours.gguf") == types(tmp_path / "theirs.gguf")

    sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(matrix).tensors}

    def weighted_error(path):
        total = 0
        originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source).tensors}
        for tensor in gguf.GGUFReader(path).tensors:
            if (weights := sums.get(f"{tensor.name}.in_sum2")) is not None:
                error = gguf.dequantize(tensor.data, tensor.tensor_type) - originals[tensor.name]
                total += (error**2 * weights.reshape(-1, 1, error.shape[-1])).sum()
        return total

    assert weighted_error(tmp_path / "ours.gguf") <= weighted_error(tmp_path / "theirs.gguf")


def test_a_real_tokenizer_and_its_chat_template(tmp_path):
    save(tmp_path / "hf", "llama 3", vocab_size=50304, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), tmp_path / "hf")
    (tmp_path / "hf/chat_template.jinja").write_text("{{ messages[0].content }}")
    run("convert", tmp_path / "hf", tmp_path / "model.gguf", "--quantize", "q8_0")
    wanted = tokenizers.Tokenizer.from_file(str(tmp_path / "hf/tokenizer.json")).encode(TEXT).ids
    assert tokens(tmp_path / "model.gguf", TEXT) == wanted
    assert run_json("get", tmp_path / "model.gguf", "tokenizer.chat_template") == "{{ messages[0].content }}"


def test_the_bytes_are_the_same_in_parts_and_on_any_number_of_threads(tmp_path):
    save(tmp_path / "hf", "mixtral")
    run("convert", tmp_path / "hf", tmp_path / "whole.gguf", "--quantize", "Q4_K_M", "--threads", 1)
    for part in ("1/2", "2/2"):
        flags = ["--quantize", "Q4_K_M", "--max-shard-size", "1MB", "--part", part]
        run("convert", tmp_path / "hf", tmp_path / "parts/m.gguf", *flags)
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole.gguf")
