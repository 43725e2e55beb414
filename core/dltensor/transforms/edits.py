"""The edits that a job is asked for, and the records in which `stages.py` plans them."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dltensor.arrays.entry import Entry
from dltensor.arrays.views import Cast
from dltensor.kernels.cast import CastCounts, Overflow, parse_overflow
from dltensor.model.dtype import DType
from dltensor.model.info import Change, ChangeKind
from dltensor.model.storage import StorageType
from dltensor.transforms.geometry import Geometry
from dltensor.transforms.select import Patterns, Rename, as_list, included, matching


@dataclass(frozen=True)
class Edits:
    """What the flags ask to have done to the tensors, parsed. It is plain data."""

    include: Patterns = ()
    exclude: Patterns = ()
    renames: tuple[Rename, ...] = ()
    dtype: DType | None = None
    casts: Mapping[str, DType] = field(default_factory=dict)
    overflow: Overflow = "error"
    stype: StorageType | None = None
    geometry: Geometry = field(default_factory=Geometry)

    def selected(self, names: Collection[str]) -> set[str]:
        """Return the names that `-i` and `-x` leave. Here a pattern need not match any."""
        kept, dropped = (
            set().union(*(matching(pattern, names, required=False) for pattern in patterns))
            for patterns in (self.include, self.exclude)
        )
        return (kept if self.include else set(names)) - dropped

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
    """One tensor of the output, and the entries of the inputs that it is made from."""

    sources: tuple[Entry, ...]
    result: Entry

    @property
    def source(self) -> Entry:
        """The first source, whose name `-i` and `--cast` match."""
        return self.sources[0]

    def with_result(self, result: Entry) -> TensorPlan:
        return self if result is self.result else TensorPlan(self.sources, result)


@dataclass
class PlanContext:
    """What the stages share. `dtypes` are those that the target can hold.

    The stages add to `changes` and `casts`. A cast counts its losses as its values are read.
    """

    edits: Edits
    dtypes: Set[DType]
    changes: list[Change] = field(default_factory=list)
    casts: list[tuple[str, Cast]] = field(default_factory=list)

    def note(self, kind: ChangeKind, message: str, name: str) -> None:
        # Interned, because a model repeats a few messages for every one of its tensors.
        self.changes.append(Change(kind, sys.intern(message), name))

    def take_cast_counts(self) -> dict[str, CastCounts]:
        """Return each tensor's losses in the values that were read since the last call."""
        counts = {name: cast.counts for name, cast in self.casts if cast.counts}
        for _, cast in self.casts:
            cast.counts = None
        return counts

    def cast_losses(self, counts: Mapping[str, CastCounts]) -> Iterator[Change]:
        fate = "clamped to fit" if self.edits.overflow == "saturate" else "that did not fit"
        for name, cast in self.casts:
            over, under, rounded = counts.get(name, CastCounts())
            if over:
                yield Change("overflow", f"values {fate} {cast.dtype}: {over:,}", name, over)
            if under:
                message = f"values flushed to zero in {cast.dtype}: {under:,}"
                yield Change("underflow", message, name, under)
            if rounded:
                message = f"integers that {cast.dtype} had to round: {rounded:,}"
                yield Change("rounded", message, name, rounded)
