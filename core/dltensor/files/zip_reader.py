"""Zip members as byte sources. `zipfile` parses the directory; the data is read in place."""

from __future__ import annotations

import functools
import struct
import threading
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

from dltensor.files.source import Source, SourceFile
from dltensor.files.zlib_stream import BEST_RATIO
from dltensor.kernels.crc import crc32, crc32_join
from dltensor.model import limits
from dltensor.model.errors import DamagedError, TruncatedError, UnsupportedError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD, _END_RECORD_REACH = b"PK\x05\x06", 22 + 0xFFFF
_ENCRYPTED, _UTF8_NAME = 1, 0x800
_USUAL_EXTRA = 128
_STEP = 1 << 20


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
        what = f'zip member "{info.filename}"'
        if info.header_offset < 0:
            raise DamagedError(f"{what} starts before the file does; bytes are missing")
        header = self.source.read(info.header_offset, _LOCAL_HEADER.size, what)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != b"PK\x03\x04":
            raise DamagedError(f"damaged: {what} is not where the directory says")
        name_at = info.header_offset + _LOCAL_HEADER.size
        encoding = "utf-8" if info.flag_bits & _UTF8_NAME else "cp437"
        name = self.source.read(name_at, name_length, what).decode(encoding, "replace")
        if name != info.orig_filename:
            raise DamagedError(f'damaged: {what} is named "{name[:80]}" in its own header')
        # The lengths must be the local ones: the directory's extra field differs.
        start: int = name_at + name_length + extra_length
        self.source.require(start + info.compress_size, what)
        return start

    @functools.cached_property
    def _opened(self) -> dict[int, _Member]:
        return {}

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
        what, start = f'zip member "{info.filename}"', self.locate(info)
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedError(f"{what} is encrypted; unzip it first")
        if info.compress_type == zipfile.ZIP_STORED and info.file_size == info.compress_size:
            return StoredMember(self.source, start, info)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{what} uses compression method {info.compress_type}, not deflate; unzip it first"
            )
        if not info.compress_type or info.file_size > info.compress_size * BEST_RATIO:
            raise DamagedError(
                f"damaged: {what} claims {info.file_size:,} bytes from {info.compress_size:,}"
            )
        return DeflatedMember(self.source, start, info)


class _Member(Source):
    __slots__ = ("_archive", "_crc", "_start", "name", "size", "was_compared")
    _crc: int

    def __init__(self, archive: Source, start: int, info: zipfile.ZipInfo) -> None:
        self._archive, self._start, self._crc = archive, start, info.CRC
        self.name, self.size, self.was_compared = archive.name, info.file_size, False

    @property
    def checksum(self) -> str | None:
        return "crc32"

    def _compare(self, crc: int) -> None:
        self.was_compared = True
        if crc != self._crc:
            raise DamagedError(
                f"damaged: the data's CRC-32 is {crc:08x} but the zip records {self._crc:08x}",
                self.name,
            )

    def _read_from(self, offset: int) -> None:
        buffer = memoryview(bytearray(min(_STEP, self.size - offset)))
        for at in range(offset, self.size, _STEP):
            self.read_into(at, buffer[: self.size - at])


