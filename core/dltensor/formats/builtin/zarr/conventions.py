"""What xarray and OME-Zarr keep in a store's metadata, to and from our labels."""

from __future__ import annotations

import base64
import json
import math
import struct
from contextlib import suppress
from typing import Any

from dltensor.arrays.entry import Attribute
from dltensor.formats.builtin.zarr.nodes import NON_FINITE
from dltensor.model.dtype import DType

MARKER = "_FillValue"
_DOUBLE = struct.Struct("<d")
_FLOAT_CODES = {"float16": "<e", "float32": "<f"}
# The attributes of a group that OME-Zarr 0.5 moved into the attribute `ome`.
_OME_KEYS = ["multiscales", "omero", "labels", "image-label", "plate", "well", "series"]
_OME_KEYS += ["bioformats2raw.layout"]


def _number(value: Any, is_float: bool) -> Any:
    if isinstance(value, str) and is_float:
        with suppress(ValueError, struct.error):
            return (
                NON_FINITE.get(value) or _DOUBLE.unpack(base64.b64decode(value, validate=True))[0]
            )
    return value


def read_marker(value: Any, dtype: DType) -> Attribute:
    """Return the marker of missing values, from any form that a store may have it in."""
    if dtype.kind == "complex" and isinstance(value, list):
        return Attribute([_number(half, True) for half in value])
    number = _number(value, dtype.kind == "float")
    is_typed = dtype.in_numpy and holds(dtype, number)
    return Attribute(number, dtype.name if is_typed else None)


def holds(dtype: DType, number: Any) -> bool:
    """Return whether a number is in the range of a real dtype."""
    if type(number) not in (int, float):
        return False
    if dtype.kind == "float":
        with suppress(OverflowError, struct.error):
            return bool(struct.pack(_FLOAT_CODES.get(dtype.name, "<d"), number))
    least = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
    return dtype.is_integer and least <= number < least + (1 << dtype.bits) and number % 1 == 0


def marker_number(marker: Attribute, dtype: DType) -> Any:
    """Return a marker as a value of the array's kind, or None if it is not one."""
    value = marker.value
    if dtype.kind == "complex":
        halves = value if isinstance(value, list) else [value, 0]
        is_pair = len(halves) == 2 and all(type(half) in (int, float) for half in halves)
        return halves if is_pair else None
    if isinstance(value, list) and len(value) == 1:  # as HDF5 files have it
        (value,) = value
    if dtype.kind == "bool":
        return bool(value) if value in (0, 1) else None
    if not holds(dtype, value := _number(value, dtype.kind == "float")):
        return None
    if dtype.is_integer:
        return int(value)
    code = _FLOAT_CODES.get(dtype.name, "<d") if marker.dtype == dtype.name else "<d"
    return struct.unpack(code, struct.pack(code, value))[0]


def marker_attribute(number: Any, dtype: DType) -> Any:
    """Return what `marker_number` gave in xarray's form, where a float is a float64 in base64."""
    if dtype.kind not in ("float", "complex"):
        return number
    if isinstance(number, list):
        return [marker_attribute(half, dtype) for half in number]
    return base64.b64encode(_DOUBLE.pack(number)).decode()


def finite(value: Any) -> Any:
    """Return `value` with NaN and infinities as text, as Zarr spells them in a fill value."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def ome_axes(attributes: dict[str, Any]) -> dict[str, list[str]]:
    """Return the axes of each level of an OME-Zarr 0.4 image, by its path from the group."""
    with suppress(KeyError, TypeError):
        return {
            str(level["path"]): [axis["name"] for axis in image["axes"]]
            for image in attributes.get("multiscales", ())
            for level in image["datasets"]
        }
    return {}


def ome_version(attributes: dict[str, Any]) -> str | None:
    """Return the version that a group's attributes give in the layout before OME-Zarr 0.5."""
    for part in map(attributes.get, _OME_KEYS):
        first = part[0] if isinstance(part, list) and part else part
        if isinstance(first, dict) and isinstance(first.get("version"), str):
            return str(first["version"])
    return "0.4" if ome_axes(attributes) else None


def upgrade_ome(attributes: dict[str, Any]) -> None:
    """Lay a group's OME-Zarr 0.4 attributes out as 0.5, which differs in nothing else."""

    def unversioned(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: value for key, value in part.items() if key != "version"}
        return list(map(unversioned, part)) if isinstance(part, list) else part

    if keys := [key for key in attributes if key in _OME_KEYS and "ome" not in attributes]:
        moved = {key: unversioned(attributes.pop(key)) for key in keys}
        attributes["ome"] = {"version": "0.5", **moved}


def restore_ome(attributes: dict[str, Any]) -> None:
    """Parse OME's attributes where a format with no nested values has made them JSON text."""
    for key in attributes.keys() & {"ome", "multiscales", "omero"}:
        with suppress(TypeError, ValueError, RecursionError):
            if isinstance(parsed := json.loads(attributes[key]), dict | list):
                attributes[key] = parsed
