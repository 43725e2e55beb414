"""What every device offers: buffers of bytes, and copies in, out and across.

Memory is freed when the last reference to it goes, never before. A view, a sub-tensor or another
library's tensor holds such a reference, so nothing can read freed memory.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from dltensor.model.device import Device
from dltensor.model.errors import DeviceError
from dltensor.model.lazy import NDArray, np
from dltensor.model.pages import Pages
from dltensor.model.units import size_text

ALIGNMENT = 256  # what DLPack asks for


class Buffer:
    """`nbytes` of a device's memory, starting at `address`.

    `root` is the allocation that this is part of, and `owner` is whatever keeps it alive. Where a
    device has handles rather than pointers, `address` counts from the start of the root.
    """

    __slots__ = ("__weakref__", "_root", "address", "backend", "nbytes", "owner")

    def __init__(
        self, backend: Backend, address: int, nbytes: int, owner: Any, root: Buffer | None = None
    ) -> None:
        self.backend, self.address, self.nbytes = backend, address, nbytes
        self.owner, self._root = owner, root

    @property
    def root(self) -> Buffer:
        return self if self._root is None else self._root

    def part(self, offset: int, nbytes: int) -> Buffer:
        assert 0 <= offset <= offset + nbytes <= self.nbytes
        return Buffer(self.backend, self.address + offset, nbytes, self, self.root)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """The interface by which `np.asarray(buffer)` views the memory and keeps it alive."""
        if not self.backend.device.is_host:
            raise DeviceError(f"memory on {self.backend.device} must be mapped or copied first")
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": (self.nbytes,),
            "typestr": "|u1",
        }

    def __len__(self) -> int:
        return self.nbytes

    def __repr__(self) -> str:
        return f"<Buffer of {size_text(self.nbytes)} on {self.backend.device}>"


class Capacity(NamedTuple):
    """A device's memory in bytes, or None where unknown. `largest` caps a single allocation."""

    free: int | None
    total: int | None
    largest: int | None = None


def check_not_forked(driver: str, process: int) -> None:
    """Raise `DeviceError` in a fork of `process`, which alone has the driver's threads."""
    if os.getpid() != process:
        raise DeviceError(
            f"{driver} cannot be used in a process forked after it started; "
            'use the "spawn" start method'
        )


class Backend(ABC):
    """One device. Any thread may call any method, and each has finished when it returns."""

    alignment = ALIGNMENT
    # Whether the memory is really the host's, whatever the interface.
    is_cpu = False
    # Whether a GPU can reach the memory only through a copy made by the CPU.
    is_pageable = False
    # How to get more room. It is appended to the message of a failed allocation.
    advice = ""

    def __init__(self, device: Device, description: str) -> None:
        self.device, self.description = device, description
        # Host memory that the device reaches by DMA, where it has such a kind.
        self.pinned: Backend | None = None

    @abstractmethod
    def capacity(self) -> Capacity: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Return aligned, uninitialized memory."""

    @abstractmethod
    def upload(self, target: Buffer, source: NDArray) -> None:
        """Copy from `source`, a contiguous uint8 array of the buffer's size."""

    @abstractmethod
    def download(self, source: Buffer, target: NDArray) -> None: ...

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None:
        """Copy between two buffers of this device that are equal in size and do not overlap."""

    @abstractmethod
    def clear(self, target: Buffer) -> None: ...

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the device: for a map that did not block, or for another library's work."""

    def map(self, buffer: Buffer, blocking: bool) -> NDArray:
        """Return the bytes in host memory that stays valid for as long as it is referred to."""
        mapped = np.empty(buffer.nbytes, np.uint8)
        self.download(buffer, mapped)
        return mapped

    def unmap(self, buffer: Buffer, mapped: NDArray, write_back: bool) -> None:
        if write_back:
            self.upload(buffer, mapped)

    def locate(self, buffer: Buffer) -> tuple[int, int, Any]:
        """Return DLPack's `data` and `byte_offset`, and an object that keeps them valid."""
        return buffer.address, 0, buffer

    def adopt(self, data: int, offset: int, nbytes: int, owner: Any) -> Buffer:
        """Wrap memory that someone else allocated. This is the inverse of `locate`."""
        return Buffer(self, data + offset, nbytes, owner)

    def over(self, pages: Pages) -> Buffer:
        """Wrap mapped pages. Only a host device can."""
        return Buffer(self, pages.address, pages.nbytes, pages)

    def is_reusable(self, buffer: Buffer) -> bool:
        """Return False if another process may still use what this one has dropped."""
        return True

    def prepare_export(self, buffer: Buffer, stream: int | None) -> None:
        """Make a buffer safe for another library to use on its `stream`."""
        if stream not in (None, -1):
            raise ValueError(f"{self.device} has no streams; stream must be None")

    def importing(self) -> AbstractContextManager[int | None]:
        """Return a context for calling a foreign `__dlpack__`. It yields the `stream` to pass."""
        return nullcontext()

    def reclaim(self, buffer: Buffer) -> None:  # noqa: B027
        """Make a buffer that may have been exported safe for a pool to hand out again."""

    def check_room(self, nbytes: int) -> None:
        """Refuse what cannot fit, rather than let the system kill the process later."""
        free, total, _ = self.capacity()
        if free is not None and nbytes > free:
            of_total = f" of {size_text(total)}" if total else ""
            raise DeviceError(
                f"{self.device} has {size_text(free)} free{of_total}, "
                f"and {size_text(nbytes)} is needed{self.advice}"
            )
