"""CUDA devices and CUDA's pinned host memory, through the driver API of NVIDIA's cuda-bindings.

Work is done in each device's primary context, which torch and CuPy use too, so pointers pass
between them freely. Our streams are of the kind that waits for the legacy default stream, so
whatever a library has queued there comes before our copies.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from dltensor.memory.backend import Backend, Buffer, Capacity, check_not_forked
from dltensor.memory.host import HostBackend
from dltensor.model.device import Device
from dltensor.model.errors import DeviceError
from dltensor.model.lazy import NDArray, require
from dltensor.model.units import size_text

if platform.system() == "Darwin":  # where the bindings cannot be installed
    raise DeviceError("there is no CUDA for macOS")
driver: Any = require("cuda.bindings.driver", "CUDA", "cuda-bindings")

# The same numbers in the driver and in DLPack.
_LEGACY_STREAM, _NO_SYNC = 1, -1
# Small enough that a staged piece is still in cache when the device fetches it.
_STAGE_BYTES = 2 << 20
# Up to here, the driver's own handling of pageable memory is as fast as staging.
_DIRECT_BYTES = 1 << 20
_PROCESS = os.getpid()
_SUCCESS = "CUDA_SUCCESS"


def _attempt(function: Callable[..., tuple[Any, ...]], *args: Any) -> tuple[str, Any]:
    """Call the driver. Return the status's name, and the one result or a list of them."""
    check_not_forked("CUDA", _PROCESS)
    try:
        status, *results = function(*args)
    except ValueError as error:  # a status that is newer than the bindings
        return str(error), None
    return status.name, results[0] if len(results) == 1 else results


def _call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    status, result = _attempt(function, *args)
    if status != _SUCCESS:
        raise DeviceError(f"{function.__name__} failed with {status}")
    return result


def device_count() -> int:
    try:
        status, _ = _attempt(driver.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            "no NVIDIA driver found; CUDA needs an NVIDIA GPU and a driver for CUDA 12 or later"
        ) from error
    if status == "CUDA_ERROR_NO_DEVICE":
        raise DeviceError(
            "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES and nvidia-smi"
        )
    if status != _SUCCESS:
        advice = "check nvidia-smi"
        if status == "CUDA_ERROR_NOT_INITIALIZED":  # another library started it before a fork
            advice = 'if this process was forked, use the "spawn" start method'
        raise DeviceError(f"the NVIDIA driver did not start ({status}); {advice}")
    return int(_call(driver.cuDeviceGetCount))


class _Context:
    """A device's primary context. A `with` block makes it current, then restores the thread's."""

    def __init__(self, device: Any) -> None:
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        self.exported: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._unfreed: deque[tuple[Callable[[int], Any], int]] = deque()

    def __enter__(self) -> None:
        _call(driver.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        _attempt(driver.cuCtxPopCurrent)

    def synchronize(self) -> None:
        with self:
            _call(driver.cuCtxSynchronize)
        self.free_dropped()

    def reclaim(self, buffer: Buffer) -> None:
        """Wait if `buffer` was exported: a consumer may drop it while its kernels still run."""
        if buffer in self.exported:
            self.synchronize()
            self.exported.discard(buffer)

    def free_with(self, buffer: Buffer, free: Callable[[int], Any]) -> Buffer:
        # Not at exit: consumers may still be running, and the driver reclaims everything anyway.
        weakref.finalize(buffer, self._free, free, buffer.address).atexit = False
        return buffer

    def _free(self, free: Callable[[int], Any], address: int) -> None:
        self._unfreed.append((free, address))
        self.free_dropped()

    def free_dropped(self) -> None:
        """Free what nothing refers to. What a graph capture holds up is kept for the next call."""
        with contextlib.suppress(DeviceError, IndexError):  # another thread may take the last
            while self._unfreed:
                free, address = self._unfreed.popleft()
                with self:
                    # The driver does not promise that freeing waits.
                    status, _ = _attempt(driver.cuCtxSynchronize)
                    if status == _SUCCESS:
                        status, _ = _attempt(free, address)
                if status.startswith("CUDA_ERROR_STREAM_CAPTURE"):
                    self._unfreed.append((free, address))
                    return


class PinnedBackend(HostBackend):
    """Page-locked memory that every GPU can reach by DMA."""

    is_pageable = False

    def __init__(self, context: _Context) -> None:
        super().__init__(Device("cpu_pinned"), "main memory, locked by CUDA")
        self._context = context

    def _allocate(self, nbytes: int) -> Buffer:
        self._context.free_dropped()
        flags = driver.CU_MEMHOSTALLOC_PORTABLE
        with self._context:
            status, address = _attempt(driver.cuMemHostAlloc, max(nbytes, 1), flags)
        if status != _SUCCESS:
            raise OSError(0, status)
        buffer = Buffer(self, int(address), nbytes, None)
        return self._context.free_with(buffer, driver.cuMemFreeHost)

    def prepare_export(self, buffer: Buffer, stream: int | None) -> None:
        super().prepare_export(buffer, stream)
        self._context.exported.add(buffer.root)

    def reclaim(self, buffer: Buffer) -> None:
        self._context.reclaim(buffer)


class _CopyStream:
    """A stream and two staging buffers: the CPU works on one while the device has the other."""

    def __init__(self, pinned: PinnedBackend) -> None:
        self._pinned = pinned
        self.handle = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_DEFAULT)
        self._stages: list[tuple[Buffer, Any]] = []

    def enqueue(self, function: Callable[..., tuple[Any, ...]], *args: Any) -> None:
        _call(function, *args, self.handle)

    def _pieces(self, nbytes: int) -> list[tuple[int, int, int, Any]]:
        """Split a copy into pieces: (offset, size, staging address, event) for each."""
        while len(self._stages) < 2:
            self._stages.append((self._pinned.allocate(_STAGE_BYTES), _new_event()))
        return [
            (offset, min(_STAGE_BYTES, nbytes - offset), stage.address, event)
            for number, offset in enumerate(range(0, nbytes, _STAGE_BYTES))
            for stage, event in [self._stages[number % 2]]
        ]

    def upload(self, target: int, source: int, nbytes: int) -> None:
        for offset, size, stage, sent in self._pieces(nbytes):
            _call(driver.cuEventSynchronize, sent)
            ctypes.memmove(stage, source + offset, size)
            self.enqueue(driver.cuMemcpyHtoDAsync, target + offset, stage, size)
            self.enqueue(driver.cuEventRecord, sent)

    def download(self, source: int, target: int, nbytes: int) -> None:
        pieces = self._pieces(nbytes)
        for ahead, behind in zip([*pieces, None], [None, *pieces], strict=True):
            if ahead:
                offset, size, stage, arrived = ahead
                self.enqueue(driver.cuMemcpyDtoHAsync, stage, source + offset, size)
                self.enqueue(driver.cuEventRecord, arrived)
            if behind:
                offset, size, stage, arrived = behind
                _call(driver.cuEventSynchronize, arrived)
                ctypes.memmove(target + offset, stage, size)


