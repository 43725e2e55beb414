"""Zip members as byte sources, which are read in place and compared with their CRC-32."""

from __future__ import annotations

import threading

from dltensor.codecs.crc import crc32, crc32_join
from dltensor.files.inflate import Bookmarks, Inflated
from dltensor.files.source import Source
from dltensor.files.zip.directory import Member
from dltensor.model.errors import DamagedError

_STEP = 1 << 20


class StoredMember(Source):
    """Checksums what is read as it goes by, in whatever order threads deliver it."""

    __slots__ = (
        "_ahead",
        "_archive",
        "_checked",
        "_crc",
        "_running",
        "_start",
        "name",
        "sequential",
        "size",
        "was_compared",
    )
    _MOST_AHEAD = 256
    _lock = threading.Lock()  # shared: it is held only briefly, and members can number millions

    def __init__(self, archive: Source, start: int, info: Member) -> None:
        self._archive, self._start, self._crc = archive, start, info.CRC
        self.name, self.size, self.was_compared = archive.name, info.file_size, False
        self.sequential, self._checked, self._running = archive.sequential, 0, 0
        self._ahead: dict[int, tuple[int, int]] | None = None

    @property
    def checksum(self) -> str | None:
        return "crc32"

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
        self.was_compared = True
        _compare(self._running, self._crc, self.name)

    def _read_from(self, offset: int) -> None:
        buffer = memoryview(bytearray(min(_STEP, self.size - offset)))
        for at in range(offset, self.size, _STEP):
            self.read_into(at, buffer[: self.size - at])


class DeflatedMember(Inflated):
    __slots__ = ("_crc", "_is_sound", "was_compared")

    def __init__(self, archive: Source, start: int, info: Member, bookmarks: Bookmarks) -> None:
        super().__init__(
            archive, range(start, start + info.compress_size), info.file_size, bookmarks
        )
        self._crc, self._is_sound, self.was_compared = info.CRC, False, False

    @property
    def checksum(self) -> str | None:
        return "crc32"

    def announce(self, offset: int, nbytes: int) -> bool:
        return 2 * nbytes > self.size and self._file.announce(self._packed.start, len(self._packed))

    def _at_the_end(self, crc: int) -> None:
        self.was_compared = True
        _compare(crc, self._crc, self.name)
        self._is_sound = True

    def verify(self) -> None:
        if not self._is_sound:
            self._at_the_end(self._state_at(self.size)[0].crc)
        self.rest()

    def rest(self) -> None:
        self._bookmarks.forget(self._packed)
        self._furthest = 0


def _compare(found: int, recorded: int, name: str) -> None:
    if found != recorded:
        raise DamagedError(
            f"damaged: the data's CRC-32 is {found:08x} but the zip records {recorded:08x}", name
        )
