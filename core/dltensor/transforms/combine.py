"""Makes the several inputs of a conversion one set of tensors: merged, averaged or joined.

Tensors that do not fit together become an `Unreadable`, so that `-x` can still leave them out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.derived import concatenate
from dltensor.arrays.entry import Attribute, Entry, Opaque
from dltensor.arrays.opaque import joined_items, sliced_items
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.stored import Unreadable
from dltensor.arrays.sums import weighted_sum, working_type
from dltensor.arrays.views import Sliced, astype
from dltensor.formats.base import Contents
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, slabs
from dltensor.model.dtype import INT64, DType
from dltensor.model.errors import CollisionError, DltError, UsageError
from dltensor.model.info import Change, Other, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate, pluralize
from dltensor.transforms.cast_labels import coordinates_in
from dltensor.transforms.storage import with_storage_type

Found = TypeVar("Found", Entry, Opaque)
Weights: TypeAlias = str | Iterable[float]

# Attributes that say what the stored numbers mean. --decode applies those of the second kind.
_OF_UNITS = ("units", "calendar")
_OF_PACKING = ("scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value")
_COMPARED_AT_ONCE = 1 << 18


class Combination(NamedTuple):
    """How same-named tensors become one. With nothing set, the inputs' names must differ."""

    weights: tuple[float, ...] | None = None  # of an average; empty for the plain mean
    axis: int | str | None = None
    stacks: bool = False

    @property
    def is_asked(self) -> bool:
        return self != Combination()

    @staticmethod
    def parse(
        count: int, average: bool, weights: Weights | None, concat: int | str | None, stack: bool
    ) -> Combination:
        """Check the flags against each other and against the `count` of inputs."""
        if weights is not None and not average:
            raise UsageError("--weights goes with --average")
        if average + stack + (concat is not None) > 1:
            raise UsageError("--average, --concat and --stack contradict one another; choose one")
        if isinstance(concat, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,9}\s*", concat):
            concat = int(concat)
        words = weights.strip(" []()").split(",") if isinstance(weights, str) else weights
        try:
            numbers = tuple(map(float, () if words is None else words))
        except (TypeError, ValueError):
            numbers = (math.nan,)
        if not all(map(math.isfinite, numbers)):
            raise UsageError(f'--weights "{weights}" is not understood; write it like 0.3,0.7')
        if weights is not None and len(numbers) != count:
            raise UsageError(
                f"--weights has {pluralize(len(numbers), 'number')} for {count} inputs"
            )
        return Combination(numbers if average else None, concat, stack)


def merge(inputs: list[Contents]) -> Contents:
    """Return all the inputs' tensors together. Raise `CollisionError` if two have one name."""
    # Each part of a split GGUF opens them all, and a shell glob names every part.
    sets = {frozenset(c.files) if len(c.files) > 1 else at: c for at, c in enumerate(inputs)}
    if len(inputs := list(sets.values())) == 1:
        return inputs[0]
    merged, paths = Contents(), dict[str, str]()
    for contents in inputs:
        for name in (*contents.entries, *(n for n, o in contents.opaque.items() if o.items)):
            if name in paths:
                detail = (
                    f"it is in {paths[name]} too; add --concat, --stack or --average, or convert "
                    "one of them with --rename first"
                )
                if name in contents.entries or name in merged.entries:
                    raise CollisionError(detail, contents.path, name)
                merged.warnings.append(f'"{name}" is in several inputs, and the last one counts')
            paths[name] = contents.path
        for entry in contents.entries.values():
            merged.add(entry)
        merged.absorb(contents)
        why = f"metadata of {contents.path} that an earlier input has too"
        merged.others += (Other(key, why) for key in _unlike_metadata(merged, contents))
    return merged


def _unlike_metadata(merged: Contents, contents: Contents) -> Iterable[str]:
    return (
        f"{path}@{key}" if path else key
        for path, attributes in contents.groups.items()
        for key, attribute in attributes.items()
        if str(merged.groups[path][key].value) != str(attribute.value)
    )


def combined(inputs: list[Contents], how: Combination, stem: str) -> Contents:
    """Return the inputs as one. Lone tensors that share no name are named `stem`."""
    if not how.is_asked:
        return merge(inputs)
    names = {name for contents in inputs for name in contents.entries}
    is_nameless = all(contents.nameless for contents in inputs)
    if all(len(c.entries) == 1 for c in inputs) and (len(names) > 1 or is_nameless):
        inputs = [
            replace(c, entries={stem: next(iter(c.entries.values())).renamed(stem)}) for c in inputs
        ]
    return _Combiner(inputs, how).run(Contents(nameless=is_nameless))


