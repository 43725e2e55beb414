from collections.abc import Callable
from typing import Any

from dltensor.tensor.mxtensor import MXTensor

class BufferBase: ...

class Description:
    def capsule(self, max_version: tuple[int, ...] | None, /) -> Any:
        """Return a new capsule, or None if the consumer's struct cannot say `read-only`."""
    def fields(self) -> tuple[int, int]:
        """Return the address of the DLTensor, and the flags."""

def describe(address: int, flags: int, owner: object, /) -> Description:
    """Copy the DLTensor at `address`, and keep `owner` alive."""

def take(capsule: object, /) -> MXTensor | None:
    """Return a tensor that has only `_taken`; or None, leaving the capsule unused."""

def cpu_capsule(table: object, source: object, /) -> Any:
    """Return a capsule from the producer's C exchange API, or None if it gives no CPU tensor."""

def configure(
    tensor_type: type[MXTensor],
    import_capsule: Callable[[Any], MXTensor],
    allocate_like: Callable[[int], MXTensor],
    known_bits: bytes,
    /,
) -> object:
    """Return the capsule of our C exchange API. This must come before `take`."""
