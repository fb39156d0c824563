"""`merge` against mergekit, which `scripts/install-mergekit` installs."""

import json
import re
import sys

import peft
import pytest
import tiny
import torch
import transformers as hf
import yaml
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support import CORPUS, REPOSITORY, llama_cpp, run
from tokenizers import Tokenizer, models, pre_tokenizers

sys.path.append(str(REPOSITORY / ".venv/mergekit"))

from mergekit.config import MergeConfiguration  # noqa: E402
from mergekit.merge import MergeOptions, run_merge  # noqa: E402
from mergekit.merge_methods import merge_tensors  # noqa: E402

RECIPES = """
linear:
  merge_method: linear
  models:
    - {model: a, parameters: {weight: 1.0}}
    - {model: b, parameters: {weight: [0.1, 0.9, 0.4]}}
    - {model: c, parameters: {weight: [{filter: mlp, value: 3}, {filter: norm, value: [0, 2]}, {value: 1e-1}]}}
unnormalized:
  merge_method: linear
  models: [{model: a, parameters: {weight: [{filter: self_attn, value: 2}]}}, {model: b}]
  parameters: {weight: 0.4, normalize: false}
linear with a base:
  merge_method: linear
  base_model: base
  models: [{model: a}, {model: b}]
  parameters: {weight: 1}
passthrough with a base:
  merge_method: passthrough
  base_model: base
  slices: [{sources: [{model: a, layer_range: [1, 3]}]}]
slerp:
  merge_method: slerp
  base_model: a
  slices:
    - sources: [{model: b, layer_range: [0, 4]}, {model: a, layer_range: [0, 4]}]
  parameters:
    t:
      - {filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}
      - {filter: mlp, value: [1, 0.5, 0.7, 0.3, 0]}
      - value: 0.4
nuslerp:
  merge_method: nuslerp
  models: [{model: a, parameters: {weight: 0.3}}, {model: b, parameters: {weight: 1.1}}]
nuslerp of changes by row:
  merge_method: nuslerp
  base_model: base
  models: [{model: a}, {model: b, parameters: {weight: 2}}]
  parameters: {weight: 1, nuslerp_flatten: false}
nuslerp by column:
  merge_method: nuslerp
  base_model: base
  models: [{model: a}, {model: b, parameters: {weight: 2}}]
  parameters: {weight: 1, nuslerp_flatten: false, nuslerp_row_wise: true}
task_arithmetic:
  merge_method: task_arithmetic
  base_model: base
  models: [{model: a, parameters: {weight: 0.7}}, {model: base}, {model: b, parameters: {weight: -0.2}}]
  parameters: {lambda: 0.9}
normalized task_arithmetic:
  merge_method: task_arithmetic
  base_model: base
  models: [{model: a}, {model: b}]
  parameters: {weight: 0.7, normalize: true}
ties:
  merge_method: ties
  base_model: base
  models:
    - {model: a, parameters: {density: [1, 0.7, 0.1], weight: 1.0}}
    - {model: b, parameters: {density: 0.5, weight: [0, 0.3, 0.7, 1]}}
    - {model: c, parameters: {density: 0.33, weight: [{filter: mlp, value: 0.5}, {value: -0.13}]}}
  parameters: {normalize: true, int8_mask: true}
rescaled ties:
  merge_method: ties
  base_model: base
  models: [{model: a}, {model: b}]
  parameters: {weight: 0.6, density: 0.3, rescale: true, normalize: false, lambda: 1.2}
breadcrumbs:
  merge_method: breadcrumbs
  base_model: base
  models: [{model: a}, {model: b, parameters: {gamma: 0.3}}]
  parameters: {weight: 0.5, density: 0.8}
breadcrumbs_ties:
  merge_method: breadcrumbs_ties
  base_model: base
  models: [{model: a}, {model: b}, {model: c}]
  parameters: {weight: 0.5, density: 0.5, gamma: 0.1}
model_stock:
  merge_method: model_stock
  base_model: base
  models: [{model: a}, {model: b}, {model: c}]
model_stock by row:
  merge_method: model_stock
  base_model: base
  models: [{model: a}, {model: b}]
  parameters: {filter_wise: true}
passthrough:
  merge_method: passthrough
  slices:
    - sources: [{model: a, layer_range: [0, 3]}]
    - sources:
        - {model: b, layer_range: [1, 3], parameters: {scale: [{filter: down_proj, value: 0.5}, {value: 1}]}}
    - sources: [{model: a, layer_range: [2, 4]}]
slices:
  merge_method: ties
  base_model: base
  slices:
    - sources: [{model: a, layer_range: [0, 1]}, {model: base, layer_range: [0, 1]}, {model: b, layer_range: [2, 3]}]
      parameters: {weight: [0.2, 0.9]}
    - sources:
        - {model: base, layer_range: [1, 4]}
        - {model: b, layer_range: [0, 3], parameters: {density: [0.2, 0.9]}}
        - {model: c, layer_range: [1, 4]}
  parameters: {weight: 0.5, density: 0.6, normalize: false}
from a model card:
  merge_method: task_arithmetic
  base_model: base
  modules:
    default:
      slices:
        - sources:
            - {model: a, layer_range: [0, 4], parameters: {lambda: 3}}
            - {model: base, layer_range: [0, 4]}
      parameters: {weight: [{filter: mlp, value: [0.2, 0.9]}]}
  parameters: {weight: 0.5, embed_slerp: true}
  random_seed: 0
adapter:
  merge_method: linear
  models: [{model: base+adapter}, {model: b}]
  parameters: {weight: 1}
union:
  merge_method: linear
  models: [{model: a}, {model: chat}, {model: tools}]
  parameters: {weight: 1}
  tokenizer_source: union
the base's tokens:
  merge_method: task_arithmetic
  base_model: base
  models: [{model: chat}, {model: tools}]
  parameters: {weight: 0.5}
  tokenizer_source: base
given tokens:
  merge_method: task_arithmetic
  base_model: base
  models: [{model: chat}, {model: tools}]
  parameters: {weight: 0.4}
  chat_template: "{% for message in messages %}{{ message.content }}{% endfor %}"
  tokenizer:
    source: chat
    pad_to_multiple_of: 8
    tokens:
      <end>: {source: tools, force: true}
      <tool>: {source: tools}
      <new>: {source: {kind: model_token, model: chat, token: t5}}
      <unused>: {source: {kind: zero}}
"""
RECIPES = yaml.safe_load(RECIPES)


