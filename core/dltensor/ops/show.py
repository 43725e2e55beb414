"""Reads what `dlt show` draws of one tensor."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

from dltensor.analysis import preview
from dltensor.analysis.heatmap import Picture, picture_of
from dltensor.analysis.preview import Excerpt, Histogram, StoredValues
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array
from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadOptions
from dltensor.model.errors import NoSuchNameError, UsageError, located
from dltensor.model.info import Shape, TensorInfo
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate
from dltensor.ops.inspect import Labels
from dltensor.ops.narrow import open_included
from dltensor.transforms.decode import decoded, stored_notes
from dltensor.transforms.geometry import parse_index, sliced, unpacked
from dltensor.transforms.select import Patterns, as_list, select_entries


class Preview(NamedTuple):
    """`stored` and `labels` describe the tensor, and `shape` and `dims` the part that is shown."""

    path: str
    stored: TensorInfo
    shape: Shape
    excerpt: Excerpt | None
    histogram: Histogram | None
    picture: Picture | None
    warning: str | None
    labels: Labels
    dims: tuple[str | None, ...] | None
    stored_values: StoredValues | None

    def to_json(self) -> dict[str, Any]:
        record = {"path": self.path, **self.stored.to_json(), "shown_shape": self.shape}
        record |= self.labels._asdict() | {"shown_dims": self.dims}
        record |= self.excerpt.to_json() if self.excerpt else {}
        record |= {"stored_values": self.stored_values.to_json()} if self.stored_values else {}
        record |= {"histogram": self.histogram.to_json()} if self.histogram else {}
        return record | ({"heatmap": self.picture.to_json()} if self.picture else {})


def show(
    path: str,
    options: ReadOptions,
    name: str | None = None,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    index: str | None = None,
    bins: int | None = None,
    cells: tuple[int, int] | None = None,
    in_full: bool = False,
    progress: Progress | None = None,
) -> Preview:
    """Return a histogram of `bins` and a picture of up to `cells`, or with neither, the values."""
    with ExitStack() as resources, located(path):
        wanted = as_list(include) or ([] if name is None else [name])
        contents = decoded(open_included(path, options, resources, wanted, exclude), options)
        stored = _pick(contents, include, exclude, name)
        resources.enter_context(contents.watching(stored.name))
        with located(name=stored.name):
            dense_array(stored).check_readable()
            part = unpacked(stored)
            part = part if index is None else sliced(part, parse_index(index))
        is_listed = part.stype != DENSE and not (bins or cells)
        # All the values of a large sparse tensor are those that it stores.
        is_whole = in_full and not (is_listed and math.prod(part.shape) > preview.MOST_IN_FULL)
        return Preview(
            contents.path,
            stored.info,
            part.shape,
            None if bins or cells else preview.excerpt(part, is_whole),
            preview.histogram_of(part, bins, progress) if bins else None,
            picture_of(part, cells, progress) if cells else None,
            next(stored_notes(contents, {stored.name}), None),
            Labels.of(stored),
            part.dims,
            preview.stored_excerpt(part, in_full) if is_listed else None,
        )


def _pick(contents: Contents, include: Patterns, exclude: Patterns, name: str | None) -> Entry:
    encodings = contents.encodings
    for other in (o for o in contents.others if o.name == name and name not in contents.entries):
        hint = "; --decode gives its fields" * any(each.name == name for each in encodings)
        raise UsageError(f"it is not a tensor of numbers ({other.kind}){hint}", name=name)
    entries = {e.name: e for e in select_entries(contents.entries, include, exclude, encodings)}
    try:
        chosen = select_entries(entries, () if name is None else name, (), encodings)
    except NoSuchNameError:
        chosen = [entry for each, entry in entries.items() if (name or "").lower() in each.lower()]
        if not chosen:
            raise
    if name not in entries and any(e.name == name and not e.is_decoded for e in encodings):
        parts = abbreviate([entry.name for entry in chosen], 5)
        raise UsageError(f"it is stored as {parts}; add --decode, or name one of those", name=name)
    if not chosen:
        raise UsageError("there is no tensor to show")
    if len(chosen) > 1:
        names = abbreviate([entry.name for entry in chosen], 5)
        raise UsageError(f"name one of these {len(chosen):,} tensors: {names}")
    return chosen[0]
