"""Packed and missing values, as the CF conventions mark them and as xarray decodes them.

A stored value means `value * scale_factor + add_offset`, unless it equals `_FillValue` or a
`missing_value`. `_Unsigned` says that integers are stored with the other signedness.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Attribute, Entry
from dltensor.arrays.stored import Unreadable
from dltensor.encodings.base import Encoded, Hints
from dltensor.kernels.numbers import as_numbers, is_marked
from dltensor.model.box import Box
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.errors import DamagedError
from dltensor.model.lazy import NDArray, np

PACKING = ("scale_factor", "add_offset")
MARKERS = ("_FillValue", "missing_value")
RANGES = ("valid_min", "valid_max", "valid_range")
UNSIGNED = "_Unsigned"
_FLOAT64 = DType.parse("float64")


def numbers_in(attribute: Attribute | None) -> list[float]:
    """Return the numbers of an attribute, or none if it is absent or holds anything else."""
    values = [] if attribute is None else attribute.value
    values = values if isinstance(values, list) else [values]
    return values if all(type(value) in (int, float) for value in values) else []


def _attributes(entry: Entry, metadata: Mapping[str, Attribute]) -> dict[str, Attribute]:
    """Return those that matter here. Flat metadata has them as `TENSOR@NAME`, perhaps as text."""
    found = {}
    for key in (
        (*PACKING, *MARKERS, UNSIGNED) if entry.dtype.kind in ("int", "uint", "float") else ()
    ):
        if flat := metadata.get(f"{entry.name}@{key}"):
            found[key] = flat
            with suppress(TypeError, ValueError, RecursionError):
                found[key] = Attribute(json.loads(flat.value))
        if key in entry.attributes and not entry.attributes[key].is_default:
            found[key] = entry.attributes[key]
    return found


def with_markers(entry: Entry, metadata: Mapping[str, Attribute]) -> Entry:
    """Return the entry with the values that stand for missing ones in `markers`."""
    found = _attributes(entry, metadata)
    markers = [number for key in MARKERS for number in numbers_in(found.get(key))]
    if other := _other_signedness(entry, found):  # a marker may be written in either
        bits = other.bits
        shifts = (0, -(1 << bits) if other.kind == "uint" else 1 << bits)
        markers = [marker + shift for marker in markers for shift in shifts]
    return replace(entry, markers=tuple(markers)) if markers else entry


def _other_signedness(entry: Entry, found: Mapping[str, Attribute]) -> DType | None:
    """Return the type that `_Unsigned` gives the values, if that is not the stored one."""
    word = str(found[UNSIGNED].value).lower() if UNSIGNED in found else ""
    kind = {("int", "true"): "uint", ("uint", "false"): "int"}.get((entry.dtype.kind, word))
    return DType.parse(f"{kind}{entry.dtype.bits}") if kind and entry.dtype.in_numpy else None


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for name, entry in entries.items():
        if not (found := _attributes(entry, hints.metadata)):
            continue
        entry = with_markers(entry, hints.metadata)
        is_packed = _other_signedness(entry, found) or not found.keys().isdisjoint(PACKING)
        # A marker of NaN means itself, and xarray gives one to every float.
        if is_packed or not all(map(math.isnan, entry.markers)):
            flat = tuple(f"{name}@{key}" for key in (*found, *(RANGES if is_packed else ())))
            yield Encoded(name, "cf", (name,), (_decoded(entry, found),), used_metadata=flat)


def _decoded(entry: Entry, found: Mapping[str, Attribute]) -> Entry:
    dtype = _dtype_meant(entry, found)
    is_packed = _other_signedness(entry, found) or not found.keys().isdisjoint(PACKING)
    attributes = {
        key: attribute
        for key, attribute in entry.attributes.items()
        # A range is in stored units, unless its type shows otherwise.
        if key not in found and not (is_packed and key in RANGES and is_stored(attribute, entry))
    }
    if entry.markers:
        attributes[MARKERS[0]] = Attribute(math.nan, dtype.name if dtype.in_numpy else "float32")
    result = entry.with_data(_values(entry, found, dtype))
    return replace(result, attributes=attributes, markers=(math.nan,) if entry.markers else ())


def is_stored(attribute: Attribute, entry: Entry) -> bool:
    """Return whether an attribute's numbers are in the units of the stored values."""
    return not entry.dtype.is_integer or all(type(n) is int for n in numbers_in(attribute))


def _dtype_meant(entry: Entry, found: Mapping[str, Attribute]) -> DType:
    stored = entry.dtype
    if types := {found[key].dtype for key in PACKING if key in found}:
        is_wide = stored.is_integer and stored.bits == 32 and "add_offset" in found
        is_single = types == {"float32"} and "scale_factor" in found and not is_wide
        return FLOAT32 if is_single else _FLOAT64
    if not entry.markers:
        return _other_signedness(entry, found) or stored
    return _FLOAT64 if stored.bits >= (32 if stored.is_integer else 64) else FLOAT32


def _values(entry: Entry, found: Mapping[str, Attribute], dtype: DType) -> Array:
    from dltensor.arrays.sparse import dense_array

    packing = {key: numbers_in(found[key]) for key in PACKING if key in found}
    for key in (key for key, numbers in packing.items() if len(numbers) != 1):
        detail = f"its {key} is {str(found[key].value)[:40]!r}, which is not one number"
        return Unreadable(dtype, entry.shape, DamagedError(detail))
    other = _other_signedness(entry, found)

    def unpack(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        carried, values = blocks[0].reshape(-1), out.reshape(-1)
        with np.errstate(all="ignore"):
            values[:] = carried.view(other.carrier) if other else as_numbers(carried, entry.dtype)
            for key, (number,) in packing.items():
                step = np.multiply if key == "scale_factor" else np.add
                step(values, values.dtype.type(number), out=values)
        if entry.markers:
            values[is_marked(carried, entry.dtype, entry.markers)] = math.nan

    return Map(unpack, [dense_array(entry)], dtype, entry.shape, key=repr(found), temporaries=2)
