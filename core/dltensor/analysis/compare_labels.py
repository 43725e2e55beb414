"""Compares what files hold beside the values of tensors: attributes, metadata and other entries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dltensor.analysis.items import first_mismatch
from dltensor.arrays.entry import Opaque
from dltensor.formats.base import Contents, as_text
from dltensor.kernels.compare import Tolerance
from dltensor.model.errors import located
from dltensor.model.info import Metadata, Shape, shape_text
from dltensor.model.lazy import np

# What writers add for the sake of a loader. It says nothing where the other side has no such key.
_BOILERPLATE = [("format", "pt"), ("_FillValue", "NaN")]
_LONGEST_ITEM = 60


@dataclass(frozen=True)
class OtherDifference:
    """An entry that is not a tensor. `a` and `b` say what each file has, or are None."""

    name: str
    a: str | None
    b: str | None


def labels_of(file: Contents, names: Mapping[str, str]) -> Metadata:
    """Return the flat metadata of a file, its groups and the tensors in `names`.

    `names` maps each to the name under which it is compared. A format with flat metadata keeps a
    tensor's attributes among the file's own, as `TENSOR@NAME`, and those follow the tensor too.
    """
    labels = {}
    for key, found in file.flat_attributes().items():
        owner = found.owner or key.rpartition("@")[0]
        if (owner not in file.entries and owner not in file.opaque) or "@" not in key:
            labels[key] = found.attribute.value
        elif owner in names:
            labels[names[owner] + key.removeprefix(owner)] = found.attribute.value
    return labels


def _unwrapped(value: Any) -> Any:
    """Return the item of a list of one, which is how NetCDF keeps a lone number."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def unlike_keys(a: Metadata, b: Metadata) -> tuple[list[str], list[str]]:
    """Return the keys that differ, and apart from them the file's own keys that one side lacks.

    Values differ only if they do as text, which is all that some formats hold. An attribute of a
    tensor or a group differs too if one side lacks it, since it says what the values mean.
    """

    def differs(key: str) -> bool:
        if key in a and key in b:
            ours, theirs = _unwrapped(a[key]), _unwrapped(b[key])
            texts = ({as_text(a[key]), as_text(ours)}, {as_text(b[key]), as_text(theirs)})
            return bool(ours != theirs) and set.isdisjoint(*texts)
        return (key.rpartition("@")[2], as_text(a.get(key, b.get(key)))) not in _BOILERPLATE

    unlike = list(filter(differs, a | b))
    unmatched = dict.fromkeys(key for key in unlike if "@" not in key and (key in a) != (key in b))
    return [key for key in unlike if key not in unmatched], list(unmatched)


def unlike_others(
    a: Mapping[str, Opaque], b: Mapping[str, Opaque], within: Tolerance
) -> Iterator[OtherDifference]:
    """Yield the entries that one side lacks, or that differ in kind, shape or any item."""
    for name in {**a, **b}:
        ours, theirs = a.get(name), b.get(name)
        if not ours or not theirs or _kind(ours) != _kind(theirs):
            yield OtherDifference(name, *(side.kind if side else None for side in (ours, theirs)))
        elif ours.shape is not None and theirs.shape is not None and ours.shape != theirs.shape:
            sides = _shaped(ours.kind, ours.shape), _shaped(theirs.kind, theirs.shape)
            yield OtherDifference(name, *sides)
        elif ours.items and theirs.items:
            with located(name=name):
                found = first_mismatch(ours.items, theirs.items, ours.shape or (), within)
            if found:
                where = f" at {list(found.at)}" if found.at else ""
                yield OtherDifference(name, _brief(found.a) + where, _brief(found.b))


def _kind(found: Opaque) -> object:
    """Return what two entries must share for their items to be compared."""
    return (found.items.what, np.dtype(found.items.dtype).names) if found.items else found.kind


def _brief(item: Any) -> str:
    text = " ".join(repr(item).split())
    return text if len(text) <= _LONGEST_ITEM else f"{text[:_LONGEST_ITEM]}..."


def _shaped(kind: str, shape: Shape) -> str:
    return f"{kind} of shape {shape_text(shape)}"
