"""Scratch memory and random numbers for a device, after MXNet's ResourceManager.

Random numbers are always drawn on the host, so a seed gives the same values on every device.
"""

from __future__ import annotations

import hashlib
import itertools
from enum import IntEnum
from typing import Literal, overload

from dltensor.memory.backend import Backend, Buffer
from dltensor.memory.devices import backend_for
from dltensor.memory.pools import MemoryPool
from dltensor.model.device import Device
from dltensor.model.errors import UsageError
from dltensor.model.lazy import NDArray, np


class ResourceRequest(IntEnum):
    """The kinds of resource, with MXNet's numbers."""

    RANDOM = 0
    TEMP_SPACE = 1
    PARALLEL_RANDOM = 2


class TempSpace:
    """Scratch memory for one user at a time. Two requests to it overlap."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffer: Buffer | None = None

    def get_space(self, nbytes: int) -> NDArray | Buffer:
        """Return a uint8 array on a host device; elsewhere a buffer with `address` and `nbytes`.

        A request that fits reuses the memory. A larger one replaces it, and the contents are lost.
        """
        if nbytes < 0:
            raise UsageError(f"cannot allocate {nbytes} bytes")
        if self._buffer is None or nbytes > self._buffer.nbytes:
            self._buffer = None  # first, so that the old and the new need not fit together
            self._buffer = self._backend.allocate(nbytes)
        space = self._buffer.part(0, nbytes)
        return np.asarray(space) if self._backend.device.is_host else space


class Random:
    """One stream of random numbers, for one user at a time."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator: np.random.Generator | None = None

    def get_random(self) -> np.random.Generator:
        if self._generator is None:
            self._generator = np.random.Generator(np.random.PCG64(self._seed))
        return self._generator


class ParallelRandom:
    """Any number of independent streams.

    Give each piece of work the stream with its number, and the result cannot depend on which
    thread does it, or when.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def get_parallel_random(self, index: int, key: str = "") -> np.random.Generator:
        """Return a new generator at the start of stream `index` of the family `key`."""
        family = hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:8]
        spawn_key = (int.from_bytes(family, "little"), index)
        return np.random.Generator(
            np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=spawn_key))
        )


class ResourceManager:
    """The resources and the memory pool of one device.

    Requests for temp space rotate through `temp_copies` separate spaces: by default 4 on the
    host and 1 elsewhere.
    """

    def __init__(
        self,
        device: Device | str | Backend = "cpu",
        seed: int = 0,
        *,
        pool: str = "page",
        temp_copies: int | None = None,
    ) -> None:
        backend = backend_for(device)
        self.device: Device = backend.device
        self.pool = MemoryPool(backend, pool)
        if temp_copies is not None and temp_copies < 1:
            raise UsageError(f"temp_copies is {temp_copies}; it must be 1 or more")
        copies = temp_copies or (4 if self.device.is_host else 1)
        self._spaces = itertools.cycle([TempSpace(backend) for _ in range(copies)])
        self._random, self._parallel = Random(0), ParallelRandom(0)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Restart the random resources, including those already handed out."""
        if seed < 0:
            raise UsageError(f"the seed is {seed}; it must be 0 or more")
        self._random._seed = self._parallel._seed = seed
        self._random._generator = None

    @overload
    def request(self, kind: Literal[ResourceRequest.RANDOM]) -> Random: ...
    @overload
    def request(self, kind: Literal[ResourceRequest.TEMP_SPACE]) -> TempSpace: ...
    @overload
    def request(self, kind: Literal[ResourceRequest.PARALLEL_RANDOM]) -> ParallelRandom: ...
    def request(self, kind: ResourceRequest) -> Random | TempSpace | ParallelRandom:
        if kind == ResourceRequest.TEMP_SPACE:
            return next(self._spaces)
        if kind == ResourceRequest.RANDOM:
            return self._random
        if kind == ResourceRequest.PARALLEL_RANDOM:
            return self._parallel
        raise UsageError(f"{kind!r} is not a ResourceRequest")
