"""Imports that wait until they are used.

Listing a file must not pay for numpy, which takes as long to import as the rest of the program.
Modules on that path write `from dltensor.model.lazy import np` and use it as usual.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from dltensor.model.errors import MissingPackageError
from dltensor.model.install import install_hint

__all__ = ["LazyModule", "NDArray", "np", "require"]


class LazyModule:
    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._module_name), attribute)
        setattr(self, attribute, value)
        return value


if TYPE_CHECKING:
    import numpy as np

    NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
else:
    np = LazyModule("numpy")
    NDArray = Any


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional package, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        detail = install_hint(purpose, package)
        if not isinstance(error, ModuleNotFoundError):  # installing it again would do nothing
            detail = f"{purpose} needs {package}, which is installed but fails to import: {error}"
        raise MissingPackageError(detail) from error
