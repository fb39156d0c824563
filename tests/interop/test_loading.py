"""`check` against the real consumers. Models, adapters and GGUFs are changed at random, some in ways that do no harm,
and ckpt must object to just those that transformers, PEFT or llama.cpp objects to."""

import json
import random
import shlex
import shutil
import subprocess
import warnings
from collections import Counter

import gguf
import jinja2
import numpy as np
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassFieldValidationError
from safetensors.torch import load_file, save_file
from support import BUILD, REPOSITORY, run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
TOKENS = [*LETTERS, "ab", "<end>"]
END = len(TOKENS) - 1
TEMPLATE = "{% for m in messages %}{% generation %}{{ m.content.strip() }}{% endgeneration %}{% break %}{% endfor %}"
SIZES = dict(vocab_size=len(TOKENS), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(bos_token_id=END, eos_token_id=END, pad_token_id=None, max_position_embeddings=64)
DECODER = SIZES | dict(num_key_value_heads=2, head_dim=8, tie_word_embeddings=False)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, norm_topk_prob=True)
# The second half have no file in arch/families.
FAMILIES = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER | dict(tie_word_embeddings=True, query_pre_attn_scalar=8),
    "qwen3_moe": DECODER | EXPERTS,
    "gpt2": dict(vocab_size=len(TOKENS), n_embd=32, n_layer=2, n_head=4, bos_token_id=END, eos_token_id=END),
    "phi3": SIZES,
    "stablelm": SIZES | dict(num_key_value_heads=2),
    "exaone4": DECODER,
    "nemotron": DECODER,
    "opt": SIZES | dict(ffn_dim=64, word_embed_proj_dim=32, pad_token_id=END),
    "persimmon": SIZES,
    "flex_olmo": DECODER | dict(num_experts=4, num_experts_per_tok=2),
}
FOR_LLAMA_CPP = ["llama", "qwen3", "gemma2", "qwen3_moe", "gpt2", "phi3"]
FOR_PEFT = {"llama": ["q_proj", "v_proj"], "qwen3": ["q_proj", "up_proj"], "gpt2": ["c_attn"], "opt": ["q_proj", "fc1"]}
IDS = torch.arange(3, 11)[None]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(TOKENS[:-1])}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(TOKENS[-1:])
    fast = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)
    for family, settings in FAMILIES.items():
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **settings)).save_pretrained(root / family)
        fast.save_pretrained(root / family)
    return root


