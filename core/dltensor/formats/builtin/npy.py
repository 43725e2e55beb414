"""A `.npy` file: one array, or several where `np.save` was called again on an open file."""

from __future__ import annotations

from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.formats.shared import npy
from dltensor.model import limits
from dltensor.model.info import Other
from dltensor.model.units import pluralize


def read(file: Input) -> Contents:
    source, contents = file.source, Contents(nameless=True)
    array, end = npy.parse(source)
    found = [array]
    while end and (left := source.size - end):
        if source.read(end, min(left, len(npy.MAGIC))) != npy.MAGIC:
            contents.others.append(Other("(trailing data)", pluralize(left, "byte")))
            break
        array, end = npy.parse(source, end)
        found.append(array)
        limits.TENSORS.check(len(found))
    for number, array in enumerate(found):
        contents.add_named(file.stem if len(found) == 1 else str(number), array)
    return contents


class Writer(ContiguousWriter):
    packs_sub_bytes = False

    def lay_out(self) -> int:
        (entry,) = self.contents.entries.values()
        self.header = npy.header_for(entry.dtype, entry.shape)
        self.changes += npy.caveats([entry.dtype])
        return len(self.header) + entry.data.memory_nbytes
