"""Reads the limits that Linux's control groups, v1 or v2, put on this process.

A container, Slurm or systemd may set a limit on the process's own group or on any above it, and
every one of them applies. The files are described in the kernel's `admin-guide/cgroup-v2.rst`.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator

# By the type of the mount: the limit, the use, and the prefix of statistics that include subgroups.
_MEMORY_NAMES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# The files that hold a quota and then its period.
_CPU_NAMES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
# In mountinfo: the group at the mount's root, where it is mounted, its type, and its options.
_MOUNT = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"


def read_text(path: str) -> str:
    """Return the text of a file in /proc or /sys, or "" where the system has none."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the free and total bytes under each limit. Page cache counts as free."""
    for kind, folder in _groups("memory"):
        *names, prefix = _MEMORY_NAMES[kind]
        limit, used = (read_text(f"{folder}/{name}").strip() for name in names)
        if limit.isdigit() and used.isdigit():
            statistics = read_text(f"{folder}/memory.stat")
            cache = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", statistics)
            yield int(limit) - int(used) + sum(map(int, cache)), int(limit)


@functools.cache
def core_limits() -> tuple[int, ...]:
    """Return each CPU quota in cores, rounded up. They are read once."""
    quotas = (
        re.fullmatch(
            r"(\d+)\s+(\d+)\s*", " ".join(read_text(f"{at}/{n}") for n in _CPU_NAMES[kind])
        )
        for kind, at in _groups("cpu")
    )
    return tuple(-(-int(quota[1]) // int(quota[2])) for quota in quotas if quota)


@functools.cache
def _groups(controller: str) -> tuple[tuple[str, str], ...]:
    """Return the mount type and folder of this process's group, and of each visible one above."""
    paths = {
        "cgroup" if names else "cgroup2": path
        for names, path in re.findall(r"(?m)^\d+:([^:]*):(.*)", read_text("/proc/self/cgroup"))
        if not names or controller in names.split(",")
    }
    groups = []
    for root, folder, kind, options in re.findall(_MOUNT, read_text("/proc/self/mountinfo")):
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container may have only its own part of the tree mounted.
        root, path = _unescaped(root).rstrip("/") + "/", paths[kind] + "/"
        if path.startswith(root) and "/../" not in path:
            steps = [_unescaped(folder), *filter(None, path.removeprefix(root).split("/"))]
            groups += [(kind, "/".join(steps[: depth + 1])) for depth in range(len(steps))]
    return tuple(groups)


def _unescaped(field: str) -> str:
    """Decode mountinfo's octal escapes of spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
