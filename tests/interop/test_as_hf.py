"""`--as hf` writes what `save_pretrained` does, and `--root language_model` a model of its own."""

import json

import pytest
import safetensors.torch
import tiny
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from support import REPOSITORY, assert_same, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", [name for name in tiny.MODELS if name != "bare vit"])
def test_a_state_dict_becomes_what_save_pretrained_writes(tmp_path, name):
    model = tiny.build(name)
    model.config.save_pretrained(tmp_path / "config")
    model.save_pretrained(tmp_path / "saved")
    torch.save({f"module._orig_mod.{key}": it for key, it in model.state_dict().items()}, tmp_path / "state.pt")

    done = run("convert", tmp_path / "state.pt", tmp_path / "out", "--as", "hf", "--config", tmp_path / "config")
    assert "warning" not in done.stderr
    assert_same(tensors(tmp_path / "out"), tensors(tmp_path / "saved"))
    loaded = tiny.load(tmp_path / "out")
    assert type(loaded) is type(model)
    torch.testing.assert_close(tiny.output(loaded), tiny.output(model))

    assert "warning" not in run("convert", tmp_path / "saved", tmp_path / "again", "--as", "hf").stderr
    assert_same(tensors(tmp_path / "again"), tensors(tmp_path / "saved"))


def test_equal_copies_of_a_tied_weight_are_stored_once_and_others_refused(tmp_path):
    model = tiny.build("tied llama")
    model.save_pretrained(tmp_path / "in")
    state = {f"model.{key}": it.clone() for key, it in model.state_dict().items()}
    config = tmp_path / "in/config.json"
    command = ["convert", tmp_path / "state.pt", tmp_path / "out", "--as", "hf", "--config", config]
    torch.save({"state_dict": state}, tmp_path / "state.pt")
    run(*command)
    assert_same(tensors(tmp_path / "out"), tensors(tmp_path / "in"))

    state["model.lm_head.weight"][-1, -1] += 1
    torch.save({"state_dict": state}, tmp_path / "state.pt")
    assert "their values differ" in run(*command, "--force", code=2).stderr


@pytest.mark.parametrize("name", ["roberta", "tied llama", "opt"])
def test_a_classifier_under_its_bases_config_is_refused(tmp_path, name):
    base = tiny.build(name)
    base.save_pretrained(tmp_path / "base")
    torch.save(hf.AutoModelForSequenceClassification.from_config(base.config).state_dict(), tmp_path / "state.pt")
    done = run("convert", tmp_path / "state.pt", tmp_path / "out", "--as", "hf", "--config", tmp_path / "base", code=2)
    assert "has no place for" in done.stderr


def test_what_only_old_saves_have_is_left_out(tmp_path):
    tiny.build("t5").save_pretrained(tmp_path / "in")
    wanted = {name: tensor.clone() for name, tensor in tensors(tmp_path / "in").items()}
    old = {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": torch.ones(32, 2)}
    safetensors.torch.save_file(wanted | old, tmp_path / "in/model.safetensors")
    assert "warning" not in run("convert", tmp_path / "in", tmp_path / "out", "--as", "hf").stderr
    assert_same(tensors(tmp_path / "out"), wanted)


@pytest.mark.parametrize("name", ["llava", "llava of others", "gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize("flags", [[], ["--as", "hf"]], ids=["as it is", "as hf"])
def test_the_language_model_is_a_model_by_itself(tmp_path, name, flags):
    whole = tiny.build(name)
    whole.save_pretrained(tmp_path / "whole")
    (tmp_path / "whole/chat_template.json").write_text('{"chat_template": "hi"}')
    done = run("convert", tmp_path / "whole", tmp_path / "out", "--root", "language_model", *flags)
    assert "warning" not in done.stderr
    assert (tmp_path / "out/chat_template.jinja").read_text() == "hi"
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"][0].endswith("ForCausalLM") and "vision_config" not in config
    torch.testing.assert_close(tiny.output(tiny.load(tmp_path / "out")), tiny.output(whole))


def test_torch_reads_the_export_of_what_its_own_writer_sharded(tmp_path):
    run("convert", REPOSITORY / "crates/ckpt-cli/tests/cli/convert/inputs/hf-writer", tmp_path)
    wanted = tensors(tmp_path)
    state = {name: torch.zeros_like(tensor) for name, tensor in wanted.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), no_dist=True)
    assert_same(state, wanted)