def verdict(path, *flags):
    done = subprocess.run([BUILD / "ckpt", "check", path, "--strict", "--json", *flags], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    objects = report["checkpoints"][0]["loads"]["verdict"] in ("no", "doubtful")
    assert objects == (done.returncode == 1), report
    return objects, [finding["message"] for finding in report["findings"]]


def complaint_of(consumer, *args):
    try:
        return consumer(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]


class Tally:
    def __init__(self):
        self.counts, self.disagreements = Counter(), []

    def add(self, case, complaint, ours):
        self.counts["refused" if complaint else "taken"] += 1
        if bool(complaint) != ours[0]:
            self.disagreements.append(f"{case}: the consumer says {complaint!r}, and ckpt {ours[1]}")

    def conclude(self):
        print(dict(self.counts))
        assert not self.disagreements, "\n".join(self.disagreements)
        assert min(self.counts["refused"], self.counts["taken"]) > 10


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return values


def change_tensors(draw, tensors, spare):
    """One of the accidents that befall a state dict. `spare` is a name that the model does not have."""
    name = draw.choice(sorted(tensors))
    match kind := draw.choice(["drop", "drop a kind", "narrow", "transpose", "rename", "add", "prefix", "scale"]):
        case "drop":
            del tensors[name]
        case "drop a kind":
            for other in [other for other in tensors if other.split(".")[-2:] == name.split(".")[-2:]]:
                del tensors[other]
        case "narrow":
            tensors[name] = tensors[name][:-1]
        case "transpose":
            tensors[name] = tensors[name].swapaxes(0, -1)
        case "rename":
            tensors[spare] = tensors.pop(name)
        case "add":
            tensors[spare] = tensors[name] * 1
        case "prefix":
            prefix = draw.choice(["module.", "_orig_mod.", "student."])
            for other in list(tensors):
                tensors[prefix + other] = tensors.pop(other)
        case "scale":
            tensors[name] = tensors[name] * 2
    return kind, name


def change_weights(draw, path, spare="stray.weight"):
    tensors = load_file(path)
    what = change_tensors(draw, tensors, spare)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return what


def change_config(draw, folder):
    config = json.loads((folder / "config.json").read_text())
    sizes = "vocab_size hidden_size n_embd intermediate_size ffn_dim num_hidden_layers n_layer num_key_value_heads"
    sizes += " num_experts num_local_experts moe_intermediate_size max_position_embeddings"
    key = draw.choice([key for key in sizes.split() if config.get(key)])
    flag = draw.choice([key for key in ("tie_word_embeddings", "attention_bias", "use_cache") if key in config])
    heads = "n_head" if "n_head" in config else "num_attention_heads"
    choices = [{key: config[key] * 2}, {key: config[key] // 2}, {key: str(config[key])}, {flag: not config[flag]}]
    choices += [{heads: 3}, {"pad_token_id": 5}, {"note": "mine"}, {"model_type": "mine"}, {"dtype": "bf16"}]
    return edit_json(folder / "config.json", **draw.choice(choices))


def change_side_files(draw, folder):
    whole = json.loads((folder / "tokenizer.json").read_text())
    match kind := draw.choice(["cut", "comma", "more tokens", "merge", "template", "eos", "two eos", "no file"]):
        case "cut" | "comma":
            path = folder / draw.choice(["config.json", "tokenizer.json", "tokenizer_config.json"])
            text = path.read_text().rstrip()
            path.write_text(text[: len(text) // 2] if kind == "cut" else text[:-1].rstrip() + ",}")
        case "more tokens":
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.add_tokens(["<turn>"])
            tokenizer.save(str(folder / "tokenizer.json"))
        case "merge":
            edit_json(folder / "tokenizer.json", model=whole["model"] | {"merges": [["a", "b"], ["a", "c"]]})
        case "template":
            end = draw.choice(["{% if x %}", "{{ x", "{% endfor %}", "{{ x[::-1] | tojson }}", "{# note #}"])
            (folder / "chat_template.jinja").write_text(TEMPLATE + end)
        case "eos":
            edit_json(folder / "generation_config.json", eos_token_id=draw.choice([7, 9999]))
        case "two eos":
            edit_json(folder / "generation_config.json", eos_token_id=[7, END])
        case "no file":
            (folder / draw.choice(["config.json", "generation_config.json", "chat_template.jinja"])).unlink()
    return kind


@torch.no_grad()
def transformers_says(folder):
    model, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
    model(torch.tensor([[1, len(tokenizer) - 1]]))
    if tokenizer.chat_template:
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "ab"}])
        except (jinja2.UndefinedError, TypeError):
            pass  # It parses.
    if tokenizer.eos_token_id not in np.atleast_1d(model.generation_config.eos_token_id):
        return "generation does not stop"
    return ", ".join(f"{what}: {sorted(names)[:2]}" for what, names in report.items() if names)


def test_models_load_in_transformers_just_if_ckpt_says_so(saved, tmp_path):
    tally, draw = Tally(), random.Random(1)
    for family in FAMILIES:
        for turn in range(20):
            folder = shutil.copytree(saved / family, tmp_path / f"{family}-{turn}")
            changes = [
                lambda draw, at: change_weights(draw, at / "model.safetensors"),
                change_config,
                change_side_files,
            ]
            what = turn and changes[turn % 3](draw, folder)
            tally.add((folder.name, what), complaint_of(transformers_says, folder), verdict(folder))
    tally.conclude()


def renamed(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def configured(**settings):
    return lambda folder: edit_json(folder / "config.json", **settings)


def pickled(name):
    def change(folder):
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        (folder / "model.safetensors").unlink()
        torch.save(tensors, folder / name)

    return change


def with_a_bare_index(folder):
    shard = "model-00001-of-00001.safetensors"
    names = dict.fromkeys(load_file(renamed(shard)(folder)), shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))


def without_merges(folder):
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    for name in ("tokenizer.json", "merges.txt"):
        (folder / name).unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


ROTARY = dict(rope_theta=1e4, factor=2.0, original_max_position_embeddings=32)
ACCIDENTS = {
    "pytorch_model.bin": pickled("pytorch_model.bin"),
    "model.bin": pickled("model.bin"),
    "a pickle as safetensors": pickled("model.safetensors"),
    "safetensors as a pickle": renamed("pytorch_model.bin"),
    "pytorch_model.safetensors": renamed("pytorch_model.safetensors"),
    "a bare index": with_a_bare_index,
    "no merges": without_merges,
    "an adapter's config": lambda folder: peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(folder),
    "torch's own spelling": configured(dtype="torch.float32"),
    "no method": configured(quantization_config={"bits": 4}),
    "llama3": configured(rope_parameters=dict(rope_type="llama3", low_freq_factor=1.0, **ROTARY)),
    "longrope": configured(rope_parameters=dict(rope_type="longrope", **ROTARY)),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_the_verdict_on_a_folders_files_is_transformers(saved, tmp_path, accident):
    def load(folder):
        hf.AutoModelForCausalLM.from_pretrained(folder)(IDS)
        assert len(hf.AutoTokenizer.from_pretrained(folder).encode("ab")) == 1

    folder = shutil.copytree(saved / "llama", tmp_path / "model")
    ACCIDENTS[accident](folder)
    complaint, (objects, said) = complaint_of(load, folder), verdict(folder)
    assert objects == bool(complaint), (complaint, said)


def apply_remedies(path):
    """Runs each command that `check` gives, and returns whether any was complete as given."""
    done = subprocess.run([BUILD / "ckpt", "check", path, "--json"], capture_output=True, text=True)
    helps = [finding["help"] for finding in json.loads(done.stdout)["findings"]]
    commands = [text.split("`")[1] for text in helps if "=VALUE" not in text and "=NAME" not in text]
    for command in commands:
        run(*shlex.split(command)[1:])
    return bool(commands)


def mistyped(draw, value):
    """What a script or another program makes of a setting."""
    choices = [None, str(value)]
    if isinstance(value, bool):
        choices += [int(value)]
    elif isinstance(value, float):
        choices += [round(value) or 1]
    elif isinstance(value, int):
        choices += [float(value)]
    return draw.choice(choices)


def test_a_mistyped_setting_is_refused_just_if_its_own_class_refuses_it(tmp_path):
    tally, draw = Tally(), random.Random(4)
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    for family in FAMILIES:
        hf.AutoConfig.for_model(family, **FAMILIES[family]).save_pretrained(tmp_path)
        whole = json.loads((tmp_path / "config.json").read_text())
        keys = [key for key, value in whole.items() if isinstance(value, int | float)]
        changes = [{key: mistyped(draw, whole[key])} for key in draw.sample(keys, 8)]
        for change in [*changes, {"hidden_activation": None}, {"mlp_bias": 0}]:
            (tmp_path / "config.json").write_text(json.dumps(whole | change))
            try:
                complaint = hf.AutoConfig.from_pretrained(tmp_path) and ""
            except StrictDataclassFieldValidationError as error:
                complaint = str(error)
            said = [message for message in verdict(tmp_path)[1] if "takes only" in message]
            tally.add((family, change), complaint, (bool(said), said))
    tally.conclude()


@pytest.mark.parametrize(
    "change",
    [{"dtype": name} for name in ("auto", "Float16", "BF16", "int8", "float8_e4m3fn", "")]
    + [{"use_cache": 1}, {"rms_norm_eps": 1}, {"rms_norm_eps": None}, {"hidden_size": 32.0}]
    + [{"use_cache": "False"}, {"hidden_size": None}, {"num_hidden_layers": None}],
    ids=str,
)
def test_the_remedy_for_a_setting_makes_the_model_load(saved, tmp_path, change):
    folder = shutil.copytree(saved / "llama", tmp_path / "model")
    edit_json(folder / "config.json", **change)
    assert complaint_of(transformers_says, folder) and verdict(folder)[0]
    assert apply_remedies(folder)
    assert not transformers_says(folder) and not verdict(folder)[0]


@pytest.mark.parametrize("family", ["llama", "stablelm"])
def test_num_labels_overrules_the_names_of_labels(saved, tmp_path, family):
    auto = hf.AutoModelForSequenceClassification
    auto.from_pretrained(saved / family, num_labels=3).save_pretrained(tmp_path)
    for labels in (3, 5):
        edit_json(tmp_path / "config.json", num_labels=labels)
        assert verdict(tmp_path)[0] == isinstance(complaint_of(auto.from_pretrained, tmp_path), str) == (labels == 5)


def test_no_default_config_is_refused_for_its_settings(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    # Some that have sections fetch their defaults from the Hub.
    classes = [each for each in hf.CONFIG_MAPPING.values() if not each.sub_configs]
    said = {}
    for config_class in [*random.Random(5).sample(classes, 50), hf.LlavaConfig, hf.MusicFlamingoConfig]:
        try:
            (tmp_path / "config.json").write_text(config_class().to_json_string())
        except (ImportError, ValueError):
            continue  # It has no default.
        said[config_class] = [message for message in verdict(tmp_path)[1] if "takes only" in message]
    assert len(said) > 40 and not any(said.values()), {key: own for key, own in said.items() if own}


def test_an_infinite_setting_leaves_the_weights_checked(tmp_path):
    sizes = dict(vocab_size=32, hidden_size=16, num_hidden_layers=1, num_heads=4, head_dim=8, n_groups=1)
    hf.Mamba2ForCausalLM(hf.Mamba2Config(**sizes)).save_pretrained(tmp_path)
    assert verdict(tmp_path) == (False, [])
    run("set", tmp_path, "--delete", "*.mixer.out_proj.weight", "--in-place")
    assert verdict(tmp_path)[0]


@pytest.mark.parametrize(
    "section, change",
    [("text_config", {"rms_norm_eps": "1e-5"}), ("vision_config", {"hidden_size": 32.0})]
    + [("vision_config", {"dtype": "bf16"})],
    ids=str,
)
def test_a_section_is_held_to_its_class_though_it_names_none(tmp_path, section, change):
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**DECODER))
    hf.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    own = json.loads((tmp_path / "config.json").read_text())[section]
    del own["model_type"]
    edit_json(tmp_path / "config.json", **{section: own | change})
    assert isinstance(complaint_of(hf.AutoConfig.from_pretrained, tmp_path), str) and verdict(tmp_path)[0]
    assert apply_remedies(tmp_path)
    hf.LlavaForConditionalGeneration.from_pretrained(tmp_path)
    assert verdict(tmp_path) == (False, [])


TINY = dict(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
CODEC = dict(hidden_size=16, num_filters=4, codebook_size=4, codebook_dim=16, upsampling_ratios=[2, 2])
SPEECH = dict(vocab_size=32, hidden_size=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2)
SPEECH |= dict(decoder_attention_heads=2, encoder_ffn_dim=16, decoder_ffn_dim=16, conv_dim=[8] * 7)
LATENT = dict(moe_intermediate_size=16, n_routed_experts=2, num_experts_per_tok=1, head_dim=128, q_lora_rank=16)
LATENT |= dict(o_groups=2, o_lora_rank=8, index_n_heads=2)


@pytest.mark.parametrize(
    "name, settings",
    [
        pytest.param("EncodecModel", CODEC, id="activations among its layers"),
        pytest.param("SpeechT5ForSpeechToText", SPEECH, id="a head that is only a tie"),
        pytest.param("IBertForMaskedLM", TINY, id="a tie that is a pattern"),
        pytest.param("DeepseekV4ForCausalLM", TINY | LATENT, id="a rule that gives way"),
    ],
)
def test_an_unusual_class_is_sound_as_transformers_saves_it(tmp_path, name, settings):
    model_class = getattr(hf, name)
    model_class(model_class.config_class(**settings)).save_pretrained(tmp_path)
    assert not any(model_class.from_pretrained(tmp_path, output_loading_info=True)[1].values())
    assert verdict(tmp_path) == (False, [])


def test_an_untied_vision_language_model_needs_its_head(tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**DECODER), tie_word_embeddings=False)
    hf.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    assert verdict(tmp_path) == (False, [])
    run("set", tmp_path, "--delete", "*.lm_head.weight", "--in-place")
    assert verdict(tmp_path)[0]


@pytest.mark.parametrize(
    "settings, trained",
    [
        (dict(task_type="SEQ_CLS"), "score"),
        (dict(task_type="SEQ_CLS", modules_to_save=["lm_head", "embed_tokens"]), "embed_tokens"),
        (dict(modules_to_save=["lm_head", "absent"]), "lm_head"),
        (dict(trainable_token_indices=[3]), "trainable_tokens"),
    ],
)
def test_an_adapter_needs_what_it_has_trained_whole(saved, tmp_path, settings, trained):
    auto = hf.AutoModelForSequenceClassification if "task_type" in settings else hf.AutoModelForCausalLM
    base, weights = saved / "llama", tmp_path / "adapter_model.safetensors"
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **settings)
    peft.get_peft_model(auto.from_pretrained(base), lora).save_pretrained(tmp_path)
    objects, said = verdict(tmp_path, "--base", base)
    assert not objects, said
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items() if trained not in name}, weights)
    with pytest.raises(KeyError):
        peft.PeftModel.from_pretrained(auto.from_pretrained(base), tmp_path)
    assert verdict(tmp_path, "--base", base)[0]


