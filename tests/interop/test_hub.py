"""The Hub itself, and the cache as huggingface_hub writes it."""

import re

import huggingface_hub
import pytest
import safetensors
from support import hashes, run, run_json

REPO = "openai-community/gpt2"
URL = f"hf://{REPO}"


@pytest.fixture(autouse=True)
def anonymous(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")


@pytest.fixture(scope="module")
def local():
    return huggingface_hub.hf_hub_download(REPO, "model.safetensors", token=False)


def test_gpt2_is_read_where_it_is(local, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = run("info", URL, "-v")
    assert "GPT2LMHeadModel" in done.stdout and re.search(r"[\d.]+ kB received", done.stderr)
    assert run("ls", f"https://huggingface.co/{REPO}/blob/main/model.safetensors").stdout == run("ls", local).stdout
    with safetensors.safe_open(local, "pt") as file:
        wanted = file.get_slice("wte.weight")[50000:50002, :4].flatten().tolist()
    found = run_json("get", URL, "wte.weight[50000:50002, :4]")
    assert found[0] + found[1] == pytest.approx(wanted, rel=1e-6)
    assert hashes(URL, "h.11") == hashes(local, "h.11")


def test_what_huggingface_hub_has_downloaded_is_not_fetched_again(local, monkeypatch):
    online = run("diff", f"{URL}/model.safetensors", local, "-v")
    assert "MB received" not in online.stderr
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "network: 0 requests" in run("ls", URL, "-v").stderr
