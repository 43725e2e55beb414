"""OpenCL devices, through pyopencl. They are numbered across all platforms, in order."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from dltensor.memory.backend import ALIGNMENT, Backend, Buffer, Capacity, check_not_forked
from dltensor.memory.host import cpu_backend
from dltensor.model.device import Device
from dltensor.model.errors import DeviceError, ExchangeError
from dltensor.model.install import install_hint
from dltensor.model.lazy import NDArray, np, require
from dltensor.model.units import size_text

cl: Any = require("pyopencl", "OpenCL")

_PROCESS = os.getpid()


def _all_devices() -> list[Any]:
    found = []
    with contextlib.suppress(cl.Error):  # having no platform at all is reported as an error
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    if not found:
        hint = install_hint("On x86-64 Linux, using the CPU", "pocl-binary-distribution")
        raise DeviceError(f"no OpenCL driver found; install the GPU's. {hint}")
    return found


def device_count() -> int:
    return len(_all_devices())


def _shares_host_memory(device: Any) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # the query is deprecated since OpenCL 2.0
        return False


class OpenClBackend(Backend):
    """An OpenCL device. Each root buffer's `owner` is a `pyopencl.Buffer`.

    Where the device shares the host's memory, buffers are made over memory of ours and mapped in
    place; a view then stays valid after `unmap`. Elsewhere the driver may free a mapping at
    `unmap`, so mapping goes through a copy.
    """

    def __init__(self, index: int) -> None:
        super().__init__(Device("opencl", index), "")
        self._lock = threading.RLock()  # a collection inside the lock may free a buffer
        self._in_use = 0
        self._mappings: dict[int, Any] = {}
        with self._calling_driver("start"):
            self._device = device = _all_devices()[index]
            if device.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):  # filling would crash
                raise DeviceError(f"{self.device} has {device.version.strip()}, and 1.2 is needed")
            self.is_cpu = bool(device.type & cl.device_type.CPU)
            what = "really the CPU" if self.is_cpu else "GPU or accelerator"
            self.description = f"{device.name.strip()} ({what}; {device.platform.name.strip()})"
            self.alignment = max(ALIGNMENT, device.mem_base_addr_align // 8)
            self._host = cpu_backend() if self.is_cpu or _shares_host_memory(device) else None
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)

    @contextlib.contextmanager
    def _calling_driver(self, doing: str) -> Iterator[None]:
        check_not_forked("OpenCL", _PROCESS)
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"{self.device} failed to {doing}: {error}") from error

    def capacity(self) -> Capacity:
        """Count as free what we have not taken, since OpenCL cannot say what others use."""
        total = self._device.global_mem_size
        free = total - self._in_use
        if self._host:
            free = min(free, self._host.capacity().free or free)
        return Capacity(free, total, self._device.max_mem_alloc_size)

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self._device.global_mem_size - self._in_use:
            self.check_room(nbytes)
        if nbytes > (largest := self._device.max_mem_alloc_size):
            raise DeviceError(
                f"{self.device} allows {size_text(largest)} in one buffer, "
                f"and {size_text(nbytes)} is needed"
            )
        size, flags = max(nbytes, 1), cl.mem_flags.READ_WRITE
        with self._calling_driver(f"allocate {size_text(nbytes)}"):
            if self._host:
                backing = np.asarray(self._host.allocate(size))
                memory = cl.Buffer(
                    self._context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=backing
                )
            else:
                memory = cl.Buffer(self._context, flags, size)
                # A driver may find that it has no room only at first use, too late for a pool.
                cl.enqueue_copy(self._queue, memory, b"\0").wait()
        buffer = Buffer(self, 0, nbytes, memory)
        self._count(nbytes)
        weakref.finalize(buffer, self._count, -nbytes)
        return buffer

    def _count(self, nbytes: int) -> None:
        with self._lock:
            self._in_use += nbytes

    def upload(self, target: Buffer, source: NDArray) -> None:
        self._copy(target.nbytes, target.root.owner, source, dst_offset=target.address)

    def download(self, source: Buffer, target: NDArray) -> None:
        self._copy(source.nbytes, target, source.root.owner, src_offset=source.address)

    def copy(self, target: Buffer, source: Buffer) -> None:
        where = {"src_offset": source.address, "dst_offset": target.address}
        nbytes = target.nbytes
        self._copy(nbytes, target.root.owner, source.root.owner, byte_count=nbytes, **where)

    def _copy(self, nbytes: int, target: Any, source: Any, **where: int) -> None:
        if nbytes:
            with self._calling_driver("copy"):
                cl.enqueue_copy(self._queue, target, source, **where).wait()

    def clear(self, target: Buffer) -> None:
        if target.nbytes:
            # Some drivers fill one pattern at a time, so use the widest that divides the range.
            width = next(n for n in (128, 4, 1) if (target.address | target.nbytes) % n == 0)
            zeros = np.zeros(width, np.uint8)
            with self._calling_driver("fill"):
                cl.enqueue_fill_buffer(
                    self._queue, target.root.owner, zeros, target.address, target.nbytes
                ).wait()

    def synchronize(self) -> None:
        with self._calling_driver("finish"):
            self._queue.finish()

    def map(self, buffer: Buffer, blocking: bool) -> NDArray:
        memory = buffer.root.owner
        if not buffer.nbytes or getattr(memory, "hostbuf", None) is None:
            return super().map(buffer, blocking)
        with self._calling_driver("map"):
            mapping, _ = cl.enqueue_map_buffer(
                self._queue,
                memory,
                cl.map_flags.READ | cl.map_flags.WRITE,
                buffer.address,
                (buffer.nbytes,),
                np.uint8,
                is_blocking=blocking,
            )
        # OpenCL maps such a buffer onto the memory that it was made over. This view of that memory
        # refers to `buffer`, so that no pool can hand it out again while the view lives.
        assert self._host
        mapped = np.asarray(Buffer(self._host, mapping.ctypes.data, buffer.nbytes, buffer))
        self._mappings[id(mapped)] = mapping
        weakref.finalize(mapped, self._abandon_mapping, id(mapped)).atexit = False
        return mapped

    def unmap(self, buffer: Buffer, mapped: NDArray, write_back: bool) -> None:
        if not self._end_mapping(id(mapped)):
            super().unmap(buffer, mapped, write_back)

    def _end_mapping(self, key: int) -> bool:
        if (mapping := self._mappings.pop(key, None)) is None:
            return False
        with self._calling_driver("unmap"):
            mapping.base.release(self._queue).wait()
        return True

    def _abandon_mapping(self, key: int) -> None:
        """Unmap and wait, before the memory is freed. pyopencl would unmap without waiting."""
        with contextlib.suppress(DeviceError):
            self._end_mapping(key)

    def locate(self, buffer: Buffer) -> tuple[int, int, Any]:
        """Use a sub-buffer where the offset allows, since some consumers ignore `byte_offset`."""
        memory = buffer.root.owner
        if buffer.address and buffer.nbytes and buffer.address % self.alignment == 0:
            with self._calling_driver("make a sub-buffer"):
                part = memory.get_sub_region(buffer.address, buffer.nbytes)
            return part.int_ptr, 0, (part, buffer)
        return memory.int_ptr, buffer.address, buffer

    def adopt(self, data: int, offset: int, nbytes: int, owner: Any) -> Buffer:
        with self._calling_driver("take over a buffer"):
            memory = cl.Buffer.from_int_ptr(data)
            if memory.context != self._context:
                raise ExchangeError("the OpenCL buffer belongs to another context; copy it out")
            if memory.type != cl.mem_object_type.BUFFER:
                raise ExchangeError("the OpenCL memory is an image or a pipe, not a buffer")
            if not 0 <= offset <= memory.size - nbytes:
                raise ExchangeError(
                    f"the tensor spans bytes {offset:,} to {offset + nbytes:,} "
                    f"of an OpenCL buffer of {memory.size:,}"
                )
            if parent := memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT):  # they cannot nest
                memory, offset = parent, offset + memory.get_info(cl.mem_info.OFFSET)
        return Buffer(self, offset, nbytes, owner, Buffer(self, 0, memory.size, memory))
