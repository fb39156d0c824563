"""Python's own unpickler with every unknown call only recorded, so that any file can be compared."""

import collections
import copy
import hashlib
import io
import pickle
import zipfile

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
REAL = {"collections.OrderedDict", "_codecs.encode", "copyreg._reconstructor", "copy_reg._reconstructor"}


class Recorded:
    def __new__(cls, *args, **keywords):
        self = super().__new__(cls)
        self.args, self.items, self.appended, self.state = (args, keywords), {}, [], None
        return self

    def __init__(self, *args, **keywords):
        pass

    def __setstate__(self, state):
        self.state = state

    def __setitem__(self, key, value):
        self.items[key] = value

    def append(self, value):
        self.appended.append(value)

    def extend(self, values):
        self.appended.extend(values)


class Unpickler(pickle.Unpickler):
    def __init__(self, file, storages):
        super().__init__(file, encoding="bytes")
        self.storages = storages

    def find_class(self, module, name):
        if f"{module}.{name}" in REAL or name == "object":
            return super().find_class(module, name)
        if name == "getattr":
            return lambda outer, inner: self.find_class(outer.__name__, inner)
        return type(f"{module}.{name}", (Recorded,), {})

    def persistent_load(self, saved):
        if saved[0] not in ("storage", b"storage"):
            return saved[1]
        storage = self.storages.setdefault(saved[2], {})
        storage["id"] = saved[1:5]
        return storage


def read(archive, name):
    record = copy.copy(archive.getinfo(name))
    if record.CRC == 0:  # torch writes zeros when its CRCs are switched off
        del record.CRC
    return archive.read(record)


def is_legacy(path):
    return Unpickler(io.BytesIO(path.read_bytes()), {}).load() == LEGACY_MAGIC


def load(path):
    """The object in a file, with the hashes of its storages and of its other records."""
    storages, file = {}, io.BytesIO(path.read_bytes())
    if not file.getvalue().startswith(b"PK"):
        pickles = [Unpickler(file, storages).load() for _ in range(5 if is_legacy(path) else 1)]
        return pickles, hashlib.sha256(file.read()).hexdigest()
    with zipfile.ZipFile(file) as archive:
        records = {name.split("/", 1)[1]: read(archive, name) for name in archive.namelist()}
    root = Unpickler(io.BytesIO(records.pop("data.pkl")), storages).load()
    records.pop("constants.pkl", None)
    return root, {name: hashlib.sha256(data).hexdigest() for name, data in records.items()}


def flatten(value, seen=None):
    """A list of plain items that tells types, order and sharing apart."""
    seen = {} if seen is None else seen
    if isinstance(value, type):
        return [value.__name__]
    if not isinstance(value, (dict, list, tuple, set, frozenset, Recorded)):
        return [repr(value)]
    if not isinstance(value, (tuple, frozenset)):
        if id(value) in seen:
            return [f"the same as {seen[id(value)][0]}"]
        seen[id(value)] = (len(seen), value)
    if isinstance(value, Recorded):
        parts = [value.args[0], *value.args[1].items(), *value.items.items(), tuple(value.appended), value.state]
    elif isinstance(value, dict):
        parts = [*value.items(), *(vars(value).items() if isinstance(value, collections.OrderedDict) else [])]
    else:
        parts = sorted(value, key=repr) if isinstance(value, (set, frozenset)) else value
    return [type(value).__name__, *(item for part in parts for item in flatten(part, seen)), "end"]
