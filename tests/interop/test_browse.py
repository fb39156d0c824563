"""`ckpt browse` in a real terminal: taking it over and giving it back. The screens are tested in Rust."""

import os
import select
import signal
import sys

import pytest
from support import BUILD, REPOSITORY

sys.path.append(str(REPOSITORY / "scripts/screenshots"))
from tmux import shell  # noqa: E402

RUN = REPOSITORY / "examples/tiny-llama-zero2"


@pytest.fixture
def pane(tmp_path):
    with shell(tmp_path, BUILD) as pane:
        pane.type("stty -g > before\r")
        yield pane


def start(pane, tmp_path):
    """Returns the browser's process id."""
    pane.type(f"sh -c 'echo $$ > pid; exec ckpt browse {RUN}'\r")
    pane.wait_for("ZeRO stage 2")
    pane.wait_for("q quit")
    assert modes(pane) == "1 1 0"
    return int((tmp_path / "pid").read_text())


def modes(pane):
    return pane.tmux("display-message", "-p", "#{alternate_on} #{mouse_any_flag} #{cursor_flag}").strip()


def assert_restored(pane, code):
    pane.wait_for("stty -g > before")
    # What is typed before the prompt is back goes to the browser.
    pane.wait_for("\n$\n")
    pane.type("code=$?; stty -g | cmp - before; echo ended=$code,$?\r")
    pane.wait_for(f"ended={code},0")
    assert modes(pane) == "0 0 1"


def test_keys_the_mouse_and_a_resize(pane, tmp_path):
    start(pane, tmp_path)
    pane.tmux("send-keys", *["Down"] * 5)
    pane.wait_for("layers.0.self_attn.q_proj", unless="reading")
    pane.wait_for("▀▀▀")
    pane.type("\x1b[<0;10;8M\x1b[<0;10;8m")
    pane.wait_for("layers.0.self_attn.k_proj")
    pane.tmux("resize-window", "-x", "140", "-y", "40")
    pane.wait_for("F32 [40, 16]")
    assert "q quit" in pane.wait_for("q quit").splitlines()[39]
    pane.type("q")
    assert_restored(pane, 0)


def test_ctrl_z_and_ctrl_c(pane, tmp_path):
    start(pane, tmp_path)
    pane.type("\x1a")
    assert_restored(pane, 128 + signal.SIGTSTP)
    pane.type("fg\r")
    pane.wait_for("ZeRO stage 2")
    pane.type("\x03")
    assert_restored(pane, 130)


def test_ctrl_z_stops_a_wrapper_too(pane):
    pane.type(f"bash -c 'ckpt browse {RUN}; exit 7'\r")
    pane.wait_for("ZeRO stage 2")
    pane.type("\x1a")
    assert_restored(pane, 128 + signal.SIGTSTP)
    pane.type("fg\r")
    pane.wait_for("ZeRO stage 2")
    pane.type("q")
    assert_restored(pane, 7)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal(pane, tmp_path, number):
    os.kill(start(pane, tmp_path), number)
    assert_restored(pane, 130)


def test_it_ends_when_the_terminal_hangs_up(pane, tmp_path):
    ended = os.pidfd_open(start(pane, tmp_path))
    pane.tmux("new-window", "cat", ";", "kill-window", "-t", ":0")
    assert select.select([ended], [], [], 60)[0]


def test_a_file_that_does_not_open_is_reported_in_the_shell(pane):
    pane.type("ckpt browse missing.pt\r")
    pane.wait_for("error: missing.pt")
    assert_restored(pane, 2)
