"""Which certificates are trusted, against a server on loopback with one that OpenSSL makes."""

import http.server
import os
import ssl
import subprocess
import threading

import pytest
from support import CORPUS, hashes, run

MODEL = CORPUS / "safetensors/metadata/model.safetensors"
IN_A_BUCKET = "s3://bucket/model.safetensors"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the model, which is shorter than any first range, at every path."""

    def do_GET(self):
        body = MODEL.read_bytes()
        self.send_response(206)
        self.send_header("Content-Range", f"bytes 0-{len(body) - 1}/{len(body)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def certificate(tmp_path):
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-days", "1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    command += ["-keyout", tmp_path / "key.pem", "-out", tmp_path / "certificate.pem"]
    subprocess.run(command, check=True, capture_output=True)
    return tmp_path / "certificate.pem"


@pytest.fixture
def url(certificate, monkeypatch, tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, tmp_path / "key.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"https://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_") or name.upper().endswith("_PROXY")]:
            monkeypatch.delenv(name)
        settings = {"AWS_ENDPOINT_URL": root, "AWS_METADATA_ENDPOINT": root, "HOME": str(tmp_path)}
        for name, value in (settings | {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}).items():
            monkeypatch.setenv(name, value)
        yield f"{root}/model.safetensors"
        server.shutdown()


def test_a_certificate_is_trusted_only_if_the_system_says_so(url, certificate, monkeypatch):
    assert "SSL_CERT_FILE" in run("ls", url, code=2).stderr
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert hashes(url) == hashes(IN_A_BUCKET) == hashes(MODEL)


def test_the_aws_bundle_is_for_s3_alone(url, certificate, monkeypatch):
    assert "certificate" in run("ls", IN_A_BUCKET, code=2).stderr
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    assert hashes(IN_A_BUCKET) == hashes(MODEL)
    assert "SSL_CERT_FILE" in run("ls", url, code=2).stderr


def test_a_profile_names_a_bundle_unless_the_environment_does(url, certificate, monkeypatch, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[default]\nca_bundle = {certificate}\n")
    assert hashes(IN_A_BUCKET) == hashes(MODEL)
    for unusable in "absent.pem", "key.pem":
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / unusable))
        assert "cannot use the certificates" in run("ls", IN_A_BUCKET, code=2).stderr
