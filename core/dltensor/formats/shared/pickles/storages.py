"""The byte ranges that tensors are views of, and when their checksums are compared."""

from __future__ import annotations

import bisect

from dltensor.files.source import Source, SourceView
from dltensor.files.zip.reader import Member, ZipArchive
from dltensor.model.errors import DamagedError, DltError
from dltensor.threads import new_lock

# Up to this many bytes that no view needs are always read, to compare a checksum.
_SPARE_BYTES = 1 << 20


class Storage:
    """`nbytes` of a source, from `start`.

    A checksum covers the whole source, so it is compared once for all the views: when those read
    so far make up half of it. A tiny view of a huge storage therefore goes unchecked.
    """

    __slots__ = ("_shared", "nbytes", "source", "start")

    def __init__(self, source: Source, start: int = 0, nbytes: int | None = None) -> None:
        self.source, self.start = source, start
        self.nbytes = source.size - start if nbytes is None else nbytes
        self._shared: _SharedChecksum | None = None

    def view(self, start: int, span: int, used: int) -> tuple[Source, int]:
        """Return the source and offset for a view that reads `used` of `span` bytes at `start`.

        Equal views get the same source, so that they are seen to be tied.
        """
        source, start = self.source, self.start + start
        if used == source.size or source.checksum is None:
            return source, start
        self._shared = self._shared or _SharedChecksum(source)
        return self._shared.share(start, span, used), start

    def part(self, start: int, nbytes: int) -> Storage:
        return Storage(*self.view(start, nbytes, nbytes), nbytes)


class _SharedChecksum:
    """The checksum of a source that has several views, and how much of it they have read."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._shares: dict[tuple[int, int, int], _ViewSource] = {}
        self._lock = new_lock()
        self._unread: set[_ViewSource] = set()
        self._listed_nbytes = self._read_nbytes = 0
        self._compared = False
        self._failure: DltError | None = None

    def share(self, start: int, span: int, used: int) -> _ViewSource:
        if (share := self._shares.get((start, span, used))) is None:
            share = self._shares[start, span, used] = _ViewSource(self, used)
            self._unread.add(share)
            self._listed_nbytes += used
        return share

    @property
    def checksum(self) -> str | None:
        return self.source.checksum if self._is_enough(self._listed_nbytes) else None

    def _is_enough(self, nbytes: int) -> bool:
        return self.source.size - nbytes <= max(nbytes, _SPARE_BYTES)

    def mark_read(self, share: _ViewSource) -> None:
        with self._lock:
            if share in self._unread:
                self._unread.remove(share)
                self._read_nbytes += share.used
            if not self._compared and self._is_enough(self._read_nbytes):
                try:
                    self.source.verify()
                except DamagedError as error:
                    self._failure = error
                self._compared = True
            if not self._unread:
                self.source.drop_cache()
        if self._failure:
            raise DamagedError(self._failure.detail, self._failure.path)


class _ViewSource(SourceView):
    """One view's source. Its `verify` reports that the view has been read."""

    __slots__ = ("_shared", "used")

    def __init__(self, sharing: _SharedChecksum, used: int) -> None:
        super().__init__(sharing.source)
        self._shared, self.used = sharing, used

    @property
    def checksum(self) -> str | None:
        return self._shared.checksum

    def verify(self) -> None:
        self._shared.mark_read(self)


class Latin1(Source):
    """Bytes that pickle's protocol 2 has stored as UTF-8 text, one character for each.

    A byte takes one or two there, so each block's offset is recorded when reading first reaches it.
    """

    __slots__ = ("_end", "_last", "_lock", "_starts", "_text", "name", "sequential", "size")
    _BLOCK = 1 << 18

    def __init__(self, text: Storage, size: int | None) -> None:
        """Unless the caller knows the `size`, all the text is read to find it."""
        self.name, self.sequential = text.source.name, text.source.sequential
        self._text, self._end, self._lock = text.source, text.start + text.nbytes, new_lock()
        self._starts = [(0, text.start)]  # a block's offset in the bytes, and in the text
        self._last = (-1, b"")
        self.size = self._true_size() if size is None else size
        if not self.size <= (nbytes := text.nbytes) <= 2 * self.size:
            raise DamagedError(f"damaged: {nbytes:,} bytes of text cannot spell {self.size:,}")

    @property
    def checksum(self) -> str | None:
        return self._text.checksum

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        with self._lock:
            while len(out):
                number = bisect.bisect(self._starts, offset, key=lambda start: start[0]) - 1
                first, at = self._starts[number]
                if at == self._end:
                    raise self._miscounted(first)
                piece = memoryview(self._block(number))[offset - first :][: len(out)]
                out[: len(piece)] = piece
                offset, out = offset + len(piece), out[len(piece) :]

    def _block(self, number: int) -> bytes:
        if self._last[0] != number:
            first, at = self._starts[number]
            text = self._text.read(at, min(self._BLOCK, self._end - at))
            if text[-1] >= 0xC0 and at + len(text) < self._end:  # half of a character
                text = text[:-1]
            try:
                self._last = number, text.decode().encode("latin-1")
            except UnicodeError:
                raise DamagedError("damaged: the text that spells it is not Latin-1") from None
            if number == len(self._starts) - 1:
                self._starts.append((first + len(self._last[1]), at + len(text)))
        return self._last[1]

    def _true_size(self) -> int:
        with self._lock:
            while self._starts[-1][1] < self._end:
                self._block(len(self._starts) - 1)
            return self._starts[-1][0]

    def drop_cache(self) -> None:
        with self._lock:
            self._last = (-1, b"")

    def _miscounted(self, found: int) -> DamagedError:
        return DamagedError(f"damaged: its data has {found:,} bytes, not {self.size:,}", self.name)

    def verify(self) -> None:
        found = self._true_size()
        self.drop_cache()
        if found != self.size:
            raise self._miscounted(found)
        self._text.verify()


def open_member(archive: ZipArchive, info: Member, has_checksum: bool) -> Storage:
    if has_checksum:
        return Storage(archive.open(info))
    return Storage(archive.source, archive.locate(info), info.file_size)


class DeferredSource(Source):
    """A member of a remote zip. It is opened at the first read, since that takes a request."""

    __slots__ = ("_archive", "_has_checksum", "_info", "_lock", "_opened", "name", "size")
    sequential = True

    def __init__(self, archive: ZipArchive, info: Member, has_checksum: bool) -> None:
        self.name, self.size, self._lock = archive.source.name, info.file_size, new_lock()
        self._archive, self._info, self._has_checksum = archive, info, has_checksum
        self._opened: Storage | None = None

    @property
    def checksum(self) -> str | None:
        return "crc32" if self._has_checksum else None

    def prefetch(self, offset: int, nbytes: int) -> bool:
        if self._opened:
            return self._opened.source.prefetch(self._opened.start + offset, nbytes)
        return self._archive.prefetch(self._info, offset, nbytes)

    def _storage(self) -> Storage:
        with self._lock:
            self._opened = self._opened or open_member(
                self._archive, self._info, self._has_checksum
            )
            return self._opened

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data of a zip member")
        storage = self._storage()
        storage.source.read_into(storage.start + offset, out)

    def verify(self) -> None:
        self._storage().source.verify()

    def drop_cache(self) -> None:
        if self._opened:
            self._opened.source.drop_cache()
