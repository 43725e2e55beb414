"""Compares tensors value by value, and finds those that differ only by name or axis order.

Formats and storage types need not match. Bits are compared first, which is cheap. Only a pair
whose bits differ is read again and measured.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dltensor.analysis.hashing import sha256_of
from dltensor.arrays.base import Array, Scratch, Sink, Transfer
from dltensor.arrays.condensed import condensed, sample_runs
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array, load_points
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.compare import DiffStats, Tolerance, diff_stats, same_bits
from dltensor.kernels.sparse import aligned, is_stored
from dltensor.model.box import Box, c_strides, whole
from dltensor.model.errors import located
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE
from dltensor.transforms.geometry import sliced, transposed, unpacked

# Every order of up to four axes; of more, the first that are tried.
_MOST_ORDERS = 24
_GLANCE_SIDE = 4


class Pair(NamedTuple):
    a: Entry
    b: Entry

    @property
    def is_sparse(self) -> bool:
        return DENSE not in (self.a.stype, self.b.stype)


class _PairSink(Sink):
    """Reads, for each box that it is given, the same box of another array."""

    def __init__(self, other: Array, scratches: threading.local) -> None:
        other.check_readable()
        self.grid, self._other, self._scratches = other.grid, other, scratches
        other.prefetch(whole(other.shape))

    def write(self, box: Box, encoded: NDArray) -> None:
        scratch = vars(self._scratches).setdefault("scratch", Scratch())
        with scratch.array(encoded.shape, self._other.dtype) as values:
            self._other.read(box, values, scratch)
            self.compare(box, encoded, values)

    def compare(self, box: Box, ours: NDArray, theirs: NDArray) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self._other.verify()


class _BitsSink(_PairSink):
    """Compares bits, and is done at the first difference."""

    def compare(self, box: Box, ours: NDArray, theirs: NDArray) -> None:
        if not same_bits(ours, theirs):
            self.is_done = True


class _DiffSink(_PairSink):
    gap: DiffStats

    def __init__(self, a: Array, b: Array, scratches: threading.local, within: Tolerance) -> None:
        self._strides = c_strides(a.shape)
        self.ours, theirs = condensed(a, b)
        super().__init__(theirs, scratches)
        self._within = within
        self._found: list[tuple[list[int], DiffStats]] = []

    def compare(self, box: Box, ours: NDArray, theirs: NDArray) -> None:
        sides = sample_runs(self.ours, box, ours), sample_runs(self._other, box, theirs)
        for a, b in zip(*sides, strict=True):
            gap = diff_stats(a.values, self.ours.dtype, b.values, self._other.dtype, self._within)
            if gap.first is not None:
                first = sum(map(operator.mul, a.index_of(gap.first), self._strides))
                gap = gap._replace(first=first)
            self._found.append(([axis.start for axis in box], gap.repeated(a.sample.times)))

    def finish(self) -> None:
        super().finish()
        in_order = sorted(self._found, key=lambda found: found[0])
        self.gap, self._found = (
            functools.reduce(DiffStats.plus, (gap for _, gap in in_order), DiffStats()),
            [],
        )


class Comparer:
    def __init__(
        self, threads: int | None, progress: Progress | None, spill_folder: str | None = None
    ) -> None:
        self._mover = functools.partial(Mover, threads, progress, spill_folder=spill_folder)
        self._scratches = threading.local()

    def not_identical(self, pairs: list[Pair]) -> list[Pair]:
        """Return the pairs not shown equal bit for bit. Some may be equal in value."""
        facing = [[condensed(*both) for both in _alike_arrays(pair)] for pair in pairs]
        sinks: list[list[_BitsSink]] = []

        def transfers() -> Iterator[Transfer]:
            for pair, arrays in zip(pairs, facing, strict=True):
                with located(name=pair.b.name):
                    sinks.append([_BitsSink(b, self._scratches) for _, b in arrays])
                for (a, _), sink in zip(arrays, sinks[-1], strict=True):
                    yield Transfer(pair.a.name, a, sink)

        self._mover(sum(a.nbytes for arrays in facing for a, _ in arrays))(transfers())
        outcomes = zip(pairs, sinks, strict=True)
        return [pair for pair, used in outcomes if not used or any(sink.is_done for sink in used)]

    def measure(self, pairs: list[Pair], within: Tolerance) -> list[DiffStats]:
        """Measure how each pair differs. `first` is then a flat position in C order."""
        dense = [(at, dense_array(p.a), p) for at, p in enumerate(pairs) if not p.is_sparse]
        sinks: dict[int, _DiffSink] = {}

        def transfers() -> Iterator[Transfer]:
            for at, a, pair in dense:
                with located(name=pair.b.name):
                    sinks[at] = _DiffSink(a, dense_array(pair.b), self._scratches, within)
                yield Transfer(pair.a.name, sinks[at].ours, sinks[at])

        self._mover(sum(a.nbytes for _, a, _ in dense))(transfers())
        return [
            sinks[at].gap if at in sinks else _sparse_diff(pair, within)
            for at, pair in enumerate(pairs)
        ]


def _alike_arrays(pair: Pair) -> list[tuple[Array, Array]]:
    """Return the arrays whose equal bits would show the tensors equal, if there are any."""
    a, b = pair
    if a.stype == b.stype:
        parts = list(zip(a.parts.values(), b.parts.values(), strict=True))
        if all((x.dtype, x.shape) == (y.dtype, y.shape) for x, y in parts):
            return parts
    values = dense_array(a), dense_array(b)
    return [values] if not pair.is_sparse and values[0].dtype == values[1].dtype else []


def _sparse_diff(pair: Pair, within: Tolerance) -> DiffStats:
    with located(name=pair.a.name):
        positions, a, b = aligned(load_points(pair.a), load_points(pair.b))
    gap = diff_stats(a, pair.a.dtype, b, pair.b.dtype, within)
    return gap if gap.first is None else gap._replace(first=int(positions[gap.first]))


@dataclass(frozen=True)
class Lookalike:
    """Names on one side only whose values are equal, perhaps once A is `transposed`."""

    a: str
    b: str
    transposed: Shape | None


def transposing_axes(pair: Pair, comparer: Comparer, within: Tolerance) -> Shape | None:
    for axes in _orders(pair.a.shape, pair.b.shape):
        turned = Pair(transposed(unpacked(pair.a), axes), unpacked(pair.b))
        # A corner rules most orders out, for a few small reads.
        glance = Pair(*(sliced(entry, (slice(_GLANCE_SIDE),) * len(axes)) for entry in turned))
        if not any(comparer.measure([each], within)[0].unequal for each in (glance, turned)):
            return axes
    return None


def _orders(a: Shape, b: Shape) -> Iterator[Shape]:
    if sorted(a) == sorted(b):
        backwards = itertools.permutations(reversed(range(len(a))))
        for axes in itertools.islice(backwards, _MOST_ORDERS):
            if tuple(a[axis] for axis in axes) == b and list(axes) != sorted(axes):
                yield axes


def find_lookalikes(
    only_a: list[Entry], only_b: list[Entry], progress: Progress | None
) -> list[Lookalike]:
    found: list[Lookalike] = []
    for turn in (False, True):
        taken_a, taken_b = {match.a for match in found}, {match.b for match in found}
        theirs = [unpacked(entry) for entry in only_b if entry.name not in taken_b]
        ours = [unpacked(entry) for entry in only_a if entry.name not in taken_a]
        if turn:
            kinds = set(map(_kind, theirs))
            ours = [
                transposed(entry, (1, 0))
                for entry in ours
                if len(entry.shape) == 2 and (entry.dtype, entry.shape[::-1]) in kinds
            ]
        found += (
            Lookalike(a, b, (1, 0) if turn else None)
            for a, b in _equal_ones(ours, theirs, progress)
        )
    return found


def _kind(entry: Entry) -> Hashable:
    return entry.dtype, entry.shape


def _equal_ones(
    ours: list[Entry], theirs: list[Entry], progress: Progress | None
) -> Iterator[tuple[str, str]]:
    shared = set(map(_kind, ours)) & set(map(_kind, theirs))
    sides = [
        [e for e in side if _kind(e) in shared and not e.read_error] for side in (ours, theirs)
    ]
    with_dense = {_kind(entry) for side in sides for entry in side if entry.stype == DENSE}

    def marks(entries: list[Entry]) -> Iterator[tuple[str, Hashable]]:
        digests = sha256_of([e for e in entries if _kind(e) in with_dense], progress)
        for entry in entries:
            yield entry.name, (_kind(entry), digests.get(entry.name) or _digest_of_points(entry))

    waiting: dict[Hashable, list[str]] = {}
    for name, mark in reversed(list(marks(sides[1]))):
        waiting.setdefault(mark, []).append(name)
    for name, mark in marks(sides[0]):
        if waiting.get(mark):
            yield name, waiting[mark].pop()


def _digest_of_points(entry: Entry) -> str:
    positions, values = load_points(entry)
    kept = is_stored(values, entry.dtype)
    return hashlib.sha256(positions[kept].tobytes() + values[kept].tobytes()).hexdigest()
