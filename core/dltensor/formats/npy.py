"""A `.npy` file: one array, or several where `np.save` was called again on an open file."""

from __future__ import annotations

from dltensor.arrays.base import Move, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import FileSink
from dltensor.files.output import DiskFile
from dltensor.formats import base, npy_layout
from dltensor.formats.base import Contents, Input
from dltensor.model import limits
from dltensor.model.info import Other
from dltensor.model.units import counted


def read(file: Input) -> Contents:
    source, contents = file.source, Contents(nameless=True)
    found = [npy_layout.parse(source)]
    while found[-1].array and (left := source.size - found[-1].end):
        if source.read(found[-1].end, min(left, len(npy_layout.MAGIC))) != npy_layout.MAGIC:
            contents.others.append(Other("(trailing data)", counted(left, "byte")))
            break
        found.append(npy_layout.parse(source, found[-1].end))
        limits.TENSORS.check(len(found))
    for number, (array, _, kind) in enumerate(found):
        name = file.stem if len(found) == 1 else str(number)
        if array:
            contents.add(Entry.dense(name, array))
        else:
            contents.others.append(Other(name, kind))
    return contents


class Writer(base.Writer):
    def lay_out(self) -> int:
        (self._entry,) = self.contents.entries.values()
        self._header = npy_layout.header_for(self._entry.dtype, self._entry.shape)
        self.changes += npy_layout.caveats([self._entry.dtype])
        return len(self._header) + self._entry.data.memory_nbytes

    def write(self, file: DiskFile, move: Move) -> None:
        file.truncate(self.nbytes)
        file.write_at(0, self._header)
        data = self._entry.data
        move([Transfer(self._entry.name, data, FileSink(file, len(self._header), data))])
