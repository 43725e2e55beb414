"""Byte sources: anything that has a size and can be read by range."""

from __future__ import annotations

import io
import os
import re
import stat
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from dltensor.files import syscalls
from dltensor.files.descriptors import Descriptor, ReopenableFile
from dltensor.files.descriptors import changed as changed
from dltensor.files.direct import Chooser
from dltensor.model import limits
from dltensor.model.errors import (
    DamagedError,
    NoSuchFileError,
    TruncatedError,
    UnsupportedError,
    from_os_error,
)
from dltensor.threads import cached_property

if TYPE_CHECKING:
    from dltensor.model.pages import Pages

_STEP = 1 << 20
_MOST_COALESCED = 32 << 20
# Direct I/O is tried for reads of this size, if they are slower than those of a cached file.
_LARGE_READ, _WARM_NS_PER_BYTE = 1 << 18, 0.5


class Source(ABC):
    """Bytes that several threads may read by range. `name` is how messages refer to them."""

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
        """A value that is equal for the same state of a file, even on another machine."""
        return self.size

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise if the file has changed since it was opened."""

    def backdate(self, opened_ns: int) -> None:  # noqa: B027
        """Count as changes all writes since that time, if `version` does not show them."""

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` completely, or raise."""

    def read(self, offset: int, nbytes: int, what: str = "the header") -> bytes:
        return bytes(read_view(self, offset, nbytes, what))

    def require(self, end: int, what: str) -> None:
        """Raise `TruncatedError` if `end` is past the size. Call it before allocating."""
        if end > self.size:
            raise TruncatedError(
                f"truncated: {what} ends at byte {end:,} but the file has {self.size:,} "
                f"({end - self.size:,} missing); the download or copy may be incomplete",
                self.name,
                needed=end,
            )

    def require_end(self, end: int, what: str) -> None:
        """Refuse bytes after `what`, which should be the last thing in the file."""
        if (extra := self.size - end) > 0:
            detail = f"{extra:,} bytes follow {what}; a download may have been appended"
            raise DamagedError(f"damaged: {detail}")

    def view(self, start: int, size: int, what: str) -> SourceView:
        """Return a range as a source of its own. Raise if it passes the end."""
        self.require(start + size, what)
        return SourceView(self, start, size)

    def on_disk(self) -> tuple[LocalFile, int] | None:
        """Return the local file that has these very bytes, and where they start, if one does."""
        return None

    def prefetch(self, offset: int, nbytes: int) -> bool:
        """Start fetching a range that will be read. Return False if nothing is fetched."""
        return False

    def verify(self) -> None:  # noqa: B027
        """Check the checksum, if there is one. Nearly free once everything has been read."""

    def drop_cache(self) -> None:  # noqa: B027
        """Free what is kept only to speed up the next read."""

    def close(self) -> None:  # noqa: B027
        """Release the descriptor or connection, if there is one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalFile(Source):
    """A regular file, readable until `close` or until nothing refers to it."""

    def __init__(self, path: str) -> None:
        self.name = path
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise UnsupportedError(
                    "not a regular file; to read a pipe, give - as the path", path
                )
            self._file = ReopenableFile(path)
        except (FileNotFoundError, NotADirectoryError):
            detail = "a link to a file that is gone" if os.path.islink(path) else "no such file"
            if re.fullmatch(r"\w[\w-]*/[\w.-]+", path) and not os.path.exists(
                os.path.dirname(path)
            ):
                detail += f"; a model on the Hugging Face Hub is hf://{path}"
            raise NoSuchFileError(detail, path) from None
        except OSError as error:
            raise from_os_error(error, "read", path) from error
        self.size = self._file.status.st_size

    @property
    def version(self) -> object:
        return self.size, self._file.status.st_mtime_ns

    def on_disk(self) -> tuple[LocalFile, int]:
        return self, 0

    def mapped(self, offset: int, nbytes: int) -> Pages:
        """Map a range copy-on-write."""
        from dltensor.model.pages import Pages

        self.require(offset + nbytes, "the data")
        descriptor = self.descriptor()
        with syscalls.os_errors("map", self.name):
            return Pages(descriptor.fd, offset, nbytes, private=True)

    def descriptor(self) -> Descriptor:
        """Return the descriptor, which is valid for as long as the caller holds the result."""
        with syscalls.os_errors("read", self.name):
            return self._file.descriptor()

    @property
    def fd(self) -> int:
        """A descriptor that is valid until `close`. For one of many files, use `descriptor`."""
        with syscalls.os_errors("read", self.name):
            return self._file.pin()

    def check_unchanged(self) -> None:
        try:  # not `os_errors`, which would cost more than the check does
            if not self._file.is_closed:
                self._file.check_unchanged()
        except OSError as error:
            raise from_os_error(error, "read", self.name) from error

    @cached_property
    def _chooser(self) -> Chooser:
        return Chooser(_WARM_NS_PER_BYTE)

    def read_into(self, offset: int, out: memoryview) -> None:
        if len(out) < _LARGE_READ:
            self.read_cached(offset, out)
        else:
            self._chooser.run(len(out), lambda is_direct: self._read(offset, out, is_direct))

    def _read(self, offset: int, out: memoryview, is_direct: bool) -> None:
        if is_direct:
            descriptor = self.descriptor()
            if self._chooser.read(descriptor.fd, offset, out):
                return
        self.read_cached(offset, out)

    def read_cached(self, offset: int, out: memoryview) -> None:
        """Read through the page cache."""
        try:
            descriptor = self._file.descriptor()
            count = syscalls.read_at(descriptor.fd, offset, out)
        except OSError as error:
            raise from_os_error(error, "read", self.name) from error
        if count < len(out):
            self.require(offset + len(out), "the data")
            raise TruncatedError(
                f"the file shrank from {self.size:,} bytes while it was being read", self.name
            )

    def close(self) -> None:
        self._file.close()


class Extent(NamedTuple):
    """A plain range of bytes on disk, which the kernel can copy by itself."""

    file: LocalFile
    offset: int
    nbytes: int


class Cursor:
    """A buffered reader for the small fields of a header. Read-ahead grows until it seeks.

    `held` has the bytes from offset `base` on. A hot loop may index it, and then set `position`.
    """

    least_ahead, most_ahead = 1 << 13, 1 << 22

    def __init__(self, source: Source, position: int = 0) -> None:
        self.source, self.position = source, position
        self.held, self.base, self._ahead = b"", 0, 0

    @property
    def left(self) -> int:
        return max(self.source.size - self.position, 0)

    def hold(self, nbytes: int, what: str) -> int:
        """Buffer `nbytes` from `position` in `held`, and return their index in it."""
        at = self.position - self.base
        if 0 <= at <= len(self.held) - nbytes:
            return at
        is_sequential = 0 <= at <= len(self.held) + self.least_ahead
        self._ahead = min(max(4 * self._ahead * is_sequential, self.least_ahead), self.most_ahead)
        kept = self.held[at:] if at >= 0 else b""  # a compressed source is slow to go back in
        more = max(nbytes, min(self._ahead, self.left)) - len(kept)
        self.held = kept + self.source.read(self.position + len(kept), more, what)
        self.base = self.position
        return 0

    def take(self, nbytes: int, what: str) -> bytes:
        at = self.position - self.base
        if at < 0 or at + nbytes > len(self.held):
            at = self.hold(nbytes, what)
        self.position += nbytes
        return self.held[at : at + nbytes]

    def unpack(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout), what))

    def integer(self, layout: str, what: str) -> int:
        return int(self.unpack(layout, what)[0])

    def skip(self, nbytes: int, what: str) -> int:
        """Step over data, and return where it began."""
        self.source.require(self.position + nbytes, what)
        self.position += nbytes
        return self.position - nbytes

    def take_names(self, count: int) -> list[str]:
        """Read names that each follow a u64 length. Bytes not in UTF-8 become lone surrogates."""
        names, start, what = [], self.position, "the list of names"
        for _ in range(count):
            length = self.integer("<Q", what)
            self.source.require(self.position + length, what)
            limits.HEADER_BYTES.check(self.position + length - start)
            names.append(self.take(length, what).decode(errors="surrogateescape"))
        return names


class SeekableFile(io.RawIOBase):
    """A base for file objects that tracks the position. Subclasses give the `length`."""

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


class SourceView(Source):
    """`size` bytes of another source from `start`, counted from 0; by default, all of it."""

    __slots__ = ("inner", "name", "sequential", "size", "start")

    def __init__(self, inner: Source, start: int = 0, size: int | None = None) -> None:
        self.inner, self.start, self.size = inner, start, inner.size if size is None else size
        self.name, self.sequential = inner.name, inner.sequential

    def on_disk(self) -> tuple[LocalFile, int] | None:
        return (found := self.inner.on_disk()) and (found[0], found[1] + self.start)

    def prefetch(self, offset: int, nbytes: int) -> bool:
        return self.inner.prefetch(self.start + offset, nbytes)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        self.inner.read_into(self.start + offset, out)


class MemorySource(Source):
    __slots__ = ("_data", "name", "size")

    def __init__(self, data: memoryview, name: str) -> None:
        self._data, self.name, self.size = data, name, len(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        out[:] = self._data[offset : offset + len(out)]


class _Coalesced(SourceView):
    """The same bytes as `inner`, of which one range has been fetched in one read."""

    def __init__(self, inner: Source, start: int, stop: int) -> None:
        super().__init__(inner)
        self._held_at, self._held = start, read_view(inner, start, stop - start)

    def read_into(self, offset: int, out: memoryview) -> None:
        if 0 <= (at := offset - self._held_at) <= len(self._held) - len(out):
            out[:] = self._held[at : at + len(out)]
        else:
            self.inner.read_into(offset, out)


def coalesce_reads(source: Source, spans: Iterable[tuple[int, int]]) -> Source:
    """Return a source that has these (offset, size) spans from one read, if small and close."""
    spans = list(spans)
    if len(spans) < 2 or any(size > _STEP for _, size in spans):
        return source
    start, stop = min(at for at, _ in spans), max(at + size for at, size in spans)
    is_dense = stop - start <= min(4 * sum(size for _, size in spans) + (1 << 16), _MOST_COALESCED)
    return _Coalesced(source, start, stop) if is_dense and stop <= source.size else source


def read_view(source: Source, offset: int, nbytes: int, what: str = "the data") -> memoryview:
    """Read as `Source.read` does, without copying the result into `bytes`."""
    source.require(offset + nbytes, what)
    view = memoryview(bytearray(nbytes))
    source.read_into(offset, view)
    return view


def steps_of(source: Source) -> Iterator[memoryview]:
    """Yield all of `source` in pieces of up to 1 MiB."""
    for offset in range(0, source.size, _STEP):
        yield read_view(source, offset, min(_STEP, source.size - offset))
