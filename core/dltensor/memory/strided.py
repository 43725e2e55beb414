"""Strided views of device memory, and copies between any two, on threads where that is faster."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from dltensor.kernels.bits import copy_array
from dltensor.memory.backend import Buffer
from dltensor.memory.devices import backend_for
from dltensor.model.box import Box, box_shape, c_strides, slabs, tiles, view_of, whole
from dltensor.model.device import CPU, Device
from dltensor.model.dtype import DType
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.threads import share_out, thread_count

# A thread takes about as long to start as a megabyte takes to copy.
_MIN_BYTES_PER_THREAD = 4 << 20
THREADED_FROM = 2 * _MIN_BYTES_PER_THREAD
STAGE_BYTES = 16 << 20


def copy_bytes(target: Buffer, source: Buffer, threads: int | None = None) -> None:
    """Copy between buffers of one size that do not overlap, on any two devices."""
    into, out_of = target.backend, source.backend
    # Where a DMA engine does all the work, threads add nothing.
    by_dma = not (into.is_cpu and out_of.is_cpu) and not (into.is_pageable or out_of.is_pageable)
    if target.nbytes < THREADED_FROM or threads == 1 or by_dma:
        _copy_bytes(target, source)
        return

    def share(start: int, stop: int) -> None:
        _copy_bytes(target.part(start, stop - start), source.part(start, stop - start))

    share_out(target.nbytes, _MIN_BYTES_PER_THREAD, thread_count(threads), share)


def _copy_bytes(target: Buffer, source: Buffer) -> None:
    into, out_of = target.backend, source.backend
    if into is out_of or (into.device.is_host and out_of.device.is_host):
        into.copy(target, source)
    elif out_of.device.is_host:
        into.upload(target, np.asarray(source))
    elif into.device.is_host:
        out_of.download(source, np.asarray(target))
    else:
        stage = np.empty(min(STAGE_BYTES, target.nbytes), np.uint8)
        for start in range(0, target.nbytes, STAGE_BYTES):
            piece = stage[: target.nbytes - start]
            out_of.download(source.part(start, len(piece)), piece)
            into.upload(target.part(start, len(piece)), piece)


def overlap(first: Buffer, second: Buffer) -> bool:
    a, b = first.backend.device, second.backend.device
    if not (a.is_host and b.is_host) and a != b:
        return False
    if a.kind == "opencl" and first.root.owner != second.root.owner:
        return False
    return (
        first.address < second.address + second.nbytes
        and second.address < first.address + first.nbytes
    )


def item_span(shape: Shape, strides: Shape) -> tuple[int, int]:
    """Return how many items a layout spans before its first value, and how many in all."""
    if 0 in shape:
        return 0, 0
    steps = [(dim - 1) * stride for dim, stride in zip(shape, strides, strict=True)]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + 1


def is_compact(shape: Shape, strides: Shape) -> bool:
    """Return whether a layout is in C order with no gaps."""
    expected = zip(shape, strides, c_strides(shape), strict=True)
    return 0 in shape or all(dim == 1 or have == want for dim, have, want in expected)


class Layout(NamedTuple):
    """A view of other values. Its first item is `offset` bytes after their first."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0


