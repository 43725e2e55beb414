"""MXTensor, after MXNet's extension type: a dense or sparse tensor on a device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from dltensor.kernels import sparse
from dltensor.kernels.cast import parse_overflow
from dltensor.kernels.compare import Tolerance, diff_stats
from dltensor.memory.devices import backend_for
from dltensor.memory.sharing import SharedPages
from dltensor.memory.strided import Layout, StridedBuffer, copy_values
from dltensor.model import dlpack
from dltensor.model.device import CPU, Device
from dltensor.model.dlpack import DLTensor
from dltensor.model.dtype import DTYPES, DType, DTypeLike
from dltensor.model.errors import DamagedError, DeviceError, ExchangeError, UsageError
from dltensor.model.indexing import integers
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE, StorageType
from dltensor.model.units import pluralize, size_text
from dltensor.tensor import capsules, foreign_sparse, views
from dltensor.tensor.conversions import Parts, cast_values, exact_array, with_stype
from dltensor.tensor.dlpack_export import lasting_description, to_capsule
from dltensor.tensor.dlpack_import import can_import, import_tensor, quick_capsule, taken_values
from dltensor.tensor.handle import TensorHandle, as_shape


class MXTensor(capsules.BufferBase):
    """A tensor in memory. A sparse one is made of dense `parts`.

    `values` is a TensorHandle, a numpy array, a DLPack object or capsule, a sparse array of SciPy
    or torch, or nested lists; memory is shared wherever it can be. With no `values` the tensor is
    empty until `set_tensor`. Indexing, `T`, `reshape` and `view` share memory, on every device.
    """

    __dlpack_c_exchange_api__: ClassVar[object]

    def __init__(self, values: Any = None) -> None:
        self._version = [0]  # views have the same list
        if found := foreign_sparse.parts_of(values):
            values = MXTensor.from_parts(found.stype, found.shape, **found.parts)
        if isinstance(values, MXTensor):
            self._set(values.stype, values.shape, values._handles)
        else:
            handle = _handle_of(np.empty(0, np.float32) if values is None else values)
            self._set(DENSE, handle.shape, {"data": handle})

    def _set(self, stype: StorageType, shape: Shape, handles: dict[str, TensorHandle]) -> MXTensor:
        self._stype, self._shape, self._handles = stype, shape, handles
        self._dense_handle = handles["data"] if stype == DENSE else None
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Finish a tensor that the C extension has imported, which has only `_taken` so far."""
            if (taken := vars(self).get("_taken")) is not None:
                made = MXTensor(TensorHandle._holding(taken_values(taken)))
                for key, value in vars(made).items():
                    vars(self).setdefault(key, value)  # another thread may have come first
                vars(self).pop("_taken", None)
            return object.__getattribute__(self, name)

    @staticmethod
    def _of_handles(stype: StorageType, shape: Shape, handles: dict[str, TensorHandle]) -> MXTensor:
        return MXTensor(handles["data"])._set(stype, shape, handles)

    @staticmethod
    def _of_parts(stype: StorageType, shape: Shape, parts: Parts, device: Device) -> MXTensor:
        """Return a tensor on `device`, copying only the parts that are elsewhere."""
        handles = {
            role: TensorHandle._holding(part if part.device == device else part.copied_to(device))
            for role, part in parts.items()
        }
        return MXTensor._of_handles(stype, shape, handles)

    @staticmethod
    def from_parts(stype: StorageType | str, shape: Sequence[int], **parts: Any) -> MXTensor:
        """Return a sparse tensor over `data`, `indices` and, for csr and csc, `indptr`."""
        stype, shape = StorageType.parse(stype), as_shape(shape)
        if stype == DENSE or set(parts) != set(stype.parts):
            raise UsageError(f"a sparse type is needed, with its parts: {stype} has {stype.parts}")
        handles = {role: _handle_of(parts[role]) for role in stype.parts}
        if len({handle.target() for handle in handles.values()}) > 1:
            raise UsageError("the parts are on different devices")
        sparse.check_layout(stype, shape, handles["data"].dtype)
        arrays = {role: handle._strided().on_host() for role, handle in handles.items()}
        try:
            sparse.check_parts(stype, shape, arrays)
        except DamagedError as error:
            raise UsageError(error.detail.removeprefix("damaged: ")) from None
        return MXTensor._of_handles(stype, shape, handles)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._handles["data"].dtype

    @property
    def stype(self) -> StorageType:
        return self._stype

    @property
    def ctx(self) -> Device:
        return self._handles["data"].target()

    device = ctx

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> Shape:
        """The step along each axis of a dense tensor, in values as in DLPack, and not in bytes."""
        return self._dense("has no strides")._layout.strides

    @property
    def readonly(self) -> bool:
        return self._handles["data"]._strided().read_only

    @property
    def ver_id(self) -> int:
        """Rises whenever the library writes to the tensor, or to a view of it, in this process."""
        return self._version[0]

    @ver_id.setter
    def ver_id(self, value: int) -> None:
        self._version[0] = value

    @property
    def nnz(self) -> int:
        """The number of stored values. For a dense tensor that is all of them."""
        return math.prod(self._handles["data"].shape)

    @property
    def size(self) -> int:
        """The number of values; for a sparse tensor, in its dense form."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that the values and indices take."""
        return sum(handle.nbytes for handle in self._handles.values())

    @property
    def data_ptr(self) -> int:
        """The address of the first stored value, or 0 if there is none. On OpenCL, the `cl_mem`."""
        return self._handles["data"]._descriptor().data or 0

    @property
    def handle(self) -> TensorHandle:
        """The handle of a dense tensor."""
        return self._dense("has no one handle")

    @property
    def parts(self) -> dict[str, MXTensor]:
        """Dense tensors over the same memory: `data`, and `indices` and `indptr` if sparse."""
        parts = {role: MXTensor(handle) for role, handle in self._handles.items()}
        for part in parts.values():
            part._version = self._version
        return parts

    @property
    def dltensor(self) -> DLTensor:
        """DLPack's description of a dense tensor. The struct keeps the memory alive."""
        return self._dense("has no DLTensor")._descriptor()

    def set_dltensor(self) -> None:
        """Describe the tensor afresh, undoing any change made to the `dltensor` struct."""
        self._handles["data"]._descriptor(afresh=True)

    def set_tensor(
        self,
        data_ptr: Any,
        dtype: Any,
        shape: Sequence[int],
        ver_id: int | None = None,
        ctx: Device | str | None = None,
        stype: StorageType | str = DENSE,
    ) -> None:
        """Replace every field, copying no values. On an error nothing changes.

        `data_ptr` is an address, whose memory the caller must keep alive; or a compact tensor,
        whose bytes are then read as `dtype`; or, for a sparse `stype`, a mapping of the parts.
        """
        dtype, shape, stype = DType.parse(dtype), as_shape(shape), StorageType.parse(stype)
        if isinstance(data_ptr, Mapping) or stype != DENSE:
            parts = data_ptr if isinstance(data_ptr, Mapping) else {}
            new = MXTensor.from_parts(stype, shape, **parts)
        else:
            new = MXTensor(TensorHandle._holding(_reinterpreted(data_ptr, dtype, shape, ctx)))
        if new.dtype != dtype or (ctx is not None and new.ctx != Device.parse(ctx)):
            raise UsageError(f"the memory holds {new.dtype} on {new.ctx}, not {dtype} on {ctx}")
        self._set(stype, shape, new._handles)
        self._version = [self.ver_id + 1 if ver_id is None else ver_id]
        self.set_dltensor()

    def is_same(self, other: MXTensor) -> bool:
        """Return whether both are one version of the same memory. Values are never compared."""
        ours, theirs = (
            (t.ver_id, t.stype, t.shape, [part.identity for part in t._parts().values()])
            for t in (self, other)
        )
        return ours == theirs

    def equals(self, other: Any) -> bool:
        """Return whether the shapes and values are equal, as numbers. NaN equals NaN."""
        other = MXTensor(other)
        if self.shape != other.shape:
            return False
        a, b = (t.tostype(DENSE).handle._strided().on_host() for t in (self, other))
        a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
        return diff_stats(a, self.dtype, b, other.dtype, Tolerance()).first is None

    def __getitem__(self, index: Any) -> MXTensor:
        return self._view(views.indexed(self._layout, index))

    def __setitem__(self, index: Any, values: Any) -> None:
        target, source = self[index], MXTensor(exact_array(values, self.dtype)).tostype(DENSE)
        if source.dtype != self.dtype:  # first, so that each value is cast once
            source = source.astype(self.dtype)
        target.copy_from(source._view(views.broadcast(source._layout, target.shape)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[MXTensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in np.asarray(self)

    @property
    def T(self) -> MXTensor:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> MXTensor:
        """Return a view with the `axes` in that order. With none, they are reversed."""
        return self._view(views.transposed(self._layout, integers(axes)))

    def reshape(self, *shape: int | Sequence[int]) -> MXTensor:
        """Return a view in `shape`, of which one side may be -1; or a copy, if no view can be."""
        layout = views.reshaped(self._layout, integers(shape))
        return self._view(layout) if layout else self.copy().reshape(*shape)

    def view(self, dtype: DTypeLike) -> MXTensor:
        """Return the same bytes as `dtype`. For another width, the last axis changes its length."""
        return self._view(views.retyped(self._layout, DType.parse(dtype)))

    @property
    def _layout(self) -> Layout:
        return self._dense("has no views")._layout

    def _view(self, layout: Layout) -> MXTensor:
        view = MXTensor(self.handle._viewed(layout))
        view._version = self._version
        return view

    def copy(self) -> MXTensor:
        """Return a writable copy on the same device, in C order."""
        parts = {role: part.copied_to(self.ctx) for role, part in self._parts().items()}
        return MXTensor._of_parts(self.stype, self.shape, parts, self.ctx)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def item(self) -> Any:
        """Return the only value as a Python number."""
        if self.size != 1:
            raise UsageError(f"a tensor of {shape_text(self.shape)} is not one number")
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return self.size != 1 or not self._handles["data"].is_allocated() or bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __buffer__(self, flags: int) -> memoryview:
        if not (self.ctx.is_host and self.dtype.in_numpy):
            cure = f'view("{self.dtype.carrier}")' if self.ctx.is_host else 'to("cpu")'
            raise ExchangeError(f"{self.dtype} on {self.ctx} is no Python buffer; use {cure}")
        return self.data().data

    def to_scipy(self) -> Any:
        """Return a SciPy sparse array. On the host it shares the values of csr, csc and coo."""
        return foreign_sparse.to_scipy(self)

    def to_torch(self) -> Any:
        """Return a torch tensor of the same storage type, which shares the values."""
        return foreign_sparse.to_torch(self)

    def data(self) -> NDArray:
        """Return a numpy view of a dense tensor on a host device."""
        handle = self._dense("has no dense view")
        if not self.ctx.is_host:
            raise DeviceError(f'the tensor is on {self.ctx}; use to("cpu"), or handle.map()')
        return handle.map()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """Return the dense values on the host: a view where possible, and otherwise a copy."""
        if self.stype == DENSE and self.ctx.is_host:
            view = self.data()
            return np.asarray(view, dtype) if copy is None else np.array(view, dtype, copy=copy)
        if copy is False:
            raise ValueError(f"a {self.stype} tensor on {self.ctx} has no view as a numpy array")
        return np.asarray(self.to(CPU).tostype(DENSE).data(), dtype)

    def to(self, device: Device | str) -> MXTensor:
        """Return a copy on `device`; or this tensor, if it is there already."""
        device = Device.parse(device)
        if device == self.ctx:
            return self
        return MXTensor._of_parts(self.stype, self.shape, self._parts(), device)

    def tostype(self, stype: StorageType | str) -> MXTensor:
        """Return a copy in that storage type; or this tensor, if it has it already."""
        stype = StorageType.parse(stype)
        if stype == self.stype:
            return self
        parts = with_stype(self._parts(), self.shape, self.stype, stype)
        return MXTensor._of_parts(stype, self.shape, parts, self.ctx)

    def astype(self, dtype: Any, *, overflow: str = "error") -> MXTensor:
        """Return a copy in that dtype, cast by the rules of `dlt convert`."""
        dtype, parts = DType.parse(dtype), self._parts()
        if self.stype != DENSE:
            sparse.check_layout(self.stype, self.shape, dtype)
            parts = with_stype(parts, self.shape, self.stype, self.stype)  # adds up repeats
        parts["data"] = cast_values(parts["data"], dtype, parse_overflow(overflow))
        return MXTensor._of_parts(self.stype, self.shape, parts, self.ctx)

    def copy_from(self, source: Any) -> None:
        """Overwrite a dense tensor with values of its shape, from any device, casting if needed."""
        target, source = self._writable(), MXTensor(exact_array(source, self.dtype))
        if source.shape != self.shape:
            raise UsageError(
                f"cannot copy {shape_text(source.shape)} into {shape_text(self.shape)}"
            )
        source = source.tostype(DENSE)
        source = source if source.dtype == self.dtype else source.astype(self.dtype)
        copy_values(target, source.handle._strided())
        self.ver_id += 1

    def fill(self, value: complex) -> None:
        """Set every value of a dense tensor."""
        self._writable()
        self[...] = np.array(exact_array(value, self.dtype)).reshape(())

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        handle = self._dense_handle or self._dense("cannot be exported")
        if stream is None and dl_device is None and not copy:
            if handle._exported is None and (made := lasting_description(handle._strided())):
                handle._remember_export(made)
            if (ready := handle._exported) and (capsule := ready.capsule(max_version)):
                return capsule
        return to_capsule(handle._strided(), stream, max_version, dl_device, copy)

    def _export_for_c(self) -> Any:
        # Version 1.0 packs sub-byte values, which tvm-ffi takes in no other form.
        return self.__dlpack__(max_version=(1, 0))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_pair(self.ctx)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values, since an address would mean nothing to a copy."""
        arrays = {role: np.array(part) for role, part in self.parts.items()}
        return _rebuilt, (self.stype.value, self.shape, arrays, str(self.ctx))

    def _parts(self) -> Parts:
        return {role: handle._strided() for role, handle in self._handles.items()}

    def _dense(self, complaint: str) -> TensorHandle:
        if self.stype != DENSE:
            raise ExchangeError(
                f'a {self.stype} tensor {complaint}; use .parts, or tostype("dense")'
            )
        return self._handles["data"]

    def _writable(self) -> StridedBuffer:
        values = self._dense("cannot be written as a whole")._strided()
        if values.read_only:
            raise UsageError("the tensor is read-only")
        return values

    def __repr__(self) -> str:
        facts = f"{self.dtype} {shape_text(self.shape)} on {self.ctx}, {size_text(self.nbytes)}"
        handle = self._handles["data"]
        if self.stype != DENSE:
            facts += f", {self.stype} with {pluralize(self.nnz, 'stored value')}"
        if not handle.is_allocated():
            return f"<MXTensor {facts}, no memory>"
        if self.stype != DENSE or not self.ctx.is_host or self.dtype.kind == "opaque":
            return f"<MXTensor {facts}>"
        return f"<MXTensor {facts}>\n{np.array2string(self.data(), threshold=60, precision=4)}"


def from_dlpack(
    source: Any, *, device: Device | str | None = None, copy: bool | None = None
) -> MXTensor:
    """Return an MXTensor over the memory of a DLPack object or capsule.

    Args:
        device: Where the result is. By default, where the source is.
        copy: True always copies, and False raises `BufferError` rather than copy. None copies only
            for another device, for packed sub-byte values, and what DLPack cannot describe.
    """
    if device is None and not copy and capsules.IS_NATIVE:
        tensor = capsules.exchange.take(quick_capsule(source))
        if tensor is not None:
            return tensor
    values = import_tensor(source, may_copy=copy is not False)
    target = values.device if device is None else Device.parse(device)
    if copy is False and target != values.device:
        raise ExchangeError(f"cannot move the tensor from {values.device} to {target} with no copy")
    if copy or target != values.device:
        values = values.copied_to(target)
    return MXTensor(TensorHandle._holding(values))


def empty(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", device: Device | str = "cpu"
) -> MXTensor:
    """Return a new tensor of `dtype` on `device`, with whatever values the memory held."""
    handle = TensorHandle(shape, dtype, device)
    handle.allocate()
    return MXTensor(handle)


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike = "float32", device: Device | str = "cpu"
) -> MXTensor:
    """Return a new tensor of zeros, of `dtype` on `device`."""
    if DType.parse(dtype) == "float8_e8m0fnu":
        raise UsageError("float8_e8m0fnu has no zero")
    tensor = empty(shape, dtype, device)
    buffer = tensor.handle._strided().buffer
    buffer.backend.clear(buffer)
    return tensor


def full(
    shape: int | Sequence[int],
    value: complex,
    dtype: DTypeLike = "float32",
    device: Device | str = "cpu",
) -> MXTensor:
    """Return a new tensor of `dtype` on `device`, in which every value is `value`."""
    tensor = empty(shape, dtype, device)
    tensor.fill(value)
    return tensor


def _handle_of(values: Any) -> TensorHandle:
    if isinstance(values, MXTensor | TensorHandle):
        return values.handle if isinstance(values, MXTensor) else values
    if not can_import(values):
        try:
            values = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise UsageError(f"not a tensor: {error}") from error
    return TensorHandle._holding(import_tensor(values))


def _reinterpreted(
    memory: Any, dtype: DType, shape: Shape, ctx: Device | str | None
) -> StridedBuffer:
    nbytes = math.prod(shape) * dtype.itemsize
    if isinstance(memory, int | np.integer):
        if nbytes and memory <= 0:
            raise UsageError(f"{memory} is not the address of {pluralize(nbytes, 'byte')}")
        buffer = backend_for(ctx or CPU).adopt(int(memory), 0, nbytes, None)
        return StridedBuffer.compact(buffer, dtype, shape)
    values = _handle_of(memory)._strided()
    if not values.is_compact or values.buffer.nbytes < nbytes:
        raise UsageError(f"{shape_text(shape)} of {dtype} needs {nbytes:,} bytes with no gaps")
    compact = StridedBuffer.compact(values.buffer.part(0, nbytes), dtype, shape)
    return compact._replace(read_only=values.read_only)


def _rebuilt(stype: str, shape: Shape, arrays: dict[str, NDArray], device: str) -> MXTensor:
    handles = {role: _handle_of(array) for role, array in arrays.items()}
    return MXTensor._of_handles(StorageType(stype), shape, handles).to(device)


def _reduce_for_process(tensor: MXTensor) -> tuple[Any, ...]:
    """Pickle for `multiprocessing`: shared memory goes by handle, and any other by value."""
    if tensor.ctx != "cpu_shared":
        return tensor.__reduce__()
    parts = {}
    for role, part in tensor._parts().items():
        buffer = part.buffer
        if not isinstance(pages := buffer.root.owner, SharedPages):
            detail = "it has no descriptor (see `ulimit -n`), so the other process gets a copy"
            warnings.warn(f"a cpu_shared tensor cannot be shared: {detail}", stacklevel=1)
            return tensor.__reduce__()
        parts[role] = (pages, buffer.address - pages.address, buffer.nbytes, *part[1:])
    return _attached, (tensor.stype, tensor.shape, parts)


def _attached(stype: StorageType, shape: Shape, sent: dict[str, Any]) -> MXTensor:
    backend = backend_for("cpu_shared")
    parts = {
        role: StridedBuffer(backend.over(pages).part(offset, nbytes), *layout)
        for role, (pages, offset, nbytes, *layout) in sent.items()
    }
    return MXTensor._of_parts(stype, shape, parts, backend.device)


def _empty_like(address: int) -> MXTensor:
    """Allocate for a kernel library, which describes what it wants by a DLTensor."""
    like = DLTensor.from_address(address)
    dtype = dlpack.dtype_of(like.dtype.code, like.dtype.bits)
    if dtype.bits < 8 or like.dtype.lanes != 1:
        raise ExchangeError(f"cannot allocate packed {dtype}, or lanes")
    device = dlpack.device_of(like.device.device_type, like.device.device_id)
    return empty(like.shape[: like.ndim] if like.ndim else (), dtype, device)


ForkingPickler.register(MXTensor, _reduce_for_process)
if capsules.IS_NATIVE:
    _widths = bytes(
        sum({d.bits for d in DTYPES.values() if d.code == code and d.bits >= 8})
        for code in range(256)
    )
    MXTensor.__dlpack_c_exchange_api__ = capsules.exchange.configure(
        MXTensor, from_dlpack, _empty_like, _widths
    )
