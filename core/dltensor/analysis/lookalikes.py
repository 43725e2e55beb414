"""Finds the tensors that differ only by name, or by the order of their axes."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from dltensor.analysis.compare import Comparer, Pair
from dltensor.analysis.hashing import sha256_of
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import load_points
from dltensor.engine.mover import Progress
from dltensor.kernels.compare import Tolerance
from dltensor.kernels.sparse import is_stored
from dltensor.model.info import Shape
from dltensor.model.storage import DENSE
from dltensor.transforms.geometry import sliced, transposed, unpacked

# Every order of up to four axes; of more, the first that are tried.
_MOST_ORDERS = 24
_GLANCE_SIDE = 4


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
        if not any(comparer.gaps([each], within)[0].unequal for each in (glance, turned)):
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
    sides = [[e for e in side if _kind(e) in shared and not e.obstacle] for side in (ours, theirs)]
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
