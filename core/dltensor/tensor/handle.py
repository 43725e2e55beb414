"""Tensor handles, after Arm Compute Library's `ITensorHandle`, which govern a tensor's memory."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from dltensor.memory.backend import Buffer
from dltensor.memory.devices import backend_for
from dltensor.memory.group import MemoryGroup
from dltensor.memory.pools import MemoryPool, pool_for
from dltensor.memory.strided import Layout, StridedBuffer
from dltensor.model.box import c_strides
from dltensor.model.device import Device
from dltensor.model.dlpack import DLTensor
from dltensor.model.dtype import DType
from dltensor.model.errors import UnsupportedError, UsageError
from dltensor.model.info import Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.tensor.dlpack_export import descriptor
from dltensor.tensor.views import indexed

if TYPE_CHECKING:
    from dltensor.tensor import _exchange
    from dltensor.tensor.mxtensor import MXTensor


def as_shape(spec: int | Sequence[int]) -> Shape:
    """Return a caller's shape, which may be one number or hold numpy's integers, as a tuple."""
    try:
        dims = [operator.index(dim) for dim in (spec if hasattr(spec, "__iter__") else [spec])]
    except TypeError:
        dims = [-1]
    if any(dim < 0 for dim in dims):
        raise UsageError(f"{spec!r} is not a shape: it takes whole numbers, 0 or more")
    return checked_shape(dims)


class TensorHandle:
    """A dense tensor's claim on a device's memory. Axes are in numpy's order.

    Giving memory up only drops this handle's reference to it: views and exported tensors stay
    valid, and the handle itself refuses further use until it has memory again.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: Any = "float32",
        device: Device | str = "cpu",
        *,
        pool: MemoryPool | None = None,
    ) -> None:
        self.shape: Shape = as_shape(shape)
        self.dtype: DType = DType.parse(dtype)
        if self.dtype.kind == "block":
            raise UnsupportedError(f"{self.dtype} exists only in files; use a float dtype")
        self._device, self._pool = Device.parse(device), pool
        self._values: StridedBuffer | None = None
        self._parent: TensorHandle | None = None
        # Where the values lie in the root's. `_root_strides` are those for which that holds.
        self._layout = Layout(self.dtype, self.shape, c_strides(self.shape))
        self._root_strides = self._layout.strides
        # What makes a DLPack capsule at once, after the first. The root clears it.
        self._exported: _exchange.Description | None = None
        self._exporters: weakref.WeakSet[TensorHandle] | None = None
        # This refers to the group, so it is dropped once called, lest the two form a cycle.
        self._end_lifetime: Callable[[], None] | None = None
        self._is_managed = self._is_unused = False
        self._mapping: _Mapping | None = None
        self._view: NDArray | None = None
        # Kept by the root, so that they last exactly as long as its memory does.
        self._descriptors: dict[Hashable, DLTensor] = {}

    @staticmethod
    def _holding(values: StridedBuffer) -> TensorHandle:
        handle = TensorHandle(values.shape, values.dtype, values.device)
        handle._set_values(values)
        return handle

    @property
    def nbytes(self) -> int:
        """The bytes that the values take in memory, where sub-byte ones take a byte each."""
        return math.prod(self.shape) * self.dtype.itemsize

    def target(self) -> Device:
        return self._device

    def is_subtensor(self) -> bool:
        return self._parent is not None

    def parent_handle(self) -> TensorHandle:
        """Return the root ancestor: this handle, unless it is a sub-tensor."""
        return self._parent or self

    def is_allocated(self) -> bool:
        return self.parent_handle()._values is not None

    def tensor(self) -> MXTensor:
        """Return the tensor whose memory this handle governs."""
        from dltensor.tensor.mxtensor import MXTensor  # each of the two classes leads to the other

        return MXTensor(self)

    def subtensor(self, shape: Sequence[int], start: Sequence[int]) -> TensorHandle:
        """Return a handle to a block of this tensor. It has memory whenever this one does."""
        shape, start = as_shape(shape), as_shape(start)
        ends = [first + dim for first, dim in zip(start, shape, strict=False)]
        is_same_rank = len(shape) == len(start) == len(self.shape)
        if not is_same_rank or any(map(operator.gt, ends, self.shape)):
            raise UsageError(
                f"a sub-tensor of {shape_text(shape)} at {start} does not fit in "
                f"{shape_text(self.shape)}"
            )
        return self._viewed(indexed(self._layout, tuple(map(slice, start, ends))))

    def _viewed(self, layout: Layout) -> TensorHandle:
        part = TensorHandle(layout.shape, layout.dtype, self._device)
        part._parent, part._layout = self.parent_handle(), layout
        part._root_strides = self._root_strides
        return part

    def manage(self, group: MemoryGroup | None) -> None:
        """Start a lifetime in the group, which will then supply the memory."""
        if group is None or self._parent:
            return
        if self._is_managed or self._values is not None:
            raise UsageError("manage() must come once, and before allocate()")
        if group.device != self._device:
            raise UsageError(f"the group is on {group.device}, and the tensor on {self._device}")
        self._end_lifetime = group._start(self.nbytes, self._bind)
        self._is_managed = True

    def allocate(self) -> None:
        """Get uninitialized memory; or, if managed, end the lifetime."""
        if self._end_lifetime:
            self._end_lifetime()
            self._end_lifetime = None
        elif not (self._parent or self._is_managed or self._values):
            self._bind(pool_for(self._device, self._pool).allocate(self.nbytes))

    def free(self) -> None:
        if not self._parent:
            self._bind(None)

    def mark_as_unused(self) -> None:
        self._is_unused = True

    def release_if_unused(self) -> None:
        """Free the memory if `mark_as_unused` was called: a flag, not a count of references."""
        if self._is_unused:
            self.free()

    def map(self, blocking: bool = True) -> NDArray:
        """Return the values as a numpy array. Without `blocking`, `synchronize` before using it.

        On a host device this is the memory itself, at any time. Elsewhere the whole parent is
        mapped, and writes reach the device once every handle on it has been unmapped.
        """
        if self._device.is_host:
            return self.dtype.show(self._strided().on_host())
        root = self.parent_handle()
        if self._is_mapped():
            raise UsageError("the tensor is already mapped")
        if root._mapping is None:
            root._forget_exports()
            root._mapping = _Mapping(root._strided(), blocking)
        elif blocking:
            self.synchronize()
        self._view = self.dtype.show(root._mapping.view(self._layout))
        root._mapping.views.append(self._view)
        return self._view

    def unmap(self) -> None:
        """End a `map`. Off the host, its array stays readable but no longer follows the tensor."""
        if self._device.is_host:
            return
        root = self.parent_handle()
        if not self._is_mapped():
            raise UsageError("the tensor is not mapped")
        assert root._mapping
        assert self._view is not None
        if root._mapping.drop(self._view):
            root._mapping = None
        self._view = None

    def synchronize(self) -> None:
        """Wait until the device has finished, as after `map(blocking=False)`."""
        backend_for(self._device).synchronize()

    def _is_mapped(self) -> bool:
        mapping = self.parent_handle()._mapping
        return mapping is not None and any(view is self._view for view in mapping.views)

    def _bind(self, buffer: Buffer | None) -> None:
        while self._mapping and self._mapping.views:
            self._mapping.drop(self._mapping.views[0])
        self._mapping, self._descriptors = None, {}
        self._forget_exports()
        self._values = None
        if buffer is not None:
            self._set_values(StridedBuffer.compact(buffer, self.dtype, self.shape))

    def _set_values(self, values: StridedBuffer) -> None:
        self._values, self._root_strides = values, values.strides
        self._layout = self._layout._replace(strides=values.strides)

    def _remember_export(self, description: _exchange.Description) -> None:
        root = self.parent_handle()
        if root._exporters is None:
            root._exporters = weakref.WeakSet()
        root._exporters.add(self)
        self._exported = description

    def _forget_exports(self) -> None:
        for handle in self._exporters or ():
            handle._exported = None

    def _descriptor(self, afresh: bool = False) -> DLTensor:
        values, known = self._strided(), self.parent_handle()._descriptors
        if afresh or values.identity not in known:
            known[values.identity] = descriptor(values)
        return known[values.identity]

    def _strided(self) -> StridedBuffer:
        root = self.parent_handle()
        if root._values is None:
            cure = "acquire its memory group" if root._is_managed else "call allocate()"
            raise UsageError(f"the tensor has no memory: it was freed or never had any; {cure}")
        if root._mapping is not None:
            raise UsageError(f"the tensor is mapped, so {self._device} may be stale; unmap() it")
        if self._root_strides != root._root_strides:
            raise UsageError("the tensor was allocated anew with other strides; index it again")
        return root._values.viewed(self._layout) if self._parent else root._values

    def __repr__(self) -> str:
        state = "allocated" if self.is_allocated() else "no memory"
        kind = "sub-tensor " if self._parent else ""
        return (
            f"<TensorHandle {kind}{self.dtype} {shape_text(self.shape)} on {self._device}, {state}>"
        )


class _Mapping:
    """A device's buffer on the host, for as long as any handle has a view of it."""

    def __init__(self, values: StridedBuffer, blocking: bool) -> None:
        self._values = values
        self._raw = values.buffer.backend.map(values.buffer, blocking)
        self.views: list[NDArray] = []

    def view(self, layout: Layout) -> NDArray:
        part = self._values.viewed(layout)
        offset = part.buffer.address - self._values.buffer.address
        return part.over(self._raw[offset : offset + part.buffer.nbytes])

    def drop(self, view: NDArray) -> bool:
        """End one view. After the last, give the buffer back to the device and return True."""
        view.flags.writeable = False  # a later write would be lost in silence
        self.views = [other for other in self.views if other is not view]
        if not self.views:
            buffer = self._values.buffer
            buffer.backend.unmap(buffer, self._raw, write_back=not self._values.read_only)
        return not self.views
