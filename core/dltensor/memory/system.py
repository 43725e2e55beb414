"""Memory figures from the operating system."""

from __future__ import annotations

import contextlib
import os
import re

from dltensor.memory.backend import Capacity

_CAP_IPC_LOCK = 1 << 14
# For cgroups v2 and v1: the limit, the use, and the statistics.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def read_text(path: str) -> str:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _number(text: str, key: str, base: int = 10) -> int | None:
    found = re.search(rf"^{key}:?\s+(\w+)", text, re.MULTILINE)
    return int(found[1], base) if found else None


def host_capacity() -> Capacity:
    """Return the memory available without swapping, and the total, within a container's limit."""
    info = read_text("/proc/meminfo")
    free, total = _number(info, "MemAvailable"), _number(info, "MemTotal")
    if free is None or total is None:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Capacity(total, total)
    free, total = free * 1024, total * 1024
    for files in _CGROUP_FILES:
        limit, used, stat = (read_text(f"/sys/fs/cgroup/{name}").strip() for name in files)
        if limit.isdigit() and used.isdigit():
            cache = sum(_number(stat, key) or 0 for key in ("active_file", "inactive_file"))
            free, total = min(free, int(limit) - int(used) + cache), min(total, int(limit))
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
