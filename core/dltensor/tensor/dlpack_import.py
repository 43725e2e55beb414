"""Imports another library's memory: the consumer's half of DLPack."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dltensor.kernels.bits import unpack
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import StridedBuffer, is_compact, item_span
from dltensor.model import dlpack, limits
from dltensor.model.box import c_strides
from dltensor.model.device import CPU
from dltensor.model.dlpack import DLManagedTensor, DLManagedTensorVersioned, DLTensor
from dltensor.model.dtype import BOOL, UINT8, DType
from dltensor.model.errors import DltError, ExchangeError, UsageError
from dltensor.model.info import Shape
from dltensor.tensor import capsules

if TYPE_CHECKING:
    from dltensor.tensor import _exchange

# The standard names only the first. Older producers, and torch for a meta tensor, use the others.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)
# Their arrays must never change, but they export the legacy struct, which cannot say so.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "pyarrow", "tensorflow")


class _Owner:
    """The owner of imported memory. It calls the producer's deleter once the last user is gone."""

    _deleter: Callable[[int], None] | None = None

    def take_over(self, capsule: object, name: bytes, address: int, deleter: Any) -> None:
        capsules.mark_used(capsule, name)
        self._address, self._deleter = address, capsules.holding_the_gil(deleter)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the producer may be half torn down, and the system frees the memory anyway.
        if self._deleter and not is_finalizing():
            self._deleter(self._address)


def can_import(source: object) -> bool:
    is_producer = hasattr(source, "__dlpack__") or hasattr(source, "to_dlpack_for_write")
    return is_producer or capsules.is_capsule(source)


def import_tensor(source: Any, may_copy: bool = True) -> StridedBuffer:
    """Return a view of the memory of a capsule, or of any object that can give one."""
    if isinstance(source, np.ndarray):  # directly, since numpy will not export ml_dtypes' types
        if isinstance(source, np.ma.MaskedArray):
            raise UsageError("a masked array would lose its mask; pass array.filled(...) instead")
        values = StridedBuffer.of_array(array := np.asarray(source), DType.parse(source.dtype))
        if not may_copy and values.buffer.owner is not array:
            raise ExchangeError("the array's byte order or strides need a copy")
        return values
    if not can_import(source):
        raise UsageError(f"a {type(source).__name__} is not a DLPack tensor or capsule")
    values = _consume(
        source if capsules.is_capsule(source) else _capsule_of(source, may_copy), may_copy
    )
    is_immutable = type(source).__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES
    return values._replace(read_only=True) if is_immutable else values


def quick_capsule(source: Any) -> Any:
    """Return a capsule at the least cost from a producer that is known to need no care, or None."""
    if type(source) is np.ndarray:
        try:
            return source.__dlpack__(max_version=(1, 0))
        except (BufferError, TypeError):  # ml_dtypes, a foreign byte order, or an old numpy
            return None
    table = getattr(type(source), "__dlpack_c_exchange_api__", None)
    if table is None or _is_lazy_view(source):
        return None
    return capsules.exchange.cpu_capsule(table, source)


def _is_lazy_view(source: Any) -> bool:
    return hasattr(source, "is_neg") and bool(source.is_neg() or source.is_conj())


def taken_values(taken: _exchange.Description) -> StridedBuffer:
    """Return the values that the C extension has taken over."""
    address, flags = taken.fields()
    return _values_of(DLTensor.from_address(address), flags, taken)


def _capsule_of(source: Any, may_copy: bool) -> Any:
    if not hasattr(source, "__dlpack__"):  # MXNet 1
        if source.stype != "default":
            raise ExchangeError(f"MXNet would export only the stored values of a {source.stype}")
        return source.to_dlpack_for_write()
    # torch refuses tensors that need gradients or are lazily conjugated, and exports lazily
    # negated ones with the wrong sign. Each of these is free where it has nothing to do.
    if not may_copy and _is_lazy_view(source):
        raise ExchangeError("a lazily negated or conjugated tensor needs a copy")
    for method in ("detach", "resolve_conj", "resolve_neg"):
        source = getattr(source, method)() if hasattr(source, method) else source
    try:
        where = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (1, 0)
        device = dlpack.device_of(*map(int, where))
        with backend_for(CPU if device.is_host else device).importing() as stream:
            options = {} if stream is None else {"stream": stream}
            newer = {"max_version": dlpack.VERSION} | ({} if may_copy else {"copy": False})
            try:
                return source.__dlpack__(**newer, **options)
            except TypeError:  # a producer from before DLPack 1.0
                return source.__dlpack__(**options)
    except DltError:
        raise
    except _REFUSALS as error:
        raise ExchangeError(str(error)) from error