class _Combiner:
    def __init__(self, inputs: list[Contents], how: Combination) -> None:
        self._inputs, self._how = inputs, how
        self._paths = [contents.path for contents in inputs]
        self._coordinates = coordinates_in(inputs[0])
        self._changes: list[Change] = []
        dims = sorted({dim for _, found in inputs[0].arrays() for dim in found.dims or () if dim})
        if isinstance(how.axis, str) and how.axis not in dims:
            known = f"it has {abbreviate(dims, 8)}" if dims else "give the axis by its number"
            raise UsageError(f'it has no dimension "{how.axis}"; {known}', inputs[0].path)

    def run(self, result: Contents) -> Contents:
        inputs, unlike = self._inputs, dict[str, None]()
        for contents in inputs:
            result.absorb(contents)
            unlike |= dict.fromkeys(_unlike_metadata(result, contents))
        if unlike:
            message = (
                f"kept the first input's metadata, where others differ: {abbreviate([*unlike])}"
            )
            self._changes.append(Change("dropped_metadata", message))
        for name in dict.fromkeys(name for contents in inputs for name in contents.entries):
            entries = [contents.entries.get(name) for contents in inputs]
            try:
                result.add(self._tensor(name, self._in_all(entries)))
            except DltError as error:
                result.add(_refused(next(filter(None, entries)), error))
        for name, found in list(result.opaque.items()):
            try:
                if found.items:
                    parts = self._in_all([contents.opaque.get(name) for contents in inputs])
                    result.opaque[name] = self._items(name, parts)
            except DltError as error:
                result.opaque[name] = Opaque(found.kind, found.shape)
                result.warnings.append(f'"{name}" cannot be combined: {error.detail}')
        result.others = list(dict.fromkeys(result.others))
        result.changes = list(dict.fromkeys([*result.changes, *self._changes]))
        return result

    def _in_all(self, found: Sequence[Found | None]) -> list[Found]:
        if lacking := [path for path, each in zip(self._paths, found, strict=True) if not each]:
            raise UsageError(f"it is missing from {abbreviate(lacking)}")
        return [each for each in found if each]

    def _axis_of(self, name: str, first: Entry | Opaque) -> int | None:
        """Return the axis to join along, or None for what is kept once."""
        axis, rank = self._how.axis, len(first.shape or ())
        if isinstance(axis, str):
            return first.dims.index(axis) if first.dims and axis in first.dims else None
        if axis is None:
            is_label = (
                name in self._coordinates or first.dims == (name,) or isinstance(first, Opaque)
            )
            return 0 if self._how.stacks and not (is_label and rank and first.dims) else None
        if not -rank <= axis < rank:
            raise UsageError(f"its shape {shape_text(first.shape or ())} has no axis {axis}")
        return axis % rank

    def _check_alike(self, parts: Sequence[Entry | Opaque], free_axis: int | None) -> None:
        first = parts[0]
        for path, part in zip(self._paths[1:], parts[1:], strict=True):
            ours, theirs = (
                [n for axis, n in enumerate(each.shape or ()) if axis != free_axis]
                for each in (first, part)
            )
            has_other_dims = first.dims and part.dims and first.dims != part.dims
            if ours != theirs or len(first.shape or ()) != len(part.shape or ()) or has_other_dims:
                a, b = (shape_text(each.shape or (), each.dims) for each in (first, part))
                raise UsageError(f"it is {a} in {self._paths[0]}, and {b} in {path}")
            for key in (*_OF_UNITS, *_OF_PACKING):
                a, b = (
                    str(each.attributes.get(key, Attribute("none")).plain) for each in (first, part)
                )
                if a != b and {a, b} != {"none", "nan"}:
                    advice = "; add --decode" if key in _OF_PACKING else ""
                    both = f'"{a[:60]}" in {self._paths[0]}, and "{b[:60]}" in {path}'
                    raise UsageError(f"its attribute {key} is {both}{advice}")

    def _tensor(self, name: str, entries: list[Entry]) -> Entry:
        first, how = entries[0], self._how
        for error in filter(None, (entry.read_error for entry in entries)):
            raise error
        axis = self._axis_of(name, first)
        self._check_alike(entries, None if how.stacks else axis)
        for entry in (entry for entry in entries if entry.stype != DENSE):
            limit = "the dense size of a sparse tensor that is combined, in bytes"
            limits.Limit(limit, limits.DENSIFY_UNASKED_BYTES).check(entry.dense_nbytes)
        arrays = [dense_array(entry) for entry in entries]
        are_floats = {array.dtype.kind for array in arrays} in ({"float"}, {"complex"})
        if axis is not None:
            dtype = _common_type([array.dtype for array in arrays])
            parts = [astype(Sliced(a, None) if how.stacks else a, dtype) for a in arrays]
            values, verb = concatenate(parts, axis), "stacked" if how.stacks else "joined"
            if others := {array.dtype.name for array in arrays} - {arrays[0].dtype.name}:
                message = (
                    f"{abbreviate(sorted(others))} in some inputs, and {first.dtype} in the first"
                )
                self._changes.append(Change("compatibility", message, name))
        elif how.weights is not None and are_floats and name not in self._coordinates:
            weights = how.weights or [1 / len(arrays)] * len(arrays)
            values, verb = weighted_sum(arrays, weights), "averaged"
        else:
            self._note_if_unlike(name, [_Values.of(array) for array in arrays])
            return first
        self._changes.append(Change("combined", f"{verb} from {len(entries):,} inputs", name))
        result = first.with_data(values, [None, *range(len(first.shape))] if how.stacks else None)
        final = first.final_dtype or arrays[0].dtype
        result = replace(result, final_dtype=None if final == values.dtype else final)
        is_sparse = first.stype != DENSE and first.stype.allows_rank(len(result.shape))
        return with_storage_type(result, first.stype) if is_sparse else result

    def _items(self, name: str, parts: list[Opaque]) -> Opaque:
        if not all(
            part.items and part.items.what == parts[0].items.what
            for part in parts
            if parts[0].items
        ):
            raise UsageError("it is of another kind in some inputs")
        has_axes = parts[0].shape and self._how.weights is None
        axis = self._axis_of(name, parts[0]) if has_axes else None
        self._check_alike(parts, None if self._how.stacks else axis)
        if axis is None:
            self._note_if_unlike(name, [_Values.of(part) for part in parts])
            return parts[0]
        try:
            return joined_items(
                [sliced_items(p, None) if self._how.stacks else p for p in parts], axis
            )
        except TypeError:
            raise UsageError("its type differs among the inputs") from None

    def _note_if_unlike(self, name: str, values: list[_Values]) -> None:
        """Of what is kept once, say if the inputs differ. Unlike grids cannot be combined."""
        pairs = zip(self._paths[1:], values[1:], strict=True)
        if (path := next((path for path, each in pairs if each != values[0]), None)) is None:
            return
        if name in self._coordinates and values[0].size > 1:
            raise UsageError(f"this coordinate has other values in {path} than in {self._paths[0]}")
        message = f"differs among the inputs, as in {path}; that of the first is kept"
        self._changes.append(Change("compatibility", message, name))


