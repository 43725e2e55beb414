"""What labels ask of a cast: coordinates keep their dtype, and missing values stay missing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from dltensor.arrays.base import Scratch
from dltensor.arrays.derived import Checked
from dltensor.arrays.entry import Attribute, Entry
from dltensor.encodings.cf import MARKERS, RANGES, UNSIGNED, is_stored, numbers_in
from dltensor.formats.base import Contents
from dltensor.kernels.cast import Caster
from dltensor.kernels.numbers import as_numbers, is_marked, range_of, round_to_float
from dltensor.model.box import Box
from dltensor.model.dtype import DType
from dltensor.model.errors import CastOverflowError, UnsupportedError
from dltensor.model.lazy import NDArray, np

NAMING_COORDINATES = ("coordinates", "bounds", "climatology")
_ADVICE = "choose a wider dtype, or add --decode, which makes missing values NaN"


def coordinates_in(source: Contents) -> set[str]:
    """Return the names of coordinates and of their bounds, as the CF conventions mark them."""
    found = set()
    owners: list[tuple[str, Mapping[str, Attribute]]]
    owners = [(f"{path}/", attributes) for path, attributes in source.groups.items()]
    for name, entry in source.entries.items():
        if entry.dims == (name.rpartition("/")[2],):
            found.add(name)
        if entry.attributes:
            owners.append((name, entry.attributes))
    for owner, attributes in owners:
        texts = (attributes[key].value for key in NAMING_COORDINATES if key in attributes)
        for word in (word for text in texts if isinstance(text, str) for word in text.split()):
            groups = owner.strip("/").split("/")[: None if owner.endswith("/") else -1]
            nearest_first = ("/".join([*groups[:n], word]) for n in range(len(groups), -1, -1))
            found.add(next((n for n in nearest_first if n in source.entries), word.lstrip("/")))
    return found


def ready_for_cast(
    entry: Entry, caster: Caster, heeds_encodings: bool
) -> tuple[Entry, Mapping[str, Attribute]]:
    """Return what to cast, and the attributes of the result, with markers and ranges cast too.

    Raise if a marker would not survive. Reading raises if a value would become a marker.
    """
    source, target, attributes = entry.dtype, caster.target, dict(entry.attributes)
    if not {source.kind, target.kind} <= {"int", "uint", "float"}:
        return entry, attributes
    word = str(attributes[UNSIGNED].value).lower() if UNSIGNED in attributes else ""
    if heeds_encodings and word == {"int": "true", "uint": "false"}.get(source.kind):
        raise UnsupportedError(f"a cast would lose what its {UNSIGNED} says; add --decode")
    typed = target.name if target.in_numpy else "float32" if target.kind == "float" else "int8"
    for key in attributes.keys() & {*MARKERS, *RANGES}:
        if not (numbers := numbers_in(attributes[key])):
            continue
        if key in RANGES and not is_stored(attributes[key], entry):
            continue
        low, high = range_of(target)[:2] if key in RANGES else (-math.inf, math.inf)
        # A NaN passes through max and min, since it stands first.
        cast = [_cast(min(max(number, low), high), source, target) for number in numbers]
        if None not in cast:
            is_list = isinstance(attributes[key].value, list)
            attributes[key] = Attribute(cast if is_list else cast[0], typed)
        elif all(map(math.isnan, numbers)):  # integers have no NaN to mark
            del attributes[key]
    return _guarded(entry, caster), attributes


def _cast(number: float, source: DType, target: DType) -> float | None:
    """Return a marker as the cast leaves the values that equal it, or None if it does not fit."""
    with np.errstate(all="ignore"):
        for dtype in (source, target):
            low, high = range_of(dtype)[:2]
            if dtype.kind == "float":
                carried = round_to_float(np.array([number], np.float64), dtype)
                rounded = float(as_numbers(carried, dtype)[0])
                if math.isfinite(number) != math.isfinite(rounded):
                    return None
                number = rounded
            elif dtype is target:
                return int(number) if low <= number <= high and number == int(number) else None
    return number


def _guarded(entry: Entry, caster: Caster) -> Entry:
    source, target = entry.dtype, caster.target
    markers = {m: _cast(m, source, target) for m in entry.markers if not math.isnan(m)}
    for old in (old for old, new in markers.items() if new is None):
        raise CastOverflowError(
            f"its marker of missing values, {old}, does not fit {target}; {_ADVICE}"
        )
    new_markers = tuple(new for new in markers.values() if new is not None)

    def check(_: Box, values: NDArray, scratch: Scratch) -> None:
        with scratch.array((values.size,), target) as cast:
            caster(values, cast)
            carried = values.reshape(-1)[is_marked(cast, target, new_markers)]
        if len(strays := carried[~is_marked(carried, source, entry.markers)]):
            raise CastOverflowError(
                f"{as_numbers(strays, source)[0]} would become the marker of missing values "
                f"in {target}; {_ADVICE}"
            )

    return replace(entry, data=Checked(entry.data, check)) if markers else entry
