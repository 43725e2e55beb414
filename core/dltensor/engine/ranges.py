"""Copies and casts from one plain range of a file to another, with no boxes and no numpy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dltensor.arrays.base import DirectCopy
from dltensor.arrays.sinks import FileSink
from dltensor.files.direct import PIECE_BYTES, aligned_buffer
from dltensor.files.source import Extent

_COPY_BOXES = 4


class CopyTask(NamedTuple):
    """One thread's share of a range, in items. A cast takes `step` of them at a time."""

    values: DirectCopy
    sink: FileSink
    start: int
    stop: int
    step: int

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.values.widths[1]

    @property
    def offset(self) -> int:
        return self.sink.offset + self.start * self.values.widths[1]

    def copy(self) -> None:
        if self.nbytes == PIECE_BYTES and self.offset % PIECE_BYTES == 0:
            self.sink.file.chooser.run(PIECE_BYTES, self._copy)
        else:
            self._copy(False)

    def _copy(self, is_direct: bool) -> None:
        (source, first, _), (_, after), recode = self.values
        file = self.sink.file
        if is_direct:
            piece = aligned_buffer("write")
            if recode:
                for at, values in self._steps():
                    recode(values, piece[at : at + self._recoded_nbytes(values)])
            else:
                source.read_into(first + self.start, piece)
            file.write_directly(self.offset, piece)
        elif recode:
            room = memoryview(bytearray(min(self.step * after, self.nbytes)))
            for at, values in self._steps():
                recode(values, out := room[: self._recoded_nbytes(values)])
                file.write_at(self.offset + at, out)
        else:
            file.copy_from(Extent(source, first + self.start, self.nbytes), self.offset)

    def _steps(self) -> Iterator[tuple[int, memoryview]]:
        """Read a step at a time. Yield where its output starts within the task's, and its bytes."""
        (source, first, _), (before, after), _ = self.values
        room = memoryview(bytearray(min(self.step, self.stop - self.start) * before))
        for start, stop in _cuts(self.start, self.stop, self.step, self.sink.offset // after):
            source.read_into(first + start * before, values := room[: (stop - start) * before])
            yield (start - self.start) * after, values

    def _recoded_nbytes(self, values: memoryview) -> int:
        return len(values) // self.values.widths[0] * self.values.widths[1]


def copy_small(values: DirectCopy, sink: FileSink) -> None:
    """Move a range with one read and one write."""
    (source, offset, nbytes), (before, after), recode = values
    source.read_into(offset, stored := memoryview(bytearray(nbytes)))
    out = memoryview(bytearray(nbytes // before * after)) if recode else stored
    if recode:
        recode(stored, out)
    sink.file.write_at(sink.offset, out)


def copy_tasks(values: DirectCopy, sink: FileSink, box_nbytes: int) -> list[CopyTask]:
    if not values.recode:
        values = values._replace(widths=(1, 1))
    before, after = values.widths
    step = _power_of_two(box_nbytes // 2 // (before + after))  # so as to stay near the core
    length = _power_of_two(box_nbytes * _COPY_BOXES // after)
    cuts = _cuts(0, values.extent.nbytes // before, length, sink.offset // after)
    return [CopyTask(values, sink, start, stop, step) for start, stop in cuts]


def _cuts(start: int, stop: int, step: int, lead: int) -> list[tuple[int, int]]:
    """Cut a range at round positions of the output, where `lead` items precede the array.

    The system can then cache each write as one large page rather than many.
    """
    first = start - (lead + start) % step
    return [(max(at, start), min(at + step, stop)) for at in range(first, stop, step)]


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
