"""Describes the machine that a benchmark runs on, and evicts files from its page cache."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
from typing import Any

from dltensor.files import syscalls
from dltensor.files.source import LocalFile
from dltensor.kernels import native
from dltensor.memory.backend import Backend
from dltensor.memory.system import host_capacity, last_level_cache_nbytes, processor_name
from dltensor.model.lazy import np
from dltensor.model.version import VERSION
from dltensor.threads import core_count

# Eviction has failed if more than this fraction is still cached.
_MOST_LEFT = 0.05


def describe_machine(backends: list[Backend]) -> dict[str, Any]:
    return {
        "cpu": processor_name(),
        "cores": core_count(),
        "last_level_cache_nbytes": last_level_cache_nbytes(),
        "memory_nbytes": host_capacity().total,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "numpy": np.__version__,
        "dlt": VERSION,
        "kernels": native.chosen(),
        "devices": [
            {"name": str(b.device), "description": b.description, "is_cpu": b.is_cpu}
            for b in backends
        ],
    }


def evict(files: list[LocalFile]) -> str | None:
    """Drop `files` from the page cache. Return None if that worked, or else the reason."""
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
