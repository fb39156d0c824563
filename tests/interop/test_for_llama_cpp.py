"""llama.cpp runs what `--as llama.cpp` and `--quantize` write, and computes what transformers does."""

import json
import os
import random
import shutil

import gguf
import numpy as np
import pytest
import reference
import safetensors.torch
import tokenizers
import torch
import transformers as hf
from huggingface_hub import hf_hub_download, snapshot_download
from support import REPOSITORY, hashes, llama_cpp, run, run_json
from tiny_decoders import BYTE_LEVEL_KINDS, COMMON, EXPERTS, MODELS, TEXT, save, save_tokenizer, shaken

MIXES = "Q8_0 Q6_K Q5_K_M Q5_K_S Q5_1 Q5_0 Q4_K_M Q4_K_S Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4_MOE".split()
MIXES += "Q3_K_L Q3_K_M Q3_K_S Q2_K".split()
GLM_TOKENS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]
# What the converter needs of a model before it takes it, and the keys in which ckpt must differ from it.
FOR_THE_CONVERTER = {
    "llama": dict(kind="tokenizer.model", differing=("add_space_prefix",)),
    # From tokenizer.json, it gives all tokens one score.
    "mistral": dict(kind="sentencepiece", sizes=dict(vocab_size=320), differing=("scores",)),
    "llama 3": dict(kind="llama-bpe", rounded=("rope_freqs.weight",)),
    # transformers gives these families' tokenizers an end of text, if they have none.
    "qwen2": dict(kind="qwen2", special=["<|endoftext|>"]),
    "qwen3_5_moe": dict(special=["<|endoftext|>"], flags=["--no-mtp"], rounded=("ssm_a",)),
    "qwen3_next": dict(flags=["--no-mtp"], rounded=("ssm_a",)),
    "qwen3_5": dict(flags=["--no-mtp"], rounded=("ssm_a",)),
    # It takes token 107 to end a turn, whatever the vocabulary.
    "gemma": dict(kind="tokenizer.model", differing=("eot_token_id",)),
    "gemma2": dict(kind="tokenizer.model"),
    "gemma3": dict(kind="tokenizer.model"),
    "gemma4": dict(kind="gemma4"),
    "gemma4 with experts": dict(kind="gemma4"),
    # It knows this family only inside the whole model.
    "gemma4_unified": dict(kind="gemma4", settings=dict(architectures=["Gemma4UnifiedForConditionalGeneration"])),
    # It takes these sizes to be the published model's.
    "phi": dict(differing=("feed_forward_length", "head_count_kv")),
    "gpt2": dict(settings=dict(n_ctx=512), differing=("feed_forward_length",)),
    "falcon": dict(differing=("context_length",)),
    "grouped falcon": dict(differing=("context_length",)),
    "phi3": dict(kind="tokenizer.model", differing=("add_space_prefix",)),
    "long phi3": dict(kind="tokenizer.model", differing=("add_space_prefix",)),
    "gpt_neox": dict(kind="olmo", settings=dict(rotary_pct=0.5)),
    "serial gpt_neox": dict(settings=dict(rotary_pct=0.25)),
    "cohere2": dict(settings=dict(rotary_pct=1.0)),
    # It reads the router's function from a key that only DeepSeek's own configs have.
    "deepseek_v3": dict(kind="deepseek-v3", settings=dict(scoring_func="sigmoid")),
    "light deepseek_v3": dict(differing=("expert_gating_func", "expert_weights_norm", "q_lora_rank")),
    "glm4": dict(special=GLM_TOKENS),
    "glm4_moe": dict(special=GLM_TOKENS, flags=["--no-mtp"]),
}


def tokens(path, text):
    return json.loads(
        llama_cpp("llama-tokenize", "-m", path, "-p", text, "--ids", "--no-escape", "--log-disable").stdout
    )


def last_logits(path, text, *flags):
    out = path.parent / "logits"
    exact = "-t 1 -fa off -ctk f32 -ctv f32".split()
    flags = ["--no-escape", "--save-logits", "--logits-output-dir", out, *exact, *flags]
    llama_cpp("llama-debug", "-m", path, "-p", text, *flags)
    return torch.from_numpy(np.fromfile(out / f"llamacpp-{path.stem}.bin", np.float32))


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def for_llama_cpp(source, out, *flags):
    return run("convert", source, out, "--as", "llama.cpp", "--force", *flags)


