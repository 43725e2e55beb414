"""Turns reads into few, large, concurrent requests, without fetching what nobody will read.

A prefetched range is cut into blocks, and near ones are merged. Reading a block starts fetching the
next few. Reads at a steady stride prefetch those that would follow. Any other read is assumed to be
in a header, and fetches a little more than asked.
"""

from __future__ import annotations

import bisect
import ctypes
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass

from dltensor.files.source import Source
from dltensor.model.errors import UsageError
from dltensor.threads import awaited, in_background

# Tests shrink this.
BLOCK_BYTES = 8 << 20
_BLOCKS_AHEAD, _BLOCKS_HELD = 6, 12
# A gap is cheaper to fetch than a request is to make.
_NEAR_BYTES = 8 << 10
# A block that this many later ones have overtaken is probably not wanted after all.
_STALE_AFTER = 32
_LEAST_AHEAD, _MOST_AHEAD = 4 << 10, 1 << 20
# HDF5 comes back to the same few hundred scattered pages.
_RECENT_READS, _RECENT_BYTES = 512, 16 << 20
# Reads at a steady stride are many, and each costs a round trip, so wider gaps are worth fetching.
_STEADY_AFTER, _MOST_PREDICTED, _STRIDE_NEAR_BYTES = 3, 4096, 64 << 10
_LARGEST_HEADER = 100 << 20


class RemoteFile(ABC):
    """One version of a file. `head` holds its first bytes, if finding it fetched any.

    `modified` is in seconds since 1970 by the server's clock, or None if the server does not say.
    """

    path: str
    size: int
    version: Hashable
    modified: float | None = None
    head: bytes = b""

    @abstractmethod
    def fetch_into(self, start: int, out: memoryview) -> None:
        """Fill `out` from this version of the file, or raise. Thread-safe."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise if the file has changed."""

    @property
    def may_have_mixed(self) -> bool:
        """Whether the fetches so far could have come from two versions without showing it."""
        return False


@dataclass(eq=False, slots=True)
class _Block:
    """A range to fetch in one request. `unread` counts its prefetched bytes not yet read."""

    file: RemoteFile
    start: int
    stop: int
    unread: int
    data: Future[memoryview] | None = None
    following: _Block | None = None
    used_at: int = 0
    was_read: bool = False