def _consume(capsule: object, may_copy: bool) -> StridedBuffer:
    """Take over a capsule's tensor. A refused capsule stays unused, and so cleans up itself."""
    name = capsules.unused_name(capsule)
    if name is None:
        raise ExchangeError("the capsule has been used already, or is not DLPack's")
    address, owner, is_legacy = capsules.pointer(capsule, name), _Owner(), name == capsules.LEGACY
    managed = (DLManagedTensor if is_legacy else DLManagedTensorVersioned).from_address(address)
    if not is_legacy and (major := managed.version.major) != dlpack.VERSION[0]:
        owner.take_over(capsule, name, address, managed.deleter)
        del owner  # the specification asks for the deleter now, and that nothing else be read
        raise ExchangeError(f"DLPack version {major} is not supported")
    values = _values_of(managed.dl_tensor, None if is_legacy else managed.flags, owner, may_copy)
    owner.take_over(capsule, name, address, managed.deleter)
    return values


def _values_of(
    tensor: DLTensor, flags: int | None, owner: object, may_copy: bool = True
) -> StridedBuffer:
    """Return the values that `tensor` describes. `flags` is None for the legacy struct."""
    backend = backend_for(dlpack.device_of(tensor.device.device_type, tensor.device.device_id))
    code_and_bits, lanes = (tensor.dtype.code, tensor.dtype.bits), tensor.dtype.lanes
    is_old_bool = flags is None and code_and_bits == dlpack.LEGACY_BOOL
    dtype = BOOL if is_old_bool else dlpack.dtype_of(*code_and_bits)
    shape, strides = _layout_of(tensor)
    if 0 in shape:
        return StridedBuffer.empty(backend.device, dtype, _with_lanes(shape, lanes, dtype))
    if not tensor.data:
        raise ExchangeError("the tensor has values but a NULL data pointer")

    def adopted(dtype: DType, shape: Shape, strides: Shape) -> StridedBuffer:
        before, span = (items * dtype.itemsize for items in item_span(shape, strides))
        buffer = backend.adopt(tensor.data, tensor.byte_offset - before, span, owner)
        return StridedBuffer(buffer, dtype, shape, strides, bool((flags or 0) & dlpack.READ_ONLY))

    if dtype.bits >= 8 or (flags or 0) & dlpack.IS_SUBBYTE_TYPE_PADDED:
        if lanes == 1:
            return adopted(dtype, shape, strides)
        return adopted(dtype, (*shape, lanes), (*(stride * lanes for stride in strides), 1))
    if not may_copy:
        raise ExchangeError(f"packed {dtype} needs a copy, since we hold one value to a byte")
    if dtype.bits * lanes == 8:  # whole bytes, as in torch's float4_e2m1fn_x2: any strides will do
        packed = adopted(UINT8, shape, strides)
    elif is_compact(shape, strides):
        packed = adopted(UINT8, (dtype.nbytes(math.prod(shape) * lanes),), (1,))
    else:
        raise ExchangeError(f"packed {dtype} must be in C order with no gaps")
    shape = _with_lanes(shape, lanes, dtype)
    values = unpack(packed.on_host().reshape(-1), dtype.bits)[: math.prod(shape)].reshape(shape)
    return StridedBuffer.of_array(values, dtype).copied_to(backend.device)


def _layout_of(tensor: DLTensor) -> tuple[Shape, Shape]:
    rank = tensor.ndim
    if not 0 <= rank <= limits.RANK.most or (rank and not tensor.shape) or not tensor.dtype.lanes:
        raise ExchangeError(f"malformed DLTensor: ndim {rank}, lanes {tensor.dtype.lanes}")
    shape = tuple(tensor.shape[:rank]) if rank else ()
    if any(dim < 0 for dim in shape):
        raise ExchangeError(f"malformed DLTensor: its shape is {shape}")
    return shape, tuple(tensor.strides[:rank]) if rank and tensor.strides else c_strides(shape)


def _with_lanes(shape: Shape, lanes: int, dtype: DType) -> Shape:
    """Return `shape` with an axis of lanes. Packed types lengthen the last, as in safetensors."""
    if lanes == 1:
        return shape
    return (*shape[:-1], shape[-1] * lanes) if shape and dtype.bits < 8 else (*shape, lanes)
