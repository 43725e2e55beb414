"""Zarr's types for strings and records, as zarr-python and zarr-extensions name them.

Those of a fixed size are laid out as in numpy. Text of any length has the codec `vlen-utf8`: a
count, then the length and the bytes of each string. Both numbers are little-endian uint32.
"""

from __future__ import annotations

import base64
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from dltensor.arrays.entry import Items
from dltensor.arrays.fixed_width import MOST_ITEM_BYTES, bytes_dtype
from dltensor.formats.builtin.zarr.nodes import dtype_of, field, invalid, named
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, DltError, TruncatedError, UnsupportedError
from dltensor.model.lazy import NDArray, np

TEXT, VLEN = DType("string", "opaque", 64, None, "O"), "vlen-utf8"
# For each fixed string type: numpy's letter, and the bytes in a character.
_FIXED = {"fixed_length_utf32": ("U", 4), "null_terminated_bytes": ("S", 1)}
_COUNT = struct.Struct("<I")


class ItemType(NamedTuple):
    """`stored` is a numpy dtype or its code, and `carried` is what chunks are decoded as."""

    stored: Any
    carried: DType


def item_type(document: dict[str, Any], version: int) -> ItemType | None:
    """Return the type of an array of strings or records, or None if it cannot be read."""
    spec = document.get("dtype" if version == 2 else "data_type")
    if spec == "string" or (spec == "|O" and document.get("filters") == [{"id": VLEN}]):
        return ItemType("O", TEXT)
    try:
        stored = _version_2(spec) if version == 2 else _version_3(spec)
        if isinstance(stored, str) and (code := re.fullmatch(r"[<>|]([SU])(\d{1,9})", stored)):
            nbytes = int(code[2]) * (4 if code[1] == "U" else 1)
        elif (stored := np.dtype(stored)).names and not stored.hasobject:
            nbytes = stored.itemsize
        else:
            return None
    except (DltError, TypeError, ValueError, OverflowError, SyntaxError):
        return None
    return ItemType(stored, bytes_dtype(nbytes)) if 0 < nbytes <= MOST_ITEM_BYTES else None


def _version_2(spec: Any) -> Any:
    if not isinstance(spec, list):
        return spec
    return [(name, _version_2(kind), *map(tuple, shape)) for name, kind, *shape in spec]


def _version_3(spec: Any) -> Any:
    name, settings = named(spec, "the data type")
    if name in _FIXED:
        letter, width = _FIXED[name]
        return f"<{letter}{field(settings, 'length_bytes', int) // width}"
    if name in ("structured", "struct"):
        fields = field(settings, "fields", list)
        pairs = ((f.get("name"), f.get("data_type")) if isinstance(f, dict) else f for f in fields)
        return [(key, _version_3(kind)) for key, kind in pairs]
    if not isinstance(dtype := dtype_of(spec), DType) or not dtype.in_numpy:
        raise invalid("a field's type", spec)
    return dtype.name


def unfit_field(records: Items) -> str | None:
    """Return the name of a field that Zarr has no type for, such as one that is an array."""

    def fits(dtype: Any) -> bool:
        if dtype.names:
            return all(fits(dtype[name]) for name in dtype.names)
        return dtype.kind in "OSU" or isinstance(dtype_of(dtype.str), DType)

    names = records.dtype.names if records.what == "records" else ()
    return next((name for name in names if not fits(records.dtype[name])), None)


def data_type(layout: Any) -> Any:
    """Return the version 3 type of a numpy dtype that has no unfit field."""
    if layout.names:
        fields = [[name, data_type(layout[name])] for name in layout.names]
        return {"name": "structured", "configuration": {"fields": fields}}
    for name, (letter, _) in _FIXED.items():
        if layout.kind == letter:
            return {"name": name, "configuration": {"length_bytes": layout.itemsize}}
    return layout.name


def empty_fill_value(layout: Any) -> str:
    return base64.b64encode(bytes(layout.itemsize)).decode() if layout.names else ""


def fill_value(value: Any, kind: ItemType) -> NDArray:
    """Return a fill value as a 0-d array of the carrier."""
    fill = np.zeros((), kind.stored)
    try:
        if fill.dtype.kind in "OU":  # zarr-python 2 records 0 where none was given
            fill[...] = value or ""
        elif isinstance(value, dict):
            fill[...] = _record(value, fill.dtype)
        elif value:
            raw = base64.b64decode(value, validate=True).ljust(fill.itemsize, b"\0")
            fill = np.frombuffer(raw, fill.dtype).reshape(())
    except (KeyError, OverflowError, TypeError, ValueError):
        raise invalid("the fill value", value) from None
    return fill.view(kind.carried.carrier)


def _record(value: Any, dtype: Any) -> Any:
    if dtype.names:
        return tuple(_record(value[name], dtype[name]) for name in dtype.names)
    return base64.b64decode(value) if dtype.kind == "S" else value


def decode_text(data: memoryview, out: NDArray) -> None:
    """Fill `out` with the strings of a whole chunk."""

    def strings() -> Iterator[str]:
        end = _COUNT.size
        for _ in range(out.size):
            start = end + _COUNT.size
            if (end := start + _COUNT.unpack_from(data, end)[0]) > len(data):
                raise struct.error
            yield str(data[start:end], "utf-8")

    try:
        if (count := _COUNT.unpack_from(data)[0]) != out.size:
            raise DamagedError(f"damaged: it has {count:,} strings, and needs {out.size:,}")
        out.reshape(-1)[:] = list(strings())
    except struct.error:
        raise TruncatedError("truncated: it ends before its last string") from None
    except UnicodeDecodeError as error:
        raise DamagedError(f"damaged: a string is not UTF-8 ({error.reason})") from None


def encode_text(chunk: NDArray) -> NDArray:
    """Return the bytes of a chunk of strings."""
    data = bytearray(_COUNT.pack(chunk.size))
    for text in chunk.flat:
        try:
            raw = text.encode()
        except (AttributeError, UnicodeEncodeError):
            raise UnsupportedError(
                f"Zarr's strings are UTF-8, and cannot hold {text!a:.40}; leave it out with -x"
            ) from None
        data += _COUNT.pack(len(raw)) + raw
    return np.frombuffer(data, np.uint8)
