"""Compares what files hold beside the values of tensors: attributes, metadata and other entries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dltensor.arrays.entry import Opaque
from dltensor.formats.base import Contents, as_text
from dltensor.model.info import Metadata, Shape, shape_text

# What writers add for the sake of a loader. It says nothing where the other side has no such key.
_BOILERPLATE = [("format", "pt")]


@dataclass(frozen=True)
class OtherDifference:
    """An entry that is not a tensor. `a` and `b` say what it is in each file, or are None."""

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
        if owner not in file.entries or "@" not in key:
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
        return (key, a.get(key, b.get(key))) not in _BOILERPLATE

    unlike = list(filter(differs, a | b))
    unmatched = dict.fromkeys(key for key in unlike if "@" not in key and (key in a) != (key in b))
    return [key for key in unlike if key not in unmatched], list(unmatched)


def unlike_others(a: Mapping[str, Opaque], b: Mapping[str, Opaque]) -> list[OtherDifference]:
    """Return the entries that one side lacks, or that are of unlike kinds or known shapes."""
    found = []
    for name in {**a, **b}:
        ours, theirs = a.get(name), b.get(name)
        if not ours or not theirs or ours.kind != theirs.kind:
            found.append(
                OtherDifference(name, ours.kind if ours else None, theirs.kind if theirs else None)
            )
        elif ours.shape is not None and theirs.shape is not None and ours.shape != theirs.shape:
            sides = _shaped(ours.kind, ours.shape), _shaped(theirs.kind, theirs.shape)
            found.append(OtherDifference(name, *sides))
    return found


def _shaped(kind: str, shape: Shape) -> str:
    return f"{kind} of shape {shape_text(shape)}"
