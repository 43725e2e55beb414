"""Moves boxes from arrays to sinks.

Each thread takes the next task, reads its box into its own scratch memory, encodes it and writes
it, so the bytes in flight are bounded by the number of threads, which is bounded by the budget.
Values that are a plain range of a file at both ends are copied directly, with no boxes or numpy.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from dltensor.arrays.base import Array, DirectCopy, Scratch, Sink, Transfer
from dltensor.arrays.derived import Derived
from dltensor.arrays.sinks import CallbackSink, FileSink, MemorySink
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Transposed
from dltensor.engine.ranges import CopyTask, copy_small, copy_tasks
from dltensor.engine.spill import TiledFile
from dltensor.engine.tiling import Budget, Spill, TiledSpill, Tiling, choose_tiling
from dltensor.files.output import temporary_file
from dltensor.memory.backend import Backend
from dltensor.memory.resources import ResourceManager, ResourceRequest
from dltensor.model.box import Box, box_shape, tile_count, tiles, whole
from dltensor.model.device import CPU, Device
from dltensor.model.errors import DltError, LimitError, located
from dltensor.model.lazy import NDArray, np
from dltensor.model.units import size_text
from dltensor.threads import Sequencer, StoppedError, WorkerPool, thread_count

# Called with the bytes done and the bytes in all, from any thread but one at a time.
Progress: TypeAlias = Callable[[int, int], None]
Task: TypeAlias = Callable[[Scratch], None]
# Tests shrink this, so that tiny tensors take the paths of huge ones.
BUDGET = Budget()
# On a long streak of tiny tensors, a plan costs more than the move, and threads only fight over the
# interpreter's lock.
_TINY_RUNS, _TINY_STREAK = 8, 32
_PREFETCHED_AHEAD = 1024


@dataclass(slots=True)
class _PlannedTransfer:
    """A transfer with its method chosen. Those of one `stage` may overlap in time."""

    transfer: Transfer
    method: DirectCopy | Tiling
    stage: int
    threads: int
    counts_as_progress: bool
    cleanup: ExitStack | None
    tasks_left: int = field(default=0, init=False)


def _prefetched(transfers: Iterable[Transfer]) -> Iterator[Transfer]:
    """Prefetch arrays well ahead, so that a remote source can merge and overlap its requests."""
    waiting, ahead = deque[Transfer](), 0
    for transfer in transfers:
        waiting.append(transfer)
        if 0 not in (shape := transfer.array.shape):
            try:  # not `located`, which costs more than a local array's answer does
                ahead = _PREFETCHED_AHEAD if transfer.array.prefetch(whole(shape)) else 0
            except DltError as fault:
                fault.locate(name=transfer.name)
                raise
        while len(waiting) > ahead:
            yield waiting.popleft()
    yield from waiting


def _is_from_a_file(array: Array) -> bool:
    if isinstance(array, Derived):
        return any(map(_is_from_a_file, array.inputs))
    return isinstance(array, StoredArray)


class Mover:
    """Runs transfers on threads. One whose ends disagree on order goes through `spill_folder`."""

    def __init__(
        self,
        threads: int | None = None,
        progress: Progress | None = None,
        total_nbytes: int = 0,
        spill_folder: str | None = None,
        scratch_device: Device | Backend = CPU,
        budget: Budget | None = None,
    ) -> None:
        self._budget, self._scratch_device = budget or BUDGET, scratch_device
        self.threads = thread_count(threads)
        self._progress, self._total, self._done_bits = progress, total_nbytes, 0
        self._spill_folder = spill_folder
        self._lock = threading.Lock()
        self._stage = self._tiny_streak = 0

    def __call__(self, transfers: Iterable[Transfer]) -> None:
        """Carry out the transfers, drawing them from the iterable as threads fall free."""
        self._reads, self._writes = Sequencer(), Sequencer()
        self._stopped = False
        with ExitStack() as self._spills:
            for is_streak, some in itertools.groupby(_prefetched(transfers), self._is_in_streak):
                if is_streak:
                    self._copy_whole(some)
                    continue
                plans = (planned for transfer in some for planned in self._plan(transfer))
                for (_, threads), group in itertools.groupby(plans, lambda x: (x.stage, x.threads)):
                    pool = WorkerPool(threads, self._scratch_supply(threads), self._stop)
                    pool.run(task for planned in group for task in self._tasks(planned))

    def _is_in_streak(self, transfer: Transfer) -> bool:
        array = transfer.array
        is_tiny = 0 < array.size * array.footprint < self._budget.run * _TINY_RUNS
        self._tiny_streak = self._tiny_streak + 1 if is_tiny else 0
        return self._tiny_streak > _TINY_STREAK

    def _copy_whole(self, transfers: Iterable[Transfer]) -> None:
        """Move each array as one box on this thread, with no plan."""
        scratch = Scratch()
        for name, array, sink in transfers:
            array.check_readable(name)
            try:
                if isinstance(sink, FileSink) and (direct := array.direct_copy):
                    copy_small(direct, sink)
                else:
                    box, values = whole(array.shape), np.empty(array.shape, array.dtype.carrier)
                    array.read(box, values, scratch)
                    sink.write(box, sink.encode(box, values))
                array.verify()
                sink.finish()
            except DltError as fault:
                sink.on_error(fault.locate(name=name))
            self._count(array.size * array.dtype.bits)

    def read(self, name: str, array: Array) -> NDArray:
        """Read a whole array into new memory, as carriers."""
        array.check_readable(name)
        try:
            out = np.empty(array.shape, array.dtype.carrier)
        except MemoryError:
            detail = f"{size_text(array.memory_nbytes)} do not fit in memory; read a slice"
            raise LimitError(detail, name=name) from None
        self([Transfer(name, array, MemorySink(out))])
        return out

    def _scratch_supply(self, threads: int) -> Callable[[], Scratch]:
        """Each thread gets a temp space of its own, as requests rotate through the copies."""
        manager = ResourceManager(self._scratch_device, temp_copies=threads)

        def new_scratch() -> Scratch:
            space = manager.request(ResourceRequest.TEMP_SPACE)
            return Scratch(lambda nbytes: np.asarray(space.get_space(nbytes)))

        return new_scratch

    def _plan(
        self, transfer: Transfer, counts: bool = True, cleanup: ExitStack | None = None
    ) -> Iterator[_PlannedTransfer]:
        name, array, sink = transfer
        array.check_readable(name)
        if isinstance(sink, FileSink) and (flat := array.flattened()) is not array:
            array, sink = flat, FileSink(sink.file, sink.offset, flat)  # a file has no shape
            transfer = Transfer(name, array, sink)
        # An encoder needs room for its output, and often for a rearranged copy of its input.
        footprint = array.footprint + (2 * array.dtype.itemsize if sink.is_ordered else 0)
        method = self._choose_method(array, sink, footprint)
        if isinstance(method, DirectCopy | Tiling):
            threads = self._threads_for(method, footprint)
            yield _PlannedTransfer(transfer, method, self._stage, threads, counts, cleanup)
            return
        self._stage += 1
        spill = self._spills.enter_context(ExitStack())
        nbytes = array.memory_nbytes
        file = spill.enter_context(temporary_file(self._spill_folder, nbytes))
        if isinstance(method, TiledSpill):
            tiled = TiledFile(file, array, method.tile)
            threads = min(self._threads_for(each, footprint) for each in method)
            filling = Transfer(name, array, CallbackSink(tiled.write))
            yield _PlannedTransfer(filling, method.reading, self._stage, threads, False, cleanup)
            self._stage += 1
            emptying = Transfer(name, tiled, sink)
            yield _PlannedTransfer(emptying, method.writing, self._stage, threads, counts, spill)
            return
        in_order = list(method.order) == sorted(method.order)
        laid_out = array if in_order else Transposed(array, method.order)
        yield from self._plan(Transfer(name, laid_out, FileSink(file, 0, laid_out)), False, cleanup)
        self._stage += 1
        back = tuple(method.order.index(axis) for axis in range(len(array.shape)))
        spilled = Transposed(StoredArray(file, 0, array.dtype, laid_out.shape), back)
        yield from self._plan(Transfer(name, spilled, sink), counts, spill)

    def _choose_method(
        self, array: Array, sink: Sink, footprint: int
    ) -> DirectCopy | Tiling | Spill | TiledSpill:
        if isinstance(sink, FileSink) and (direct := array.direct_copy) and direct.extent.nbytes:
            return direct
        flat = array.flattened()
        is_awkward = flat is not array and not flat.grid.in_c_order(flat.shape)
        if is_awkward and array.size * footprint > self._budget.largest_box:
            return Spill(tuple(range(len(array.shape))))
        source = array.grid
        on_disk = isinstance(sink, FileSink) if source.chunk else _is_from_a_file(array)
        return choose_tiling(array.shape, footprint, source, sink.grid, self._budget, on_disk)

    def _threads_for(self, method: DirectCopy | Tiling, footprint: int) -> int:
        box_nbytes = 0 if isinstance(method, DirectCopy) else math.prod(method.box) * footprint
        return max(1, min(self.threads, self._budget.total // max(box_nbytes, self._budget.box)))

    def _tasks(self, planned: _PlannedTransfer) -> Iterator[Task]:
        _, array, sink = planned.transfer
        if isinstance(method := planned.method, DirectCopy):
            assert isinstance(sink, FileSink)
            tasks = copy_tasks(method, sink, self._budget.box)
            planned.tasks_left = len(tasks)
            yield from (partial(self._copy_directly, planned, task) for task in tasks)
            return
        boxes = tiles(whole(array.shape), *method)
        if sink.is_ordered:
            planned.tasks_left = tile_count(array.shape, method.box) or 1
            for box in boxes if array.size else [None]:
                reading = self._reads.ticket() if array.grid.sequential else None
                yield partial(self._copy_in_turn, planned, box, reading, self._writes.ticket())
        elif array.grid.sequential or sink.grid.sequential or not array.size:
            # One thread takes the whole stream, while the others go on to the next ones.
            planned.tasks_left = 1
            yield partial(self._copy_boxes, planned, boxes)
        else:
            planned.tasks_left = tile_count(array.shape, method.box)
            for box in itertools.takewhile(lambda _: not sink.is_done, boxes):
                yield partial(self._copy_boxes, planned, (box,))

    def _copy_directly(self, planned: _PlannedTransfer, task: CopyTask, _: Scratch) -> None:
        with located(name=planned.transfer.name):
            task.copy()
            self._advance(planned, 8 * task.nbytes)
            self._end_task(planned)

    def _copy_boxes(
        self, planned: _PlannedTransfer, boxes: Iterable[Box], scratch: Scratch
    ) -> None:
        name, array, sink = planned.transfer
        try:
            for box in boxes:
                if self._stopped:
                    raise StoppedError
                if sink.is_done:
                    return
                if (values := sink.window(box)) is not None:
                    array.read(box, values, scratch)
                else:
                    with scratch.array(box_shape(box), array.dtype) as values:
                        array.read(box, values, scratch)
                        sink.write(box, sink.encode(box, values))
                self._advance(planned, values.size * array.dtype.bits)
            self._end_task(planned)
        except DltError as fault:
            sink.on_error(fault.locate(name=name))

    def _copy_in_turn(
        self,
        planned: _PlannedTransfer,
        box: Box | None,
        reading: int | None,
        writing: int,
        scratch: Scratch,
    ) -> None:
        name, array, sink = planned.transfer
        shape = array.shape if box is None else box_shape(box)
        with located(name=name), scratch.array(shape, array.dtype) as values:
            with nullcontext() if reading is None else self._reads.take(reading):
                if box is not None:
                    array.read(box, values, scratch)
            encoded = None if box is None else sink.encode(box, values)
            with self._writes.take(writing):
                if box is not None:
                    sink.write(box, encoded)
                self._end_task(planned)
        self._advance(planned, values.size * array.dtype.bits)

    def _advance(self, planned: _PlannedTransfer, bits: int) -> None:
        if planned.counts_as_progress:
            self._count(bits)

    def _count(self, bits: int) -> None:
        if self._progress:
            with self._lock:
                self._done_bits += bits
                self._progress(min(self._done_bits // 8, self._total), self._total)

    def _end_task(self, planned: _PlannedTransfer) -> None:
        with self._lock:
            planned.tasks_left -= 1
            if planned.tasks_left:
                return
        planned.transfer.array.verify()
        planned.transfer.sink.finish()
        if planned.cleanup:
            planned.cleanup.close()

    def _stop(self) -> None:
        self._stopped = True
        self._reads.stop()
        self._writes.stop()
