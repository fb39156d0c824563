"""A listing of ONNX, HDF5 or TensorFlow fetches metadata, and leaves the tensors on the server."""

import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import h5py
import numpy as np
import onnx
import pytest
from support import CORPUS, hashes, run_json

ARRAYS = {f"w{at}": np.full((1024, 1024), at, np.float32) for at in range(4)}


@pytest.fixture
def site(tmp_path):
    """The URL of `tmp_path`, and the length of each reply."""
    sent = []

    class Ranges(BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path.lstrip("/")
            if not path.is_file():
                return self.send_error(404)
            whole = path.read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = whole[first : last + 1]
            sent.append(len(part))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(whole)}")
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            self.wfile.write(part)

    with ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()


def test_a_listing_fetches_a_small_part(tmp_path, site):
    url, sent = site
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "main", [], [], initializers))
    onnx.save(model, tmp_path / "inline.onnx")
    onnx.save(model, tmp_path / "external.onnx", save_as_external_data=True, location="data")
    with h5py.File(tmp_path / "plain.h5", "w") as plain, h5py.File(tmp_path / "chunked.h5", "w") as chunked:
        for name, array in ARRAYS.items():
            plain[name] = array
            chunked.create_dataset(name, data=array, chunks=(256, 1024))
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(tmp_path / "plain.h5", "model.weights.h5")
    for name in ("inline.onnx", "external.onnx", "plain.h5", "chunked.h5", "model.keras"):
        sent.clear()
        assert [row["name"] for row in run_json("ls", f"{url}/{name}")["tensors"]] == list(ARRAYS)
        assert sum(sent) < 512 << 10, (name, sent)


@pytest.mark.parametrize(
    ("case", "path"),
    [("tensorflow/tf2-size-sharded", "model/ckpt"), ("keras/weights-sharded", "model/model.weights.json")],
)
def test_the_files_beside_a_url_are_found(tmp_path, site, case, path):
    shutil.copytree(CORPUS / case, tmp_path, dirs_exist_ok=True)
    assert hashes(f"{site[0]}/{path}") == hashes(tmp_path / path)
