"""Carries a file's attributes through a conversion, and reports those that are lost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dltensor.arrays.entry import DIMS_ATTRIBUTE, Attribute
from dltensor.formats.base import Contents
from dltensor.formats.registry import Format
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Change, Metadata
from dltensor.model.units import abbreviate, pluralize
from dltensor.transforms.edits import TensorPlan
from dltensor.transforms.geometry import Geometry

_HEADINGS = "columns"
# By the CF conventions, a stored value means `value * scale_factor + add_offset`.
_PACKING = ("scale_factor", "add_offset")


def carry_metadata(
    source: Contents, output: Contents, tensors: list[TensorPlan], geometry: Geometry
) -> Iterator[Change]:
    """Copy the attributes of the file and its groups. Yield a change for each label that is lost.

    A tensor's own attributes are already on its entry, and have followed its edits.
    """
    output.groups = {path: dict(attributes) for path, attributes in source.groups.items()}
    if not geometry.is_asked:
        return
    lost = [
        f"{plan.result.name}@{name}"
        for plan in tensors
        for name in plan.source.stored_attributes
        if name not in plan.result.stored_attributes
    ]
    own = output.groups[""]
    # In a file of one tensor, these attributes of the file are labels of its axes.
    for key in (_HEADINGS, DIMS_ATTRIBUTE) if len(source.entries) == 1 else ():
        if key in own and isinstance(own[key].value, list):
            own[key] = own[key]._replace(value=_edited(key, own[key].value, tensors[0], geometry))
            if own[key].value is None:
                del own[key]
                lost.append(key)
    for key in lost:
        yield Change("dropped_metadata", f'dropped metadata "{key}": the axes have changed')


def _edited(key: str, labels: list[Any], plan: TensorPlan, geometry: Geometry) -> list[Any] | None:
    shape, kept = plan.source.shape, geometry.sources_of_axes(plan.source.shape)
    if key == DIMS_ATTRIBUTE and len(labels) == len(shape):
        return kept and [labels[axis] for axis, _ in kept]
    if key == _HEADINGS and shape[1:] == (len(labels),):
        return [labels[at] for at in kept[-1][1]] if kept and kept[-1][0] == 1 else None
    return labels


def set_metadata(output: Contents, given: Metadata, target: Format) -> Iterator[Change]:
    """Apply `--meta`, where a key may name an attribute that a tensor or group already has.

    Yield what a target that holds no metadata loses.
    """
    if target.metadata == "none":
        if given:
            raise UnsupportedError(f"{target.name} cannot hold metadata; drop --meta")
        if metadata := output.flat_metadata():
            dropped = f"dropped {pluralize(len(metadata), 'key')}: {abbreviate(list(metadata), 5)}"
            yield Change("dropped_metadata", f"{target.name} has no metadata; {dropped}")
        for entry in output.entries.values():
            if entry.attributes and (note := packing_note(metadata, entry.name)):
                yield Change("compatibility", note, entry.name)
    flat = output.flat_attributes() if given else {}
    for key, value in given.items():
        owner, name, old = flat.get(key, (None, key, Attribute(None)))
        # Text given for a typed key may be parsed as that type.
        new = {name: Attribute(value, old.dtype if isinstance(value, str) else None)}
        if owner is not None and owner in output.entries:
            entry = output.entries[owner]
            output.entries[owner] = entry.with_attributes({**entry.stored_attributes, **new})
        else:
            output.groups.setdefault(owner or "", {}).update(new)


def packing_note(metadata: Metadata, name: str) -> str | None:
    """Return what to say of a tensor whose stored numbers are not the ones that they stand for."""
    keys = {word: f"{name}@{word}" for word in _PACKING}
    found = [f"{word} {metadata[key]}" for word, key in keys.items() if key in metadata]
    return f"the values are as stored, without their {' and '.join(found)}" if found else None