def _new_event() -> Any:
    return _call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def _needs_staging(host_address: int, nbytes: int) -> bool:
    if nbytes <= _DIRECT_BYTES:
        return False
    kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, _ = _attempt(driver.cuPointerGetAttribute, kind, host_address)
    return status != _SUCCESS  # the driver knows only pinned addresses


class CudaBackend(Backend):
    def __init__(self, index: int) -> None:
        device = _call(driver.cuDeviceGet, index)
        name = _call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        super().__init__(Device("cuda", index), name)
        self._context = _Context(device)
        self.pinned: PinnedBackend = PinnedBackend(self._context)
        self._idle_streams: list[_CopyStream] = []

    @contextlib.contextmanager
    def _stream(self) -> Iterator[_CopyStream]:
        """Lend a stream to this thread alone, and wait for its work when the block ends."""
        with self._context:
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = _CopyStream(self.pinned)
            try:
                yield stream
            finally:
                _call(driver.cuStreamSynchronize, stream.handle)
                self._idle_streams.append(stream)

    def capacity(self) -> Capacity:
        with self._context:
            return Capacity(*_call(driver.cuMemGetInfo))

    def check_room(self, nbytes: int) -> None:
        """Try an allocation before refusing it.

        On a GPU that shares the host's memory, the free figure leaves out the page cache.
        """
        if nbytes > (self.capacity().free or 0):
            self.allocate(nbytes)

    def allocate(self, nbytes: int) -> Buffer:
        self._context.free_dropped()
        with self._context:
            status, address = _attempt(driver.cuMemAlloc, min(max(nbytes, 1), sys.maxsize))
        if status != _SUCCESS:
            super().check_room(nbytes)
            raise DeviceError(f"{self.device} cannot allocate {size_text(nbytes)} ({status})")
        return self._context.free_with(Buffer(self, int(address), nbytes, None), driver.cuMemFree)

    def upload(self, target: Buffer, source: NDArray) -> None:
        address, nbytes = source.ctypes.data, target.nbytes
        with self._stream() as stream:
            if _needs_staging(address, nbytes):
                stream.upload(target.address, address, nbytes)
            elif nbytes:
                stream.enqueue(driver.cuMemcpyHtoDAsync, target.address, address, nbytes)

    def download(self, source: Buffer, target: NDArray) -> None:
        address, nbytes = target.ctypes.data, source.nbytes
        with self._stream() as stream:
            if _needs_staging(address, nbytes):
                stream.download(source.address, address, nbytes)
            elif nbytes:
                stream.enqueue(driver.cuMemcpyDtoHAsync, address, source.address, nbytes)

    def copy(self, target: Buffer, source: Buffer) -> None:
        with self._stream() as stream:
            if target.nbytes:
                stream.enqueue(driver.cuMemcpyAsync, target.address, source.address, target.nbytes)

    def clear(self, target: Buffer) -> None:
        with self._stream() as stream:
            if target.nbytes:
                stream.enqueue(driver.cuMemsetD8Async, target.address, 0, target.nbytes)

    def synchronize(self) -> None:
        self._context.synchronize()

    def prepare_export(self, buffer: Buffer, stream: int | None) -> None:
        """Make `stream` wait for work that the memory's producer may have queued. Ours is done."""
        if stream is not None and (stream == 0 or stream < _NO_SYNC):
            raise ValueError(f"{stream} is not a CUDA stream; DLPack's default stream is 1")
        self._context.exported.add(buffer.root)
        if stream not in (None, _LEGACY_STREAM, _NO_SYNC):
            with self._context:
                event = _new_event()
                try:
                    _call(driver.cuEventRecord, event, driver.CUstream(_LEGACY_STREAM))
                    _call(driver.cuStreamWaitEvent, driver.CUstream(stream), event, 0)
                finally:
                    _attempt(driver.cuEventDestroy, event)

    @contextlib.contextmanager
    def importing(self) -> Iterator[int]:
        """Make this device current, since torch exports from no other, and yield its stream."""
        with self._context:
            yield _LEGACY_STREAM

    def reclaim(self, buffer: Buffer) -> None:
        self._context.reclaim(buffer)
