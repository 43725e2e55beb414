"""Exports our memory to another library: the producer's half of DLPack.

The C extension makes the capsules. Without it we borrow numpy's, since a deleter written in Python
would crash a consumer that calls it during or after shutdown: the capsule is made from an empty
array that refers to our memory, and our description is written over its own.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from dltensor.kernels.bits import pack
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import StridedBuffer
from dltensor.model import dlpack
from dltensor.model.device import Device
from dltensor.model.dlpack import DLManagedTensor, DLManagedTensorVersioned, DLTensor
from dltensor.model.dtype import UINT8
from dltensor.model.errors import DeviceError, ExchangeError
from dltensor.tensor import capsules

if TYPE_CHECKING:
    from dltensor.tensor import _exchange

_PADDING_SINCE = (1, 1)
_NUMPY = np.lib.NumpyVersion(np.__version__)
# Older ones make only legacy capsules.
_NEWEST = dlpack.VERSION if capsules.IS_NATIVE or _NUMPY >= "2.1.0" else (0, 0)
_DELETER_IS_UNSAFE = _NUMPY < "1.24.0"  # MXNet 1.9 needs such a numpy


class _Anchor(np.ndarray[Any, Any]):
    held: DLTensor


def descriptor(values: StridedBuffer) -> DLTensor:
    """Return a DLTensor that keeps alive all that it points at."""
    data, byte_offset, held = values.locate()
    address = data if values.buffer.nbytes else None
    tensor = dlpack.describe(
        address, byte_offset, values.device, values.dtype, values.shape, values.strides
    )
    tensor.held = held
    return tensor


def to_capsule(
    values: StridedBuffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """Return a capsule for `values`. The other arguments are those of `__dlpack__`."""
    version = min(tuple(max_version or (0, 0)), _NEWEST)
    device = _device_asked(values.device, dl_device)
    if version < (1, 0) and (values.dtype.code, values.dtype.bits) == dlpack.LEGACY_BOOL:
        raise ExchangeError(f"in the legacy struct {values.dtype} would be read as bool; cast it")
    must_pack = values.dtype.bits < 8 and version < _PADDING_SINCE
    reason = _reason_to_copy(values, device, version, must_pack)
    if reason and copy is False:
        raise ExchangeError(f"cannot export without a copy: {reason}")
    copied = bool(reason or copy)
    lanes = _lanes(values) if must_pack else 1
    if must_pack:
        values = _packed(values, device, lanes)
    elif copied:
        values = values.copied_to(device)
    values.buffer.backend.prepare_export(values.buffer, stream)

    tensor = descriptor(values)
    tensor.dtype.lanes = lanes
    flags = (
        dlpack.READ_ONLY * values.read_only
        | dlpack.IS_COPIED * copied
        | dlpack.IS_SUBBYTE_TYPE_PADDED * (values.dtype.bits < 8 and not must_pack)
    )
    if not capsules.IS_NATIVE:
        return _numpy_capsule(tensor, flags, version)
    return capsules.exchange.describe(ctypes.addressof(tensor), flags, tensor).capsule(version)


def lasting_description(values: StridedBuffer) -> _exchange.Description | None:
    """Return what makes capsules with no further checks, if all consumers can have the same."""
    is_plain = values.dtype.bits >= 8 and min(values.strides, default=0) >= 0
    # Memory that a GPU can reach must be told of each export.
    if not (capsules.IS_NATIVE and is_plain and values.buffer.backend.is_pageable):
        return None
    tensor, flags = descriptor(values), dlpack.READ_ONLY * values.read_only
    return capsules.exchange.describe(ctypes.addressof(tensor), flags, tensor)


def _numpy_capsule(tensor: DLTensor, flags: int, version: tuple[int, ...]) -> Any:
    anchor = np.empty(0, np.uint8).view(_Anchor)
    anchor.held = tensor
    if version < (1, 0):
        capsule = anchor.__dlpack__()
        address = capsules.pointer(capsule, capsules.LEGACY)
        DLManagedTensor.from_address(address).dl_tensor = anchor.held
        if _DELETER_IS_UNSAFE:
            capsules.guard_deleter(address)
        return capsule
    capsule = anchor.__dlpack__(max_version=(1, 0))
    managed = DLManagedTensorVersioned.from_address(capsules.pointer(capsule, capsules.VERSIONED))
    managed.version, managed.flags, managed.dl_tensor = dlpack.VERSION, flags, tensor
    return capsule


def _device_asked(own: Device, dl_device: tuple[int, int] | None) -> Device:
    if dl_device is None or (pair := tuple(map(int, dl_device))) == dlpack.device_pair(own):
        return own
    device = dlpack.device_of(*pair)
    try:
        if dlpack.device_pair(backend_for(device).device) == pair:
            return device
    except DeviceError as error:
        raise ExchangeError(str(error)) from error
    raise ExchangeError(f"cannot export to the DLPack device {tuple(dl_device)}")


def _reason_to_copy(
    values: StridedBuffer, device: Device, version: tuple[int, ...], must_pack: bool
) -> str | None:
    """Return why the memory cannot be exported as it is, or None if it can."""
    if device != values.device:
        return f"the tensor is on {values.device}, not {device}"
    if any(stride < 0 for stride in values.strides):
        return "negative strides would abort torch"
    if values.read_only and version < (1, 0):
        return "the legacy struct cannot say that the tensor is read-only"
    if must_pack:
        return f"before DLPack 1.1, {values.dtype} has to be packed"
    return None


def _lanes(values: StridedBuffer) -> int:
    """Return the packed values to an element. torch takes float4 only in pairs."""
    is_even = bool(values.shape) and values.shape[-1] % 2 == 0
    return 2 if is_even and values.dtype.name == "float4_e2m1fn" else 1


def _packed(values: StridedBuffer, device: Device, lanes: int) -> StridedBuffer:
    """Return a packed copy, whose last axis counts elements of `lanes` values."""
    shape = (*values.shape[:-1], *(dim // lanes for dim in values.shape[-1:]))
    packed = StridedBuffer.of_array(pack(values.on_host().reshape(-1), values.dtype.bits), UINT8)
    return StridedBuffer.compact(packed.copied_to(device).buffer, values.dtype, shape)
