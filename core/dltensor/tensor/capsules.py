"""Access to DLPack's capsules: by our C extension where it is built, and by Python's C API."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import TYPE_CHECKING, Any

from dltensor.kernels import native
from dltensor.model.dlpack import Deleter, DLManagedTensor

if TYPE_CHECKING:
    from dltensor.tensor import _exchange

    BufferBase = _exchange.BufferBase
    IS_NATIVE = True
else:
    try:
        from dltensor.tensor import _exchange
    except ImportError:  # installed without a compiler
        _exchange = None
    IS_NATIVE = _exchange is not None and native.chosen() != "numpy"
    BufferBase = _exchange.BufferBase if _exchange else object
exchange = _exchange

LEGACY, VERSIONED = b"dltensor", b"dltensor_versioned"


def _api(name: str, result: Any, *arguments: Any) -> Any:
    """Bind a C function anew, since `ctypes.pythonapi`'s prototypes are shared with others."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_is_valid = _api("PyCapsule_IsValid", c_int, py_object, c_char_p)
_get_pointer = _api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_set_name = _api("PyCapsule_SetName", c_int, py_object, c_char_p)

_USED = {name: b"used_" + name for name in (LEGACY, VERSIONED)}
# A capsule keeps only a pointer to its name, and reads it even while Python shuts down.
_api("Py_IncRef", None, py_object)(tuple(_USED.values()))

# numpy's own deleter for each struct that `guard_deleter` has changed, by the struct's address.
_guarded: dict[int, Callable[[int], None] | None] = {}


def holding_the_gil(deleter: Any) -> Callable[[int], None] | None:
    """Return a C deleter as a function that keeps the GIL, which not all take. None for NULL."""
    address = ctypes.cast(deleter, c_void_p).value
    return ctypes.PYFUNCTYPE(None, c_void_p)(address) if address else None


def is_capsule(candidate: object) -> bool:
    return type(candidate).__name__ == "PyCapsule"


def unused_name(capsule: object) -> bytes | None:
    return next((name for name in _USED if _is_valid(capsule, name)), None)


def pointer(capsule: object, name: bytes) -> int:
    return int(_get_pointer(capsule, name))


def mark_used(capsule: object, name: bytes) -> None:
    """Rename the capsule, so that it no longer calls the deleter. The caller then must."""
    _set_name(capsule, _USED[name])


def _delete(address: int) -> None:
    if original := _guarded.pop(address, None):
        original(address)


_callback = Deleter(_delete)


def guard_deleter(address: int) -> None:
    """Make numpy 1.23's deleter safe to call without the GIL, by wrapping it in a callback."""
    managed = DLManagedTensor.from_address(address)
    _guarded[address] = holding_the_gil(managed.deleter)
    managed.deleter = _callback


@atexit.register
def _clear_deleters() -> None:
    """Set the deleters to NULL, as DLPack allows: a callback must not run during shutdown."""
    while _guarded:
        DLManagedTensor.from_address(_guarded.popitem()[0]).deleter = Deleter()
