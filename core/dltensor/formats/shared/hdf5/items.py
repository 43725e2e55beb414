"""Datasets of strings and records, which the library reads and writes for us."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np
from h5py import h5r, h5s, h5t

from dltensor.arrays.entry import Carried, Items, Opaque
from dltensor.arrays.fixed_width import MOST_ITEM_BYTES
from dltensor.formats.shared.hdf5 import library
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, slabs
from dltensor.model.errors import UnsupportedError
from dltensor.model.lazy import NDArray

_STEP_BYTES, _TEXT_BYTES = 4 << 20, 256
# What was never written costs nothing in a file, and takes memory and time to read.
_UNWRITTEN = limits.Limit(
    "the size in bytes of strings or records that were never written", 1 << 28
)


def _mapped(dtype: Any, leaf: Any) -> Any:
    """Return a dtype with `leaf` applied to itself, or to each of its fields at any depth."""
    if dtype.subdtype:
        return np.dtype((_mapped(dtype.base, leaf), dtype.shape))
    if dtype.names:
        return np.dtype([(name, _mapped(dtype[name], leaf)) for name in dtype.names])
    return leaf(dtype)


def _plain(dtype: Any) -> Any:
    if dtype.kind not in "biufcS" and not h5py.check_string_dtype(dtype):
        raise TypeError(dtype)
    return np.dtype(dtype.str).newbyteorder("=")


def _decode_text(values: NDArray) -> None:
    for name in values.dtype.names or ():
        _decode_text(values[name])
    if values.dtype.kind == "O":
        values[...] = np.frompyfunc(_text, 1, 1)(values)


def _text(raw: bytes) -> str:
    return raw.decode() if raw.isascii() else library.text(raw)


def with_items(found: Opaque, dataset: Any, file: library.File) -> Opaque:
    """Give strings and records their values. Any with an unusual field are only listed."""
    if found.kind not in ("strings", "records") or found.shape is None:
        return found
    try:
        dtype = _mapped(dataset.dtype, _plain)
    except (TypeError, ValueError):
        return found
    reference, total = (
        h5r.create(dataset, b".", h5r.OBJECT),
        int(np.prod(found.shape, dtype=object)),
    )

    def read(box: Box) -> NDArray:
        out = np.empty(box_shape(box), dtype)
        with file.dataset(reference) as opened:
            _UNWRITTEN.check(total * dtype.itemsize - 1024 * opened.get_storage_size())
            index: Any = (*box, ...)
            out[...] = h5py.Dataset(opened)[index]
        _decode_text(out)
        return out

    what: Carried = "strings" if found.kind == "strings" else "records"
    is_small = dtype.itemsize <= MOST_ITEM_BYTES
    return found._replace(items=Items(what, dtype, read)) if is_small else found


def stored_dtype(items: Items) -> Any:
    """Return the dtype for h5py. Text is UTF-8 of any length, since HDF5 has no UTF-32."""
    return _mapped(items.dtype, lambda leaf: h5py.string_dtype() if leaf.kind in "OU" else leaf)


def h5type_of(items: Items) -> Any:
    # NetCDF's char is exactly this type, and would be emptied in a conversion from numpy's.
    is_char = items.dtype == "S1"
    return h5t.C_S1.copy() if is_char else h5t.py_create(stored_dtype(items), logical=True)


def write_items(dataset: Any, items: Items) -> None:
    dtype = stored_dtype(items)
    in_memory = dataset.get_type() if items.dtype == "S1" else None
    for box in slabs(
        dataset.shape, _STEP_BYTES // (dtype.itemsize + _TEXT_BYTES * dtype.hasobject)
    ):
        values, space = np.empty(box_shape(box), dtype), dataset.get_space()
        values[...] = items.read(box)
        if box:
            space.select_hyperslab(tuple(axis.start for axis in box), values.shape)
        try:
            dataset.write(h5s.create_simple((values.size,)), space, values, in_memory)
        except ValueError as error:
            detail = f"HDF5 cannot hold one of its strings ({error}); leave it out with -x"
            raise UnsupportedError(detail) from None