def save(folder, seed, added=(), tied=False):
    """Fine-tunes share a part of their change, as real ones do."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(**tiny.DECODER | dict(num_hidden_layers=4, tie_word_embeddings=tied))
    model = hf.LlamaForCausalLM(config)
    with torch.no_grad():
        for noise in (100, seed) if seed else ():
            torch.manual_seed(noise)
            for parameter in model.parameters():
                parameter += 0.01 * torch.randn_like(parameter)
    words = Tokenizer(models.WordLevel({f"t{id}": id for id in range(config.vocab_size)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.add_tokens(list(added), special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.fixture(scope="module", params=["untied", "tied"])
def folder(request, tmp_path_factory):
    folder, tied = tmp_path_factory.mktemp("models"), request.param == "tied"
    for seed, name in enumerate("abc", 1):
        save(folder / name, seed, tied=tied)
    save(folder / "chat", 4, ["<start>", "<end>"], tied)
    save(folder / "tools", 5, ["<end>", "<tool>", "<result>"], tied)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(save(folder / "base", 0, tied=tied), lora).save_pretrained(folder / "adapter")
    return folder


def both(recipe, out):
    """The folders that ckpt and mergekit write."""
    out.mkdir(exist_ok=True)
    (out / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    run("merge", "--recipe", out / "recipe.yaml", "-o", out / "ours", "--force")
    options = MergeOptions(quiet=True, write_model_card=False, lora_merge_cache=str(out / "cache"))
    run_merge(MergeConfiguration.model_validate(recipe), str(out / "theirs"), options)
    return out / "ours", out / "theirs"


def weights(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_what_mergekit_does(name, folder, tmp_path):
    # mergekit remembers a model by its name, so the two folders' must differ.
    places = r'("model": "|"base_model": "|"source": "|\+)'
    recipe = json.loads(re.sub(places, lambda found: f"{found[0]}{folder}/", json.dumps(RECIPES[name])))
    ours, theirs = both(recipe | {"dtype": "float32"}, tmp_path)
    model, wanted = tiny.load(ours), tiny.load(theirs)
    found, wanted = model.state_dict(), wanted.state_dict()
    our_ids, their_ids = (hf.AutoTokenizer.from_pretrained(path).get_vocab() for path in (ours, theirs))
    assert our_ids.keys() == their_ids.keys()
    # The order of a union's new tokens is free.
    rows = [their_ids[token] for token in sorted(our_ids, key=our_ids.get)]
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        assert found[key].shape == wanted[key].shape
        found[key], wanted[key] = found[key][: len(rows)], wanted[key][rows]
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=2e-7)
    assert ("lm_head.weight" in weights(ours)) != model.config.tie_word_embeddings
    assert hf.AutoTokenizer.from_pretrained(ours).chat_template == RECIPES[name].get("chat_template")
    assert tiny.output(model).isfinite().all()


def test_a_tied_model_and_an_untied_one_give_what_mergekit_does(tmp_path):
    save(tmp_path / "tied", 1, tied=True)
    save(tmp_path / "untied", 2)
    models = [{"model": str(tmp_path / name), "parameters": {"weight": 0.5}} for name in ("tied", "untied")]
    ours, theirs = both({"merge_method": "linear", "models": models, "dtype": "float32"}, tmp_path / "out")
    model = tiny.load(ours)
    assert not model.config.tie_word_embeddings
    torch.testing.assert_close(dict(model.state_dict()), weights(theirs), rtol=1e-5, atol=2e-7)


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties", "della", "della_linear"])
def test_a_random_method_has_mergekits_statistics(method, tmp_path):
    torch.manual_seed(0)
    base = torch.zeros(40_000, 8)
    # A column's place says its rank in the row.
    a, b = (torch.arange(1.0, 9) * sign + 0.1 * torch.rand_like(base) for sign in (1, -0.5))
    for name, tensor in {"base": base, "a": a, "b": b}.items():
        save_file({"w": tensor, "v": tensor.clone()}, tmp_path / f"{name}.safetensors")
    paths = [tmp_path / f"{name}.safetensors" for name in ("a", "b", "base", "out")]
    run("merge", *paths[:2], "--base", paths[2], "-o", paths[3], "--method", method, "--density", 0.4)
    found = load_file(paths[3])
    wanted = merge_tensors([base, a, b], method, base_index=0, parameters={"weight": 0.5, "density": 0.4})
    for statistic in (lambda w: (w > 0).float(), lambda w: (w == 0).float(), lambda w: w, torch.square):
        ours, theirs = statistic(found["w"]), statistic(wanted)
        assert ((ours.mean(0) - theirs.mean(0)).abs() < 6 * theirs.std(0) * (2 / len(base)) ** 0.5).all()
    # Neither two tensors nor two neighbours are dropped together.
    dropped = [(tensor == 0).float() for tensor in (found["w"], found["v"])]
    for x, y in (dropped[0][:, 3], dropped[1][:, 3]), dropped[0].T[:2], (dropped[0][1:, 0], dropped[0][:-1, 0]):
        assert torch.corrcoef(torch.stack([x, y]))[0, 1].abs() < 0.025


def test_the_random_methods_models_load(folder, tmp_path):
    for method in ("dare_linear", "dare_ties", "della", "della_linear"):
        flags = "--base", folder / "base", "--method", method, "--density", 0.5
        run("merge", folder / "a", folder / "b", "-o", tmp_path / method, *flags)
        assert tiny.output(tiny.load(tmp_path / method)).isfinite().all()


def test_a_state_dict_with_fused_experts_pairs_with_a_saved_model(tmp_path):
    model = tiny.build("mixtral")
    model.save_pretrained(tmp_path / "saved")
    torch.save({f"module.{name}": 3 * tensor for name, tensor in model.state_dict().items()}, tmp_path / "state.pt")
    run("merge", tmp_path / "state.pt", tmp_path / "saved", "-o", tmp_path / "mean")
    wanted = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(tiny.load(tmp_path / "mean").state_dict(), wanted)


def test_llama_cpp_runs_a_quantized_merge(tmp_path):
    model = CORPUS / "hf-and-gguf/llama/hf"
    run("merge", model, model, "--ratio", "0.3,0.7", "-o", tmp_path / "merged.gguf", "--quantize", "Q8_0")
    assert llama_cpp("llama-tokenize", "-m", tmp_path / "merged.gguf", "-p", "hello").stdout
    record = json.loads(run("get", tmp_path / "merged.gguf", "ckpt.origin").stdout)
    assert record["recipe"]["models"][1] == {"model": "llama/hf", "parameters": {"weight": 0.7}}


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """The base, its Instruct, and for the method that needs another fine-tune, one that is made up."""
    names = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    base, instruct = (snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]) for name in names)
    other = tmp_path_factory.mktemp("smol") / "other"
    run("merge", instruct, "--base", base, "--method", "dare_linear", "--density", 0.5, "-o", other)
    return base, instruct, str(other)


@pytest.mark.parametrize(
    "method", "linear slerp nuslerp task_arithmetic ties breadcrumbs breadcrumbs_ties model_stock passthrough".split()
)
def test_smollm2_and_its_instruct_merge_as_in_mergekit(method, smol, tmp_path_factory):
    base, instruct, other = smol
    recipe = {"merge_method": method, "dtype": "float32"}
    if method == "passthrough":
        ranges = {base: [0, 12], instruct: [10, 30]}
        recipe["slices"] = [{"sources": [{"model": model, "layer_range": ends}]} for model, ends in ranges.items()]
    elif method in ("linear", "nuslerp"):
        shares = {base: 0.3, instruct: 0.7}
        recipe["models"] = [{"model": model, "parameters": {"weight": share}} for model, share in shares.items()]
    else:
        tuned = [instruct, other] if method == "model_stock" else [instruct]
        recipe |= {"base_model": base, "models": [{"model": model} for model in tuned]}
        recipe["parameters"] = {"slerp": {"t": 0.7}, "model_stock": {}}.get(method, {"weight": 0.7, "density": 0.3})
    ours, theirs = both(recipe, tmp_path_factory.getbasetemp() / "smol-merged")
    found, wanted = weights(ours), weights(theirs)
    before, after = (load_file(f"{model}/model.safetensors") for model in (base, instruct))
    assert found.keys() == wanted.keys() - {"lm_head.weight"}
    for name, tensor in found.items():
        differs = (tensor - wanted[name]).abs() > 2e-6 * wanted[name].abs().max()
        if differs.any():
            # Of the changes that equal a threshold, each program keeps as many, but not the same ones.
            assert method == "ties" or method.startswith("breadcrumbs"), name
            old = before[name].float()
            assert len((after[name].float() - old)[differs].abs().unique()) <= (1 if method == "ties" else 2), name
            assert (tensor != old).sum() == (wanted[name] != old).sum(), name
    assert tiny.output(tiny.load(ours)).isfinite().all()
    for file in theirs.iterdir():
        file.unlink()
