"""Describes the machine, so that figures can be read, and compared, with it in mind."""

from __future__ import annotations

import glob
import platform
import re
from typing import Any

from dltensor.kernels import native
from dltensor.memory.backend import Backend
from dltensor.memory.system import host_capacity, read_text
from dltensor.model.lazy import np
from dltensor.model.version import VERSION
from dltensor.threads import core_count


def last_level_cache_nbytes() -> int | None:
    """All of it: a processor made of several dies has one for each."""
    caches = {}
    for folder in glob.glob("/sys/devices/system/cpu/cpu[0-9]*/cache/index[2-9]"):
        size = re.match(r"(\d+)([KM])", read_text(f"{folder}/size"))
        if size:
            which = folder.rpartition("/")[2], read_text(f"{folder}/shared_cpu_list")
            caches[which] = int(size[1]) << (10 if size[2] == "K" else 20)
    last = max((level for level, _ in caches), default=None)
    return sum(size for (level, _), size in caches.items() if level == last) or None


def describe_machine(backends: list[Backend]) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", read_text("/proc/cpuinfo"), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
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
