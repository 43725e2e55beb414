"""The short way from one file to another, for values that lie flat at both ends.

With no boxes and no numpy, the commonest conversions spend almost no time in Python.
"""

from __future__ import annotations

from typing import NamedTuple

from dltensor.arrays.base import Flat
from dltensor.arrays.sinks import FileSink
from dltensor.files.source import Extent

_COPY_BOXES, _RECODE_STEPS = 8, 32


class Stretch(NamedTuple):
    """One task's share of the items, which it moves `step` at a time."""

    flat: Flat
    sink: FileSink
    start: int
    stop: int
    step: int

    def copy(self) -> None:
        (file, offset, _), (before, after), recode = self.flat
        sink = self.sink
        if recode is None:
            part = Extent(file, offset + self.start * before, (self.stop - self.start) * before)
            sink.file.copy_from(part, sink.offset + self.start * after)
            return
        longest = min(self.step, self.stop - self.start)
        source, target = (memoryview(bytearray(longest * width)) for width in (before, after))
        for start, stop in _cuts(self.start, self.stop, self.step, sink.offset // after):
            values, out = source[: (stop - start) * before], target[: (stop - start) * after]
            file.read_into(offset + start * before, values)
            recode(values, out)
            sink.file.write_at(sink.offset + start * after, out)


def stretches(flat: Flat, sink: FileSink, box_nbytes: int) -> list[Stretch]:
    before, after = flat.widths
    if flat.recode:
        step = _power_of_two(box_nbytes // 2 // (before + after))  # so as to stay near the core
        length = step * _RECODE_STEPS
    else:
        step = length = _power_of_two(box_nbytes * _COPY_BOXES // before)
    cuts = _cuts(0, flat.extent.nbytes // before, length, sink.offset // after)
    return [Stretch(flat, sink, start, stop, step) for start, stop in cuts]


def _cuts(start: int, stop: int, step: int, lead: int) -> list[tuple[int, int]]:
    """Pieces that end at round positions of the output, where `lead` items come before the first.

    The system can then cache each write as one large page rather than many.
    """
    first = start - (lead + start) % step
    return [(max(at, start), min(at + step, stop)) for at in range(first, stop, step)]


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
