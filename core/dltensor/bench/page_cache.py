"""Drops one file from the system's cache, and checks that it really went."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os

import numpy as np

from dltensor.files import syscalls
from dltensor.files.source import LocalFile

_MOST_LEFT = 0.05


def evict(files: list[LocalFile]) -> str | None:
    """Return None if the files must now be read from the disk, or else the reason why not."""
    if "posix_fadvise" not in syscalls.SUPPORTED:
        return "this system has no posix_fadvise, so one file cannot be evicted"
    for file in files:
        with contextlib.suppress(OSError):
            os.fsync(file.fd)  # pages that are still to be written cannot be dropped
        with contextlib.suppress(OSError):
            os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
    left = sum(_cached_share(file) * file.size for file in files) / sum(file.size for file in files)
    if left > _MOST_LEFT:
        return (
            f"eviction did not work: {left:.0%} of the file still shows as cached; it may be on a "
            "file system in memory, mapped by another process, or another user's"
        )
    return None


def _cached_share(file: LocalFile) -> float:
    mincore = ctypes.CDLL(None).mincore
    mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    flags = np.ones(-(-file.size // mmap.PAGESIZE), np.uint8)  # all cached, should the call fail
    with mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ) as pages:
        mincore(np.frombuffer(pages, np.uint8).ctypes.data, file.size, flags.ctypes.data)
    return float((flags & 1).mean())
