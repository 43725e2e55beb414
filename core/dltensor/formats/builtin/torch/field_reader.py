"""Reads the fields of a storage one after another, and steps over its data."""

from __future__ import annotations

from dltensor.formats.builtin.torch.storages import Storage
from dltensor.model.errors import TruncatedError

_FIRST_READ, _LONGEST_READ = 1 << 12, 1 << 20


class FieldReader:
    """It reads further ahead the longer it goes without a skip. `_at` counts within `_held`."""

    def __init__(self, storage: Storage, is_the_file: bool) -> None:
        self.storage, self._is_the_file = storage, is_the_file
        self.skipped_nbytes = 0
        self._held, self._held_at, self._at = b"", 0, 0
        self._ahead = _FIRST_READ

    @property
    def position(self) -> int:
        return self._held_at + self._at

    @property
    def left(self) -> int:
        return max(self.storage.nbytes - self.position, 0)

    def take(self, nbytes: int, what: str = "the pickle") -> bytes:
        at = self._at
        if at + nbytes > len(self._held):
            self._hold(nbytes, what)
            at = 0
        self._at = at + nbytes
        return self._held[at : at + nbytes]

    def peek(self) -> bytes:
        """The next byte, if there is one."""
        byte = self.take(1) if self.left else b""
        self._at -= len(byte)
        return byte

    def skip(self, nbytes: int, what: str) -> int:
        """Step over data, and return where it began."""
        if self._is_the_file:  # whose source may let `check` go on past a cut
            self.storage.source.require(self.position + nbytes, what)
        else:
            self._require(nbytes, what)
        self._at += nbytes
        self.skipped_nbytes += nbytes
        if self._at > len(self._held):
            self._ahead = _FIRST_READ
        return self.position - nbytes

    def _require(self, nbytes: int, what: str) -> None:
        if nbytes > self.left:
            raise TruncatedError(
                f"truncated: {what} ends at byte {self.position + nbytes:,} of "
                f"{self.storage.nbytes:,} ({nbytes - self.left:,} missing); "
                "the download or copy may be incomplete",
                needed=self.position + nbytes if self._is_the_file else 0,
            )

    def _hold(self, nbytes: int, what: str) -> None:
        self._require(nbytes, what)
        kept, storage = self._held[self._at :], self.storage
        more = min(max(nbytes, self._ahead), self.left) - len(kept)
        fresh = storage.source.read(storage.start + self.position + len(kept), more)
        self._held, self._held_at, self._at = kept + fresh, self.position, 0
        self._ahead = min(self._ahead * 4, _LONGEST_READ)
