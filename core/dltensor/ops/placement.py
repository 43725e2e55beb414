"""Joins files to devices: reads tensors as lazy arrays, and puts entries in a device's arena."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dltensor.arrays.base import PLAIN, Array, Grid, Scratch, Sink, Transfer
from dltensor.arrays.entry import Entry, find_ties
from dltensor.arrays.sinks import CallbackSink, MemorySink
from dltensor.arrays.sparse import sparse_entry
from dltensor.engine import mover
from dltensor.engine.mover import Mover, Progress
from dltensor.kernels.bits import as_bytes
from dltensor.memory.backend import Backend
from dltensor.memory.group import MemoryGroup
from dltensor.memory.pools import MemoryPool
from dltensor.memory.strided import StridedBuffer, copy_values
from dltensor.model import dlpack
from dltensor.model.box import Box, runs
from dltensor.model.device import CPU, Device
from dltensor.model.errors import DeviceError
from dltensor.model.info import Change, TensorInfo
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE
from dltensor.tensor.handle import TensorHandle
from dltensor.tensor.mxtensor import MXTensor

# Nothing is read again from cache here, so boxes can be large enough to fill huge pages and to
# keep a DMA engine busy.
_BOX_FACTOR = 3


class DeviceArray(Array):
    __slots__ = ("_values",)

    def __init__(self, values: StridedBuffer) -> None:
        super().__init__(values.dtype, values.shape)
        self._values = values

    @property
    def grid(self) -> Grid:
        return PLAIN if self._values.is_compact else Grid.of_strides(self._values.strides)

    @property
    def identity(self) -> Hashable | None:
        return self._values.identity if self.size else None

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        copy_values(StridedBuffer.of_array(out, self.dtype), self._values.within(box), threads=1)


def entry_of_tensor(name: str, tensor: MXTensor) -> Entry:
    parts: dict[str, Array] = {role: DeviceArray(part) for role, part in tensor._parts().items()}
    if tensor.stype == DENSE:
        return Entry.dense(name, parts["data"])
    return sparse_entry(name, tensor.stype, tensor.shape, parts)


def _sink_into(values: StridedBuffer) -> Sink:
    """Return a sink for a compact tensor. On the host, boxes are read straight into it."""

    def upload(box: Box, block: NDArray) -> None:
        _, length, starts = runs(box, values.shape)
        width, buffer = values.dtype.itemsize, values.buffer
        for start, run in zip(starts, as_bytes(block).reshape(-1, length * width), strict=True):
            buffer.backend.upload(buffer.part(start * width, len(run)), run)

    return MemorySink(values.on_host()) if values.device.is_host else CallbackSink(upload)


def _comparing_sink(values: StridedBuffer) -> Sink:
    """Return a sink that reads each box back from the device, and raises if any bit differs."""

    def compare(box: Box, block: NDArray) -> None:
        found = np.ascontiguousarray(values.within(box).on_host())
        if not np.array_equal(as_bytes(found), as_bytes(block)):
            raise DeviceError(f"verification failed: {values.device} holds other values")

    return CallbackSink(compare)


@dataclass
class LoadReport:
    """Tensors on a device. Of their `nbytes`, all but `mapped_nbytes` went into the arena."""

    device: Device
    infos: list[TensorInfo]
    tensors: dict[str, MXTensor]
    ties: dict[str, str]
    nbytes: int
    arena_nbytes: int
    mapped_nbytes: int = 0
    elapsed_ns: int = 0
    changes: list[Change] = field(default_factory=list)

    def descriptors(self, name: str) -> dict[str, dlpack.DLTensor]:
        return {role: part.dltensor for role, part in self.tensors[name].parts.items()}

    def to_json(self, with_descriptors: bool) -> dict[str, Any]:
        def record(info: TensorInfo) -> dict[str, Any]:
            tie = {"tied_to": self.ties[info.name]} if info.name in self.ties else {}
            more = dlpack.parts_to_json(self.descriptors(info.name)) if with_descriptors else {}
            return info.to_json() | tie | more

        return {
            "device": str(self.device),
            "nbytes": self.nbytes,
            "arena_nbytes": self.arena_nbytes,
            "mapped_nbytes": self.mapped_nbytes,
            "elapsed_ns": self.elapsed_ns,
            "bytes_per_second": self.nbytes * 1e9 / max(self.elapsed_ns, 1),
            "tensors": map(record, self.infos),
            "changes": map(Change.to_json, self.changes),
        }


def memory_nbytes(entry: Entry) -> int:
    return sum(part.memory_nbytes for part in entry.parts.values())


class Placement:
    """Entries on a device. It checks for room and allocates when made; `fill` moves the values.

    `mapped` are the tensors that are there already.
    """

    def __init__(
        self, entries: list[Entry], backend: Backend, mapped: Mapping[str, MXTensor] = {}
    ) -> None:
        ties = find_ties(entries)
        self._distinct = [entry for entry in entries if entry.name not in ties]
        self._entries = [entry for entry in self._distinct if entry.name not in mapped]
        self._device, self._pinned = backend.device, backend.pinned
        nbytes = sum(map(memory_nbytes, self._entries))
        if nbytes:
            backend.check_room(nbytes)
        tensors, arena_nbytes = dict(mapped), 0
        for batch in self._batches(backend) if self._entries or not mapped else ():
            group = MemoryGroup(self._device, pool=MemoryPool(backend, "unpooled"))
            tensors |= self._allocate(batch, group)
            arena_nbytes += group.nbytes
        tensors = {entry.name: tensors[ties.get(entry.name, entry.name)] for entry in entries}
        infos = [entry.info for entry in entries]
        total = sum(map(memory_nbytes, self._distinct))
        self.report = LoadReport(
            self._device, infos, tensors, ties, total, arena_nbytes, total - nbytes
        )

    def _batches(self, backend: Backend) -> Iterator[list[Entry]]:
        """Yield the entries of each arena: all of them, unless the device caps an allocation."""
        largest, batch, nbytes = backend.capacity().largest, list[Entry](), 0
        for entry in self._entries:
            needed = memory_nbytes(entry) + len(entry.parts) * backend.alignment
            if batch and largest and nbytes + needed > largest:
                yield batch
                batch, nbytes = [], 0
            batch.append(entry)
            nbytes += needed
        yield batch

    def _allocate(self, entries: list[Entry], group: MemoryGroup) -> dict[str, MXTensor]:
        tensors, managed = {}, list[TensorHandle]()
        for entry in entries:
            handles = {
                role: TensorHandle(part.shape, part.dtype, self._device)
                for role, part in entry.parts.items()
            }
            tensors[entry.name] = MXTensor._of_handles(entry.stype, entry.shape, handles)
            managed += handles.values()
        for handle in managed:
            handle.manage(group)
        for handle in managed:  # only now, so that all the lifetimes overlap
            handle.allocate()
        group.acquire()
        return tensors

    def fill(self, threads: int | None, progress: Progress | None) -> None:
        self._move(self._entries, _sink_into, threads, progress)
        for entry in self._entries:
            self.report.tensors[entry.name].ver_id += 1

    def verify(self, threads: int | None, progress: Progress | None) -> None:
        """Read the entries again, and compare them with what the device holds."""
        self._move(self._distinct, _comparing_sink, threads, progress)

    def _move(
        self,
        entries: list[Entry],
        sink_for: Callable[[StridedBuffer], Sink],
        threads: int | None,
        progress: Progress | None,
    ) -> None:
        def transfers() -> Iterator[Transfer]:
            for entry in entries:
                targets = self.report.tensors[entry.name]._parts()
                for role, part in entry.parts.items():
                    yield Transfer(entry.name, part, sink_for(targets[role]))

        Mover(
            threads,
            progress,
            sum(entry.nbytes for entry in entries),
            # A GPU fetches from pinned scratch by itself, while other threads read the next boxes.
            scratch_device=self._pinned or CPU,
            budget=mover.BUDGET._replace(box=mover.BUDGET.box * _BOX_FACTOR),
        )(transfers())
