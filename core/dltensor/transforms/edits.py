"""The edits that a user can ask for on the way: select, rename, reshape, cast, storage type."""

from __future__ import annotations

import fnmatch
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import quantize
from dltensor.arrays.sparse import canonical, dense_array
from dltensor.arrays.views import Cast, Reshaped
from dltensor.kernels import sparse
from dltensor.kernels.cast import CastCounts, Caster, Overflow, parse_overflow
from dltensor.model import limits
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.errors import UnsupportedError, UsageError, located
from dltensor.model.info import Change, ChangeKind, parse_dims, shape_text
from dltensor.model.storage import DENSE, StorageType
from dltensor.model.units import abbreviate
from dltensor.transforms.geometry import Geometry, parse_index
from dltensor.transforms.select import (
    Patterns,
    Rename,
    as_list,
    included,
    matching,
    renamed,
    select,
)
from dltensor.transforms.storage import with_storage_type

# The kinds of tensor that `--dtype` casts, by the kind that it names.
_FLOATS, _INTEGERS = ("float", "block"), ("int", "uint")
_REACH = {"float": _FLOATS, "block": _FLOATS, "int": _INTEGERS, "uint": _INTEGERS}


@dataclass(frozen=True)
class Edits:
    include: Patterns = ()
    exclude: Patterns = ()
    renames: tuple[Rename, ...] = ()
    dtype: DType | None = None
    casts: Mapping[str, DType] = field(default_factory=dict)
    overflow: Overflow = "error"
    stype: StorageType | None = None
    geometry: Geometry = field(default_factory=Geometry)

    def wants(self, name: str) -> bool:
        """Whether the patterns would select something of that name, were it a tensor."""

        def is_among(patterns: Patterns) -> bool:
            return any(name == each or fnmatch.fnmatchcase(name, each) for each in patterns)

        return (not self.include or is_among(self.include)) and not is_among(self.exclude)

    def with_geometry(
        self,
        index: Any,
        axes: str | Iterable[int] | None,
        shape: str | Iterable[int] | None,
    ) -> Edits:
        geometry = Geometry(
            None if index is None else parse_index(index),
            None if axes is None else parse_dims(axes, "--transpose", "1,0", -limits.RANK.most),
            None if shape is None else parse_dims(shape, "--reshape", "2x-1"),
        )
        return replace(self, geometry=geometry)

    @staticmethod
    def parse(
        include: Patterns | None,
        exclude: Patterns,
        rename: Patterns,
        dtype: Any,
        cast: Mapping[str, Any] | None,
        overflow: str,
        stype: StorageType | str | None,
    ) -> Edits:
        return Edits(
            include=included(include),
            exclude=as_list(exclude),
            renames=tuple(map(Rename.parse, as_list(rename))),
            dtype=None if dtype is None else DType.parse(dtype),
            casts={glob: DType.parse(spec) for glob, spec in (cast or {}).items()},
            overflow=parse_overflow(overflow),
            stype=None if stype is None else StorageType.parse(stype),
        )


class TensorPlan(NamedTuple):
    """One tensor, as it is and as it will be."""

    source: Entry
    result: Entry


def _divides(entry: Entry, dtype: DType) -> bool:
    return bool(entry.shape) and entry.shape[-1] % dtype.block_size == 0