def assert_same_logits(path, model, tokenizer, *flags, tolerance=2e-3):
    text = TEXT[:200]
    with torch.no_grad():
        wanted = model(input_ids=torch.tensor([tokenizer.encode(text).ids])).logits[0, -1]
    torch.testing.assert_close(last_logits(path, text, *flags), wanted, rtol=0, atol=tolerance)


def tolerance_of(name):
    """ggml looks GELU up in a table of F16, and transformers may have the exact one."""
    has_gelu = name == "phi" or any(word in name for word in ("gemma", "gpt2", "neox", "falcon", "starcoder"))
    return (2e-2 if "gemma4" in name else 1e-2) if has_gelu else 2e-3


def random_sizes(name):
    rng = random.Random(name)
    heads = rng.choice([4, 6, 8])
    sizes = dict(
        hidden_size=heads * rng.choice([16, 32]),
        intermediate_size=rng.choice([96, 160]),
        num_hidden_layers=rng.choice([2, 3]),
        num_attention_heads=heads,
        num_key_value_heads=rng.choice([1, 2]),
        vocab_size=rng.choice([320, 333]),
    )
    return {key: size for key, size in sizes.items() if key not in MODELS[name]}


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_converters_file_and_gives_transformers_logits(tmp_path, name):
    needs = dict(FOR_THE_CONVERTER.get(name, {}))
    folder, ours, theirs = tmp_path / "hf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    kind = needs.pop("kind", "gpt-2")
    model, tokenizer = save(
        folder, name, kind, *needs.pop("special", []), **random_sizes(name) | needs.pop("sizes", {})
    )
    for_llama_cpp(folder, ours, "--dtype", "f32")
    assert_same_logits(ours, model, tokenizer, tolerance=tolerance_of(name))

    dtype = random.Random(name).choice(["f16", "bf16"])
    for_llama_cpp(folder, ours, "--dtype", dtype)
    flags = ["--outtype", dtype, *needs.pop("flags", [])]
    reference.convert(folder, theirs, *flags, pre_tokenizer=kind, settings=needs.pop("settings", None))
    reference.assert_same_gguf(ours, theirs, **needs)


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss", "grouped falcon", "qwen3_5", "gemma4", "glm4_moe"])
def test_an_unusual_family_gets_llama_quantizes_types(tmp_path, name):
    source, ours, theirs = tmp_path / "f32.gguf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    save(tmp_path / "hf", name, intermediate_size=256)
    for_llama_cpp(tmp_path / "hf", source, "--dtype", "f32")
    for_llama_cpp(tmp_path / "hf", ours, "--quantize", "Q4_K_M")
    llama_cpp("llama-quantize", source, theirs, "Q4_K_M", 1)
    assert types(ours) == types(theirs)
    assert last_logits(ours, TEXT[:20]).isfinite().all()


def test_heads_that_differ_by_layer_count_as_the_first_layers(tmp_path):
    source, ours, theirs = tmp_path / "f16.gguf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    save(tmp_path / "hf", "gemma4 with experts", num_attention_heads=8)
    for_llama_cpp(tmp_path / "hf", source)
    run("convert", source, ours, "--quantize", "Q2_K")
    llama_cpp("llama-quantize", source, theirs, "Q2_K", 1)
    assert types(ours) == types(theirs)


def test_gemma_4_as_published(tmp_path):
    """It is inside a model that also sees and hears, and has keys and values in layers that do not use them."""
    folder = tmp_path / "hf"
    torch.manual_seed(0)
    text = COMMON | random_sizes("gemma4") | MODELS["gemma4"] | dict(vocab_size=324, vocab_size_per_layer_input=324)
    model = shaken(hf.Gemma4ForConditionalGeneration(hf.Gemma4Config(text_config=text, image_token_id=323)))
    model.save_pretrained(folder)
    unused = "model.language_model.layers.{}.self_attn.k_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.update({unused.format(2): tensors[unused.format(0)].clone()}))
    stated = json.loads((folder / "config.json").read_text())["text_config"] | dict(global_head_dim=32)
    del stated["per_layer_config"]
    edit_config(folder, text_config=stated)
    tokenizer = save_tokenizer(folder, "gemma4")
    for_llama_cpp(folder, tmp_path / "model.gguf", "--dtype", "f32")
    assert_same_logits(tmp_path / "model.gguf", model, tokenizer, tolerance=tolerance_of("gemma4"))