def change_adapter(draw, folder):
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    targets, tensors = json.loads(config.read_text())["target_modules"], load_file(weights)
    if draw.random() < 0.4:
        return change_weights(draw, weights, "base_model.model.stray.lora_A.weight")
    if draw.random() < 0.6:
        choices = [{"r": 4}, {"lora_alpha": 0}, {"lora_alpha": 3}, {"use_dora": True}, {"use_rslora": True}]
        choices += [{"target_modules": names} for names in (["other"], [*targets, "other"], sorted(targets)[:1])]
        choices += [{"lora_alpha": None}]
        choices += [{"target_modules": [*targets, "k_proj", "c_fc"]}, {"layers_to_transform": [0]}, {"peft_type": None}]
        return edit_json(config, **draw.choice(choices))
    changes = {
        "untrained": {name: tensor * ("lora_A" in name) for name, tensor in tensors.items()},
        "no prefix": {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()},
        "deeper": {name.replace("model.", "model.model.", 2): tensor for name, tensor in tensors.items()},
        "one layer": {name: tensor for name, tensor in tensors.items() if ".1." in name},
        "empty": {},
    }
    kind = draw.choice(sorted(changes))
    save_file(changes[kind], weights)
    return kind


@torch.no_grad()
def peft_says(folder, base):
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    before = model(IDS).logits
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(model, folder)
    if any("missing adapter keys" in str(warning.message) for warning in said):
        return "missing adapter keys"
    if unused := load_file(folder / "adapter_model.safetensors").keys() - peft.get_peft_model_state_dict(model).keys():
        return f"it does not load {min(unused)}"
    return "no effect" if torch.equal(before, model(IDS).logits) else ""


