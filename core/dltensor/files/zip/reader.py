"""Lists the members of a zip, and opens them."""

from __future__ import annotations

import functools
import struct

from dltensor.files.inflate import BEST_RATIO, Bookmarks
from dltensor.files.source import Source
from dltensor.files.zip.directory import DEFLATED, STORED, Member, name_in, read_directory
from dltensor.files.zip.members import DeflatedMember, StoredMember
from dltensor.model.errors import DamagedError, UnsupportedError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_USUAL_EXTRA = 128

_Opened = StoredMember | DeflatedMember


class ZipArchive:
    def __init__(self, source: Source) -> None:
        self.source = source
        infos = read_directory(source)
        # Twice, so that one wrong size stays the fault of one member.
        if sum(min(info.compress_size, source.size) for info in infos) > 2 * source.size:
            raise DamagedError("damaged zip directory: its members overlap", source.name)
        self.members = [info for info in infos if info.filename[-1:] != "/" or info.file_size]

    def locate(self, info: Member) -> int:
        """Where a member's data starts, once its own header has borne the directory out."""
        what, at = _described(info), info.header_offset
        if at < 0:
            raise DamagedError(f"{what} starts before the file does; bytes are missing")
        # The name comes with the header, where it is the right one and ASCII.
        nbytes = min(_LOCAL_HEADER.size + len(info.orig_filename), self.source.size - at)
        header = self.source.read(at, max(nbytes, _LOCAL_HEADER.size), what)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if magic != b"PK\x03\x04":
            raise DamagedError(f"damaged: {what} is not where the directory says")
        name_at, raw = at + _LOCAL_HEADER.size, header[_LOCAL_HEADER.size :]
        if len(raw) != name_length:
            raw = self.source.read(name_at, name_length, what)
        if (name := name_in(raw, info.flag_bits)) != info.orig_filename:
            raise DamagedError(f'damaged: {what} is named "{name[:80]}" in its own header')
        # The lengths must be the local ones: the directory's extra field differs.
        start: int = name_at + name_length + extra_length
        self.source.require(start + info.compress_size, what)
        return start

    @functools.cached_property
    def _opened(self) -> dict[int, _Opened]:
        return {}

    @functools.cached_property
    def _bookmarks(self) -> Bookmarks:
        return Bookmarks()

    def unchecked(self) -> list[Member]:
        """The members that record a CRC which no reading has compared yet."""
        compared = {at for at, member in self._opened.items() if member.was_compared}
        return [info for info in self.members if info.CRC and info.header_offset not in compared]

    def lost(self) -> Source | None:
        """A stand-in for a member that is not listed, where it may only have been cut off."""
        return None

    def announce(self, info: Member, offset: int, nbytes: int) -> bool:
        """Some bytes of a member, without first fetching its header to learn where they start."""
        if info.compress_type != STORED:
            offset, nbytes = 0, info.compress_size
        slack = _LOCAL_HEADER.size + len(info.filename) + _USUAL_EXTRA
        return self.source.announce(info.header_offset + offset, nbytes + slack)

    def open(self, info: Member) -> Source:
        member = self._opened[info.header_offset] = self._member(info)
        return member

    def _member(self, info: Member) -> _Opened:
        start = self.locate(info)
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedError(f"{_described(info)} is encrypted; unzip it first")
        if info.compress_type == STORED and info.file_size == info.compress_size:
            return StoredMember(self.source, start, info)
        what = _described(info)
        if info.compress_type not in (STORED, DEFLATED):
            raise UnsupportedError(
                f"{what} uses compression method {info.compress_type}, not deflate; unzip it first"
            )
        if not info.compress_type or info.file_size > info.compress_size * BEST_RATIO:
            raise DamagedError(
                f"damaged: {what} claims {info.file_size:,} bytes from {info.compress_size:,}"
            )
        return DeflatedMember(self.source, start, info, self._bookmarks)


def _described(info: Member) -> str:
    return f'zip member "{info.filename}"'
