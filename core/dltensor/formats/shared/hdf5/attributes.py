"""HDF5 attributes to metadata values and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from dltensor.formats.base import as_text, is_unicode
from dltensor.formats.shared.hdf5.library import LIBRARY_ERRORS

# Dimension scales point at other objects by address, which means nothing in another file.
_BOOKKEEPING = {"DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Coordinates", "_Netcdf4Dimid"}
_BOOKKEEPING |= {"_NCProperties", "_nc3_strict"}
# An object's attributes are numbered in 16 bits; this leaves room for our own. Tests shrink it.
MOST_ON_AN_OBJECT = 65_000
_MOST_AXES = 32


class Attribute(NamedTuple):
    """`value` is as JSON holds it, and `dtype` is its numeric type, if any."""

    value: Any
    dtype: str | None = None


def text(raw: str | bytes) -> str:
    """Old writers used whatever code page they ran in; Latin-1 at least keeps every byte."""
    data = raw.encode(errors="surrogateescape") if isinstance(raw, str) else raw
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def read_attributes(object_id: Any) -> Iterator[tuple[str, Attribute | None]]:
    """Each attribute, or None for one that metadata cannot hold, such as a record."""
    if not h5py.h5a.get_num_attrs(object_id):
        return
    attributes = h5py.AttributeManager(h5py.HLObject(object_id))
    names = list(attributes)
    unwanted = _BOOKKEEPING | {"CLASS", "NAME"} if _is_scale(attributes, names) else _BOOKKEEPING
    for name in names:
        if name not in unwanted:
            try:
                yield text(name), _plain(attributes[name])
            except LIBRARY_ERRORS:
                yield text(name), None


def _is_scale(attributes: Any, names: list[str]) -> bool:
    return "CLASS" in names and _plain(attributes["CLASS"]) == Attribute("DIMENSION_SCALE")


def is_bare_dimension(object_id: Any) -> bool:
    """NetCDF gives a dimension that has no variable a dataset all the same, with no values."""
    if not h5py.h5a.exists(object_id, b"NAME"):
        return False
    name = _plain(h5py.HLObject(object_id).attrs["NAME"])
    return str(name and name.value).startswith("This is a netCDF dimension but not")


def _plain(value: Any) -> Attribute | None:
    if isinstance(value, h5py.Empty):
        return Attribute(None)
    if isinstance(value, str | bytes):
        return Attribute(text(value))
    array = np.asarray(value)
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return Attribute(array.tolist(), array.dtype.name)
    items = array.reshape(-1).tolist()
    if array.dtype.kind in "SO" and all(isinstance(item, str | bytes) for item in items):
        return Attribute(np.array([text(i) for i in items], object).reshape(array.shape).tolist())
    return None


def can_hold(name: str, value: Any) -> bool:
    strings = [name, *(value if isinstance(value, list) else [value])]
    texts = [item for item in strings if isinstance(item, str)]
    fits = 0 < len(name) < 16_000 and not any("\0" in item for item in texts)
    return fits and is_unicode(name + as_text(value))


def to_attribute(value: Any, dtype: str | None) -> Any:
    """Numbers, strings and regular lists of either keep their type; the rest becomes JSON text."""
    if value is None:
        return h5py.Empty("float32")
    if isinstance(value, str):
        return value
    if dtype:
        return np.array(value, dtype)
    cells = np.array(value, object)
    if cells.ndim > _MOST_AXES:
        return as_text(value)
    kinds = {type(cell) for cell in cells.reshape(-1)}
    if kinds == {str} and cells.ndim == 1:
        return cells.astype(h5py.string_dtype())
    if len(kinds) == 1 and kinds <= {bool, int, float}:
        numbers = np.array(value)
        if numbers.dtype.kind in ("f" if kinds == {float} else "biu"):
            return numbers
    return as_text(value)