@pytest.mark.parametrize(
    "change",
    [{"lora_dropout": value} for value in (None, "0.1", 1.5)]
    + [{"lora_alpha": "8"}, {"r": 2.0}, {"r": "2"}]
    + [{"bias": None}, {"bias": "None"}, {"rank_pattern": None}, {"alpha_pattern": None}]
    + [{"rank_pattern": {"q_proj": "2"}}, {"alpha_pattern": {"0.self_attn.q_proj": "8"}}],
    ids=str,
)
def test_the_remedy_for_a_setting_makes_the_adapter_load(saved, tmp_path, change):
    base, lora = saved / "llama", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), lora).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **change)
    assert complaint_of(peft_says, tmp_path, base) and verdict(tmp_path)[0]
    assert apply_remedies(tmp_path)
    assert not peft_says(tmp_path, base) and not verdict(tmp_path, "--base", base)[0]


def test_adapters_load_in_peft_just_if_ckpt_says_so(saved, tmp_path):
    tally, draw = Tally(), random.Random(2)
    for family, targets in FOR_PEFT.items():
        lora = peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=family == "gpt2")
        model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(saved / family), lora)
        for name, factor in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(factor)
        model.save_pretrained(tmp_path / family)
        for turn in range(25):
            folder = shutil.copytree(tmp_path / family, tmp_path / f"{family}-{turn}")
            base = saved / (draw.choice(sorted(FAMILIES)) if turn % 6 == 5 else family)
            what = base.name if turn % 6 == 5 else turn and change_adapter(draw, folder)
            tally.add((folder.name, what), complaint_of(peft_says, folder, base), verdict(folder, "--base", base))
    tally.conclude()


