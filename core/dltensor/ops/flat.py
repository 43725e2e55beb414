"""The short way from one file to another, for values that lie flat at both ends.

With no boxes and no numpy, the commonest conversions spend almost no time in Python.
"""

from __future__ import annotations

from collections.abc import Iterator

from dltensor.arrays.base import Flat
from dltensor.arrays.sinks import FileSink
from dltensor.files.source import Extent

_COPY_BOXES, _RECODE_STEPS = 8, 32


def stretches(flat: Flat, box_nbytes: int) -> list[range]:
    """The items, dealt out to tasks. The step of each is what it takes at once."""
    before, after = flat.widths
    count = flat.extent.nbytes // before
    if flat.recode:
        step = max(box_nbytes // 2 // (before + after), 1)  # half a box stays nearer the core
        length = step * _RECODE_STEPS
    else:
        step = length = max(box_nbytes * _COPY_BOXES // before, 1)
    return [range(start, min(start + length, count), step) for start in range(0, count, length)]


def copy_stretch(flat: Flat, items: range, sink: FileSink) -> None:
    (file, offset, _), (before, after) = flat.extent, flat.widths
    if flat.recode is None:
        part = Extent(file, offset + items.start * before, (items.stop - items.start) * before)
        sink.file.copy_from(part, sink.offset + items.start * after)
        return
    for start, values, out in _steps(items, before, after):
        file.read_into(offset + start * before, values)
        flat.recode(values, out)
        sink.file.write_at(sink.offset + start * after, out)


def _steps(items: range, before: int, after: int) -> Iterator[tuple[int, memoryview, memoryview]]:
    longest = min(items.step, items.stop - items.start)
    source, target = (memoryview(bytearray(longest * width)) for width in (before, after))
    for start in items:
        count = min(items.step, items.stop - start)
        yield start, source[: count * before], target[: count * after]
