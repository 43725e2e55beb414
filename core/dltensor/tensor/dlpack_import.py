"""Borrows another library's memory: the consumer's half of DLPack."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dltensor.kernels.bits import unpack
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import StridedBuffer, is_compact, reach
from dltensor.model import dlpack, limits
from dltensor.model.box import c_strides
from dltensor.model.device import CPU, Device
from dltensor.model.dlpack import DLManagedTensor, DLManagedTensorVersioned, DLTensor
from dltensor.model.dtype import BOOL, UINT8, DType
from dltensor.model.errors import DltError, ExchangeError, UsageError
from dltensor.model.info import Shape
from dltensor.tensor import capsules

# The standard names only the first. Older producers, and torch for a meta tensor, use the others.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


class _Loan:
    """Calls the producer's deleter when the last user of the memory has gone."""

    def __init__(self) -> None:
        self._deleter: Callable[[int], None] | None = None

    def take_over(self, capsule: object, name: bytes, address: int, deleter: Any) -> None:
        capsules.mark_used(capsule, name)
        self._address, self._deleter = address, capsules.holding_the_gil(deleter)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the producer may be half torn down, and the system frees the memory anyway.
        if self._deleter and not is_finalizing():
            self._deleter(self._address)


def can_borrow(source: object) -> bool:
    speaks = hasattr(source, "__dlpack__") or hasattr(source, "to_dlpack_for_write")
    return speaks or capsules.is_capsule(source)


def borrow(source: Any) -> StridedBuffer:
    """The memory of a capsule, or of any object that can give one."""
    if isinstance(source, np.ndarray):  # directly, since numpy will not export ml_dtypes' types
        if isinstance(source, np.ma.MaskedArray):
            raise UsageError("a masked array would lose its mask; pass array.filled(...) instead")
        return StridedBuffer.of_array(np.asarray(source), DType.parse(source.dtype))
    if not can_borrow(source):
        raise UsageError(f"a {type(source).__name__} is not a DLPack tensor or capsule")
    return _consume(source if capsules.is_capsule(source) else _capsule_of(source))


def _capsule_of(source: Any) -> Any:
    if not hasattr(source, "__dlpack__"):  # MXNet 1
        if source.stype != "default":
            raise ExchangeError(f"MXNet would export only the stored values of a {source.stype}")
        return source.to_dlpack_for_write()
    # torch refuses tensors that need gradients or are lazily conjugated, and exports lazily
    # negated ones with the wrong sign. Each of these is free where it has nothing to do.
    for settle in ("detach", "resolve_conj", "resolve_neg"):
        source = getattr(source, settle)() if hasattr(source, settle) else source
    try:
        where = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (1, 0)
        device = dlpack.device_of(*map(int, where))
        with backend_for(CPU if device.is_host else device).borrowing() as stream:
            options = {} if stream is None else {"stream": stream}
            try:
                return source.__dlpack__(max_version=dlpack.VERSION, **options)
            except TypeError:  # a producer from before DLPack 1.0
                return source.__dlpack__(**options)
    except DltError:
        raise
    except _REFUSALS as error:
        raise ExchangeError(str(error)) from error


def _consume(capsule: object) -> StridedBuffer:
    """A capsule that is refused stays unused, so that its own destructor cleans up."""
    name = capsules.unused_name(capsule)
    if name is None:
        raise ExchangeError("the capsule has been used already, or is not DLPack's")
    address, loan, is_legacy = capsules.pointer(capsule, name), _Loan(), name == capsules.LEGACY
    managed = (DLManagedTensor if is_legacy else DLManagedTensorVersioned).from_address(address)
    if not is_legacy and (major := managed.version.major) != dlpack.VERSION[0]:
        loan.take_over(capsule, name, address, managed.deleter)
        del loan  # the specification asks for the deleter now, and that nothing else be read
        raise ExchangeError(f"DLPack version {major} is not supported")
    values = _values_of(managed.dl_tensor, None if is_legacy else managed.flags, loan)
    loan.take_over(capsule, name, address, managed.deleter)
    return values


def _values_of(tensor: DLTensor, flags: int | None, loan: _Loan) -> StridedBuffer:
    """`flags` is None for the legacy struct."""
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
        before, span = (items * dtype.itemsize for items in reach(shape, strides))
        buffer = backend.adopt(tensor.data, tensor.byte_offset - before, span, loan)
        return StridedBuffer(buffer, dtype, shape, strides, bool((flags or 0) & dlpack.READ_ONLY))

    if dtype.bits >= 8 or (flags or 0) & dlpack.IS_SUBBYTE_TYPE_PADDED:
        if lanes == 1:
            return adopted(dtype, shape, strides)
        return adopted(dtype, (*shape, lanes), (*(stride * lanes for stride in strides), 1))
    if dtype.bits * lanes == 8:  # whole bytes, as in torch's float4_e2m1fn_x2: any strides will do
        packed = adopted(UINT8, shape, strides)
    elif is_compact(shape, strides):
        packed = adopted(UINT8, (dtype.nbytes(math.prod(shape) * lanes),), (1,))
    else:
        raise ExchangeError(f"packed {dtype} must be in C order with no gaps")
    return _unpacked(packed, dtype, _with_lanes(shape, lanes, dtype), backend.device)


def _layout_of(tensor: DLTensor) -> tuple[Shape, Shape]:
    rank = tensor.ndim
    if not 0 <= rank <= limits.RANK.most or (rank and not tensor.shape) or not tensor.dtype.lanes:
        raise ExchangeError(f"malformed DLTensor: ndim {rank}, lanes {tensor.dtype.lanes}")
    shape = tuple(tensor.shape[:rank]) if rank else ()
    if any(dim < 0 for dim in shape):
        raise ExchangeError(f"malformed DLTensor: its shape is {shape}")
    return shape, tuple(tensor.strides[:rank]) if rank and tensor.strides else c_strides(shape)


def _with_lanes(shape: Shape, lanes: int, dtype: DType) -> Shape:
    """Vectors add an axis, except that packed values lengthen the last, as safetensors has it."""
    if lanes == 1:
        return shape
    return (*shape[:-1], shape[-1] * lanes) if shape and dtype.bits < 8 else (*shape, lanes)


def _unpacked(packed: StridedBuffer, dtype: DType, shape: Shape, device: Device) -> StridedBuffer:
    values = unpack(packed.on_host().reshape(-1), dtype.bits)[: math.prod(shape)].reshape(shape)
    return StridedBuffer.of_array(values, dtype).copied_to(device)
