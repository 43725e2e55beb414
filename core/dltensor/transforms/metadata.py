"""Carries a file's attributes through a conversion, edits them, and reports those that are lost."""

from __future__ import annotations

import json
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from dltensor.arrays.entry import DIMS_ATTRIBUTE, Attribute
from dltensor.formats.base import Contents, as_text
from dltensor.formats.registry import Format
from dltensor.model.errors import NotFoundError, UnsupportedError, UsageError
from dltensor.model.info import Change, Metadata
from dltensor.model.units import abbreviate, pluralize
from dltensor.transforms.edits import PlanContext, TensorPlan
from dltensor.transforms.geometry import AxisSources
from dltensor.transforms.labels import follow_ome
from dltensor.transforms.select import matching

_HEADINGS = "columns"
# By the CF conventions, a stored value means `value * scale_factor + add_offset`.
_PACKING = ("scale_factor", "add_offset")
# The types of `--meta KEY:TYPE=VALUE`, with the code of each number's in `struct`.
_NUMBERS = dict(
    zip(
        "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float32 float64".split(),  # noqa: SIM905
        "?bBhHiIqQfd",
        strict=True,
    )
)
_STRING, _JSON = "string", "json"


def parse_metadata(given: Mapping[str, Any] | None) -> dict[str, Attribute]:
    """Return a caller's metadata as JSON would hold it. numpy scalars and arrays are welcome.

    A key may end in `:TYPE`, which becomes its attribute's `dtype`.
    """
    try:
        plain = json.loads(json.dumps(dict(given or {}), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"metadata must be text, numbers, lists or dicts ({error})") from error
    parsed = {}
    for key, value in plain.items():
        name, _, kind = key.rpartition(":")
        is_typed = name and kind in (*_NUMBERS, _STRING, _JSON)
        parsed[name if is_typed else key] = (
            _typed(name, kind, value) if is_typed else Attribute(value)
        )
    return parsed


def _typed(key: str, kind: str, given: Any) -> Attribute:
    if kind == _STRING:
        return Attribute(as_text(given), kind)
    with suppress(ValueError, OverflowError, RecursionError, struct.error):
        text = as_text(given).lower() if kind == "bool" else as_text(given)
        if kind == _JSON:
            return Attribute(json.loads(text), kind)
        value = json.loads(text, parse_int=float if kind.startswith("float") else int)
        items = value if isinstance(value, list) else [value]
        if kind == "bool" and any(item not in (0, 1) for item in items):
            raise ValueError
        layout = f"<{len(items)}{_NUMBERS[kind]}"
        items = list(struct.unpack(layout, struct.pack(layout, *items)))
        return Attribute(items if isinstance(value, list) else items[0], kind)
    raise UsageError(f'--meta {key}: "{as_text(given)[:60]}" is not of the type {kind}')


def carry_metadata(
    output: Contents, tensors: list[TensorPlan], context: PlanContext
) -> Iterator[Change]:
    """Copy the attributes of the file and its groups. Yield a change for each label that is lost.

    A tensor's own attributes are already on its entry, and have followed its edits.
    """
    source = context.source
    output.groups = {path: dict(attributes) for path, attributes in source.groups.items()}
    if any("ome" in own or "multiscales" in own for own in output.groups.values()):
        yield from follow_ome(output, {t.source.name: t.result.name for t in tensors}, context.cuts)
    if not context.cuts:
        return
    lost = [
        f"{plan.result.name}@{name}"
        for plan in tensors
        for name in plan.source.stored_attributes
        if name not in plan.result.stored_attributes
    ]
    own = output.groups[""]
    # In a file of one tensor, these attributes of the file are labels of its axes.
    for key in (_HEADINGS, DIMS_ATTRIBUTE) if len(source.entries) == len(tensors) == 1 else ():
        if key in own and isinstance(own[key].value, list):
            entry = tensors[0].source
            labels = _edited(key, own[key].value, entry.shape, context.cuts[entry.name])
            own[key] = own[key]._replace(value=labels)
            if labels is None:
                del own[key]
                lost.append(key)
    for key in lost:
        yield Change("dropped_metadata", f'dropped metadata "{key}": the axes have changed')


def _edited(
    key: str, labels: list[Any], shape: tuple[int, ...], kept: AxisSources
) -> list[Any] | None:
    if key == DIMS_ATTRIBUTE and len(labels) == len(shape):
        return kept and [labels[axis] for axis, _ in kept]
    if key == _HEADINGS and shape[1:] == (len(labels),):
        return [labels[at] for at in kept[-1][1]] if kept and kept[-1][0] == 1 else None
    return labels


def drop_metadata(output: Contents, patterns: Collection[str]) -> None:
    """Apply `--drop-meta`. Raise for a pattern that matches no key."""
    flat = output.flat_attributes() if patterns else {}
    for pattern in patterns:
        if not (keys := matching(pattern, flat, required=False)):
            known = f"there are {abbreviate(list(flat), 5)}" if flat else "there are none"
            raise NotFoundError(f'--drop-meta "{pattern}" matches no key; {known}')
        for key in keys:
            _set(output, flat[key].owner, flat[key].name, None)


def set_metadata(
    output: Contents, given: Mapping[str, Attribute], target: Format
) -> Iterator[Change]:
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
    for key, (value, kind, _) in given.items():
        owner, name, old = flat.get(key, (None, key, Attribute(None)))
        # Text that is given with no type for a typed key may be parsed as that type.
        dtype = old.dtype if kind is None and isinstance(value, str) else kind
        _set(output, owner, name, Attribute(value, None if kind in (_STRING, _JSON) else dtype))


def _set(output: Contents, owner: str | None, name: str, new: Attribute | None) -> None:
    """Set an attribute of a tensor, a group or the file. None removes it."""

    def edited(old: Mapping[str, Attribute]) -> dict[str, Attribute]:
        return {**old, name: new} if new else {k: v for k, v in old.items() if k != name}

    if owner is not None and (entry := output.entries.get(owner)):
        output.entries[owner] = entry.with_attributes(edited(entry.stored_attributes))
    elif owner is not None and (found := output.opaque.get(owner)):
        dims = None if name == DIMS_ATTRIBUTE else found.dims
        output.opaque[owner] = found._replace(attributes=edited(found.attributes), dims=dims)
    else:
        output.groups[owner or ""] = edited(output.groups.get(owner or "", {}))


def packing_note(metadata: Metadata, name: str) -> str | None:
    """Return what to say of a tensor whose stored numbers are not the ones that they stand for."""
    keys = {word: f"{name}@{word}" for word in _PACKING}
    found = [f"{word} {metadata[key]}" for word, key in keys.items() if key in metadata]
    return f"the values are as stored, without their {' and '.join(found)}" if found else None
