"""Allocating, first touching and freeing, each timed apart.

Allocating only reserves addresses, so its "rate" would be absurd. The cost comes at first touch,
when the system has to find and clear each page; a pool's gain is that it pays this once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dltensor.bench.records import BenchCase, Result, Saving, Settings, verify
from dltensor.bench.timing import Operation, Timer, Timing
from dltensor.memory.backend import Backend, Buffer
from dltensor.memory.group import MemoryGroup
from dltensor.memory.pools import STRATEGIES, MemoryPool
from dltensor.model.units import size_text
from dltensor.tensor.handle import TensorHandle

BASELINE, ARENA = "numpy.empty", "arena"

_HELD_BYTES, _HELD_BLOCKS = 32 << 20, 256
_CHAIN_LENGTH, _CHAIN_LINK_BYTES = 16, 1 << 16


def sizes(settings: Settings) -> list[int]:
    return settings.sizes_or(4 << 10, 1 << 20, 64 << 20)


def cases(settings: Settings) -> Iterator[BenchCase]:
    for backend in settings.backends:
        device = backend.device
        if settings.brief and backend.is_cpu and device != "cpu":
            continue
        for nbytes in sizes(settings):
            title = f"{size_text(nbytes)} on {device}"
            yield BenchCase("alloc", title, partial(_strategies, backend, nbytes))
        yield BenchCase("alloc", f"memory group on {device}", partial(_chain, backend))


class Allocator(NamedTuple):
    """One strategy's functions to allocate a block, to get its buffer, and to free it."""

    allocate: Callable[[], Any]
    memory_of: Callable[[Any], Buffer] = lambda block: block
    free: Callable[[Any], object] = id


def _most_held(nbytes: int) -> int:
    return max(1, min(_HELD_BYTES // nbytes, _HELD_BLOCKS))


def _allocator_for(strategy: str, backend: Backend, nbytes: int) -> Allocator:
    if strategy == BASELINE:
        return Allocator(
            partial(np.empty, nbytes, np.uint8),
            lambda array: backend.adopt(array.ctypes.data, 0, nbytes, array),
        )
    if strategy != ARENA:
        return Allocator(partial(MemoryPool(backend, strategy).allocate, nbytes))
    # As in Arm's library, groups are planned beforehand and draw their arenas from a pool.
    pool, idle = MemoryPool(backend, "page"), []
    for _ in range(_most_held(nbytes)):
        group = MemoryGroup(backend.device, pool=pool)
        handle = TensorHandle(nbytes, "uint8", backend.device)
        handle.manage(group)
        handle.allocate()
        idle.append((group, handle))

    def acquire() -> tuple[MemoryGroup, TensorHandle]:
        planned = idle.pop()
        planned[0].acquire()
        return planned

    def release(planned: tuple[MemoryGroup, TensorHandle]) -> None:
        planned[0].release()
        idle.append(planned)

    return Allocator(acquire, lambda planned: planned[1]._strided().buffer, release)


class AllocationTimer:
    """Times one strategy's allocation, first touch and freeing, each prepared by the others."""

    def __init__(self, strategy: str, backend: Backend, nbytes: int) -> None:
        self._allocator, self._backend = _allocator_for(strategy, backend, nbytes), backend
        self._held: list[Any] = []
        self._untouched: list[Buffer] = []
        self._most = _most_held(nbytes)

    def measure(self, case: str) -> Timing:
        run, prepare = {
            "allocate": (self._allocate, lambda _: self._hold(0)),
            "first_touch": (self._touch, self._hold),
            "free": (self._free, self._hold_touched),
        }[case]
        return Timer().measure(Operation(run, self._backend.synchronize, prepare, self._most))

    def touching_works(self) -> bool:
        self._hold(1)
        memory = self._untouched[0]
        last, found = memory.part(memory.nbytes - 1, 1), np.ones(1, np.uint8)
        self._backend.upload(last, found)
        self._touch()
        self._backend.download(last, found)
        return not found[0]

    def _allocate(self) -> None:
        self._held.append(self._allocator.allocate())

    def _touch(self) -> None:
        """Write every byte. With one per page, a reused block would show an impossible rate."""
        self._backend.clear(self._untouched.pop())

    def _free(self) -> None:
        self._allocator.free(self._held.pop())

    def _hold(self, count: int) -> None:
        self._untouched = []
        while self._held:
            self._free()
        for _ in range(count):
            self._allocate()
        self._untouched = [self._allocator.memory_of(block) for block in self._held]

    def _hold_touched(self, count: int) -> None:
        self._hold(count)
        while self._untouched:
            self._touch()


def _strategies(backend: Backend, nbytes: int) -> Iterator[Result]:
    baseline = [BASELINE] if backend.device == "cpu" else []
    for strategy in (*baseline, *STRATEGIES, ARENA):
        timer = AllocationTimer(strategy, backend, nbytes)
        details = {"device": str(backend.device), "strategy": strategy}
        for case in ("allocate", "first_touch", "free"):
            timing = timer.measure(case)
            yield Result("alloc", case, nbytes, 1, timing, details, case != "first_touch")
        verify(timer.touching_works(), f"touching memory on {backend.device}")


def _chain(backend: Backend) -> Iterator[Saving]:
    """Measure the peak memory of tensors that each live until the next, as activations do."""
    peaks = []
    for is_grouped in (False, True):
        pool = MemoryPool(backend, "unpooled")
        group = MemoryGroup(backend.device, pool=pool)
        chain = [
            TensorHandle(_CHAIN_LINK_BYTES * (1 + link % 3), "uint8", backend.device, pool=pool)
            for link in range(_CHAIN_LENGTH)
        ]
        for made, finished in zip([*chain, None], [None, *chain], strict=True):
            if made and is_grouped:
                made.manage(group)
            if finished:
                finished.allocate()
        with group:
            peaks.append(pool.counters.peak_nbytes)
    yield Saving(str(backend.device), _CHAIN_LENGTH, *peaks)
