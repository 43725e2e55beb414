"""A `.npy` file: one array, or several where `np.save` was called again on an open file."""

from __future__ import annotations

from dltensor.arrays.entry import Entry
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.formats.shared import npy
from dltensor.model import limits
from dltensor.model.info import Other
from dltensor.model.units import pluralize


def read(file: Input) -> Contents:
    source, contents = file.source, Contents(nameless=True)
    found = [npy.parse(source)]
    while found[-1].array and (left := source.size - found[-1].end):
        if source.read(found[-1].end, min(left, len(npy.MAGIC))) != npy.MAGIC:
            contents.others.append(Other("(trailing data)", pluralize(left, "byte")))
            break
        found.append(npy.parse(source, found[-1].end))
        limits.TENSORS.check(len(found))
    for number, (array, _, kind) in enumerate(found):
        name = file.stem if len(found) == 1 else str(number)
        if array:
            contents.add(Entry.dense(name, array))
        else:
            contents.others.append(Other(name, kind))
    return contents


class Writer(ContiguousWriter):
    packs_sub_bytes = False

    def lay_out(self) -> int:
        (entry,) = self.contents.entries.values()
        self.header = npy.header_for(entry.dtype, entry.shape)
        self.changes += npy.caveats([entry.dtype])
        return len(self.header) + entry.data.memory_nbytes
