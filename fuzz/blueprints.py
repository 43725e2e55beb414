"""HDF5 files as JSON, so that an altered one is still sound to the library and reaches our code.

A blueprint has a record for each path. References and links name other paths.
"""

import json
import math

import h5py
import numpy as np

MOST_VALUES, MATLAB_HEADER_BYTES = 64, 512
_SETTINGS = ("chunks", "compression", "shuffle", "fletcher32")


def blueprint_of(path):
    with h5py.File(path) as file:
        records = {"/": {"attributes": _attributes(file)}}
        file.visititems(lambda name, item: records.update({name: _record(item)}))
    records["spare"] = {"link": list(records)[-1], "is_soft": False}
    return json.dumps(records).encode()


def _attributes(item):
    return {key: _plain(item.attrs[key], item.file) for key in item.attrs}


def _record(item):
    record = {"attributes": _attributes(item)}
    if isinstance(item, h5py.Dataset) and item.shape is not None:
        record |= _plain(item[()], item.file) | {key: getattr(item, key) for key in _SETTINGS}
        record |= {"dtype": _code(item.dtype), "shape": item.shape, "is_written": True}
    return record


def _code(dtype):
    if h5py.check_ref_dtype(dtype):
        return "reference"
    return [[name, _code(dtype[name])] for name in dtype.names] if dtype.names else dtype.str


def _plain(values, file):
    def plain(value):
        if isinstance(value, h5py.Reference):
            return file[value].name if value else None
        if isinstance(value, bytes):
            return value.decode("latin-1")
        return value if isinstance(value, str | int | float) else 1

    values = np.asarray(values)
    listed = map(plain, values.reshape(-1)[:MOST_VALUES].tolist())
    return {"dtype": _code(values.dtype), "shape": values.shape, "values": list(listed)}


def build(path, blueprint, header):
    """`header` is the user block. Raises whatever h5py makes of a record that is nonsense."""
    records = json.loads(blueprint)
    with h5py.File(path, "w", userblock_size=len(header)) as file:
        for name, record in records.items():
            if "dtype" in record:
                settings = {key: record.get(key) for key in _SETTINGS}
                settings["chunks"] = settings["chunks"] and tuple(settings["chunks"])
                file.create_dataset(name, record.get("shape"), _dtype(record), **settings)
            elif "link" not in record:
                file.require_group(name)
        for name, record in records.items():
            if "link" in record:
                target = record["link"]
                file[name] = h5py.SoftLink(target) if record.get("is_soft") else file[target]
            elif record.get("is_written") and record.get("shape") is not None:
                if not record.get("chunks") and file[name].size > MOST_VALUES**3:
                    continue  # one value would have all of it laid out
                corner = [min(dim, MOST_VALUES) for dim in record["shape"]]
                file[name][tuple(map(slice, corner))] = _values(record, corner, file)
            for key, attribute in (record.get("attributes") or {}).items():
                file[name].attrs[key] = _values(attribute, attribute["shape"], file)
    with open(path, "r+b") as file:
        file.write(header)


def _dtype(record):
    code = record["dtype"]
    if isinstance(code, list):
        return np.dtype(list(map(tuple, code)))
    if code == "reference":
        return h5py.ref_dtype
    return h5py.string_dtype() if code[1] in "OU" else np.dtype(code)


def _values(record, shape, file):
    if math.prod(shape) > MOST_VALUES**3:
        raise ValueError
    values, dtype = record["values"], _dtype(record)
    if record["dtype"] == "reference":
        values = [file[name].ref if name else h5py.Reference() for name in values]
    return np.resize(np.array(values, dtype), shape).astype(dtype)
