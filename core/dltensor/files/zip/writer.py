"""Writes zip archives whose members are checksummed and deflated by many threads.

`zipfile` does both on the one thread that writes, which would set the pace of a conversion.
The layout is that of PKWARE's APPNOTE. Sizes are always in zip64 form in local headers, since
they are filled in afterwards. Dates are fixed, so equal content gives equal bytes.
"""

from __future__ import annotations

import struct

from dltensor.codecs.deflate import ZIP, BlockJoiner, Deflater
from dltensor.files.output import DiskFile
from dltensor.files.zip.reader import DEFLATED, SEE_ZIP64, STORED, UTF8_NAME

MAX_NAME_BYTES = 0xFFFF

_VERSION, _FIRST_OF_1980 = 45, 0x21
_MADE_ON_UNIX, _FILE_MODE = 3 << 8, 0o100644 << 16
_ALIGNMENT, _PADDING_FIELD = 64, 0xD935  # Android's zipalign registered this field for the job
_LOCAL_FIXED, _LOCAL_ZIP64, _DIRECTORY_FIXED, _DIRECTORY_ZIP64 = 30, 20, 46, 28
_BUFFER_BYTES = 1 << 16


def most_overhead(name: str) -> int:
    """Return an upper bound on what a stored member adds to an archive besides its data."""
    local = _LOCAL_FIXED + _LOCAL_ZIP64 + 6 + _ALIGNMENT
    return local + _DIRECTORY_FIXED + _DIRECTORY_ZIP64 + 2 * len(name.encode())


class ZipWriter:
    """For each member in turn, call `begin`, append blocks to what it returns, and call `end`."""

    def __init__(self, file: DiskFile, deflate_level: int | None) -> None:
        self._file, self._level, self.deflater = file, deflate_level, Deflater(ZIP, deflate_level)
        self._position = self._count = 0
        self._directory = bytearray()
        # The unwritten bytes up to `_position`, so that small members share a system call.
        self._buffer = bytearray()

    def begin(self, name: str) -> BlockJoiner:
        self._name, self._header_at = name.encode(), self._position
        nbytes = _LOCAL_FIXED + len(self._name) + _LOCAL_ZIP64
        self._padding = b""
        if self._level is None:  # aligned data can be mapped in place
            spare = -(self._position + nbytes + 6) % _ALIGNMENT
            self._padding = struct.pack("<3H", _PADDING_FIELD, spare + 2, _ALIGNMENT) + bytes(spare)
        self._put(bytes(nbytes + len(self._padding)))
        self._data_at = self._position
        return BlockJoiner(self.deflater, self._put)

    def end(self, data: BlockJoiner) -> None:
        data.end()
        method = STORED if self._level is None else DEFLATED
        common = struct.pack("<5HI", _VERSION, UTF8_NAME, method, 0, _FIRST_OF_1980, data.checksum)
        name, packed = self._name, self._position - self._data_at

        extra = struct.pack("<2H2Q", 1, 16, data.nbytes, packed) + self._padding
        lengths = struct.pack("<2I2H", SEE_ZIP64, SEE_ZIP64, len(name), len(extra))
        header = b"PK\x03\x04" + common + lengths + name + extra
        if (at := self._header_at - self._position + len(self._buffer)) >= 0:
            self._buffer[at : at + len(header)] = header
        else:
            self._file.write_at(self._header_at, header)

        numbers, extra = (data.nbytes, packed, self._header_at), b""
        if max(numbers) >= SEE_ZIP64:
            numbers, extra = (SEE_ZIP64,) * 3, struct.pack("<2H3Q", 1, 24, *numbers)
        nbytes, packed, offset = numbers
        self._directory += b"PK\x01\x02" + struct.pack("<H", _MADE_ON_UNIX | _VERSION) + common
        self._directory += struct.pack(
            "<2I2H6x2I", packed, nbytes, len(name), len(extra), _FILE_MODE, offset
        )
        self._directory += name + extra
        self._count += 1

    def close(self) -> None:
        count, size, start = self._count, len(self._directory), self._position
        self._put(memoryview(self._directory))
        if count >= 0xFFFF or self._position >= SEE_ZIP64:
            fields = (44, _VERSION, _VERSION, count, count, size, start)
            locator = b"PK\x06\x07" + struct.pack("<4xQI", self._position, 1)
            self._put(b"PK\x06\x06" + struct.pack("<Q2H8x4Q", *fields) + locator)
        count, size, start = min(count, 0xFFFF), min(size, SEE_ZIP64), min(start, SEE_ZIP64)
        self._put(b"PK\x05\x06" + struct.pack("<4x2H2I2x", count, count, size, start))
        self._flush()
        self._file.truncate(self._position)

    def _put(self, data: bytes | memoryview) -> None:
        if len(self._buffer) + len(data) > _BUFFER_BYTES:
            self._flush()
        if len(data) > _BUFFER_BYTES:
            self._file.write_at(self._position, data)
        else:
            self._buffer += data
        self._position += len(data)

    def _flush(self) -> None:
        if self._buffer:
            self._file.write_at(self._position - len(self._buffer), self._buffer)
            self._buffer = bytearray()
