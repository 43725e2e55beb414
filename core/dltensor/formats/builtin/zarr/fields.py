"""Fields of Zarr's JSON, which may hold anything: dtypes, fill values and shapes."""

from __future__ import annotations

import json
import math
import re
from typing import Any, TypeVar

from dltensor.model.dtype import COMPLEX_HALVES, DTYPES, NUMERIC, DType
from dltensor.model.errors import DamagedError
from dltensor.model.info import Shape, checked_shape
from dltensor.model.lazy import NDArray, np

Kind = TypeVar("Kind")

# The attribute in which our writer says what the format cannot.
OURS = "dltensor"
# Where xarray keeps the names of the axes in version 2, which has no field for them.
AXIS_NAMES = "_ARRAY_DIMENSIONS"

_ZARR_NAMES = {"complex32": "complex_float16", "bcomplex32": "complex_bfloat16"}
_BY_NAME = {dtype.name: dtype for dtype in NUMERIC}
_BY_NAME |= {theirs: DTYPES[ours] for ours, theirs in _ZARR_NAMES.items()}
_BY_NAME |= {"complex_float32": DTYPES["complex64"], "complex_float64": DTYPES["complex128"]}
_NUMPY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_NOT_NUMBERS = {
    r".[US]\d*|.*(string|utf32|terminated).*": "strings",
    r".O\d*": "Python objects or strings",
    r".[mM]8.*|numpy\.(datetime|timedelta)64": "dates or durations",
    r".V\d*|r\d+|.*bytes": "raw bytes of no stated type",
    r"struct.*": "records",
    r".(f16|c32)": "long doubles, whose layout depends on the machine",
}
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def invalid(what: str, value: object) -> DamagedError:
    return DamagedError(f"damaged: {what} cannot be {json.dumps(value)[:80]}")


def field(document: dict[str, Any], key: str, kind: type[Kind], absent: Kind | None = None) -> Kind:
    """`absent` stands in for a field that is missing or null."""
    value = document.get(key)
    found = absent if value is None else value
    if not isinstance(found, kind):
        raise invalid(key, value)
    return found


def named(value: object, what: str) -> tuple[str, dict[str, Any]]:
    """Version 3's way of giving a name and its configuration."""
    if isinstance(value, str):
        return value, {}
    if not isinstance(value, dict):
        raise invalid(what, value)
    return field(value, "name", str), field(value, "configuration", dict, {})


def chunk_shape(document: dict[str, Any], key: str, shape: Shape) -> Shape:
    """Only an empty array may have a side of 0."""
    chunk = checked_shape(field(document, key, list))
    if len(chunk) != len(shape) or (0 in chunk and 0 not in shape):
        raise invalid(f"for the shape {list(shape)}, {key}", chunk)
    return tuple(side or 1 for side in chunk)


def zarr_name(dtype: DType) -> str:
    return _ZARR_NAMES.get(dtype.name, dtype.name)


def dtype_of(spec: object) -> DType | str:
    """A type by its name or numpy's code, or words for what it is instead of a number."""
    if isinstance(spec, list):
        return "records"
    name, _ = named(spec, "the data type")
    if code := re.fullmatch(r"[<>|]?([iufc])(\d\d?)", name):
        found = _BY_NAME.get(f"{_NUMPY_KINDS[code[1]]}{int(code[2]) * 8}")
    else:
        found = _BY_NAME.get("bool" if name[1:] == "b1" else name)
    words = (words for pattern, words in _NOT_NUMBERS.items() if re.fullmatch(pattern, name))
    return found or next(words, f'values of the unknown type "{name[:80]}"')


def fill_value(value: Any, dtype: DType) -> NDArray:
    """As a 0-d array of the carrier. Null, which version 2 allows, is zero to every reader."""
    try:
        return np.frombuffer(_fill_bytes(value, dtype), dtype.carrier).reshape(())
    except (KeyError, OverflowError, TypeError, ValueError):
        raise invalid(f"for {dtype}, the fill value", value) from None


def _fill_bytes(value: Any, dtype: DType) -> bytes:
    if value is None:
        return bytes(dtype.itemsize)
    if half := COMPLEX_HALVES.get(dtype):
        real, imag = value if isinstance(value, list) else (value, 0)
        return _fill_bytes(real, half) + _fill_bytes(imag, half)
    if dtype.kind != "float":
        if (number := int(value)) != value and str(number) != value:
            raise ValueError
        bits = 1 if dtype.kind == "bool" else dtype.bits
        least = -(1 << bits - 1) if dtype.kind == "int" else 0
        if not least <= number < least + (1 << bits):
            raise OverflowError
        return (number % (1 << bits)).to_bytes(dtype.itemsize, "little")
    if isinstance(value, str) and value.startswith("0x"):
        return int(value, 16).to_bytes(dtype.itemsize, "little")
    real = _NON_FINITE[value] if isinstance(value, str) else float(value)
    with np.errstate(all="ignore"):
        return np.array(real).astype(dtype.to_numpy()).tobytes()