class StridedBuffer(NamedTuple):
    """An N-d array on a device. `buffer` spans exactly its values.

    Strides count items, and sub-byte values take a byte each.
    """

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    read_only: bool = False

    @staticmethod
    def compact(buffer: Buffer, dtype: DType, shape: Shape) -> StridedBuffer:
        return StridedBuffer(buffer, dtype, shape, c_strides(shape))

    @staticmethod
    def empty(device: Device, dtype: DType, shape: Shape) -> StridedBuffer:
        buffer = backend_for(device).allocate(math.prod(shape) * dtype.itemsize)
        return StridedBuffer.compact(buffer, dtype, shape)

    @staticmethod
    def of_array(values: NDArray, dtype: DType) -> StridedBuffer:
        """Wrap the array's own memory if DLPack could describe it, and otherwise a copy."""
        width = values.itemsize
        if not values.dtype.isnative or any(stride % width for stride in values.strides):
            values = values.astype(values.dtype.newbyteorder("="), order="C")
        strides = tuple(stride // width for stride in values.strides)
        before, span = item_span(values.shape, strides)
        start = values.ctypes.data - before * width
        buffer = Buffer(backend_for(CPU), start, span * width, values)
        return StridedBuffer(buffer, dtype, values.shape, strides, not values.flags.writeable)

    @property
    def device(self) -> Device:
        return self.buffer.backend.device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def identity(self) -> Hashable:
        """A key that is equal for two views of the same values in the same memory."""
        buffer = self.buffer
        handle = buffer.root.owner.int_ptr if self.device.kind == "opencl" else None
        return (self.device, handle, buffer.address, self.dtype, self.shape, self.strides)

    @property
    def is_compact(self) -> bool:
        return is_compact(self.shape, self.strides)

    @property
    def lead_nbytes(self) -> int:
        """The offset of the first value in the buffer. Zero unless a stride is negative."""
        return item_span(self.shape, self.strides)[0] * self.dtype.itemsize

    def locate(self) -> tuple[int, int, Any]:
        """Return `Backend.locate` of the first value."""
        lead = self.lead_nbytes
        buffer = self.buffer.part(lead, self.buffer.nbytes - lead) if lead else self.buffer
        return buffer.backend.locate(buffer)

    def within(self, box: Box) -> StridedBuffer:
        first = sum(axis.start * stride for axis, stride in zip(box, self.strides, strict=True))
        dtype = self.dtype
        return self.viewed(Layout(dtype, box_shape(box), self.strides, first * dtype.itemsize))

    def viewed(self, layout: Layout) -> StridedBuffer:
        dtype, shape, strides, first = layout
        before, span = (items * dtype.itemsize for items in item_span(shape, strides))
        part = self.buffer.part(self.lead_nbytes + first - before if span else 0, span)
        return StridedBuffer(part, dtype, shape, strides, self.read_only)

    def over(self, raw: NDArray) -> NDArray:
        """Return carriers in this layout over `raw`, the buffer's bytes on the host."""
        strides = [stride * self.dtype.itemsize for stride in self.strides] if len(raw) else None
        values: NDArray = np.ndarray(self.shape, self.dtype.carrier, raw, self.lead_nbytes, strides)
        values.flags.writeable = not self.read_only
        return values

    def on_host(self) -> NDArray:
        """Return the carriers as a numpy array: a view on a host device, and otherwise a copy."""
        if self.device.is_host:
            return self.over(np.asarray(self.buffer))
        return self.copied_to(CPU).on_host()

    def copied_to(self, device: Device) -> StridedBuffer:
        copy = StridedBuffer.empty(device, self.dtype, self.shape)
        copy_values(copy, self)
        return copy


def copy_values(target: StridedBuffer, source: StridedBuffer, threads: int | None = None) -> None:
    """Copy between layouts of one shape and dtype, on any two devices."""
    assert (target.shape, target.dtype) == (source.shape, source.dtype)
    if not target.buffer.nbytes:
        return
    if overlap(target.buffer, source.buffer):
        source = source.copied_to(source.device)
    if target.is_compact and source.is_compact:
        copy_bytes(target.buffer, source.buffer, threads)
    elif target.device.is_host and source.device.is_host:
        _copy_arrays(target.on_host(), source.on_host(), thread_count(threads))
    elif not source.device.is_host:
        _gather(target, source, threads)
    elif target.is_compact:
        for box in slabs(target.shape, STAGE_BYTES // target.dtype.itemsize):
            copy_bytes(target.within(box).buffer, source.within(box).copied_to(CPU).buffer, threads)
    else:  # a device has no scatter, so the gaps make the round trip too
        backend = target.buffer.backend
        mapped = backend.map(target.buffer, blocking=True)
        copy_array(target.over(mapped), source.on_host())
        backend.unmap(target.buffer, mapped, write_back=True)


def _gather(target: StridedBuffer, source: StridedBuffer, threads: int | None) -> None:
    """Copy from a device, gaps included. Halve the source while it is large and mostly gaps."""
    span, wanted = source.buffer.nbytes, source.size * source.dtype.itemsize
    if span <= max(2 * wanted, STAGE_BYTES):
        fetched = backend_for(CPU).allocate(span)
        copy_bytes(fetched, source.buffer, threads)
        copy_values(target, source._replace(buffer=fetched), threads)
        return
    axes = (axis for axis, dim in enumerate(source.shape) if dim > 1)
    axis = max(axes, key=lambda axis: abs(source.strides[axis]))
    half = (*source.shape[:axis], -(-source.shape[axis] // 2), *source.shape[axis + 1 :])
    for box in tiles(whole(source.shape), half):
        _gather(target.within(box), source.within(box), threads)


def _copy_arrays(target: NDArray, source: NDArray, threads: int) -> None:
    axis = max(range(target.ndim), key=lambda axis: target.shape[axis])

    def share(start: int, stop: int) -> None:
        box = (*whole(target.shape[:axis]), slice(start, stop))
        copy_array(view_of(target, box), view_of(source, box))

    least = _MIN_BYTES_PER_THREAD * target.shape[axis] // target.nbytes
    share_out(target.shape[axis], least, threads, share)
