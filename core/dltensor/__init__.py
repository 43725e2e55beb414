"""Open, convert and save tensors in any format, with no ML framework.

What `__all__` lists is public; every other name may change. Each is imported on first use, so
that the command starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "CastOverflowError",
    "Change",
    "CollisionError",
    "ConvertReport",
    "DType",
    "DamagedError",
    "Device",
    "DeviceError",
    "DltError",
    "ExistsError",
    "IoError",
    "LazyTensor",
    "LimitError",
    "MissingPackageError",
    "NotFoundError",
    "StorageType",
    "TensorFile",
    "TensorInfo",
    "TruncatedError",
    "UnknownFormatError",
    "UnsupportedError",
    "UsageError",
    "convert",
    "open",
    "save",
]

if TYPE_CHECKING:
    from dltensor.model.device import Device
    from dltensor.model.dtype import DType
    from dltensor.model.errors import (
        CastOverflowError,
        CollisionError,
        DamagedError,
        DeviceError,
        DltError,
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
    from dltensor.model.info import Change, TensorInfo
    from dltensor.model.storage import StorageType
    from dltensor.ops.convert import ConvertReport, convert
    from dltensor.ops.reading import LazyTensor, TensorFile, open
    from dltensor.ops.save import save
else:
    # Cheapest first: a name is looked for in each of these in turn.
    _HOMES = (
        "model.errors",
        "model.info",
        "model.device",
        "ops.reading",
        "ops.convert",
        "ops.save",
    )

    def __getattr__(name: str) -> Any:
        for home in _HOMES if name in __all__ else ():
            module = importlib.import_module(f"dltensor.{home}")
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module 'dltensor' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
