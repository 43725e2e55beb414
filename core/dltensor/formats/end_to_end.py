"""The writer of formats that are a header and then the tensors' plain bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dltensor.arrays.base import Move, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import FileSink, PackedFileSink
from dltensor.files.output import DiskFile
from dltensor.formats.base import Writer


class EndToEnd(Writer):
    """`lay_out` sets `header`, and returns the exact size."""

    header: bytes | bytearray = b""
    packs_sub_bytes = True

    def write(self, file: DiskFile, move: Move) -> None:
        file.truncate(self.nbytes)
        file.write_at(0, self.header)
        move(self.transfers(file))

    def in_order(self) -> Iterable[Entry]:
        return self.contents.entries.values()

    def transfers(self, file: DiskFile) -> Iterator[Transfer]:
        """Override this where anything lies between the tensors."""
        offset = len(self.header)
        for entry in self.in_order():
            data, is_packed = entry.data, self.packs_sub_bytes and entry.dtype.bits < 8
            sink = PackedFileSink if is_packed else FileSink
            yield Transfer(entry.name, data, sink(file, offset, data))
            offset += data.nbytes if is_packed else data.memory_nbytes
