"""PassResource, after MXNet's: allocates named tensors, as arguments or auxiliary states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dltensor.memory.group import MemoryGroup
from dltensor.memory.pools import MemoryPool
from dltensor.model.device import Device
from dltensor.tensor.handle import TensorHandle
from dltensor.tensor.mxtensor import MXTensor

ARG, AUX = "arg:", "aux:"


class PassResource:
    """Named tensors: `args` holds parameters and `aux` running statistics. A name may be in both.

    Memory is not cleared. With a `group`, each tensor starts a lifetime in it, and gets memory
    once its handle's `allocate` has ended that and the group is acquired.
    """

    def __init__(self, *, pool: MemoryPool | None = None, group: MemoryGroup | None = None) -> None:
        self.args: dict[str, MXTensor] = {}
        self.aux: dict[str, MXTensor] = {}
        self._pool, self._group = pool, group

    def alloc_arg(
        self, name: str, shape: Sequence[int], ctx: Device | str = "cpu", dtype: Any = "float32"
    ) -> MXTensor:
        """Put a new dense tensor in `args`, replacing any of that name, and return it."""
        tensor = self.args[name] = self._alloc(shape, ctx, dtype)
        return tensor

    def alloc_aux(
        self, name: str, shape: Sequence[int], ctx: Device | str = "cpu", dtype: Any = "float32"
    ) -> MXTensor:
        """Put a new dense tensor in `aux`, replacing any of that name, and return it."""
        tensor = self.aux[name] = self._alloc(shape, ctx, dtype)
        return tensor

    def _alloc(self, shape: Sequence[int], ctx: Device | str, dtype: Any) -> MXTensor:
        handle = TensorHandle(shape, dtype, ctx, pool=self._pool)
        if self._group:
            handle.manage(self._group)
        else:
            handle.allocate()
        return MXTensor(handle)

    def _named(self, marked: bool) -> dict[str, MXTensor]:
        """Return all tensors by name, with MXNet's prefix if `marked` or if a name is in both."""
        both = self.args.keys() & self.aux.keys()
        return {
            prefix + name if marked or name in both else name: tensor
            for prefix, table in ((ARG, self.args), (AUX, self.aux))
            for name, tensor in table.items()
        }

    def __repr__(self) -> str:
        return f"<PassResource: {len(self.args)} args, {len(self.aux)} aux>"
