"""Lists the members of a zip, and opens them as sources that read in place and check a CRC-32.

The layout is that of PKWARE's APPNOTE. `zipfile` takes twice the time and memory for each member,
and does not check their count.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from dltensor.codecs.checksums import crc32, crc32_combine
from dltensor.files.inflate import BEST_RATIO, Inflated, SeekPoints
from dltensor.files.source import Source, SourceView
from dltensor.model import limits
from dltensor.model.errors import DamagedError, TruncatedError, UnsupportedError
from dltensor.model.units import pluralize
from dltensor.threads import new_lock

STORED, DEFLATED = 0, 8
SEE_ZIP64 = 0xFFFFFFFF

_END = struct.Struct("<10xH2IH")  # count, size, start, and the length of a comment
_END_64 = struct.Struct("<4s28x3Q4s12xI")  # with its locator, which ends in the number of disks
_MOST_END_BYTES = _END_64.size + _END.size + 0xFFFF
_ENTRY = struct.Struct("<4s4x2H4x3I3H8xI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_FIELD = struct.Struct("<2H")
_ENCRYPTED, UTF8_NAME = 1, 0x800
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 1, 0x7075
_USUAL_EXTRA_BYTES = 128
_STEP = 1 << 20


@dataclass(slots=True, eq=False)
class Member:
    """A directory entry, with the field names of `zipfile.ZipInfo`."""

    filename: str
    orig_filename: str
    header_offset: int
    flag_bits: int
    compress_type: int
    CRC: int
    compress_size: int
    file_size: int


def decode_name(raw: bytes, flag_bits: int, errors: str = "replace") -> str:
    return raw.decode("utf-8" if flag_bits & UTF8_NAME or raw.isascii() else "cp437", errors)


def _directory(source: Source) -> tuple[list[Member], int]:
    """Return the directory's entries, and the offset of the zip's end."""
    promised, nbytes, start, end, last = _read_end_records(source)
    limits.HEADER_BYTES.check(nbytes)
    try:
        if nbytes > end:
            raise ValueError("it starts before the file does")
        # Offsets count from the start of the zip, and something may have been put before that.
        members = list(_entries(source.read(end - nbytes, nbytes), end - nbytes - start))
    except (ValueError, struct.error) as error:
        cause = "an entry is cut short" if isinstance(error, struct.error) else error
        raise DamagedError(f"damaged zip directory ({cause})", source.name) from None
    # A wrong length in one entry would hide those after it. Some writers let the count wrap.
    if promised != 0xFFFF and promised & 0xFFFF != len(members) & 0xFFFF:
        detail = f"damaged zip directory: it lists {len(members):,} of {promised:,} members"
        raise DamagedError(detail, source.name)
    return members, last


def _read_end_records(source: Source) -> tuple[int, int, int, int, int]:
    """Return the directory's recorded count, size and start, its real end, and the zip's end."""
    base = max(source.size - _MOST_END_BYTES, 0)
    tail = source.read(base, source.size - base)
    if (at := tail[: 4 - _END.size].rfind(b"PK\x05\x06")) < 0:
        raise TruncatedError(
            f"truncated: the zip ends at byte {source.size:,} without its directory; "
            "the download or copy may be incomplete",
            source.name,
        )
    count, nbytes, start, comment = _END.unpack_from(tail, at)
    last = base + at + _END.size + comment
    if at >= _END_64.size:
        magic, *numbers, locator, disks = _END_64.unpack_from(tail, at - _END_64.size)
        if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            if disks > 1:
                raise DamagedError("damaged zip directory (it spans several disks)", source.name)
            (count, nbytes, start), at = numbers, at - _END_64.size
    return count, nbytes, start, base + at, last


def _entries(data: bytes, shift: int) -> Iterator[Member]:
    at, unpack, fixed = 0, _ENTRY.unpack_from, _ENTRY.size
    while at < len(data):
        magic, flags, method, crc, packed, plain, named, extra, remark, offset = unpack(data, at)
        if magic != b"PK\x01\x02":
            raise ValueError("an entry does not start with its signature")
        extra_at = at + fixed + named
        raw, at = data[at + fixed : extra_at], extra_at + extra + remark
        name = decode_name(raw, flags, "strict")
        member = Member(name, name, offset, flags, method, crc, packed, plain)
        if extra:
            _apply_extra_fields(member, raw, data[extra_at : extra_at + extra])
        if "\0" in member.filename or os.sep != "/":
            member.filename = member.filename.partition("\0")[0].replace(os.sep, "/")
        member.header_offset += shift
        yield member


def _apply_extra_fields(member: Member, raw_name: bytes, extra: bytes) -> None:
    at = 0
    while at + _FIELD.size <= len(extra):
        kind, nbytes = _FIELD.unpack_from(extra, at)
        at += _FIELD.size + nbytes
        if at > len(extra):
            raise ValueError(f"the extra field {kind:#06x} is cut short")
        if kind == _ZIP64_FIELD:
            numbers = [member.file_size, member.compress_size, member.header_offset]
            wide = [index for index, number in enumerate(numbers) if number == SEE_ZIP64]
            found = struct.unpack_from(f"<{len(wide)}Q", extra[at - nbytes : at])
            for index, number in zip(wide, found, strict=True):
                numbers[index] = number
            member.file_size, member.compress_size, member.header_offset = numbers
        elif kind == _UNICODE_NAME_FIELD:  # it holds only while the plain name is unchanged
            field = extra[at - nbytes : at]
            if field[5:] and field[:5] == struct.pack("<BI", 1, zlib.crc32(raw_name)):
                member.filename = field[5:].decode()


class StoredMember(SourceView):
    """An uncompressed member. It computes its CRC-32 from the reads, in any order."""

    __slots__ = ("_ahead", "_checked", "_crc", "_running", "was_compared")
    checksum = "crc32"

    _MOST_AHEAD = 256
    _lock = new_lock()  # shared: it is held only briefly, and members can number millions

    def __init__(self, archive: Source, start: int, info: Member) -> None:
        super().__init__(archive, start, info.file_size)
        self._crc, self._checked, self._running, self.was_compared = info.CRC, 0, 0, False
        self._ahead: dict[int, tuple[int, int]] | None = None

    def read_into(self, offset: int, out: memoryview) -> None:
        super().read_into(offset, out)
        if offset < self._checked:  # such as the page that a header parser read ahead
            skip = min(self._checked - offset, len(out))
            offset, out = offset + skip, out[skip:]
        is_next = offset == self._checked
        if len(out) and (is_next or len(self._ahead or ()) < self._MOST_AHEAD):
            self._add_crc(offset, len(out), crc32(out))

    def _add_crc(self, offset: int, nbytes: int, crc: int) -> None:
        with self._lock:
            ahead = self._ahead or {}
            ahead[offset] = (nbytes, crc)
            while self._checked in ahead:
                nbytes, crc = ahead.pop(self._checked)
                self._running = crc32_combine(self._running, crc, nbytes)
                self._checked += nbytes
            self._ahead = ahead or None

    def verify(self) -> None:
        while self._checked < self.size:
            self.prefetch(self._checked, self.size - self._checked)
            buffer = memoryview(bytearray(min(_STEP, self.size - self._checked)))
            for at in range(self._checked, self.size, _STEP):
                self.read_into(at, buffer[: self.size - at])
        self._ahead = None
        self.was_compared = True
        _check_crc(self._running, self._crc, self.name)


class DeflatedMember(Inflated):
    __slots__ = ("_crc", "_is_verified", "was_compared")
    checksum = "crc32"

    def __init__(self, archive: Source, start: int, info: Member, seek_points: SeekPoints) -> None:
        packed = range(start, start + info.compress_size)
        super().__init__(archive, packed, info.file_size, seek_points)
        self._crc, self._is_verified, self.was_compared = info.CRC, False, False

    def prefetch(self, offset: int, nbytes: int) -> bool:
        return 2 * nbytes > self.size and self._file.prefetch(self._packed.start, len(self._packed))

    def _on_end(self, crc: int) -> None:
        self.was_compared = True
        _check_crc(crc, self._crc, self.name)
        self._is_verified = True

    def verify(self) -> None:
        if not self._is_verified:
            self._on_end(self._state_at(self.size)[0].crc)
        self.drop_cache()

    def drop_cache(self) -> None:
        self._seek_points.forget(self._packed)
        self._furthest = 0


def _check_crc(found: int, recorded: int, name: str) -> None:
    if found != recorded:
        raise DamagedError(
            f"damaged: the data's CRC-32 is {found:08x} but the zip records {recorded:08x}", name
        )


class ZipArchive:
    """The last zip in a file. `nbytes_before` and `nbytes_after` count what is no part of it."""

    nbytes_before = nbytes_after = 0

    def __init__(self, source: Source) -> None:
        self.source, self._seek_points = source, SeekPoints()
        self._opened: dict[int, StoredMember | DeflatedMember] = {}
        self.members = self._list_members(source)

    def _list_members(self, source: Source) -> list[Member]:
        infos, end = _directory(source)
        self.nbytes_before = max(min((i.header_offset for i in infos), default=0), 0)
        self.nbytes_after = max(source.size - end, 0)
        # Allow twice the size, so that one wrong size fails only its own member.
        if sum(min(info.compress_size, source.size) for info in infos) > 2 * source.size:
            raise DamagedError("damaged zip directory: its members overlap", source.name)
        return [info for info in infos if info.filename[-1:] != "/" or info.file_size]

    def warnings(self) -> Iterator[str]:
        for nbytes, side in (self.nbytes_before, "before"), (self.nbytes_after, "after"):
            if nbytes:
                yield (
                    f"the file has {pluralize(nbytes, 'byte')} {side} the zip that was read; "
                    "another archive may have been saved to it, or a download appended"
                )

    def locate(self, info: Member) -> int:
        """Return the offset of a member's data. Raise if its header contradicts the directory."""
        what, at = _described(info), info.header_offset
        if at < 0:
            raise DamagedError(f"{what} starts before the file does; bytes are missing")
        # One read gets the name too, if it is the expected one and ASCII.
        nbytes = min(_LOCAL_HEADER.size + len(info.orig_filename), self.source.size - at)
        header = self.source.read(at, max(nbytes, _LOCAL_HEADER.size), what)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if magic != b"PK\x03\x04":
            raise DamagedError(f"damaged: {what} is not where the directory says")
        name_at, raw = at + _LOCAL_HEADER.size, header[_LOCAL_HEADER.size :]
        if len(raw) != name_length:
            raw = self.source.read(name_at, name_length, what)
        if (name := decode_name(raw, info.flag_bits)) != info.orig_filename:
            raise DamagedError(f'damaged: {what} is named "{name[:80]}" in its own header')
        # The lengths must be the local ones: the directory's extra field differs.
        start: int = name_at + name_length + extra_length
        self.source.require(start + info.compress_size, what)
        return start

    def unchecked(self) -> list[Member]:
        """Return the members whose recorded CRC has not been compared yet."""
        compared = {at for at, member in self._opened.items() if member.was_compared}
        return [info for info in self.members if info.CRC and info.header_offset not in compared]

    def lost(self) -> Source | None:
        """Return a placeholder for an unlisted member, or None if the zip is not truncated."""
        return None

    def prefetch(self, info: Member, offset: int, nbytes: int) -> bool:
        """Start fetching a range of a member, without first reading its header to locate it."""
        if info.compress_type != STORED:
            offset, nbytes = 0, info.compress_size
        slack = _LOCAL_HEADER.size + len(info.filename) + _USUAL_EXTRA_BYTES
        return self.source.prefetch(info.header_offset + offset, nbytes + slack)

    def open(self, info: Member) -> Source:
        start, what, is_stored = self.locate(info), _described(info), info.compress_type == STORED
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedError(f"{what} is encrypted; unzip it first")
        if info.compress_type not in (STORED, DEFLATED):
            raise UnsupportedError(
                f"{what} uses compression method {info.compress_type}, not deflate; unzip it first"
            )
        plain, packed = info.file_size, info.compress_size
        if (is_stored and plain != packed) or plain > packed * BEST_RATIO:
            raise DamagedError(f"damaged: {what} claims {plain:,} bytes from {packed:,}")
        member = self._opened[info.header_offset] = (
            StoredMember(self.source, start, info)
            if is_stored
            else DeflatedMember(self.source, start, info, self._seek_points)
        )
        return member


def _described(info: Member) -> str:
    return f'zip member "{info.filename}"'
