"""DLPack's C structs, field for field as in `dlpack.h`."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from dltensor.model.device import Device
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import ExchangeError
from dltensor.model.info import Shape

# 1.1 brought the padded flag and the small float types; 1.2, strides that are never NULL; 1.3, the
# C exchange API; and 1.4, bcomplex. tensor/_exchange.c has the same number.
VERSION = (1, 4)
READ_ONLY, IS_COPIED, IS_SUBBYTE_TYPE_PADDED = 1, 2, 4
# The code and bits of MXNet's bool: "one unsigned bit", though each takes a byte.
LEGACY_BOOL = (1, 1)

# Pinned and shared memory go out as plain CPU memory, which is all that a consumer needs to know
# and the only kind that torch accepts.
_CPU = 1
_TYPE_OF_KIND = {"cuda": 2, "opencl": 4}
_KIND_OF_TYPE = {_CPU: "cpu", 2: "cuda", 3: "cpu_pinned", 4: "opencl", 11: "cpu_pinned", 13: "cuda"}
_DEVICE_NAMES = (
    "- CPU CUDA CUDAHost OpenCL - - Vulkan Metal VPI ROCM ROCMHost ExtDev CUDAManaged OneAPI "
    "WebGPU Hexagon MAIA Trn TPU TPUHost Ascend"
)
# The header's names for its device types, without their prefix kDL.
DEVICE_NAMES = {code: name for code, name in enumerate(_DEVICE_NAMES.split()) if name != "-"}
_DTYPE_OF = {(dtype.code, dtype.bits): dtype for dtype in DTYPES.values()}

Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class DLDevice(ctypes.Structure):
    _fields_ = (("device_type", c_int32), ("device_id", c_int32))


class DLDataType(ctypes.Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class DLTensor(ctypes.Structure):
    """Describes memory, and owns none. Strides count elements."""

    _fields_ = (
        ("data", c_void_p),
        ("device", DLDevice),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def __repr__(self) -> str:
        return f"DLTensor({', '.join(f'{key}={value}' for key, value in to_json(self).items())})"


class DLManagedTensor(ctypes.Structure):
    """A DLTensor whose consumer calls `deleter` once when done. The legacy form."""

    _fields_ = (("dl_tensor", DLTensor), ("manager_ctx", c_void_p), ("deleter", Deleter))


class DLPackVersion(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32))


class DLManagedTensorVersioned(ctypes.Structure):
    """A managed DLTensor with a version and flags. The form since DLPack 1.0."""

    _fields_ = (
        ("version", DLPackVersion),
        ("manager_ctx", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("dl_tensor", DLTensor),
    )


def device_pair(device: Device) -> tuple[int, int]:
    return _TYPE_OF_KIND.get(device.kind, _CPU), device.index


def device_of(device_type: int, device_id: int) -> Device:
    if device_type not in _KIND_OF_TYPE:
        name = DEVICE_NAMES.get(device_type, f"type {device_type}")
        raise ExchangeError(f"DLPack device {name} is not supported; move the tensor to the CPU")
    kind = _KIND_OF_TYPE[device_type]
    if kind in _TYPE_OF_KIND and device_id < 0:
        raise ExchangeError(f"DLPack device {kind}:{device_id} has a negative number")
    return Device(kind, device_id if kind in _TYPE_OF_KIND else 0)


def dtype_of(code: int, bits: int) -> DType:
    if (code, bits) not in _DTYPE_OF:
        raise ExchangeError(f"the DLPack dtype with code {code} and {bits} bits is unknown")
    return _DTYPE_OF[code, bits]


def describe(
    address: int | None,
    byte_offset: int,
    device: Device,
    dtype: DType,
    shape: Shape,
    strides: Shape,
) -> DLTensor:
    """Return a DLTensor that keeps its own shape and strides arrays alive."""
    if dtype.code is None:
        raise ExchangeError(f"DLPack has no type for {dtype}")
    dims = c_int64 * len(shape)
    return DLTensor(
        address,
        DLDevice(*device_pair(device)),
        len(shape),
        DLDataType(dtype.code, dtype.bits, 1),
        dims(*shape),
        dims(*strides),
        byte_offset,
    )


def to_json(tensor: DLTensor) -> dict[str, Any]:
    device, dtype = tensor.device, tensor.dtype
    return {
        "data": tensor.data,
        "device": {"device_type": device.device_type, "device_id": device.device_id},
        "ndim": tensor.ndim,
        "dtype": {"code": dtype.code, "bits": dtype.bits, "lanes": dtype.lanes},
        "shape": tensor.shape[: tensor.ndim] if tensor.shape else [],
        "strides": tensor.strides[: tensor.ndim] if tensor.strides else None,
        "byte_offset": tensor.byte_offset,
    }


def parts_to_json(parts: Mapping[str, DLTensor]) -> dict[str, Any]:
    """Return the keys that `--dlpack` adds to a tensor. A sparse one has a struct for each part."""
    if len(parts) == 1:
        return {"dlpack": to_json(parts["data"])}
    return {"dlpack": None, "dlpack_parts": {role: to_json(part) for role, part in parts.items()}}