class BlockCache:
    """The fetched bytes of all the files of one file system. `lock` guards their sources too."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.recent: deque[tuple[RemoteFile, int, memoryview]] = deque()
        self._recent_nbytes = 0
        self.last: _Block | None = None
        self._held: dict[_Block, None] = {}
        self._spare: list[bytearray] = []
        self._clock = 0  # counts the blocks that reading has begun on

    def request(self, block: _Block) -> Future[memoryview]:
        self._clock += not block.was_read
        block.used_at, block.was_read = self._clock, True
        data, upcoming = block.data or self._fetch(block), block.following
        for _ in range(_BLOCKS_AHEAD):
            if upcoming is None:
                break
            if upcoming.unread > 0 and not upcoming.data and self._has_room():
                self._fetch(upcoming)
            upcoming = upcoming.following
        return data

    def remember(self, file: RemoteFile, start: int, data: memoryview) -> None:
        if len(data) <= _MOST_AHEAD:
            self.recent.appendleft((file, start, data))
            self._recent_nbytes += len(data)
        while len(self.recent) > _RECENT_READS or self._recent_nbytes > _RECENT_BYTES:
            self._recent_nbytes -= len(self.recent.pop()[2])

    def drop(self, block: _Block) -> None:
        block.data = None
        self._held.pop(block, None)

    def after_fork(self) -> None:
        """Reset the lock and the blocks, since the threads that used them stayed in the parent."""
        self.lock = threading.Lock()
        for block in list(self._held):
            self.drop(block)

    def _has_room(self) -> bool:
        return sum(held.stop - held.start for held in self._held) < _BLOCKS_HELD * BLOCK_BYTES

    def _fetch(self, block: _Block) -> Future[memoryview]:
        for held in sorted(self._held, key=lambda held: held.used_at):
            # A prefetched range may be a little too long, which leaves a block nearly read.
            is_done = held.was_read and held.unread < _NEAR_BYTES + (held.stop - held.start) // 8
            is_stale = held.used_at < self._clock - (2 if is_done else _STALE_AFTER)
            if (is_stale and not self._has_room()) or len(self._held) > 2 * _STALE_AFTER:
                self.drop(held)
        self._held[block], block.used_at = None, self._clock
        block.data = self.fetch(block.file, block.start, block.stop)
        return block.data

    def fetch(self, file: RemoteFile, start: int, stop: int) -> Future[memoryview]:
        def work() -> memoryview:
            file.fetch_into(start, out := self._buffer(stop - start))
            return out

        return in_background(work)

    def _buffer(self, nbytes: int) -> memoryview:
        """Return a buffer. Large ones are reused, since new pages cost more than the transfer."""
        if not BLOCK_BYTES // 2 < nbytes <= BLOCK_BYTES:
            return memoryview(bytearray(nbytes))
        try:
            pages = self._spare.pop()
        except IndexError:
            pages = bytearray(BLOCK_BYTES)
        loan = (ctypes.c_char * len(pages)).from_buffer(pages)
        weakref.finalize(loan, self._spare.append, pages)
        return memoryview(loan).cast("B")[:nbytes]


class RemoteSource(Source):
    # Reading out of order would fetch every block many times over.
    sequential = True

    def __init__(self, file: RemoteFile, cache: BlockCache, on_close: Callable[[], None]) -> None:
        self._file, self._cache, self._on_close = file, cache, on_close
        self.name, self.size = file.path, file.size
        self._blocks: list[_Block] = []  # by offset, and never overlapping
        self._fetched_to, self._ahead = len(file.head), max(len(file.head), _LEAST_AHEAD)
        self._last_offset, self._stride, self._streak = 0, (0, 0), 0
        self._is_closed = False

    @property
    def version(self) -> object:
        return self.size, self._file.version

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def prefetch(self, offset: int, nbytes: int) -> bool:
        with self._cache.lock:
            self._add_range(offset, nbytes, _NEAR_BYTES)
        return True

    def _add_range(self, offset: int, nbytes: int, near: int) -> None:
        offset, stop = max(offset, len(self._file.head)), min(offset + nbytes, self.size)
        while offset < stop:
            at, block = self._block_at(offset)
            if block is None:
                limit = min(stop, self._blocks[at].start if at < len(self._blocks) else stop)
                block = self._extend_or_add(at, offset, limit, near)
            block.unread += min(block.stop, stop) - offset
            offset = block.stop

    def _detect_stride(self, offset: int, nbytes: int) -> None:
        """Prefetch as many more reads at a stride as there were, so at most half is wasted."""
        with self._cache.lock:
            step = offset - self._last_offset
            self._streak = self._streak + 1 if (step, nbytes) == self._stride else 0
            self._last_offset, self._stride = offset, (step, nbytes)
            is_steady = self._streak >= _STEADY_AFTER and step - nbytes > _NEAR_BYTES
            if is_steady and not self._block_at(offset)[1]:
                for count in range(min(self._streak, _MOST_PREDICTED)):
                    self._add_range(offset + count * step, nbytes, _STRIDE_NEAR_BYTES)

    def _block_at(self, offset: int) -> tuple[int, _Block | None]:
        """Return the list index after `offset`, and the block that covers it, if any."""
        at = bisect.bisect_right(self._blocks, offset, key=lambda block: block.start)
        return at, self._blocks[at - 1] if at and offset < self._blocks[at - 1].stop else None

    def _extend_or_add(self, at: int, offset: int, limit: int, near: int) -> _Block:
        before = self._blocks[at - 1] if at else None
        has_room = before and not before.data and offset < before.start + BLOCK_BYTES
        if before and has_room and offset <= before.stop + near:
            before.stop = min(limit, before.start + BLOCK_BYTES)
            return before
        block = _Block(self._file, offset, min(limit, offset + BLOCK_BYTES), 0)
        self._blocks.insert(at, block)
        if self._cache.last:
            self._cache.last.following = block
        self._cache.last = block
        return block

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._is_closed:
            raise UsageError("the file has been closed", self.name)
        self.require(offset + len(out), "the data")
        self._detect_stride(offset, len(out))
        done = 0
        while done < len(out):
            piece = self._piece(offset + done, len(out) - done)
            out[done : done + len(piece)] = piece
            done += len(piece)

    def _piece(self, offset: int, most: int) -> memoryview:
        """Return between one and `most` bytes from `offset`."""
        cache = self._cache
        if offset < len(self._file.head):
            return memoryview(self._file.head)[offset : offset + most]
        with cache.lock:
            at, block = self._block_at(offset)
            recent = list(cache.recent)
            limit = self._blocks[at].start if at < len(self._blocks) else self.size
            data = block and cache.request(block)
        if block and data:
            return self._from_block(block, data, offset, most)
        for file, start, held in recent:
            if file is self._file and start <= offset < start + len(held):
                return held[offset - start : min(offset + most, limit) - start]
        is_onward = 0 <= offset - self._fetched_to <= max(self._ahead, _NEAR_BYTES)
        self._ahead = min(self._ahead * 2, _MOST_AHEAD) if is_onward else _LEAST_AHEAD
        self._fetched_to = stop = min(offset + max(min(most, _LARGEST_HEADER), self._ahead), limit)
        held = awaited(cache.fetch(self._file, offset, stop))
        with cache.lock:
            cache.remember(self._file, offset, held)
        return held[:most]

    def _from_block(
        self, block: _Block, data: Future[memoryview], offset: int, most: int
    ) -> memoryview:
        try:
            held = awaited(data)
        except Exception:
            with self._cache.lock:
                self._cache.drop(block)  # a later read may have better luck
            raise
        piece = held[offset - block.start :][:most]
        with self._cache.lock:
            block.unread -= len(piece)
            at, live = self._block_at(offset)
            if block.unread <= 0 and live is block:
                del self._blocks[at - 1]
                self._cache.drop(block)
                self._cache.remember(self._file, block.start, held)
        return piece

    def close(self) -> None:
        self._is_closed = True
        self._on_close()
        with self._cache.lock:
            for block in self._blocks:
                block.unread = 0
                self._cache.drop(block)
            self._blocks.clear()

    def __exit__(self, failure: object = None, *_: object) -> None:
        was_closed = self._is_closed
        self.close()
        if failure is None and not was_closed and self._file.may_have_mixed:
            self._file.check_unchanged()
