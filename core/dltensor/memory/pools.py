"""Memory pools after MXNet's: freed blocks are kept by rounded size, and reused newest first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from dltensor.memory.backend import Backend, Buffer
from dltensor.memory.devices import backend_for
from dltensor.model.device import Device
from dltensor.model.errors import DeviceError, UsageError
from dltensor.threads import new_lock

_PAGE, _LARGE_PAGE, _LINEAR_FROM = 4096, 2 << 20, 16 << 20
# The cache is dropped before a new block would leave less than this share of the device free.
_RESERVE = 0.05


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _to_pages(nbytes: int) -> int:
    return _round_up(nbytes, _PAGE if nbytes <= _LARGE_PAGE else _LARGE_PAGE)


def _to_power_of_two(nbytes: int) -> int:
    """Round up to a power of two or, past 16 MiB where that wastes too much, to a multiple."""
    if nbytes > _LINEAR_FROM:
        return _round_up(nbytes, _LINEAR_FROM)
    return max(_PAGE, 1 << (nbytes - 1).bit_length())


STRATEGIES: dict[str, Callable[[int], int] | None] = {
    "unpooled": None,
    "page": _to_pages,
    "power_of_two": _to_power_of_two,
}


@dataclass(slots=True)
class PoolCounters:
    """A pool's use so far. The cache served `hits`, and the device `misses`. Sizes are rounded."""

    hits: int = 0
    misses: int = 0
    used_nbytes: int = 0
    cached_nbytes: int = 0
    peak_nbytes: int = 0


class _PooledBuffer(Buffer):
    """A pool's block in use. It returns to the pool when the last reference to it goes."""

    __slots__ = ("_pool",)
    _pool: MemoryPool

    def __del__(self) -> None:
        self._pool._take_back(self.owner)


class MemoryPool:
    """An allocator for one device. `strategy` is `unpooled`, `page` or `power_of_two`."""

    def __init__(self, device: Device | str | Backend = "cpu", strategy: str = "page") -> None:
        if strategy not in STRATEGIES:
            raise UsageError(f'unknown pool "{strategy}"; choose from {", ".join(STRATEGIES)}')
        self._backend = backend_for(device)
        self.device, self.strategy = self._backend.device, strategy
        self._round = STRATEGIES[strategy]
        self._cache: dict[int, list[Buffer]] = {}
        self._counters = PoolCounters()
        self._lock = new_lock(reentrant=True)  # a collection inside the lock may return a block

    @property
    def counters(self) -> PoolCounters:
        """A snapshot of the pool's counters."""
        with self._lock:
            return replace(self._counters)

    def allocate(self, nbytes: int) -> Buffer:
        """Return uninitialized memory, which goes back to the pool once nothing refers to it."""
        if nbytes < 0:
            raise UsageError(f"cannot allocate {nbytes} bytes")
        size, counters = self._round(nbytes) if self._round and nbytes else nbytes, self._counters
        with self._lock:
            if cached := self._cache.get(size):
                block = cached.pop()
                counters.hits += 1
                counters.cached_nbytes -= size
                self._backend.reclaim(block)
            else:
                block = self._new_block(size)
                counters.misses += 1
            counters.used_nbytes += size
            counters.peak_nbytes = max(counters.peak_nbytes, counters.used_nbytes)
        buffer = _PooledBuffer(self._backend, block.address, nbytes, block, block)
        buffer._pool = self
        return buffer

    def release(self) -> None:
        """Give the cached blocks back to the device."""
        with self._lock:
            self._counters.cached_nbytes, self._cache = 0, {}

    def _new_block(self, size: int) -> Buffer:
        if self._counters.cached_nbytes and size >= _LARGE_PAGE:
            free, total, _ = self._backend.capacity()
            if free is not None and total and free - size < _RESERVE * total:
                self.release()
        try:
            return self._backend.allocate(size)
        except DeviceError:
            if not self._counters.cached_nbytes:
                raise
        self.release()
        return self._backend.allocate(size)

    def _take_back(self, block: Buffer) -> None:
        with self._lock:
            self._counters.used_nbytes -= block.nbytes
            if self._round and self._backend.is_reusable(block):
                self._cache.setdefault(block.nbytes, []).append(block)
                self._counters.cached_nbytes += block.nbytes

    def __repr__(self) -> str:
        return f"<MemoryPool {self.strategy} on {self.device}: {self.counters}>"


def pool_for(device: Device | str, pool: MemoryPool | None) -> MemoryPool:
    """Return `pool`, which must be on `device`; or for None, a pool that caches nothing."""
    if pool is None:
        return MemoryPool(device, "unpooled")
    if pool.device != Device.parse(device):
        raise UsageError(f"the pool is on {pool.device}, not on {Device.parse(device)}")
    return pool
