"""PassResource, after MXNet's: allocates named tensors, as arguments or auxiliary states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dltensor.memory.group import MemoryGroup
from dltensor.memory.pools import MemoryPool
from dltensor.model.device import Device
from dltensor.model.dtype import DType
from dltensor.model.info import Shape
from dltensor.model.storage import DENSE, StorageType
from dltensor.tensor.handle import TensorHandle, as_shape
from dltensor.tensor.mxtensor import MXTensor

ARG, AUX = "arg:", "aux:"


class PassResource:
    """`args` holds parameters and `aux` running statistics; one name may be in both.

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
        """A new dense tensor in `args`, replacing any of that name."""
        return self._alloc_dense(ARG + name, as_shape(shape), ctx, dtype)

    def alloc_aux(
        self, name: str, shape: Sequence[int], ctx: Device | str = "cpu", dtype: Any = "float32"
    ) -> MXTensor:
        """A new dense tensor in `aux`, replacing any of that name."""
        return self._alloc_dense(AUX + name, as_shape(shape), ctx, dtype)

    def _alloc_dense(self, name: str, shape: Shape, ctx: Device | str, dtype: Any) -> MXTensor:
        return self._alloc(name, DENSE, shape, ctx, {"data": (shape, DType.parse(dtype))})

    def _alloc(
        self,
        name: str,
        stype: StorageType,
        shape: Shape,
        ctx: Device | str,
        parts: Mapping[str, tuple[Shape, DType]],
    ) -> MXTensor:
        """`name` picks the map by MXNet's prefix; with none, the tensor is an argument."""
        handles = {role: TensorHandle(*part, ctx, pool=self._pool) for role, part in parts.items()}
        for handle in handles.values():
            if self._group:
                handle.manage(self._group)
            else:
                handle.allocate()
        table, prefix = (self.aux, AUX) if name.startswith(AUX) else (self.args, ARG)
        tensor = table[name.removeprefix(prefix)] = MXTensor._of_handles(stype, shape, handles)
        return tensor

    def _named(self, marked: bool) -> dict[str, MXTensor]:
        """Prefixed for MXNet; elsewhere, only where a name is in both maps."""
        both = self.args.keys() & self.aux.keys()
        return {
            prefix + name if marked or name in both else name: tensor
            for prefix, table in ((ARG, self.args), (AUX, self.aux))
            for name, tensor in table.items()
        }

    def __repr__(self) -> str:
        return f"<PassResource: {len(self.args)} args, {len(self.aux)} aux>"
