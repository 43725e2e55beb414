"""Byte sources: anything that has a size and can be read by range."""

from __future__ import annotations

import io
import os
import re
import stat
import struct
import weakref
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from dltensor.files import syscalls
from dltensor.model.errors import (
    IoError,
    NoSuchFileError,
    TruncatedError,
    UnsupportedError,
    UsageError,
    from_os_error,
)


def changed(path: str) -> IoError:
    return IoError("the file changed while it was being read; try again", path)


class Source(ABC):
    """Bytes that threads may read at once. `name` is how messages refer to them."""

    __slots__ = ()
    name: str
    size: int
    # Whether reading anywhere but straight ahead is costly, as in a compressed stream.
    sequential = False

    @property
    def checksum(self) -> str | None:
        """The name of the checksum that `verify` compares."""
        return None

    @property
    def version(self) -> object:
        """Equal wherever the same state of a file was opened, even on another machine."""
        return self.size

    def confirm(self) -> None:  # noqa: B027
        """Raise if the file has changed since it was opened."""

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` completely, or raise."""

    def read(self, offset: int, nbytes: int, what: str = "the header") -> bytes:
        self.require(offset + nbytes, what)
        data = bytearray(nbytes)
        self.read_into(offset, memoryview(data))
        return bytes(data)

    def require(self, end: int, what: str) -> None:
        """Refuse a claim that the real size contradicts, before anything is allocated for it."""
        if end > self.size:
            raise TruncatedError(
                f"truncated: {what} ends at byte {end:,} but the file has {self.size:,} "
                f"({end - self.size:,} missing); the download or copy may be incomplete",
                self.name,
                needed=end,
            )

    def announce(self, offset: int, nbytes: int) -> bool:
        """Say that a range is about to be read. True if it will be fetched ahead."""
        return False

    def verify(self) -> None:  # noqa: B027
        """Check the checksum, if there is one. Nearly free once everything has been read."""

    def rest(self) -> None:  # noqa: B027
        """Drop what is held only to speed up the next read."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever the system lent."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalFile(Source):
    """A regular file, open until `close` or until nothing refers to it."""

    def __init__(self, path: str) -> None:
        self.name = path
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise UnsupportedError(
                    "not a regular file; to read a pipe, give - as the path", path
                )
            self.fd = syscalls.open_to_read(path)
        except (FileNotFoundError, NotADirectoryError):
            detail = "a link to a file that is gone" if os.path.islink(path) else "no such file"
            if re.fullmatch(r"\w[\w-]*/[\w.-]+", path) and not os.path.exists(
                os.path.dirname(path)
            ):
                detail += f"; a model on the Hugging Face Hub is hf://{path}"
            raise NoSuchFileError(detail, path) from None
        except OSError as error:
            raise from_os_error(error, "read", path) from error
        self._closer = weakref.finalize(self, os.close, self.fd)
        self.size, self._modified_ns = self._state()

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns

    @property
    def version(self) -> object:
        return self.size, self._modified_ns

    def confirm(self) -> None:
        if self.fd >= 0 and self._state() != self.version:
            raise changed(self.name)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.fd < 0:
            raise UsageError("the file has been closed", self.name)
        try:
            count = syscalls.read_at(self.fd, offset, out)
        except OSError as error:
            raise from_os_error(error, "read", self.name) from error
        if count < len(out):
            self.require(offset + len(out), "the data")
            raise TruncatedError(
                f"the file shrank from {self.size:,} bytes while it was being read", self.name
            )

    def close(self) -> None:
        self.fd = -1
        self._closer()


class Extent(NamedTuple):
    """A plain range of bytes on disk, which the kernel can copy by itself."""

    file: LocalFile
    offset: int
    nbytes: int


class Cursor:
    """Reads the small fields of a header one after another, a page or so at a time."""

    _AHEAD = 1 << 13

    def __init__(self, source: Source, position: int = 0) -> None:
        self.source = source
        self.position = position
        self._start, self._held = 0, b""

    def take(self, nbytes: int, what: str) -> bytes:
        at = self.position - self._start
        if at < 0 or at + nbytes > len(self._held):
            ahead = min(self._AHEAD, self.source.size - self.position)
            self._held = self.source.read(self.position, max(nbytes, ahead), what)
            self._start, at = self.position, 0
        self.position += nbytes
        return self._held[at : at + nbytes]

    def unpack(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout), what))

    def integer(self, layout: str, what: str) -> int:
        return int(self.unpack(layout, what)[0])

    def skip(self, nbytes: int, what: str) -> int:
        """Step over data, and return where it began."""
        self.source.require(self.position + nbytes, what)
        self.position += nbytes
        return self.position - nbytes


class SeekableFile(io.RawIOBase):
    """The position-keeping half of a file object, for libraries that want one."""

    position = 0

    def length(self) -> int:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self.position}.get(whence)
        position = offset + (self.length() if base is None else base)
        if position < 0:
            raise OSError("seek before the start of the file")
        self.position = position
        return position


class SourceFile(SeekableFile):
    """A source as a read-only file object."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def length(self) -> int:
        return self.source.size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.source.size - self.position)]
        self.source.read_into(self.position, view)
        self.position += len(view)
        return len(view)
