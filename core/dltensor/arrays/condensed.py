"""Reads an array that is mostly repetition without visiting every place.

That serves any job to which the order of the values does not matter. The repetition is the fill
value of chunks that were never written, or an axis of stride 0.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.derived import Derived
from dltensor.model.box import Box, box_shape, boxes_of_run, tile_count, tile_counts, unravelled
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray

# Otherwise plain reading is about as quick as finding out what to skip.
_LEAST_GAIN, _LEAST_VALUES, _LEAST_CHUNKS = 4, 1 << 14, 64
_MOST_BOXES = 1 << 18


class Sample(NamedTuple):
    """A box to read, each of whose values is the first, in C order, of `times` equal ones."""

    box: Box
    times: int


class SampleRun(NamedTuple):
    """Some of a sample's values, flat, starting at its value number `start`."""

    values: NDArray
    sample: Sample
    start: int

    def index_of(self, at: int) -> Shape:
        """Return the index of one of the values in the array that was condensed."""
        inside = unravelled(self.start + at, box_shape(self.sample.box))
        return tuple(axis.start + n for axis, n in zip(self.sample.box, inside, strict=True))


class Condensed(Derived):
    """The samples of an array, end to end."""

    def __init__(self, array: Array, samples: Sequence[Sample]) -> None:
        sizes = (math.prod(box_shape(sample.box)) for sample in samples)
        self._samples, self._starts = samples, [0, *itertools.accumulate(sizes)]
        super().__init__((array,), array.dtype, (self._starts[-1],))

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        return ()

    def check_written(self, most_nbytes: int | None = None) -> None:
        """Do nothing, since unwritten chunks are not filled in."""

    def runs(self, box: Box, values: NDArray) -> Iterator[SampleRun]:
        at, number = box[0].start, bisect.bisect_right(self._starts, box[0].start) - 1
        while len(values):
            count = self._starts[number + 1] - at
            yield SampleRun(values[:count], self._samples[number], at - self._starts[number])
            values, at, number = values[count:], at + count, number + 1

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for room, (outer, _), start in self.runs(box, out):
            for run in boxes_of_run(start, start + len(room), box_shape(outer)):
                pairs = zip(outer, run, strict=True)
                inner = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in pairs)
                count = math.prod(shape := box_shape(run))
                self.inputs[0].read(inner, room[:count].reshape(shape), scratch)
                room = room[count:]


def sample_runs(array: Array, box: Box, values: NDArray) -> Iterator[SampleRun]:
    """Split a box that was read from an array, condensed or not, into its samples."""
    if isinstance(array, Condensed):
        return array.runs(box, values)
    return iter([SampleRun(values.reshape(-1), Sample(box, 1), 0)])


def condensed(*arrays: Array) -> Sequence[Array]:
    """Sample arrays of one shape at the same places, or return them if that gains little."""
    if arrays[0].repetition() is None:
        return arrays
    samples = _of_views(arrays) or _of_chunks(arrays)
    return [Condensed(array, samples) for array in arrays] if samples else arrays


def _of_views(arrays: Sequence[Array]) -> list[Sample]:
    if arrays[0].size < _LEAST_VALUES:
        return []
    shape, moving = arrays[0].shape, set[int]()
    for found in (array.repetition() for array in arrays):
        if not found or found.strides is None:
            return []
        moving.update(axis for axis, stride in enumerate(found.strides) if stride)
    box = tuple(slice(0, dim if axis in moving else 1) for axis, dim in enumerate(shape))
    times = arrays[0].size // math.prod(box_shape(box))
    return [Sample(box, times)] if times >= _LEAST_GAIN else []


def _of_chunks(arrays: Sequence[Array]) -> list[Sample]:
    """Sample each chunk that any array has written, and one value of the first that none has."""
    shape, size, written = arrays[0].shape, arrays[0].size, set[Shape]()
    unit = shape
    for found in (array.repetition() for array in arrays):
        if not found or found.chunk is None or not size:
            return []
        chunks = tile_count(shape, found.chunk)
        if size < _LEAST_VALUES and chunks < _LEAST_CHUNKS:
            return []
        positions = found.written(min(chunks // _LEAST_GAIN, _MOST_BOXES))
        if positions is None or (positions and written and found.chunk != unit):
            return []
        unit = found.chunk if positions else unit
        written.update(positions)

    def box_at(position: Shape, sides: Shape) -> Box:
        axes = zip(position, unit, sides, shape, strict=True)
        return tuple(slice(at * step, min(at * step + n, dim)) for at, step, n, dim in axes)

    counts = tile_counts(shape, unit)
    every = (unravelled(number, counts) for number in range(math.prod(counts)))
    absent = next(position for position in every if position not in written)
    samples = [Sample(box_at(position, unit), 1) for position in sorted(written)]
    rest = size - sum(math.prod(box_shape(sample.box)) for sample in samples)
    return [*samples, Sample(box_at(absent, (1,) * len(shape)), rest)]
