"""The devices that the CPU addresses directly: `cpu`, `cpu_pinned` and `cpu_shared`."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import shutil
import sys
from typing import Any

from dltensor.kernels import native
from dltensor.memory import system
from dltensor.memory.backend import ALIGNMENT, Backend, Buffer, Capacity
from dltensor.memory.sharing import SharedPages, new_pages
from dltensor.model import shared_names
from dltensor.model.cgroups import read_text
from dltensor.model.device import CPU, Device
from dltensor.model.errors import DeviceError
from dltensor.model.lazy import NDArray, np
from dltensor.model.pages import address_of
from dltensor.model.units import size_text

HUGE_PAGE = 2 << 20

# Asking the system for its free memory takes longer than a smaller allocation does.
_CHECK_ROOM_FROM = 256 << 20
_BYPASS_CACHE_FROM = 16 << 20
_PRIVATE: dict[str, Any] = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}


def _private_pages(nbytes: int) -> mmap.mmap:
    """Map anonymous memory, in huge pages where the system has them."""
    pages = mmap.mmap(-1, nbytes, **_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only Linux, and not every Linux
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class HostBackend(Backend):
    is_cpu = is_pageable = True

    def capacity(self) -> Capacity:
        return system.host_capacity()

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes >= _CHECK_ROOM_FROM:
            self.check_room(nbytes)
        try:
            return self._allocate(nbytes)
        except (MemoryError, OSError) as error:
            self.check_room(nbytes)
            reason = getattr(error, "strerror", None) or "out of memory"
            raise DeviceError(
                f"{self.device} cannot allocate {size_text(nbytes)} ({reason}){self.advice}"
            ) from error

    def _allocate(self, nbytes: int) -> Buffer:
        if nbytes < 2 * HUGE_PAGE:
            return self._aligned(np.empty(nbytes + ALIGNMENT, np.uint8), nbytes, ALIGNMENT)
        return self._aligned(_private_pages(nbytes + HUGE_PAGE), nbytes, HUGE_PAGE)

    def _aligned(self, memory: Any, nbytes: int, alignment: int) -> Buffer:
        start = address_of(memory)
        return Buffer(self, start + -start % alignment, nbytes, memory)

    def upload(self, target: Buffer, source: NDArray) -> None:
        np.copyto(np.asarray(target), source)

    def download(self, source: Buffer, target: NDArray) -> None:
        np.copyto(target, np.asarray(source))

    def copy(self, target: Buffer, source: Buffer) -> None:
        ctypes.memmove(target.address, source.address, target.nbytes)

    def clear(self, target: Buffer) -> None:
        if target.nbytes < _BYPASS_CACHE_FROM or native.chosen() == "numpy":
            ctypes.memset(target.address, 0, target.nbytes)
            return
        from dltensor.kernels import _native

        _native.clear(np.asarray(target))

    def map(self, buffer: Buffer, blocking: bool) -> NDArray:
        return np.asarray(buffer)

    def unmap(self, buffer: Buffer, mapped: NDArray, write_back: bool) -> None:
        """Do nothing, since `map` returned the memory itself."""


def cpu_backend() -> HostBackend:
    setting = read_text("/sys/kernel/mm/transparent_hugepage/enabled")
    has_huge_pages = bool(setting) and "[never]" not in setting
    return HostBackend(CPU, "main memory" + (", with huge pages" if has_huge_pages else ""))


class LockedBackend(HostBackend):
    """Pinned memory where there is no GPU: pages that `mlock` keeps out of swap."""

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise DeviceError(
                "on Windows, cpu_pinned needs cuda:0; `dlt devices` says what that lacks"
            )
        super().__init__(Device("cpu_pinned"), "main memory, locked with mlock")
        self.advice = "; raise the limit on locked memory with `ulimit -l`"
        self._mlock = ctypes.CDLL(None, use_errno=True).mlock
        self._mlock.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

    def capacity(self) -> Capacity:
        host = system.host_capacity()
        if (limited := system.lock_limit()) is None:
            return host
        limit, locked = limited
        return Capacity(min(max(limit - locked, 0), host.free or limit), limit)

    def _allocate(self, nbytes: int) -> Buffer:
        # Whole pages of its own, so that unmapping them, which also unlocks, affects no other.
        pages = _private_pages(max(nbytes, 1))
        if self._mlock(address_of(pages), len(pages)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return self._aligned(pages, nbytes, ALIGNMENT)


class SharedBackend(HostBackend):
    """Memory that other processes can map: forked ones at once, and others once it is sent."""

    def __init__(self) -> None:
        super().__init__(Device("cpu_shared"), f"shared memory, named in {shared_names.folder()}")

    def _allocate(self, nbytes: int) -> Buffer:
        if pages := new_pages(nbytes):
            return self.over(pages)
        return self._aligned(mmap.mmap(-1, max(nbytes, 1)), nbytes, ALIGNMENT)

    def is_reusable(self, buffer: Buffer) -> bool:
        return not getattr(buffer.owner, "was_sent", False)


class SegmentBackend(SharedBackend):
    """Shared memory whose one allocation is the start of an open file, to be given a name."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self.advice = f"; `dlt free` drops kept models, or enlarge {shared_names.folder()}"
        self._fd = fd

    def capacity(self) -> Capacity:
        usage, host = shutil.disk_usage(shared_names.folder()), system.host_capacity()
        return Capacity(min(usage.free, host.free or usage.free), usage.total)

    def _allocate(self, nbytes: int) -> Buffer:
        os.ftruncate(self._fd, max(nbytes, 1))
        if hasattr(os, "posix_fallocate"):  # or a full file system would end in SIGBUS
            os.posix_fallocate(self._fd, 0, max(nbytes, 1))
        return self.over(SharedPages(os.dup(self._fd), nbytes))
