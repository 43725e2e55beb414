"""Reads what is left of a truncated zip, which has lost its directory."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from dltensor.files.source import Source
from dltensor.files.zip.reader import SEE_ZIP64, Member, ZipArchive, decode_name
from dltensor.model import limits
from dltensor.model.errors import TruncatedError

_HEADER = struct.Struct("<4s2x2H4x3I2H")
_DESCRIPTOR = struct.Struct("<4s3I")
_SIZES_COME_AFTER = 8
_FIRST_STEP, _STEP = 1 << 11, 1 << 20


class _LostMember(Source):
    """A member past the end of the file. `claimed` is the most bytes that a reader expected."""

    def __init__(self, name: str) -> None:
        self.name, self.size, self.claimed = name, 1 << 62, 0

    def require(self, end: int, what: str) -> None:
        self.claimed = max(self.claimed, end)

    def read_into(self, offset: int, out: memoryview) -> None:
        raise TruncatedError("truncated: it lies past the end of the file", self.name)


class TruncatedZip(ZipArchive):
    """A zip whose members are found by walking their local headers from the start."""

    def __init__(self, source: Source) -> None:
        self._lost, self._known_to = list[_LostMember](), 0
        super().__init__(source)

    def _list_members(self, source: Source) -> list[Member]:
        return [info for info in self._walk() if not info.filename.endswith("/")]

    @property
    def least_nbytes(self) -> int:
        """A lower bound on the size of the whole file."""
        is_stored = not any(info.compress_type for info in self.members)
        return self._known_to + is_stored * sum(lost.claimed for lost in self._lost)

    def lost(self) -> Source:
        self._lost.append(_LostMember(self.source.name))
        return self._lost[-1]

    def _walk(self) -> Iterator[Member]:
        source, at = self.source, 0
        for _ in range(limits.TENSORS.most):
            if at + _HEADER.size > source.size:
                return
            magic, flags, method, crc, packed, plain, name_length, extra_length = _HEADER.unpack(
                source.read(at, _HEADER.size)
            )
            start = at + _HEADER.size + name_length + extra_length
            if magic != b"PK\x03\x04" or start > source.size:
                return
            text = source.read(at + _HEADER.size, name_length + extra_length)
            name, extra, header_at = decode_name(text[:name_length], flags), text[name_length:], at
            self._known_to = start
            if flags & _SIZES_COME_AFTER:
                if (found := self._descriptor(start)) is None:
                    return
                crc, packed, plain, at = found
            else:
                if packed == SEE_ZIP64 and extra[:2] == b"\x01\0" and len(extra) >= 20:
                    plain, packed = struct.unpack_from("<2Q", extra, 4)
                at = start + packed
            self._known_to = at
            yield Member(name, name, header_at, flags, method, crc, packed, plain)

    def _windows(self, base: int) -> Iterator[tuple[int, bytes]]:
        """Yield (offset, bytes) from `base` on, overlapping by a record and short at first."""
        step = _FIRST_STEP
        while base < self.source.size:
            yield base, self.source.read(base, min(step + 32, self.source.size - base))
            base, step = base + step, min(8 * step, _STEP)

    def _descriptor(self, start: int) -> tuple[int, int, int, int] | None:
        """Find a member's data descriptor. Return its CRC, both sizes and the next offset."""
        for base, data in self._windows(start):
            at = -1
            while 0 <= (at := data.find(b"PK\x07\x08", at + 1)) <= len(data) - _DESCRIPTOR.size:
                _, crc, low, plain = _DESCRIPTOR.unpack_from(data, at)
                if low != (packed := base + at - start) & SEE_ZIP64:
                    continue
                is_zip64 = plain == packed >> 32 and data[at + 16 : at + 18] != b"PK"
                if is_zip64 and at + 24 <= len(data):
                    return crc, packed, struct.unpack_from("<Q", data, at + 16)[0], base + at + 24
                return crc, packed, plain, base + at + 16
        return None