class Edited:
    """Entries with the edits applied. Casts happen, and are counted, as the values are read.

    A quantized tensor stays so only if its type is among those that the target `keeps`.
    """

    def __init__(self, entries: Mapping[str, Entry], edits: Edits, keeps: Set[DType]) -> None:
        self.changes: list[Change] = []
        self._edits, self._keeps = edits, keeps
        self._caster = functools.cache(Caster)
        self._casts: list[tuple[str, Cast]] = []
        for dtype in filter(None, (edits.dtype, *edits.casts.values())):
            if dtype.kind == "block" and dtype not in keeps:
                raise UnsupportedError(f"only a gguf file can hold {dtype}")
        chosen = select(entries, edits.include, edits.exclude)
        for entry in chosen:
            entry.check_readable()
        names = renamed([entry.name for entry in chosen], edits.renames)
        shaped = {e.name: self._shaped(e, name) for e, name in zip(chosen, names, strict=True)}
        dtypes = self._dtypes(shaped)
        self.steps = [
            TensorPlan(
                entry, self._laid_out(self._cast(shaped[entry.name], dtypes.get(entry.name)))
            )
            for entry in chosen
        ]

    def take_cast_counts(self) -> dict[str, CastCounts]:
        """What the casts have done to the values read since this was last called."""
        cast_counts = {name: cast.counts for name, cast in self._casts if cast.counts}
        for _, cast in self._casts:
            cast.counts = None
        return cast_counts

    def losses(self, cast_counts: Mapping[str, CastCounts]) -> Iterator[Change]:
        fate = "clamped to fit" if self._edits.overflow == "saturate" else "that did not fit"
        for name, cast in self._casts:
            over, under, rounded = cast_counts.get(name, CastCounts())
            if over:
                yield Change("overflow", f"values {fate} {cast.dtype}: {over:,}", name, over)
            if under:
                message = f"values flushed to zero in {cast.dtype}: {under:,}"
                yield Change("underflow", message, name, under)
            if rounded:
                message = f"integers that {cast.dtype} had to round: {rounded:,}"
                yield Change("rounded", message, name, rounded)

    def _shaped(self, entry: Entry, name: str) -> Entry:
        if name != entry.name:
            self.changes.append(Change("renamed", f'renamed from "{entry.name}"', name))
            entry = replace(entry, name=name)
        if not self._edits.geometry.is_asked:
            return entry
        if entry.dtype.kind == "block":
            entry = self._dequantized(entry)
        return self._edits.geometry.apply(entry, self.changes)

    def _dtypes(self, entries: dict[str, Entry]) -> dict[str, DType]:
        """The dtype asked for each tensor. Both are keyed by old name. A later `--cast` wins."""
        casts = self._edits.casts.items()
        asked = {name: dtype for glob, dtype in casts for name in matching(glob, entries)}
        dtype, rest = self._edits.dtype, {n: e for n, e in entries.items() if n not in asked}
        if dtype is None or not rest:
            return asked
        if len(entries) == 1:
            return dict.fromkeys(rest, dtype)
        floats = [name for name, entry in rest.items() if entry.dtype.kind in _FLOATS]
        hint = f"choose tensors with --cast 'GLOB={dtype}'"
        if floats and dtype.kind in (*_INTEGERS, "bool"):
            raise UsageError(
                f"--dtype {dtype} would truncate floats such as {abbreviate(floats)}; {hint}"
            )
        reach = _REACH.get(dtype.kind, (dtype.kind,))
        reached = [name for name, entry in rest.items() if entry.dtype.kind in reach]
        if not reached:
            raise UsageError(f"--dtype {dtype} finds no {reach[0]} tensor to cast; {hint}")
        if dtype.kind == "block":
            reached = [n for n in reached if len(rest[n].shape) > 1 and _divides(rest[n], dtype)]
            if not reached:
                raise UsageError(
                    f"--dtype {dtype} finds no float matrix whose rows divide into blocks of "
                    f"{dtype.block_size}"
                )
        return dict.fromkeys(reached, dtype) | asked

    def _cast(self, entry: Entry, dtype: DType | None) -> Entry:
        name = entry.name
        if dtype is None and self._edits.dtype:
            why = "--cast would cast it"
            if entry.dtype.kind in _FLOATS and self._edits.dtype.kind == "block":
                why = f"not a matrix whose rows divide into {self._edits.dtype.block_size}s"
            self._note("not_cast", f"left as {entry.dtype}; {why}", name)
        stays = dtype is None or dtype == entry.dtype
        if entry.dtype.kind == "block" and not (stays and entry.dtype in self._keeps):
            entry = self._dequantized(entry)
        if dtype is None or dtype == entry.dtype:
            return entry
        self._note("cast", f"cast from {entry.dtype} to {dtype}", name)
        with located(name=name):
            if dtype.kind == "block":
                return self._quantized(entry, dtype)
            return self._in_dtype(entry, dtype)

    def _dequantized(self, entry: Entry) -> Entry:
        values = dense_array(entry)
        values.check_readable(entry.name)
        self._note("dequantized", f"dequantized from {entry.dtype} to float32", entry.name)
        return entry.with_data(values)

    def _quantized(self, entry: Entry, dtype: DType) -> Entry:
        if not _divides(entry, dtype):
            raise UnsupportedError(
                f"{dtype} needs a last axis that divides into blocks of {dtype.block_size}, "
                f"and the shape is {shape_text(entry.shape)}"
            )
        values = self._in_dtype(with_storage_type(entry, DENSE), FLOAT32).data
        return entry.with_data(quantize(values, dtype))

    def _in_dtype(self, entry: Entry, dtype: DType) -> Entry:
        if dtype == entry.dtype:
            return entry
        caster = self._caster(entry.dtype, dtype, self._edits.overflow)
        sparse.check_layout(entry.stype, entry.shape, dtype)
        entry = canonical(entry)  # repeats must add up before they are rounded
        # The two commute, and the mover can reshape cheaply only what it finds outermost.
        data = entry.data
        values = data.flattened()
        self._casts.append((entry.name, cast := Cast(values, caster)))
        data = cast if values is data else Reshaped(cast, data.shape)
        return entry.with_parts(entry.stype, entry.shape, entry.parts | {"data": data})

    def _laid_out(self, entry: Entry) -> Entry:
        stype = self._edits.stype
        if stype is None or stype == entry.stype:
            return entry
        try:
            sparse.check_layout(stype, entry.shape, entry.dtype)
        except UnsupportedError as error:
            self._note("stype", f"left as {entry.stype}: {error.detail}", entry.name)
            return entry
        self._note("stype", f"changed from {entry.stype} to {stype}", entry.name)
        return with_storage_type(entry, stype)

    def _note(self, kind: ChangeKind, message: str, name: str) -> None:
        # Interned, because a model repeats a few messages for every one of its tensors.
        self.changes.append(Change(kind, sys.intern(message), name))
