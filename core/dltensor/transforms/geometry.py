"""Slicing, transposing and reshaping a tensor on its way through. numpy defines what they mean."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array, entry_of_points, load_points
from dltensor.arrays.views import Reshaped, Sliced, Transposed, parse_basic_index
from dltensor.kernels.sparse import Points, sliced_points, transposed_points
from dltensor.model import limits
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Change, ChangeKind, Shape, checked_shape, parse_dims, shape_text
from dltensor.model.storage import COO, DENSE

Index: TypeAlias = tuple[Any, ...]
Dims: TypeAlias = str | Iterable[int]

_NUMBER = r"[+-]?[0-9]{1,18}"
_WORDS = {"...": Ellipsis, "None": None, "newaxis": None, "np.newaxis": None}


def parse_index(spec: Any) -> Index:
    """Parse numpy's basic indexing from text such as `0:2,...,::-1`, or from `np.s_`."""
    if not isinstance(spec, str):
        return spec if isinstance(spec, tuple) else (spec,)
    text = "".join(spec.split())
    text = text[1:-1] if text[:1] + text[-1:] == "[]" else text
    index: list[Any] = []
    for word in text.removesuffix(",").split(","):
        if word in _WORDS:
            index.append(_WORDS[word])
        elif re.fullmatch(_NUMBER, word):
            index.append(int(word))
        elif re.fullmatch(rf"({_NUMBER})?(:({_NUMBER})?){{1,2}}", word):
            index.append(slice(*(int(n) if n else None for n in word.split(":"))))
        else:
            raise UsageError(
                f"--slice \"{spec}\" is not a slice; write it like '0:2,:,5' or '::-1'"
            )
    return tuple(index)


def unpacked(entry: Entry) -> Entry:
    """Return the entry with float32 values in place of quantized blocks, which cannot be cut."""
    return entry.with_data(dense_array(entry)) if entry.dtype.kind == "block" else entry


def sliced(entry: Entry, index: Index) -> Entry:
    """Index an entry as numpy would, but refuse a slice that selects nothing from a full axis."""
    shape = entry.shape
    try:
        ranges, axes, result = parse_basic_index(index, shape)
    except (IndexError, TypeError, ValueError) as error:
        raise UsageError(f"cannot slice {shape_text(shape)}: {error}") from None
    for axis, (taken, dim) in enumerate(zip(ranges, shape, strict=True)):
        if dim and not taken:
            raise UsageError(
                f"cannot slice {shape_text(shape)}: the slice is empty or out of range for "
                f"axis {axis} of size {dim}"
            )
    limits.RANK.check(len(result))
    axes = [None] * len(axes) if None in axes else axes  # xarray has no use for some of the names
    if entry.stype == DENSE:
        return entry.with_data(Sliced(entry.data, index), axes)
    return _sparse(entry, result, sliced_points(load_points(entry), shape, ranges), axes)


class Geometry(NamedTuple):
    slices: Index | None = None
    axes: Shape | None = None
    shape: Shape | None = None

    @property
    def is_asked(self) -> bool:
        return self != Geometry()

    @staticmethod
    def parse(index: Any, axes: Dims | None, shape: Dims | None) -> Geometry:
        return Geometry(
            None if index is None else parse_index(index),
            None if axes is None else parse_dims(axes, "--transpose", "1,0", -limits.RANK.most),
            None if shape is None else parse_dims(shape, "--reshape", "2x-1"),
        )

    def apply(self, entry: Entry, changes: list[Change]) -> Entry:
        """Slice, transpose and reshape. Sparse stays sparse, as coo if the new rank needs that."""
        name, stype = entry.name, entry.stype

        def noted(kind: ChangeKind, result: Entry) -> Entry:
            message = f"{kind} from {shape_text(entry.shape)} to {shape_text(result.shape)}"
            changes.append(Change(kind, message, name))
            return result

        with located(name=name):
            if self.slices is not None:
                entry = noted("sliced", sliced(entry, self.slices))
            if self.axes is not None:
                entry = noted("transposed", transposed(entry, self.axes))
            if self.shape is not None:
                entry = noted("reshaped", _reshaped(entry, self.shape))
        if entry.stype != stype:
            changes.append(Change("stype", f"changed to {entry.stype}: {stype.rank_rule()}", name))
        return entry

    def sources_of_axes(self, shape: Shape) -> list[tuple[int, range]] | None:
        """Return the old axis and its range for each new axis, or None if any is added."""
        ranges, axes, _ = parse_basic_index(self.slices or (), shape)
        kept = [(axis, ranges[axis]) for axis in axes if axis is not None]
        if self.shape is not None or None in axes:
            return None
        return kept if self.axes is None else [kept[axis] for axis in self.axes]


def transposed(entry: Entry, asked: Shape) -> Entry:
    rank = len(entry.shape)
    axes = tuple(axis + rank if axis < 0 else axis for axis in asked)
    if sorted(axes) != list(range(rank)):
        raise UsageError(
            f"--transpose {','.join(map(str, asked))} is not a permutation of the {rank} axes of "
            f"{shape_text(entry.shape)}; choose tensors with -i"
        )
    if entry.stype == DENSE:
        return entry.with_data(Transposed(entry.data, axes), axes)
    points = transposed_points(load_points(entry), entry.shape, axes)
    return _sparse(entry, tuple(entry.shape[axis] for axis in axes), points, axes)


def _reshaped(entry: Entry, asked: Shape) -> Entry:
    size, known = math.prod(entry.shape), math.prod(dim for dim in asked if dim != -1)
    shape = tuple(size // known if dim == -1 and known else dim for dim in asked)
    if asked.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != size:
        raise UsageError(
            f"cannot reshape {shape_text(entry.shape)} ({size:,} values) to {shape_text(asked)}"
        )
    shape, axes = checked_shape(shape), [None] * len(shape)
    if entry.stype == DENSE:
        return entry.with_data(Reshaped(entry.data, shape), axes)
    return _sparse(entry, shape, load_points(entry), axes)


def _sparse(like: Entry, shape: Shape, points: Points, axes: Sequence[int | None]) -> Entry:
    stype = like.stype if like.stype.allows_rank(len(shape)) else COO
    made = entry_of_points(Entry(like.name, shape or (1,), like.data), stype, points)
    if not shape:
        return like.with_data(Reshaped(dense_array(made), ()), axes)
    return like.with_parts(stype, shape, made.parts, axes)
