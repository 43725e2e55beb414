"""Memory groups, after Arm Compute Library's: many tensors in one arena."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from dltensor.memory.backend import Buffer
from dltensor.memory.pools import MemoryPool, pool_for
from dltensor.model.device import Device
from dltensor.model.errors import UsageError
from dltensor.model.units import pluralize, size_text


@dataclass(slots=True)
class _Lifetime:
    """One tensor's share of the arena. `bind` gets it at `acquire`, and None at `release`."""

    nbytes: int
    bind: Callable[[Buffer | None], None]
    slot: int
    offset: int = 0


class MemoryGroup:
    """Tensors whose lifetimes do not overlap share space in the arena.

    A lifetime runs from a handle's `manage` to its `allocate`. The handles have memory only
    between `acquire` and `release`, which `with group:` calls.
    """

    def __init__(self, device: Device | str = "cpu", *, pool: MemoryPool | None = None) -> None:
        self._pool = pool_for(device, pool)
        self.device: Device = self._pool.device
        self._lifetimes: list[_Lifetime] = []
        self._nbytes = self._open = self._placed = 0
        self._slot_sizes: list[int] = []
        self._free_slots: list[tuple[int, int]] = []  # (size, slot), smallest first
        self._arena: Buffer | None = None

    @property
    def nbytes(self) -> int:
        """The size of the arena."""
        return max(self._nbytes, sum(self._slot_sizes))

    def acquire(self) -> None:
        """Allocate the arena, and give each tensor its part."""
        if self._arena is not None:
            raise UsageError("this memory group is already acquired")
        if self._open:
            waiting = pluralize(self._open, "managed tensor")
            raise UsageError(f"call allocate() first, which ends a lifetime: {waiting} still open")
        self._arena = self._pool.allocate(self.nbytes)
        for lifetime in self._lifetimes:
            lifetime.bind(self._arena.part(lifetime.offset, lifetime.nbytes))

    def release(self) -> None:
        """Take the memory from the tensors. It is freed once no view of it remains."""
        for lifetime in self._lifetimes:
            lifetime.bind(None)
        self._arena = None

    def _start(self, nbytes: int, bind: Callable[[Buffer | None], None]) -> Callable[[], None]:
        """Start a lifetime, and return the function that ends it.

        It takes the smallest free slot that fits, else grows the largest, else adds one.
        """
        if self._arena is not None:
            raise UsageError("a memory group cannot take new tensors while it is acquired")
        size = nbytes + -nbytes % self._pool._backend.alignment
        if self._free_slots:
            fitting = bisect.bisect_left(self._free_slots, (size, 0))
            _, slot = self._free_slots.pop(min(fitting, len(self._free_slots) - 1))
        else:
            slot = len(self._slot_sizes)
            self._slot_sizes.append(0)
        self._slot_sizes[slot] = max(self._slot_sizes[slot], size)
        self._open += 1
        self._lifetimes.append(_Lifetime(nbytes, bind, slot))
        return partial(self._end, self._lifetimes[-1])

    def _end(self, lifetime: _Lifetime) -> None:
        self._open -= 1
        bisect.insort(self._free_slots, (self._slot_sizes[lifetime.slot], lifetime.slot))
        if not self._open:  # no later lifetime overlaps these, so it can divide the arena anew
            offsets = [0, *itertools.accumulate(self._slot_sizes)]
            for ended in self._lifetimes[self._placed :]:
                ended.offset = offsets[ended.slot]
            self._nbytes, self._placed = self.nbytes, len(self._lifetimes)
            self._slot_sizes, self._free_slots = [], []

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        tensors = pluralize(len(self._lifetimes), "tensor")
        return f"<MemoryGroup on {self.device}: {tensors} in {size_text(self.nbytes)}>"
