"""Figures of the memory and the processor, from the operating system."""

from __future__ import annotations

import contextlib
import glob
import os
import re

from dltensor.memory.backend import Capacity
from dltensor.model.cgroups import memory_limits, read_text

_CAP_IPC_LOCK = 1 << 14
_SIMD = "sse4_2 avx avx2 f16c avx512f avx512_bf16 avx512_fp16 amx_bf16 asimd sve sve2 bf16"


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


def _cpuinfo(key: str) -> str:
    found = re.search(rf"^(?:{key})\s*: (.*)", read_text("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def processor_name() -> str:
    import platform

    return _cpuinfo("model name") or platform.processor() or platform.machine()


def simd_extensions() -> list[str]:
    """Return those vector instruction sets of the processor that matter for tensors. Linux only."""
    flags = _cpuinfo("flags|Features").split()
    return [name for name in _SIMD.split() if name in flags]


def cache_sizes() -> dict[str, int]:
    """Return the bytes of each level of data cache, summed over its copies. Linux only."""
    copies = {}
    for folder in glob.glob("/sys/devices/system/cpu/cpu[0-9]*/cache/index*"):
        level, kind, size, users = (
            read_text(f"{folder}/{name}").strip()
            for name in ("level", "type", "size", "shared_cpu_list")
        )
        if kind != "Instruction" and (found := re.match(r"(\d+)([KM])", size)):
            copies[f"L{level}", users] = int(found[1]) << (10 if found[2] == "K" else 20)
    levels = sorted({level for level, _ in copies})
    return {level: sum(n for (at, _), n in copies.items() if at == level) for level in levels}


def last_level_cache_nbytes() -> int | None:
    return next(reversed(cache_sizes().values()), None)
