"""Joins the two halves of the library: tensors on devices as arrays, and as sinks."""

from __future__ import annotations

from collections.abc import Hashable

from dltensor.arrays.base import PLAIN, Array, Grid, Scratch, Sink
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import MemorySink
from dltensor.arrays.sparse import sparse_entry
from dltensor.kernels.bits import as_bytes
from dltensor.memory.strided import Strided, copy_values
from dltensor.model.box import Box, runs
from dltensor.model.errors import DeviceError
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE
from dltensor.tensor.mxtensor import MXTensor


class DeviceArray(Array):
    __slots__ = ("_values",)

    def __init__(self, values: Strided) -> None:
        super().__init__(values.dtype, values.shape)
        self._values = values

    @property
    def grid(self) -> Grid:
        return PLAIN if self._values.is_compact else Grid.of_strides(self._values.strides)

    @property
    def identity(self) -> Hashable | None:
        return self._values.place if self.size else None

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        copy_values(Strided.of_array(out, self.dtype), self._values.within(box), threads=1)


def entry_of_tensor(name: str, tensor: MXTensor) -> Entry:
    parts: dict[str, Array] = {role: DeviceArray(part) for role, part in tensor._parts().items()}
    if tensor.stype == DENSE:
        return Entry.dense(name, parts["data"])
    return sparse_entry(name, tensor.stype, tensor.shape, parts)


def sink_into(values: Strided) -> Sink:
    """For a compact tensor on any device. On the host, boxes are read straight into it."""
    return MemorySink(values.on_host()) if values.device.is_host else _UploadSink(values)


class _UploadSink(Sink):
    def __init__(self, values: Strided) -> None:
        self._values = values

    def write(self, box: Box, encoded: NDArray) -> None:
        values = self._values
        _, length, starts = runs(box, values.shape)
        width, buffer = values.dtype.itemsize, values.buffer
        for start, run in zip(starts, as_bytes(encoded).reshape(-1, length * width), strict=True):
            buffer.backend.upload(buffer.part(start * width, len(run)), run)


class ComparingSink(Sink):
    """Reads each box back from the device, and raises if any bit differs."""

    def __init__(self, values: Strided) -> None:
        self._values = values

    def write(self, box: Box, encoded: NDArray) -> None:
        found = np.ascontiguousarray(self._values.within(box).on_host())
        if not np.array_equal(as_bytes(found), as_bytes(encoded)):
            raise DeviceError(f"verification failed: {self._values.device} holds other values")