class _Values(NamedTuple):
    """A digest of what an array means, whatever the width of its numbers."""

    size: int
    digest: bytes

    @staticmethod
    def of(found: Array | Opaque) -> _Values:
        import hashlib

        def read(box: Box) -> NDArray:
            if isinstance(found, Opaque):
                return found.items.read(box) if found.items else np.empty(0)
            found.read(box, out := np.empty(box_shape(box), found.dtype.carrier), Scratch())
            return out

        digest, shape = hashlib.sha256(), found.shape or ()
        is_null = isinstance(found, Opaque) and found.items and found.items.what == "null"
        for box in () if is_null else slabs(shape, _COMPARED_AT_ONCE):
            values = read(box)
            if values.dtype.kind in "iuf":
                values = values.astype(f"{'f' if values.dtype.kind == 'f' else 'i'}8")
            is_plain = isinstance(found, Array)
            digest.update(values.tobytes() if is_plain else ascii(values.tolist()).encode())
        return _Values(math.prod(shape), digest.digest())


def _common_type(dtypes: list[DType]) -> DType:
    """Return a type that holds every value of them all. Raise if they are of unlike kinds."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    if {dtype.kind for dtype in dtypes} in ({"float"}, {"complex"}):
        return working_type(dtypes)
    if all(dtype.is_integer and dtype != "uint64" for dtype in dtypes):
        return INT64
    names = " and ".join(dict.fromkeys(dtype.name for dtype in dtypes))
    raise UsageError(f"the inputs have it as {names}; cast them to one type first")


def _refused(entry: Entry, error: DltError) -> Entry:
    dtype = dense_array(entry).dtype
    return entry.with_data(Unreadable(dtype, entry.shape, error))
