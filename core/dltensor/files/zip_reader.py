"""Lists the members of a zip, and opens them. `zipfile` parses only the directory."""

from __future__ import annotations

import functools
import struct
import zipfile

from dltensor.files.source import Source, SourceFile
from dltensor.files.zip_members import DeflatedMember, StoredMember
from dltensor.files.zlib_stream import BEST_RATIO, Bookmarks
from dltensor.model import limits
from dltensor.model.errors import DamagedError, TruncatedError, UnsupportedError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD, _END_RECORD_REACH = b"PK\x05\x06", 22 + 0xFFFF
_ENCRYPTED, _UTF8_NAME = 1, 0x800
_USUAL_EXTRA = 128

_Member = StoredMember | DeflatedMember


class _DirectoryFile(SourceFile):
    """`zipfile` takes the directory in one read, and makes objects ten times its size."""

    def read(self, size: int = -1, /) -> bytes:
        limits.HEADER_BYTES.check(size)
        return super().read(size)


class ZipArchive:
    def __init__(self, source: Source) -> None:
        self.source = source
        reach = min(source.size, _END_RECORD_REACH)
        tail = source.read(source.size - reach, reach)
        end_at = tail[:-18].rfind(_END_RECORD)
        if end_at < 0:
            raise TruncatedError(
                f"truncated: the zip ends at byte {source.size:,} without its directory; "
                "the download or copy may be incomplete",
                source.name,
            )
        try:
            with zipfile.ZipFile(_DirectoryFile(source)) as archive:
                infos = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise DamagedError(f"damaged zip directory ({error})", source.name) from error
        # zipfile does not count, so a wrong length in one entry would hide those after it.
        promised = int.from_bytes(tail[end_at + 10 : end_at + 12], "little")
        if promised not in (0xFFFF, len(infos) & 0xFFFF):
            detail = f"damaged zip directory: it lists {len(infos):,} of {promised:,} members"
            raise DamagedError(detail, source.name)
        self.members = [info for info in infos if info.filename[-1:] != "/" or info.file_size]

    def locate(self, info: zipfile.ZipInfo) -> int:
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
        is_utf8 = info.flag_bits & _UTF8_NAME or raw.isascii()
        name = raw.decode("utf-8" if is_utf8 else "cp437", "replace")
        if name != info.orig_filename:
            raise DamagedError(f'damaged: {what} is named "{name[:80]}" in its own header')
        # The lengths must be the local ones: the directory's extra field differs.
        start: int = name_at + name_length + extra_length
        self.source.require(start + info.compress_size, what)
        return start

    @functools.cached_property
    def _opened(self) -> dict[int, _Member]:
        return {}

    @functools.cached_property
    def _bookmarks(self) -> Bookmarks:
        return Bookmarks()

    def unchecked(self) -> list[zipfile.ZipInfo]:
        """The members that record a CRC which no reading has compared yet."""
        compared = {at for at, member in self._opened.items() if member.was_compared}
        return [info for info in self.members if info.CRC and info.header_offset not in compared]

    def lost(self) -> Source | None:
        """A stand-in for a member that is not listed, where it may only have been cut off."""
        return None

    def announce(self, info: zipfile.ZipInfo, offset: int, nbytes: int) -> bool:
        """Some bytes of a member, without first fetching its header to learn where they start."""
        if info.compress_type != zipfile.ZIP_STORED:
            offset, nbytes = 0, info.compress_size
        slack = _LOCAL_HEADER.size + len(info.filename) + _USUAL_EXTRA
        return self.source.announce(info.header_offset + offset, nbytes + slack)

    def open(self, info: zipfile.ZipInfo) -> Source:
        member = self._opened[info.header_offset] = self._member(info)
        return member

    def _member(self, info: zipfile.ZipInfo) -> _Member:
        start = self.locate(info)
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedError(f"{_described(info)} is encrypted; unzip it first")
        if info.compress_type == zipfile.ZIP_STORED and info.file_size == info.compress_size:
            return StoredMember(self.source, start, info)
        what = _described(info)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{what} uses compression method {info.compress_type}, not deflate; unzip it first"
            )
        if not info.compress_type or info.file_size > info.compress_size * BEST_RATIO:
            raise DamagedError(
                f"damaged: {what} claims {info.file_size:,} bytes from {info.compress_size:,}"
            )
        return DeflatedMember(self.source, start, info, self._bookmarks)


def _described(info: zipfile.ZipInfo) -> str:
    return f'zip member "{info.filename}"'
