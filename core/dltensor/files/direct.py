"""Direct I/O, which goes past the page cache, for as long as timing shows that it is faster.

It needs no new pages, and so wins on a fast disk. It loses on a slow one, and some file systems
refuse it. `DLT_DIRECT_IO=0` turns it off. Only Linux has it.
"""

from __future__ import annotations

import math
import mmap
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from dltensor.threads import new_lock

# No page of the cache crosses a multiple of this, so the two kinds of write never share one.
PIECE_BYTES = 4 << 20
_BLOCK_BYTES = 4096
# A small file is never worth a trial.
_WARM_UP_BYTES = 32 << 20
_TRIAL_BYTES, _TRIAL_SECONDS = 16 << 20, 0.05
# The cache serves later readers, so direct I/O must win by a margin. The slower way gets a small
# share of the time, in case it has become the faster.
_MARGIN, _SLOWER_SHARE = 1.15, 1 / 16

_thread_state = threading.local()


class Chooser:
    """Times one file's transfers in trials, each all cached or all direct, and picks the way.

    Direct I/O is not tried while a cached byte takes under `good_enough_ns`.
    """

    def __init__(self, good_enough_ns: float = 0) -> None:
        self.is_direct = False
        self._is_possible = hasattr(os, "O_DIRECT") and os.environ.get("DLT_DIRECT_IO") != "0"
        self._good_enough, self._lock = good_enough_ns / 1e9, new_lock()
        self._nbytes, self._seconds, self._warm_up = 0, 0.0, _WARM_UP_BYTES
        self._cost, self._spent = {False: 0.0, True: math.inf}, {False: 0.0, True: 0.0}

    def run(self, nbytes: int, transfer: Callable[[bool], object]) -> None:
        """Call `transfer(is_direct)`, which moves `nbytes`."""
        is_direct, started = self.is_direct, time.perf_counter()
        transfer(is_direct)
        self.record(is_direct, nbytes, time.perf_counter() - started)

    def record(self, was_direct: bool, nbytes: int, seconds: float) -> None:
        with self._lock:
            self._warm_up -= nbytes
            if was_direct != self.is_direct or self._warm_up > 0:
                return
            self._nbytes, self._seconds = self._nbytes + nbytes, self._seconds + seconds
            if self._nbytes < _TRIAL_BYTES and self._seconds < _TRIAL_SECONDS:
                return
            cost, spent = self._cost, self._spent
            cost[was_direct] = self._seconds / self._nbytes
            spent[was_direct] += self._seconds
            self._nbytes, self._seconds = 0, 0.0
            faster = cost[True] * _MARGIN < cost[False]
            is_due = spent[not faster] < spent[faster] * _SLOWER_SHARE
            is_wanted = self._is_possible and cost[False] > self._good_enough
            self.is_direct = is_wanted and faster != is_due

    def write(self, fd: int, offset: int, piece: memoryview) -> bool:
        """Write from `aligned_buffer`. Return False if a cached write must do it instead."""
        return self._reopened(
            fd, os.O_WRONLY, lambda own: os.pwrite(own, piece, offset) == len(piece)
        )

    def read(self, fd: int, offset: int, out: memoryview) -> bool:
        """Fill `out`, which may have any alignment. Return False if a cached read must do it."""
        import ctypes

        from dltensor.model.pages import address_of

        def read_all(own: int) -> bool:
            buffer, done = aligned_buffer("read"), 0
            while done < len(out):
                lead = (offset + done) % _BLOCK_BYTES
                end = min(lead + len(out) - done, PIECE_BYTES)
                if (
                    os.preadv(own, [buffer[: end + -end % _BLOCK_BYTES]], offset + done - lead)
                    < end
                ):
                    return False
                # Unlike an assignment, this lets other threads run.
                ctypes.memmove(address_of(out) + done, address_of(buffer) + lead, end - lead)
                done += end - lead
            return True

        return self._reopened(fd, os.O_RDONLY, read_all)

    def _reopened(self, fd: int, mode: int, use: Callable[[int], bool]) -> bool:
        """Use the file opened anew, since the flag would change `fd` for every thread."""
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{fd}", mode | os.O_DIRECT)
            try:
                if use(own):
                    return True
            finally:
                os.close(own)
        with self._lock:
            self._is_possible = self.is_direct = False
        return False


def aligned_buffer(purpose: str) -> memoryview:
    """Return this thread's buffer of one piece. In huge pages, a disk takes it in few requests."""
    if purpose not in (buffers := vars(_thread_state)):
        pages = mmap.mmap(-1, PIECE_BYTES, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        buffers[purpose] = memoryview(pages)
    buffer: memoryview = buffers[purpose]
    return buffer