@pytest.mark.parametrize("name", ["serial gpt_neox", "qwen2_moe", "olmo2"])
def test_a_tied_head_is_stored_where_llama_cpp_needs_one(tmp_path, name):
    model, tokenizer = save(tmp_path / "hf", name, tie_word_embeddings=True, **random_sizes(name))
    for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf", "--dtype", "f32")
    assert_same_logits(tmp_path / "model.gguf", model, tokenizer, tolerance=tolerance_of(name))


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    folder, ours, theirs = tmp_path / "hf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    model, tokenizer = save(folder, "gpt_oss", "gpt-4o", hidden_size=96, intermediate_size=64)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            scales = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = codes[..., ::2] | codes[..., 1::2] << 4, scales
            values = torch.cat([levels, -levels])[codes.long()] * 2 ** (scales[..., None] - 127.0)
            model.state_dict()[name].copy_(values.flatten(2).transpose(1, 2))

    edit_tensors(folder, pack)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    for_llama_cpp(folder, ours, "--dtype", "f32")
    reference.convert(folder, theirs, "--outtype", "f32", pre_tokenizer="gpt-4o")
    reference.assert_same_gguf(ours, theirs)
    # ggml rounds what it multiplies by MXFP4 to 8 bits.
    assert_same_logits(ours, model, tokenizer, tolerance=0.05)
    for_llama_cpp(folder, ours, "--dtype", "f32", "--dequantize")
    assert_same_logits(ours, model, tokenizer)
    for_llama_cpp(folder, ours, "--quantize", "MXFP4_MOE")
    assert hashes(ours, "*_exps.weight") == hashes(theirs, "*_exps.weight")


def test_deepseeks_layer_for_drafts_is_left_out_but_no_other(tmp_path):
    folder, out = tmp_path / "hf", tmp_path / "model.gguf"
    save(folder, "deepseek_v3", num_hidden_layers=3)
    # With code of its own, a model's config is otherwise not held to its tensors.
    edit_config(folder, num_hidden_layers=2, auto_map={"AutoModel": "modeling_deepseek.DeepseekV3Model"})
    assert "model.layers.2." in run("convert", folder, out, "--as", "llama.cpp", code=2).stderr
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(256, 512)}))
    assert "left out" in for_llama_cpp(folder, out).stderr
    assert not any(name.startswith("blk.2.") for name in hashes(out))


