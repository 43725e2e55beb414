"""Slicing, transposing and reshaping a tensor on its way through. numpy defines what they mean."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.opaque import sliced_items, transposed_items
from dltensor.arrays.sparse import (
    dense_array,
    entry_of_points,
    load_points,
    points_within,
    transposed_parts,
)
from dltensor.arrays.views import Reshaped, Sliced, Transposed
from dltensor.kernels.sparse import Points, sliced_points, transposed_points
from dltensor.model import limits
from dltensor.model.box import cover_of, whole
from dltensor.model.errors import UsageError, located
from dltensor.model.indexing import Selection, axis_order, parse_basic_index, resolved_shape
from dltensor.model.info import Change, ChangeKind, Shape, checked_shape, parse_dims, shape_text
from dltensor.model.storage import COO, DENSE

Index: TypeAlias = tuple[Any, ...]
IndexLike: TypeAlias = str | int | slice | EllipsisType | Index
Dims: TypeAlias = str | Iterable[int]
# For each axis of a result, the axis that it was and what is taken of that. None if any is new.
AxisSources: TypeAlias = list[tuple[int, range]] | None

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


def _selection(index: Index, shape: Shape) -> Selection:
    """Apply an index as numpy would, but refuse a slice that selects nothing from a full axis."""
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
    return Selection(ranges, axes, result)


def sliced(entry: Entry, index: Index) -> Entry:
    ranges, axes, result = _selection(index, shape := entry.shape)
    axes = [None] * len(axes) if None in axes else axes  # xarray has no use for some of the names
    if entry.stype == DENSE:
        return entry.with_data(Sliced(entry.data, index), axes)
    points = points_within(entry, cover_of(ranges) if all(ranges) else whole(shape))
    return _sparse(entry, result, sliced_points(points, shape, ranges), axes)


class Step(NamedTuple):
    """One slice, transpose or reshape, of the tensors that `glob` matches or else of all."""

    kind: ChangeKind
    glob: str | None
    argument: Any


class Geometry(NamedTuple):
    """`by_dim` comes first, and then the steps in order: slices, transposes, reshapes."""

    steps: tuple[Step, ...] = ()
    by_dim: Mapping[str, int | slice] = {}

    @property
    def is_asked(self) -> bool:
        return bool(self.steps or self.by_dim)

    @staticmethod
    def parse(index: Any, axes: Any = None, shape: Any = None, isel: Any = None) -> Geometry:
        parsers: list[tuple[ChangeKind, Any, Callable[[Any], Any]]] = [
            ("sliced", index, parse_index),
            ("transposed", axes, lambda v: parse_dims(v, "--transpose", "1,0", -limits.RANK.most)),
            ("reshaped", shape, lambda v: parse_dims(v, "--reshape", "2x-1")),
        ]
        steps = (Step(k, glob, parse(v)) for k, spec, parse in parsers for glob, v in _keyed(spec))
        by_dim = {}
        for dim, spec in _keyed(isel):
            if dim is None or len(cut := parse_index(spec)) != 1 or cut[0] in (None, ...):
                raise UsageError(f'--isel "{dim or spec}" must look like time=0:12, or time=0')
            if dim.strip() in by_dim:
                raise UsageError(f'--isel names "{dim}" twice')
            by_dim[dim.strip()] = cut[0]
        return Geometry(tuple(steps), by_dim)

    def steps_for(self, dims: Sequence[str | None] | None, globs: Container[str]) -> list[Step]:
        """Return the steps for a tensor with these dimensions, which these globs match."""
        steps = [step for step in self.steps if step.glob is None or step.glob in globs]
        if not dims or self.by_dim.keys().isdisjoint(dims):
            return steps
        index = tuple(self.by_dim.get(dim or "", slice(None)) for dim in dims)
        return [Step("sliced", None, index), *steps]


def _keyed(spec: Any) -> list[tuple[str | None, Any]]:
    """Return the pairs in `KEY=VALUE`, a list of such, or a mapping. A bare value has no key."""
    if spec is None or isinstance(spec, Mapping):
        return list((spec or {}).items())
    texts = [spec] if isinstance(spec, str) else spec
    if not isinstance(texts, list) or not texts or not all(isinstance(t, str) for t in texts):
        return [(None, spec)]
    pairs = [text.rpartition("=")[::2] for text in texts]
    last_bare = [(None, value) for key, value in pairs if not key][-1:]
    return [*last_bare, *((key, value) for key, value in pairs if key)]


def apply_steps(entry: Entry, steps: Iterable[Step], changes: list[Change]) -> Entry:
    """Slice, transpose and reshape. Sparse stays sparse, as coo if the new rank needs that."""
    name, stype = entry.name, entry.stype
    with located(name=name):
        for kind, _, argument in steps:
            edit = {"sliced": sliced, "transposed": transposed, "reshaped": reshaped}[kind]
            before, entry = entry.shape, edit(entry, argument)
            changes.append(
                Change(kind, f"{kind} from {shape_text(before)} to {shape_text(entry.shape)}", name)
            )
    if entry.stype != stype:
        changes.append(Change("stype", f"changed to {entry.stype}: {stype.rank_rule()}", name))
    return entry


def apply_to_items(found: Opaque, steps: Iterable[Step]) -> Opaque:
    """Slice and transpose strings or records. Raise `UsageError` for what does not fit them."""
    for kind, _, argument in steps:
        if kind == "reshaped":
            raise UsageError("only numbers can be reshaped")
        if kind == "transposed":
            found = transposed_items(found, _permutation(argument, found.shape or ()))
        else:
            _selection(argument, found.shape or ())
            found = sliced_items(found, argument)
    return found


def axis_sources(shape: Shape, steps: Iterable[Step]) -> AxisSources:
    kept = [(axis, range(dim)) for axis, dim in enumerate(shape)]
    for kind, _, argument in steps:
        if kind == "transposed":
            kept = [kept[axis] for axis in argument]
            continue
        if kind == "reshaped":
            return None
        ranges, axes, _ = parse_basic_index(argument, tuple(len(taken) for _, taken in kept))
        if None in axes:
            return None
        kept = [(kept[a][0], _within(kept[a][1], ranges[a])) for a in axes if a is not None]
    return kept


def _within(outer: range, inner: range) -> range:
    start, step = outer.start + inner.start * outer.step, outer.step * inner.step
    return range(start, start + len(inner) * step, step)


def _permutation(asked: Shape, shape: Shape) -> Shape:
    try:
        return axis_order(asked, shape)
    except UsageError:
        raise UsageError(
            f"--transpose {','.join(map(str, asked))} is not a permutation of the {len(shape)} "
            f"axes of {shape_text(shape)}; choose tensors with -i, or with GLOB= before the axes"
        ) from None


def transposed(entry: Entry, asked: Shape) -> Entry:
    axes = _permutation(asked, entry.shape)
    if entry.stype == DENSE:
        return entry.with_data(Transposed(entry.data, axes), axes)
    if axes == (1, 0) and (parts := transposed_parts(entry)):
        return entry.with_parts(entry.stype, entry.shape[::-1], parts, axes)
    points = transposed_points(load_points(entry), entry.shape, axes)
    return _sparse(entry, tuple(entry.shape[axis] for axis in axes), points, axes)


def reshaped(entry: Entry, asked: Shape) -> Entry:
    shape, axes = checked_shape(resolved_shape(asked, entry.shape)), [None] * len(asked)
    if entry.stype == DENSE:
        return entry.with_data(Reshaped(entry.data, shape), axes)
    return _sparse(entry, shape, load_points(entry), axes)


def _sparse(like: Entry, shape: Shape, points: Points, axes: Sequence[int | None]) -> Entry:
    stype = like.stype if like.stype.allows_rank(len(shape)) else COO
    made = entry_of_points(Entry(like.name, shape or (1,), like.data), stype, points)
    if not shape:
        return like.with_data(Reshaped(dense_array(made), ()), axes)
    return like.with_parts(stype, shape, made.parts, axes)
