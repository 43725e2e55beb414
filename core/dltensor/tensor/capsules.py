"""The few calls of Python's C API that DLPack's capsules need.

Makes the deleter of numpy 1.23's capsule safe to call without the GIL.

It is wrapped in a Python callback, which does take the GIL. Since such a callback must not run
while Python shuts down, the deleters of loans still open are then set to NULL, as DLPack allows.
"""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

from dltensor.model.dlpack import Deleter, DLManagedTensor

LEGACY, VERSIONED = b"dltensor", b"dltensor_versioned"


def _api(name: str, result: Any, *arguments: Any) -> Any:
    """A private prototype, since `ctypes.pythonapi`'s own are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_is_valid = _api("PyCapsule_IsValid", c_int, py_object, c_char_p)
_get_pointer = _api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_set_name = _api("PyCapsule_SetName", c_int, py_object, c_char_p)

_USED = {name: b"used_" + name for name in (LEGACY, VERSIONED)}
# A capsule keeps only a pointer to its name, and reads it even while Python shuts down.
_api("Py_IncRef", None, py_object)(tuple(_USED.values()))


def holding_the_gil(deleter: Any) -> Callable[[int], None] | None:
    """ctypes lets go of the GIL for a C call, and not every deleter takes it. None for NULL."""
    address = ctypes.cast(deleter, c_void_p).value
    return ctypes.PYFUNCTYPE(None, c_void_p)(address) if address else None


def is_capsule(candidate: object) -> bool:
    return type(candidate).__name__ == "PyCapsule"


def unused_name(capsule: object) -> bytes | None:
    return next((name for name in _USED if _is_valid(capsule, name)), None)


def pointer(capsule: object, name: bytes) -> int:
    return int(_get_pointer(capsule, name))


def mark_used(capsule: object, name: bytes) -> None:
    """From here on the capsule will not call the deleter; the caller must."""
    _set_name(capsule, _USED[name])


# numpy's own deleter, by the address of the struct.
_open_loans: dict[int, Callable[[int], None] | None] = {}


def _delete(address: int) -> None:
    if original := _open_loans.pop(address, None):
        original(address)


_callback = Deleter(_delete)


def guard_deleter(address: int) -> None:
    managed = DLManagedTensor.from_address(address)
    _open_loans[address] = holding_the_gil(managed.deleter)
    managed.deleter = _callback


@atexit.register
def _disarm() -> None:
    while _open_loans:
        DLManagedTensor.from_address(_open_loans.popitem()[0]).deleter = Deleter()