def vision_language(model_type):
    text = COMMON | dict(hidden_size=64, intermediate_size=96, num_key_value_heads=2)
    vision = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    tower = dict(vision_config=vision | dict(image_size=8, patch_size=4))
    qwens = dict(depth=1, hidden_size=16, embed_dim=16, intermediate_size=24, num_heads=2, out_hidden_size=64)
    qwens = dict(vision_config=qwens | dict(deepstack_visual_indexes=[0], fullatt_block_indexes=[0]))
    sections = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[3, 3, 2]))
    of_text, others = {
        "llava": (dict(model_type="llama"), tower),
        "mistral3": (dict(model_type="mistral", head_dim=16, sliding_window=None), tower),
        "gemma3": (MODELS["gemma3"], tower | dict(mm_tokens_per_image=4, image_token_index=319)),
        "qwen2_vl": (sections, qwens),
        "qwen2_5_vl": (sections, qwens),
        "qwen3_vl": (sections | dict(head_dim=16), qwens),
        "qwen3_vl_moe": (sections | EXPERTS | dict(head_dim=16), qwens),
        "qwen3_5": (MODELS["qwen3_5"], qwens),
    }[model_type]
    config = hf.AutoConfig.for_model(model_type, **json.loads(json.dumps(dict(text_config=text | of_text) | others)))
    torch.manual_seed(0)
    return shaken(hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


@pytest.mark.parametrize(
    "model_type", ["llava", "mistral3", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]
)
def test_the_text_model_of_a_vision_language_model(tmp_path, model_type):
    folder, ours, theirs = tmp_path / "hf", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    model = vision_language(model_type)
    model.save_pretrained(folder)
    tokenizer = save_tokenizer(folder, "tokenizer.model" if model_type == "gemma3" else "qwen2", "<|endoftext|>")
    if model_type == "qwen3_vl_moe":
        # The converter takes the experts only as they were published, with their inputs first.
        edit_tensors(folder, lambda all: all.update({k: v.mT.contiguous() for k, v in all.items() if "experts" in k}))
    assert "only the text model" in for_llama_cpp(folder, ours, "--dtype", "f32").stderr
    assert_same_logits(ours, model, tokenizer, tolerance=tolerance_of(model_type))
    flags = ["--no-mtp"] * (model_type == "qwen3_5")
    reference.convert(folder, theirs, "--outtype", "f32", *flags, pre_tokenizer="qwen2")
    reference.assert_same_gguf(ours, theirs, rounded=("ssm_a",))


def published(name, tmp_path):
    """Only its own files, since the converter also reads a model card."""
    files = ["*.json", "model.safetensors", "vocab.txt", "merges.txt"]
    snapshot = snapshot_download(name, allow_patterns=files, ignore_patterns=["onnx/*", "openvino/*"])
    cards = shutil.ignore_patterns("*.md")
    return shutil.copytree(snapshot, tmp_path / "hf", copy_function=os.symlink, ignore=cards)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model(tmp_path, name):
    folder, ours, theirs = published(name, tmp_path), tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    for_llama_cpp(folder, ours, "--dtype", "f32")
    ids = hf.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert tokens(ours, TEXT) == ids
    text = TEXT[:60]
    with torch.no_grad():
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        wanted = model(torch.tensor([tokens(ours, text)])).logits[0, -1]
    torch.testing.assert_close(last_logits(ours, text), wanted, rtol=1e-3, atol=2e-3)

    for_llama_cpp(folder, ours)
    if "gpt2" in name:
        # The converter stops at the masks.
        run("convert", folder, tmp_path / "unmasked", "--exclude", "*.attn.bias")
        folder = tmp_path / "unmasked"
    reference.convert(folder, theirs)
    reference.assert_same_gguf(ours, theirs)


@pytest.mark.parametrize("kind", [*BYTE_LEVEL_KINDS, "sentencepiece", "tokenizer.model"])
def test_llama_cpp_gives_the_tokenizers_tokens(tmp_path, kind):
    _, tokenizer = save(tmp_path / "hf", "llama", kind, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    assert "warning" not in for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf").stderr
    text = TEXT[:200] + " HelloWorld's (x+=1)/2 I'LL" + "<tool>a</s>" * (kind in BYTE_LEVEL_KINDS)
    assert tokens(tmp_path / "model.gguf", text) == tokenizer.encode(text).ids
    pre_tokenizer = run_json("get", tmp_path / "model.gguf", "tokenizer.ggml.pre")
    assert pre_tokenizer == (kind if kind in BYTE_LEVEL_KINDS else "default")


def test_tokenizer_json_overrules_a_tokenizer_model_of_other_tokens(tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    _, tokenizer = save(tmp_path / "hf", "llama", "sentencepiece", **sizes)
    stale = REPOSITORY / "tests/corpus/hf-and-gguf/llama/hf/tokenizer.model"
    (tmp_path / "hf/tokenizer.model").write_bytes(stale.read_bytes())
    assert "tokenizer.model differs" in for_llama_cpp(tmp_path / "hf", tmp_path / "model.gguf").stderr
    assert tokens(tmp_path / "model.gguf", TEXT[:200]) == tokenizer.encode(TEXT[:200]).ids


@pytest.mark.parametrize("kind, class_name", [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_a_tokenizer_from_before_tokenizer_json(tmp_path, kind, class_name):
    folder = tmp_path / "hf"
    _, tokenizer = save(folder, "llama", kind, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    (folder / "tokenizer.json").unlink()
    tokenizer.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps(dict(tokenizer_class=class_name, eos_token="</s>")))
    for_llama_cpp(folder, tmp_path / "model.gguf")
    assert tokens(tmp_path / "model.gguf", TEXT + "</s>") == tokenizer.encode(TEXT + "</s>").ids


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
