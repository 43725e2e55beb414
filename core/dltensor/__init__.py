"""Open, convert, load and save tensors in any format and on any device, with no ML framework.

What `__all__` lists is public; every other name may change. Each is imported on first use, so
that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dltensor.model.version import VERSION

__version__ = VERSION

__all__ = [
    "CastOverflowError",
    "Change",
    "CheckReport",
    "CollisionError",
    "ConvertReport",
    "DLManagedTensor",
    "DLManagedTensorVersioned",
    "DLTensor",
    "DType",
    "DamagedError",
    "Device",
    "DeviceError",
    "DiffReport",
    "Difference",
    "DltError",
    "ExchangeError",
    "ExistsError",
    "Inspection",
    "IoError",
    "LazyTensor",
    "LimitError",
    "Lookalike",
    "MXTensor",
    "MemoryGroup",
    "MemoryPool",
    "MissingPackageError",
    "NotFoundError",
    "Other",
    "OtherDifference",
    "PassResource",
    "ReadKeywords",
    "ResourceManager",
    "ResourceRequest",
    "StorageType",
    "TensorFile",
    "TensorHandle",
    "TensorInfo",
    "TruncatedError",
    "UnknownFormatError",
    "UnsupportedError",
    "UsageError",
    "check",
    "concatenate",
    "convert",
    "devices",
    "diff",
    "empty",
    "free",
    "from_dlpack",
    "full",
    "inspect",
    "load",
    "map_blocks",
    "open",
    "save",
    "stack",
    "zeros",
]

if TYPE_CHECKING:
    from dltensor.analysis.compare import Lookalike
    from dltensor.analysis.compare_labels import OtherDifference
    from dltensor.files.shm import free
    from dltensor.formats.base import ReadKeywords
    from dltensor.memory.devices import devices
    from dltensor.memory.group import MemoryGroup
    from dltensor.memory.pools import MemoryPool
    from dltensor.memory.resources import ResourceManager, ResourceRequest
    from dltensor.model.device import Device
    from dltensor.model.dlpack import DLManagedTensor, DLManagedTensorVersioned, DLTensor
    from dltensor.model.dtype import DType
    from dltensor.model.errors import (
        CastOverflowError,
        CollisionError,
        DamagedError,
        DeviceError,
        DltError,
        ExchangeError,
        ExistsError,
        IoError,
        LimitError,
        MissingPackageError,
        NotFoundError,
        TruncatedError,
        UnknownFormatError,
        UnsupportedError,
        UsageError,
    )
    from dltensor.model.info import Change, Other, TensorInfo
    from dltensor.model.storage import StorageType
    from dltensor.ops.check import CheckReport, check
    from dltensor.ops.convert.api import convert
    from dltensor.ops.convert.run import ConvertReport
    from dltensor.ops.diff import Difference, DiffReport, diff
    from dltensor.ops.inspect import Inspection, inspect
    from dltensor.ops.lazy import LazyTensor, concatenate, map_blocks, stack
    from dltensor.ops.load import load
    from dltensor.ops.open import TensorFile, open
    from dltensor.ops.save import save
    from dltensor.tensor.handle import TensorHandle
    from dltensor.tensor.mxtensor import MXTensor, empty, from_dlpack, full, zeros
    from dltensor.tensor.pass_resource import PassResource
else:
    # The errors are not listed: whatever is left is looked for among them.
    _NAMES_IN = {
        "memory.group": ("MemoryGroup",),
        "memory.pools": ("MemoryPool",),
        "memory.resources": ("ResourceManager", "ResourceRequest"),
        "model.device": ("Device",),
        "model.dlpack": ("DLManagedTensor", "DLManagedTensorVersioned", "DLTensor"),
        "model.dtype": ("DType",),
        "model.info": ("Change", "Other", "TensorInfo"),
        "model.storage": ("StorageType",),
        "ops.convert.api": ("convert",),
        "ops.convert.run": ("ConvertReport",),
        "ops.diff": ("DiffReport", "Difference", "diff"),
        "ops.load": ("load",),
        "analysis.compare": ("Lookalike",),
        "analysis.compare_labels": ("OtherDifference",),
        "formats.base": ("ReadKeywords",),
        "ops.check": ("CheckReport", "check"),
        "ops.inspect": ("Inspection", "inspect"),
        "ops.lazy": ("LazyTensor", "concatenate", "map_blocks", "stack"),
        "ops.open": ("TensorFile", "open"),
        "ops.save": ("save",),
        "tensor.handle": ("TensorHandle",),
        "tensor.mxtensor": ("MXTensor", "empty", "from_dlpack", "full", "zeros"),
        "files.shm": ("free",),
        "memory.devices": ("devices",),
        "tensor.pass_resource": ("PassResource",),
    }

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'dltensor' has no attribute {name!r}")
        home = next((home for home, names in _NAMES_IN.items() if name in names), "model.errors")
        globals()[name] = getattr(importlib.import_module(f"dltensor.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
