"""A wait for the Hub's rate limit is told of, where stderr is not the place for it."""

import http.server
import os
import select
import subprocess
import sys
import termios
import threading

import pytest


class Limited(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(429)
        self.send_header("RateLimit", '"api";r=0;t=300')
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def shown_by(tmp_path):
    """Runs Python in a terminal, against a Hub that is at its limit, until it shows some words."""

    def run(words, *args):
        screen, terminal = os.openpty()
        termios.tcsetwinsize(terminal, (24, 120))
        settings = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        settings |= {"HOME": str(tmp_path), "TERM": "xterm", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        child = subprocess.Popen([sys.executable, *args], env=settings, start_new_session=True, **streams)
        shown = b""
        while words.encode() not in shown and select.select([screen], [], [], 30)[0]:
            shown += os.read(screen, 4096)
        child.kill()
        child.wait()
        os.close(screen)
        os.close(terminal)
        return shown.decode(errors="replace")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Limited) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_the_package_logs_it(shown_by):
    shown = shown_by("try again", "-c", "import ckpt, logging; logging.basicConfig(); ckpt.open('hf://org/model')")
    assert shown.startswith("WARNING:ckpt:") and "429 Too Many Requests; waiting 301 s" in shown


def test_the_browser_shows_it_in_its_last_row(shown_by):
    shown = shown_by("301", "-m", "ckpt", "browse", "hf://org/model")
    assert "waiting" in shown and "301" in shown and "warning:" not in shown