class StoredMember(_Member):
    """Checksums what is read as it goes by, in whatever order threads deliver it."""

    __slots__ = ("_ahead", "_checked", "_running", "sequential")
    _MOST_AHEAD = 256
    _lock = threading.Lock()  # shared: it is held only briefly, and members can number millions

    def __init__(self, archive: Source, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(archive, start, info)
        self.sequential, self._checked, self._running = archive.sequential, 0, 0
        self._ahead: dict[int, tuple[int, int]] | None = None

    def announce(self, offset: int, nbytes: int) -> bool:
        return self._archive.announce(self._start + offset, nbytes)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data of a zip member")
        self._archive.read_into(self._start + offset, out)
        if offset < self._checked:  # such as the page that a header parser read ahead
            skip = min(self._checked - offset, len(out))
            offset, out = offset + skip, out[skip:]
        is_next = offset == self._checked
        if len(out) and (is_next or len(self._ahead or ()) < self._MOST_AHEAD):
            self._note(offset, len(out), crc32(out))

    def _note(self, offset: int, nbytes: int, crc: int) -> None:
        with self._lock:
            ahead = self._ahead or {}
            ahead[offset] = (nbytes, crc)
            while self._checked in ahead:
                nbytes, crc = ahead.pop(self._checked)
                self._running = crc32_join(self._running, crc, nbytes)
                self._checked += nbytes
            self._ahead = ahead or None

    def verify(self) -> None:
        while self._checked < self.size:
            self.announce(self._checked, self.size - self._checked)
            self._read_from(self._checked)
        self._ahead = None
        self._compare(self._running)


@dataclass(slots=True)
class _Inflation:
    inflater: Any
    consumed: int = 0
    produced: int = 0
    crc: int = 0

    def copy(self) -> _Inflation:
        return _Inflation(self.inflater.copy(), self.consumed, self.produced, self.crc)


class DeflatedMember(_Member):
    """Reads forward. Going back is cheap as far as the previous read's start, then restarts.

    A member that has had to restart is being read at several places, as by views of one storage.
    From then on it remembers more of its latest positions, and evenly spaced marks.
    """

    __slots__ = ("_latest", "_lock", "_marks", "_packed_size", "_verified")
    sequential = True
    _INPUT_STEP = 1 << 16
    _MOST_LATEST, _MOST_MARKS = 16, 32

    def __init__(self, archive: Source, start: int, info: zipfile.ZipInfo) -> None:
        super().__init__(archive, start, info)
        self._packed_size = info.compress_size
        self._lock = threading.Lock()
        self._verified = False
        self._latest: tuple[_Inflation, ...] = ()
        self._marks: dict[int, _Inflation] | None = None

    def announce(self, offset: int, nbytes: int) -> bool:
        return 2 * nbytes > self.size and self._archive.announce(self._start, self._packed_size)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data of a zip member")
        with self._lock:
            state = self._inflated_to(offset)
            earlier, done = state.copy(), 0
            while done < len(out):
                piece = self._inflate(state, min(len(out) - done, _STEP))
                out[done : done + len(piece)] = piece
                done += len(piece)
            if state.produced == self.size:
                self._compare(state.crc)
                self._verified = True
            kept = 2 if self._marks is None else self._MOST_LATEST
            self._latest = (state, earlier, *self._latest)[:kept]

    def _inflated_to(self, offset: int) -> _Inflation:
        """A state of the caller's own, so that a failure leaves no half-advanced one behind."""
        known, marks = (*self._latest, *(self._marks or {}).values()), self._marks
        usable = [state for state in known if state.produced <= offset]
        if usable:
            state = max(usable, key=lambda state: state.produced).copy()
        else:
            state = _Inflation(zlib.decompressobj(-zlib.MAX_WBITS))
            if known and marks is None:
                self._marks = marks = {}
        while state.produced < offset:
            self._inflate(state, min(offset - state.produced, _STEP))
            stretch = state.produced // max(self.size // self._MOST_MARKS, _STEP)
            if stretch and marks is not None and stretch not in marks:
                marks[stretch] = state.copy()
        return state

    def _inflate(self, state: _Inflation, most: int) -> bytes:
        pending = state.inflater.unconsumed_tail
        if not pending:
            count = min(self._INPUT_STEP, most + 1024, self._packed_size - state.consumed)
            pending = self._archive.read(self._start + state.consumed, count)
            state.consumed += count
        try:
            piece: bytes = state.inflater.decompress(pending, most)
        except zlib.error as error:
            raise DamagedError(f"damaged compressed data ({error})", self.name) from error
        if not piece and (not pending or state.inflater.eof):
            raise DamagedError(
                f"damaged: compressed data gives {state.produced:,} of {self.size:,} bytes",
                self.name,
            )
        state.produced += len(piece)
        state.crc = crc32(piece, state.crc)
        return piece

    def verify(self) -> None:
        if not self._verified:
            self._read_from(max((state.produced for state in self._latest), default=0))
        self.rest()

    def rest(self) -> None:
        self._latest, self._marks = (), None
