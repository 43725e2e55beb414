"""Memory figures from the operating system."""

from __future__ import annotations

import contextlib
import os
import re

from dltensor.memory.backend import Capacity
from dltensor.model.cgroups import memory_limits, read_text

_CAP_IPC_LOCK = 1 << 14


def _number(text: str, key: str, base: int = 10) -> int | None:
    found = re.search(rf"^{key}:?\s+(\w+)", text, re.MULTILINE)
    return int(found[1], base) if found else None


def host_capacity() -> Capacity:
    """Return the memory available without swapping, and the total, within the cgroups' limits."""
    info = read_text("/proc/meminfo")
    free, total = _number(info, "MemAvailable"), _number(info, "MemTotal")
    if free is None or total is None:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Capacity(total, total)
    free, total = free * 1024, total * 1024
    for left, limit in memory_limits():
        free, total = min(free, left), min(total, limit)
    return Capacity(max(free, 0), total)


def lock_limit() -> tuple[int, int] | None:
    """Return the bytes that this process may lock and has locked, or None if it has no limit."""
    import resource

    limit, status = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], read_text("/proc/self/status")
    if limit == resource.RLIM_INFINITY or (_number(status, "CapEff", 16) or 0) & _CAP_IPC_LOCK:
        return None
    return limit, (_number(status, "VmLck") or 0) * 1024


def peak_resident_nbytes() -> int | None:
    peak = _number(read_text("/proc/self/status"), "VmHWM")
    return None if peak is None else peak * 1024
