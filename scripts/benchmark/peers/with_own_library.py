"""A format's own library at work: `with_own_library.py FORMAT VERB PATH [SAFETENSORS]`.

`write` saves the safetensors file's arrays at PATH, `ls` lists PATH, and `convert` writes model.safetensors.
Each library is imported only for its own format.
"""

import gzip
import json
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from safetensors.numpy import load, load_file, save, save_file

Arrays = dict[str, Any]


class Library(Protocol):
    def write(self, path: Path, arrays: Arrays) -> None: ...

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]: ...


class Onnx:
    def write(self, path: Path, arrays: Arrays) -> None:
        import onnx

        initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "model", [], [], initializers)), path)

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        import onnx

        for tensor in onnx.load(path).graph.initializer:
            yield tensor.name, onnx.numpy_helper.to_array(tensor) if with_values else list(tensor.dims)


class Keras:
    """Keras reads its weights with h5py, and cannot without a model to put them in."""

    WEIGHTS = "model.weights.h5"

    def write(self, path: Path, arrays: Arrays) -> None:
        import h5py

        weights = path.with_name(self.WEIGHTS)
        with h5py.File(weights, "w") as file:
            file.update(arrays)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", "{}")
            archive.write(weights, self.WEIGHTS)
        weights.unlink()

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        import h5py

        with zipfile.ZipFile(path) as archive, h5py.File(archive.open(self.WEIGHTS)) as file:
            for name, dataset in file.items():
                yield name, dataset[()] if with_values else dataset.shape


class TensorFlow:
    def write(self, path: Path, arrays: Arrays) -> None:
        import tensorflow as tf

        whole = [""] * len(arrays)
        tensors = list(arrays.values())
        tf.raw_ops.SaveV2(
            prefix=str(path / "model"), tensor_names=list(arrays), shape_and_slices=whole, tensors=tensors
        )

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        import tensorflow as tf

        reader = tf.train.load_checkpoint(str(path / "model"))
        for name, shape in reader.get_variable_to_shape_map().items():
            yield name, reader.get_tensor(name) if with_values else shape


class Orbax:
    def write(self, path: Path, arrays: Arrays) -> None:
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path.resolve(), arrays)

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        import orbax.checkpoint as ocp

        checkpointer = ocp.PyTreeCheckpointer()
        if with_values:
            yield from checkpointer.restore(path.resolve()).items()
        else:
            for name, array in checkpointer.metadata(path.resolve()).item_metadata.tree.items():
                yield name, array.shape


class Flax:
    def write(self, path: Path, arrays: Arrays) -> None:
        from flax import serialization

        path.write_bytes(serialization.to_bytes(arrays))

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        from flax import serialization

        for name, array in serialization.msgpack_restore(path.read_bytes()).items():
            yield name, array if with_values else array.shape


def read_safetensors(stream: Any, with_values: bool) -> Iterator[tuple[str, Any]]:
    if with_values:
        yield from load(stream.read()).items()
    else:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        yield from ((name, entry["shape"]) for name, entry in header.items())


class Zip:
    def write(self, path: Path, arrays: Arrays) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model.safetensors", save(arrays))

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        with zipfile.ZipFile(path) as archive:
            yield from read_safetensors(archive.open("model.safetensors"), with_values)


class Gzip:
    def write(self, path: Path, arrays: Arrays) -> None:
        path.write_bytes(gzip.compress(save(arrays), compresslevel=1))

    def read(self, path: Path, with_values: bool) -> Iterator[tuple[str, Any]]:
        with gzip.open(path) as stream:
            yield from read_safetensors(stream, with_values)


LIBRARIES: dict[str, Library] = {
    "ONNX": Onnx(),
    "Keras": Keras(),
    "TensorFlow": TensorFlow(),
    "Orbax": Orbax(),
    "Flax": Flax(),
    "zip": Zip(),
    "gzip": Gzip(),
}

if __name__ == "__main__":
    library, verb, path = LIBRARIES[sys.argv[1]], sys.argv[2], Path(sys.argv[3])
    if verb == "write":
        library.write(path, load_file(sys.argv[4]))
    elif verb == "convert":
        save_file(dict(library.read(path, with_values=True)), "model.safetensors")
    else:
        for name, shape in library.read(path, with_values=False):
            print(name, shape)
