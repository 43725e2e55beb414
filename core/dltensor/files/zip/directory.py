"""Parses the directory of a zip, as PKWARE's APPNOTE lays it out.

`zipfile` takes twice the time and memory for each member, and does not count them.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from dltensor.files.source import Source
from dltensor.model import limits
from dltensor.model.errors import DamagedError, TruncatedError

STORED, DEFLATED = 0, 8
SEE_ZIP64 = 0xFFFFFFFF

_END = struct.Struct("<10xH2I2x")  # count, size, start
_END_64 = struct.Struct("<4s28x3Q4s12xI")  # with its locator, which ends in the number of disks
_END_REACH = _END_64.size + _END.size + 0xFFFF
_ENTRY = struct.Struct("<4s4x2H4x3I3H8xI")
_FIELD = struct.Struct("<2H")
_UTF8_NAME, _ZIP64_FIELD, _UNICODE_NAME_FIELD = 0x800, 1, 0x7075


@dataclass(slots=True, eq=False)
class Member:
    """The fields are named as in `zipfile`. `orig_filename` is as the headers spell it."""

    filename: str
    orig_filename: str
    header_offset: int
    flag_bits: int
    compress_type: int
    CRC: int
    compress_size: int
    file_size: int


def name_in(raw: bytes, flag_bits: int, errors: str = "replace") -> str:
    return raw.decode("utf-8" if flag_bits & _UTF8_NAME or raw.isascii() else "cp437", errors)


def read_directory(source: Source) -> list[Member]:
    promised, nbytes, start, end = _ends(source)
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
    return members


def _ends(source: Source) -> tuple[int, int, int, int]:
    """The count, size and start that the end records claim, and where the directory does end."""
    base = max(source.size - _END_REACH, 0)
    tail = source.read(base, source.size - base)
    if (at := tail[: 4 - _END.size].rfind(b"PK\x05\x06")) < 0:
        raise TruncatedError(
            f"truncated: the zip ends at byte {source.size:,} without its directory; "
            "the download or copy may be incomplete",
            source.name,
        )
    count, nbytes, start = _END.unpack_from(tail, at)
    if at >= _END_64.size:
        magic, *numbers, locator, disks = _END_64.unpack_from(tail, at - _END_64.size)
        if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            if disks > 1:
                raise DamagedError("damaged zip directory (it spans several disks)", source.name)
            (count, nbytes, start), at = numbers, at - _END_64.size
    return count, nbytes, start, base + at


def _entries(data: bytes, shift: int) -> Iterator[Member]:
    at, unpack, fixed = 0, _ENTRY.unpack_from, _ENTRY.size
    while at < len(data):
        magic, flags, method, crc, packed, plain, named, extra, remark, offset = unpack(data, at)
        if magic != b"PK\x01\x02":
            raise ValueError("an entry does not start with its signature")
        extra_at = at + fixed + named
        raw, at = data[at + fixed : extra_at], extra_at + extra + remark
        name = name_in(raw, flags, "strict")
        member = Member(name, name, offset, flags, method, crc, packed, plain)
        if extra:
            _apply_fields(member, raw, data[extra_at : extra_at + extra])
        if "\0" in member.filename or os.sep != "/":
            member.filename = member.filename.partition("\0")[0].replace(os.sep, "/")
        member.header_offset += shift
        yield member


def _apply_fields(member: Member, raw_name: bytes, extra: bytes) -> None:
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