Kind = gguf.GGUFValueType


def read_gguf(path):
    reader = gguf.GGUFReader(path)
    fields = [field for field in reader.fields.values() if not field.name.startswith("GGUF.")]
    keys = {field.name: (field.contents(), *field.types) for field in fields}
    return keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors}


def write_gguf(path, keys, tensors):
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, typed in keys.items():
        writer.add_key_value(key, *typed)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def change_keys(draw, keys):
    architecture = keys["general.architecture"][0]
    counts = sorted(key for key, typed in keys.items() if typed[1] == Kind.UINT32 and key.startswith(architecture))
    key = draw.choice(counts)
    match kind := draw.choice(["drop", "drop", "double", "halve", "retype", "replace", "replace"]):
        case "drop":
            # Without a pre-tokenizer, llama.cpp runs and only warns.
            key = draw.choice(sorted(keys.keys() - {"tokenizer.ggml.pre"}))
            del keys[key]
        case "double" | "halve":
            keys[key] = (keys[key][0] * 2 if kind == "double" else keys[key][0] // 2, Kind.UINT32)
        case "retype":
            keys[key] = (keys[key][0], draw.choice([Kind.INT32, Kind.UINT64, Kind.FLOAT32]))
        case "replace":
            choices = {
                "general.architecture": ("mine", Kind.STRING),
                "general.author": (7, Kind.UINT32),
                "other.block_count": (2.0, Kind.FLOAT32),
                f"{architecture}.rope.freq_base": (10000, Kind.UINT32),
                f"{architecture}.rope.scaling.type": ("mine", Kind.STRING),
                "tokenizer.ggml.model": ("mine", Kind.STRING),
                "tokenizer.ggml.pre": (draw.choice(["mine", "qwen2"]), Kind.STRING),
                "tokenizer.ggml.eos_token_id": (draw.choice([5, 9999]), Kind.UINT32),
                "tokenizer.ggml.tokens": (draw.choice([TOKENS[:-1], [*TOKENS[:-1], "a"]]), Kind.ARRAY, Kind.STRING),
            }
            key = draw.choice(sorted(choices))
            keys[key] = choices[key]
    return kind, key


def llama_cpp_says(path):
    command = [REPOSITORY / ".venv/llama.cpp/bin/llama-simple", "-m", path, "-n", "1", "ab"]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
    )
    if "bad special token" in done.stderr:
        return "it ignores a token id"
    lines = [line for line in done.stderr.splitlines() if "error" in line or "ASSERT" in line]
    return f"it exits {done.returncode}: {lines[:1]}" if done.returncode else ""


def test_ggufs_run_in_llama_cpp_just_if_ckpt_says_so(saved, tmp_path):
    tally, draw = Tally(), random.Random(3)
    for family in FOR_LLAMA_CPP:
        run("convert", saved / family, tmp_path / f"{family}.gguf", "--as", "llama.cpp", "--dtype", "f32")
        healthy = read_gguf(tmp_path / f"{family}.gguf")
        for turn in range(20):
            keys, tensors = (dict(part) for part in healthy)
            what = turn and (change_keys(draw, keys) if turn % 3 else change_tensors(draw, tensors, "stray.weight"))
            write_gguf(path := tmp_path / f"{family}-{turn}.gguf", keys, tensors)
            tally.add((path.name, what), llama_cpp_says(path), verdict(path))
    tally.conclude()


REAL_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "facebook/detr-resnet-50",
]


@pytest.mark.parametrize("name", REAL_MODELS)
def test_a_published_model_has_no_error_and_no_warning(name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"])
    objects, said = verdict(folder, "--quick")
    assert not objects, said
