"""MXTensor, after MXNet's extension type: a dense or sparse tensor on a device.

Changes of dtype and of storage type are computed on the host.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dltensor.kernels import sparse
from dltensor.kernels.cast import Caster, Overflow, parse_overflow
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import StridedBuffer, copy_values
from dltensor.model import dlpack
from dltensor.model.box import slabs, view_of
from dltensor.model.device import CPU, Device
from dltensor.model.dlpack import DLTensor
from dltensor.model.dtype import INT64, DType
from dltensor.model.errors import DamagedError, DeviceError, ExchangeError, UsageError
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE, StorageType
from dltensor.model.units import pluralize, size_text
from dltensor.tensor.dlpack_export import to_capsule
from dltensor.tensor.dlpack_import import can_import, import_tensor
from dltensor.tensor.handle import TensorHandle, as_shape

Parts: TypeAlias = dict[str, StridedBuffer]

_STEP = 1 << 18  # values at a time, so that temporaries stay in cache


def _cast(values: StridedBuffer, dtype: DType, overflow: Overflow) -> StridedBuffer:
    """Return `values` as `dtype`, in new memory on the host."""
    caster = Caster(values.dtype, dtype, overflow)
    result = StridedBuffer.empty(CPU, dtype, values.shape)
    source, target = values.on_host(), result.on_host()
    for box in slabs(values.shape, _STEP * 16):
        caster(view_of(source, box), view_of(target, box))
    return result


def _with_stype(parts: Parts, shape: Shape, stype: StorageType, wanted: StorageType) -> Parts:
    """Return new host parts of storage type `wanted`. Sparse ones are sorted, with no repeats."""
    dtype = parts["data"].dtype
    sparse.check_layout(wanted, shape, dtype)
    if stype == DENSE:
        points = _nonzero(parts["data"].on_host(), dtype)
    else:
        arrays = {role: part.on_host() for role, part in parts.items()}
        sparse.check_parts(stype, shape, arrays)  # they are in memory that anyone may write to
        points = sparse.points_of_parts(stype, shape, dtype, arrays)
    if wanted == DENSE:
        dense = StridedBuffer.empty(CPU, dtype, shape)
        dense.buffer.backend.clear(dense.buffer)
        dense.on_host().reshape(-1)[points.positions] = points.values
        return {"data": dense}
    arrays = sparse.parts_of_points(wanted, shape, points)
    return {
        role: StridedBuffer.of_array(array, dtype if role == "data" else INT64).copied_to(CPU)
        for role, array in arrays.items()
    }


def _nonzero(values: NDArray, dtype: DType) -> sparse.Points:
    collector = sparse.Collector(dtype)
    for box in slabs(values.shape, _STEP):
        collector.take(view_of(values, box))
    return collector.points()


class MXTensor:
    """A tensor in memory. A sparse one is made of dense `parts`.

    `values` is a TensorHandle, a numpy array, a DLPack object or capsule, a SciPy sparse matrix,
    or nested lists; memory is shared wherever it can be. With no `values` the tensor is empty
    until `set_tensor`. `ver_id` rises whenever the library writes to the tensor.
    """

    def __init__(self, values: Any = None) -> None:
        self.ver_id: int = 0
        if hasattr(values, "tocoo"):
            values = _of_scipy(values)
        if isinstance(values, MXTensor):
            self._set(values.stype, values.shape, values._handles)
        else:
            handle = _handle_of(np.empty(0, np.float32) if values is None else values)
            self._set(DENSE, handle.shape, {"data": handle})

    def _set(self, stype: StorageType, shape: Shape, handles: dict[str, TensorHandle]) -> MXTensor:
        self._stype, self._shape, self._handles = stype, shape, handles
        return self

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
        return {role: MXTensor(handle) for role, handle in self._handles.items()}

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
        self.ver_id = self.ver_id + 1 if ver_id is None else ver_id
        self.set_dltensor()

    def is_same(self, other: MXTensor) -> bool:
        """Return whether both are one version of the same memory. Values are never compared."""
        ours, theirs = (
            (t.ver_id, t.stype, t.shape, [part.identity for part in t._parts().values()])
            for t in (self, other)
        )
        return ours == theirs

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
        parts = _with_stype(self._parts(), self.shape, self.stype, stype)
        return MXTensor._of_parts(stype, self.shape, parts, self.ctx)

    def astype(self, dtype: Any, *, overflow: str = "error") -> MXTensor:
        """Return a copy in that dtype, cast by the rules of `dlt convert`."""
        dtype, parts = DType.parse(dtype), self._parts()
        if self.stype != DENSE:
            sparse.check_layout(self.stype, self.shape, dtype)
            parts = _with_stype(parts, self.shape, self.stype, self.stype)  # adds up repeats
        parts["data"] = _cast(parts["data"], dtype, parse_overflow(overflow))
        return MXTensor._of_parts(self.stype, self.shape, parts, self.ctx)

    def copy_from(self, source: Any) -> None:
        """Overwrite a dense tensor with values of its shape, from any device, casting if needed."""
        target, source = self._writable(), MXTensor(source)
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
        one = MXTensor(np.array(value).reshape(())).astype(self.dtype).handle._strided()
        if self.size:
            everywhere = one._replace(shape=self.shape, strides=(0,) * len(self.shape))
            copy_values(self._writable(), everywhere)
        self.ver_id += 1

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        values = self._dense("cannot be exported")._strided()
        return to_capsule(values, stream, max_version, dl_device, copy)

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
            facts += f", {self.stype} with {pluralize(math.prod(handle.shape), 'stored value')}"
        if not handle.is_allocated():
            return f"<MXTensor {facts}, no memory>"
        if self.stype != DENSE or not self.ctx.is_host or self.dtype.kind == "opaque":
            return f"<MXTensor {facts}>"
        return f"<MXTensor {facts}>\n{np.array2string(self.data(), threshold=60, precision=4)}"


def from_dlpack(source: Any) -> MXTensor:
    """Return an MXTensor over the memory of a DLPack object or capsule.

    Only packed sub-byte values, and what DLPack cannot describe, are copied.
    """
    return MXTensor(TensorHandle._holding(import_tensor(source)))


def _handle_of(values: Any) -> TensorHandle:
    if isinstance(values, MXTensor | TensorHandle):
        return values.handle if isinstance(values, MXTensor) else values
    if not can_import(values):
        try:
            values = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise UsageError(f"not a tensor: {error}") from error
    return TensorHandle._holding(import_tensor(values))


def _of_scipy(matrix: Any) -> MXTensor:
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        parts = {"indices": matrix.indices, "indptr": matrix.indptr}
        return MXTensor.from_parts(matrix.format, matrix.shape, data=matrix.data, **parts)
    coo = matrix.tocoo()
    indices = np.stack(getattr(coo, "coords", None) or (coo.row, coo.col))
    return MXTensor.from_parts("coo", coo.shape, data=coo.data, indices=indices)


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
