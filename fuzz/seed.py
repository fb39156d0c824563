"""Fills each target's corpus from the files of tests/corpus."""

import hashlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent
KEYS = [
    "epoch",
    "state_dict.module.0.weight[1:3, ::-2]",
    'optimizer["param_groups"][0].betas[-1]',
    "*.{weight,bias}[..., 0]",
    r"^state_dict\.(\w+)\.\d+",
    "epoch:int=0x10",
    "optimizer.param_groups.0.lr=1e-4",
    "state_dict.module.3.bias[0:2]=[1.5, nan]",
    'new.key:json={"a": [1, null]}',
    "arch:BF16=[[1, 2], [3, 4]]",
]


def seeds(path: Path) -> Iterator[tuple[str, bytes]]:
    data = path.read_bytes()
    if data[8:9] == b"{":
        yield "safetensors", data
    elif path.name.endswith("config.json"):
        yield "json", data
    elif data[257:262] == b"ustar":
        yield "tar", data
    elif path.suffix in (".gz", ".tgz", ".zst", ".zip"):
        yield "archive", data
    elif path.name in (".zarray", "zarr.json", "_METADATA"):
        chunks = [chunk.read_bytes() for chunk in path.parent.glob("0*")]
        yield "zarr", b"\0".join([data, *chunks[:1]])
    elif path.suffix == ".msgpack" or path.name.startswith("checkpoint") and data[:1] > b"\x80":
        yield "flax", data
    elif path.suffix in (".ocdbt", ".zarr"):
        # The corpus has only compressed nodes, so seeds/ has TensorStore's in the form that the targets take.
        if path.parent.name == "seeds":
            yield path.suffix[1:], data
    elif data.startswith(b"GGUF"):
        yield "gguf", data
    elif path.suffix == ".onnx":
        yield "onnx", data
    elif path.suffix in (".h5", ".keras"):
        yield "hdf5", data
    elif path.suffix == ".index":
        # Its first block and its CRC come before the empty one that is for filters.
        block = data[: data.rfind(b"\0\0\0\0\x01\0\0\0\0\xc0") - 4]
        yield from (("tensorflow", data), ("tensorflow", block))
    elif path.suffix in (".npy", ".npz"):
        yield "npy", data
    elif data.startswith(b"\x80"):
        yield from (("pytorch", data), ("pickle", data))
    elif data.startswith(b"PK"):
        yield "pytorch", data
        try:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".pkl")]
                yield from (("pickle", archive.read(name)) for name in names)
        except zipfile.BadZipFile:
            pass


files = [path for path in (HERE.parent / "tests/corpus").rglob("*") if path.is_file()]
files += (path for suffix in ("h5", "ocdbt", "zarr") for path in HERE.glob(f"seeds/*.{suffix}"))
found = [seed for path in files for seed in seeds(path)]
for target, seed in found + [("keys", key.encode()) for key in KEYS]:
    folder = HERE / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
