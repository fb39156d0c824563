"""Writes HDF5 files that have every kind of structure, and are short enough to be fuzzed whole. Needs h5py."""

from pathlib import Path

import h5py
import numpy as np

for version in ("earliest", "latest"):
    with h5py.File(Path(__file__).with_name(f"{version}.h5"), "w", libver=version) as file:
        array = np.arange(24, dtype="f4").reshape(4, 6)
        file.create_dataset("fixed", data=array, chunks=(3, 4), compression="gzip", shuffle=True, fletcher32=True)
        file.create_dataset("growing", data=array, chunks=(1, 3), maxshape=(None, 6), compression="lzf")
        if version == "latest":
            file.create_dataset("tree", data=array, chunks=(2, 3), maxshape=(None, None))
            file.update({f"w{at}": np.int8(at) for at in range(4)})
        file.create_dataset("unwritten", (2,), ">i2", fillvalue=3)
        file.update({"group/complex": np.complex64(1), "bool": True})
        file.attrs["model_config"] = '{"class_name": "Lambda"}'
