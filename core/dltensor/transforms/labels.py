"""Keeps the labels that several tensors share true through edits, or says that they are not.

Those are the names of dimensions, the attributes that name coordinates, and an image's axes.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any, TypeVar

from dltensor.arrays.entry import Attribute, Entry, Opaque
from dltensor.formats.base import Contents
from dltensor.model.info import Change
from dltensor.model.units import abbreviate
from dltensor.transforms.cast_labels import NAMING_COORDINATES
from dltensor.transforms.geometry import AxisSources

Found = TypeVar("Found", Entry, Opaque)
_OME_KEYS = {"ome", "multiscales", "omero"}
# The keys in which TIFF, ImageJ and OME give the distance from one value of an image to the next.
_SPACING_KEYS = {"resolution", "spacing", "finterval", "fps", "ome_xml"}


def _split(name: str) -> tuple[str, str]:
    group, _, own = name.rpartition("/")
    return group, own


class Renames:
    """What renaming some tensors means for labels: a coordinate takes its dimension along."""

    def __init__(self, source: Contents, names: Mapping[str, str]) -> None:
        self.words, self.dims = dict[str, str](), dict[str, str]()
        for old, new in names.items():
            found = source.entries.get(old) or source.opaque.get(old)
            (_, before), (_, after) = _split(old), _split(new)
            if found and before != after and (found.dims is not None or found.attributes):
                self.words[before] = after
                self.dims |= {before: after} if found.dims == (before,) else {}

    def applied(self, found: Found) -> Found:
        if not self.words or not (found.dims or found.attributes):
            return found
        attributes = dict(found.attributes)
        for key in attributes.keys() & {*NAMING_COORDINATES, "grid_mapping"}:
            if isinstance(text := attributes[key].value, str):
                attributes[key] = Attribute(" ".join(self.words.get(w, w) for w in text.split()))
        dims = found.dims and tuple(self.dims.get(dim or "", dim) for dim in found.dims)
        if isinstance(found, Opaque):
            return found._replace(dims=dims, attributes=attributes)
        return replace(found, dims=dims, attributes=attributes)


def parted_dimensions(source: Contents, cuts: Mapping[str, AxisSources]) -> Iterator[Change]:
    """Warn where the tensors of a group were cut differently along a dimension that they share."""
    taken: dict[tuple[str, str], set[range | None]] = {}
    for name, sources in cuts.items():
        found = source.entries.get(name) or source.opaque[name]
        (group, own), ranges = _split(name), dict(sources or ())
        for axis, dim in enumerate(found.dims or ()):
            if dim and (axis in ranges or found.dims == (own,)):
                taken.setdefault((group, dim), set()).add(ranges.get(axis))
    if dims := sorted({dim for (_, dim), ranges in taken.items() if len(ranges) > 1}):
        yield Change(
            "compatibility",
            f"the tensors no longer agree along {abbreviate(dims)}, so values are parted from "
            f"their coordinates; --isel {dims[0]}=SLICE cuts them all alike",
        )


def stale_spacing(
    source: Contents, keys: Set[str], cuts: Mapping[str, AxisSources]
) -> Iterator[Change]:
    """Warn if `keys` of the input give its spacing, and an edit skips, moves or drops an axis."""

    def is_crop(name: str, sources: AxisSources) -> bool:
        axes = [axis for axis, taken in sources or () if taken.step == 1]
        dims = (source.entries.get(name) or source.opaque[name]).dims or ()
        has_plane = all(axis in axes for axis, dim in enumerate(dims) if dim in ("Y", "X"))
        return sources is not None and has_plane and axes == sorted(axis for axis, _ in sources)

    if (stale := sorted(keys & _SPACING_KEYS)) and not all(map(is_crop, cuts, cuts.values())):
        yield Change(
            "compatibility",
            f"the spacing in the metadata ({abbreviate(stale)}) is that of the input's axes; "
            "set it with --meta, or remove it with --drop-meta",
        )


def follow_ome(
    output: Contents, names: Mapping[str, str], cuts: Mapping[str, AxisSources]
) -> Iterator[Change]:
    """Make each group's `multiscales` true of the arrays written. `names` maps old ones to new."""
    for path, attributes in output.groups.items():
        if "ome" not in attributes and "multiscales" not in attributes:
            continue
        try:
            values = copy.deepcopy({key: found.value for key, found in attributes.items()})
            ome = values.get("ome", values)  # before version 0.5, it is the group's own attributes
            if (
                isinstance(values.get("multiscales", ome), str)
                and not cuts
                and all(k == v for k, v in names.items())
            ):
                continue  # a format with no nested values has made it text
            for image in ome.get("multiscales", ()):
                _follow_image(image, ome, f"{path}/" if path else "", names, cuts)
            attributes |= {k: Attribute(values[k]) for k in values.keys() & _OME_KEYS}
        except (AttributeError, LookupError, TypeError, ValueError):
            message = "the OME multiscales in its attributes are no longer true of the arrays"
            yield Change("compatibility", message, path or None)


def _follow_image(
    image: Any, ome: Any, prefix: str, names: Mapping[str, str], cuts: Mapping[str, AxisSources]
) -> None:
    """Edit one image in place. Raise `ValueError` where OME-Zarr cannot describe the result."""
    image["datasets"] = [level for level in image["datasets"] if prefix + level["path"] in names]
    orders = set[tuple[int, ...]]()
    for level in image["datasets"]:
        old = prefix + level["path"]
        level["path"] = names[old].removeprefix(prefix)
        if not names[old].startswith(prefix) or (sources := cuts.get(old, ())) is None:
            raise ValueError
        orders.add(tuple(axis for axis, _ in sources))
        if not sources:
            continue
        moves = {move["type"]: move[move["type"]] for move in level["coordinateTransformations"]}
        scale, shift = moves["scale"], moves.get("translation", [0.0] * len(moves["scale"]))
        scales = [scale[axis] * taken.step for axis, taken in sources]
        shifts = [shift[axis] + scale[axis] * taken.start for axis, taken in sources]
        level["coordinateTransformations"] = [{"type": "scale", "scale": scales}]
        if any(shifts):
            level["coordinateTransformations"].append(
                {"type": "translation", "translation": shifts}
            )
        for axis, about in enumerate(image["axes"]):
            is_listed = about.get("type") == "channel" and "channels" in ome.get("omero", ())
            if is_listed and level is image["datasets"][0]:
                channels = ome["omero"]["channels"]
                channels[:] = [channels[at] for at in dict(sources)[axis]]
    (order,) = orders
    if order:
        image["axes"] = [image["axes"][axis] for axis in order]
        for move in image.get("coordinateTransformations", ()):
            move[move["type"]] = [move[move["type"]][axis] for axis in order]
        kinds = [{"time": 0, "space": 2}.get(axis.get("type"), 1) for axis in image["axes"]]
        if kinds != sorted(kinds) or kinds.count(2) < 2:
            raise ValueError
