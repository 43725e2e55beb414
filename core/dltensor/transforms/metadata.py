"""Carries metadata through a conversion, and keeps true what it says of the tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dltensor.formats.base import Contents
from dltensor.formats.registry import Format
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Change, Metadata, Shape
from dltensor.model.units import abbreviate, pluralize
from dltensor.transforms.edits import TensorPlan
from dltensor.transforms.geometry import Geometry

# A tensor's attributes that hold a name for each axis: xarray's and HDF5's.
_AXIS_NAMES = ("_ARRAY_DIMENSIONS", "DIMENSION_LABELS")
_HEADINGS = "columns"
# By the CF conventions, a stored value means `value * scale_factor + add_offset`.
_PACKING = ("scale_factor", "add_offset")


def carry_metadata(
    source: Contents,
    output: Contents,
    steps: list[TensorPlan],
    geometry: Geometry,
    target: Format,
    given: Metadata,
) -> Iterator[Change]:
    """A tensor's own attributes follow it: they take its new name, or are left out with it."""
    by_name = {step.source.name: step for step in steps} if source.metadata else {}
    for key, value in source.metadata.items():
        origin, edited = source.origins.get(key), value
        if origin and origin.owner is not None and origin.owner in source.entries:
            if origin.owner not in by_name:
                continue
            (before, after), attribute = by_name[origin.owner], key[len(origin.owner) + 1 :]
            key, origin = f"{after.name}@{attribute}", origin._replace(owner=after.name)
            if attribute in _AXIS_NAMES and _has_length(value, len(before.shape)):
                edited = _axis_names(value, before.shape, geometry)
        elif key == _HEADINGS and len(source.entries) == 1:
            shape = steps[0].source.shape
            if len(shape) == 2 and _has_length(value, shape[1]):
                edited = _headings(value, shape, geometry)
        if edited is None and value is not None:
            yield Change("dropped_metadata", f'dropped metadata "{key}": the axes have changed')
            continue
        output.metadata[key] = edited
        if origin:
            # Text given for a typed key may be parsed as that type.
            is_text = isinstance(given.get(key, ""), str)
            output.origins[key] = origin if is_text else origin._replace(dtype=None)
    if target.metadata == "none":
        if given:
            raise UnsupportedError(f"{target.name} cannot hold metadata; drop --meta")
        if keys := list(output.metadata):
            dropped = f"dropped {pluralize(len(keys), 'key')}: {abbreviate(keys, 5)}"
            yield Change("dropped_metadata", f"{target.name} has no metadata; {dropped}")
        for step in steps if output.origins else ():
            if note := packing_note(output.metadata, step.result.name):
                yield Change("compatibility", note, step.result.name)
    output.metadata |= given


def packing_note(metadata: Metadata, name: str) -> str | None:
    """What to say of a tensor whose stored numbers are not the ones that they stand for."""
    keys = {word: f"{name}@{word}" for word in _PACKING}
    found = [f"{word} {metadata[key]}" for word, key in keys.items() if key in metadata]
    return f"the values are as stored, without their {' and '.join(found)}" if found else None


def _has_length(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def _axis_names(names: list[Any], shape: Shape, geometry: Geometry) -> list[Any] | None:
    kept = geometry.sources_of_axes(shape)
    return None if kept is None else [names[axis] for axis, _ in kept]


def _headings(headings: list[Any], shape: Shape, geometry: Geometry) -> list[Any] | None:
    kept = geometry.sources_of_axes(shape)
    return [headings[at] for at in kept[-1][1]] if kept and kept[-1][0] == 1 else None
