"""The edits that a job is asked for, and the records in which `stages.py` plans them."""

from __future__ import annotations

import math
import operator
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.views import Cast
from dltensor.formats.base import Contents
from dltensor.kernels.cast import CastCounts, Overflow, parse_overflow, unit_roundoff
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import UsageError
from dltensor.model.info import Change, ChangeKind
from dltensor.model.storage import StorageType
from dltensor.transforms.geometry import AxisSources, Geometry
from dltensor.transforms.select import Patterns, Rename, as_list, included, matching

_SIZE = operator.itemgetter(0)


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
    drop_minus_zeros: bool = False
    salvage: bool = False

    def selected(self, names: Collection[str]) -> set[str]:
        """Return the names that `-i` and `-x` leave. Here a pattern need not match any."""
        kept, dropped = (
            set().union(*(matching(pattern, names, required=False) for pattern in patterns))
            for patterns in (self.include, self.exclude)
        )
        return (kept if self.include else set(names)) - dropped

    def changed(self, names: Collection[str]) -> set[str]:
        """Return those of the names whose values or shape the edits change."""
        globs = [*self.casts, *(step.glob for step in self.geometry.steps)]
        if self.dtype or None in globs:
            return set(names)
        return set().union(*(matching(glob or "", names, required=False) for glob in globs))

    @staticmethod
    def parse(
        include: Patterns | None,
        exclude: Patterns,
        rename: Patterns,
        dtype: Any,
        cast: Mapping[str, Any] | None,
        overflow: str,
        stype: StorageType | str | None,
        drop_minus_zeros: bool = False,
    ) -> Edits:
        return Edits(
            include=included(include),
            exclude=as_list(exclude),
            renames=tuple(map(Rename.parse, as_list(rename))),
            dtype=None if dtype is None else _dtype_asked(dtype),
            casts={glob: _dtype_asked(spec) for glob, spec in (cast or {}).items()},
            overflow=parse_overflow(overflow),
            stype=None if stype is None else StorageType.parse(stype),
            drop_minus_zeros=drop_minus_zeros,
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
    """What the stages share. `dtypes` are those that the target can hold, and `source` the input.

    `opaque` are the strings and records that the target can hold, which the stages edit too. They
    add to `changes` and `casts`. A cast counts its losses as its values are read.
    """

    edits: Edits
    dtypes: Set[DType]
    source: Contents
    opaque: dict[str, Opaque] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    casts: list[tuple[str, Cast]] = field(default_factory=list)
    keeps_vectors: bool = False  # whether --dtype leaves tensors of rank 1 as they are
    unlimited: set[str] | None = None  # the source's dimensions that may grow, once renamed
    old_names: dict[str, str] = field(default_factory=dict)  # of `opaque`, once renamed
    cuts: dict[str, AxisSources] = field(default_factory=dict)  # by old name, once reshaped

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
            over, under, rounded, *_ = counts.get(name, CastCounts())
            if over:
                yield Change("overflow", f"values {fate} {cast.dtype}: {over:,}", name, over)
            if under:
                message = f"values flushed to zero in {cast.dtype}: {under:,}"
                yield Change("underflow", message, name, under)
            if rounded:
                message = f"integers that {cast.dtype} had to round: {rounded:,}"
                yield Change("rounded", message, name, rounded)
        errors = [
            (counts[name].relative_l2, name, c.dtype) for name, c in self.casts if name in counts
        ]
        yield from _worst_error([found for found in errors if found[0]])


def _worst_error(errors: list[tuple[float, str, DType]]) -> Iterator[Change]:
    """Yield the worst of the casts' errors, and warn if any is far beyond its type's rounding."""
    # Rounding alone leaves about 0.4 of the unit roundoff, and never more than the whole.
    beyond = [found for found in errors if found[0] > 2 * (unit_roundoff(found[2]) or math.inf)]
    if errors and max(errors, key=_SIZE) not in beyond:
        error, name, dtype = max(errors, key=_SIZE)
        message = f"relative error {error:.2g} in {dtype}, the worst of any tensor"
        yield Change("cast_error", message, name, relative_l2=error)
    if beyond:
        error, name, dtype = max(beyond, key=_SIZE)
        among = f" (the worst of {len(beyond):,} such tensors)" if len(beyond) > 1 else ""
        message = (
            f"relative error {error:.2g} in {dtype}{among}, far beyond that type's rounding; "
            "the values are too small or too large for it, so give them a wider dtype with --cast"
        )
        yield Change("precision", message, name, relative_l2=error)


def _dtype_asked(spec: Any) -> DType:
    """Parse the dtype of a cast. The name of one of llama.cpp's mixes gets advice of its own."""
    if isinstance(spec, str) and re.match(r"(?i)[it]?q\d", spec) and spec.lower() not in DTYPES:
        from dltensor.kernels.blocks import ENCODERS

        able = " or ".join(ENCODERS)
        advice = f"`dlt convert` to .gguf can write {able}, and llama-quantize the others"
        raise UsageError(f'unknown dtype "{spec}"; {advice}')
    return DType.parse(spec)
