"""Makes the deleter of an old numpy's capsule safe to call without the GIL.

It is wrapped in a Python callback, which does take the GIL. Since such a callback must not run
while Python shuts down, the deleters of loans still open are then set to NULL, as DLPack allows.
"""

from __future__ import annotations

import atexit
import ctypes

from dltensor.model.dlpack import Deleter, DLManagedTensor

_WithGil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
# The address of numpy's own deleter, by the address of the struct.
_open_loans: dict[int, int] = {}


def _delete(address: int) -> None:
    if original := _open_loans.pop(address, None):
        _WithGil(original)(address)


_callback = Deleter(_delete)


def guard_deleter(address: int) -> None:
    managed = DLManagedTensor.from_address(address)
    _open_loans[address] = ctypes.cast(managed.deleter, ctypes.c_void_p).value or 0
    managed.deleter = _callback


@atexit.register
def _disarm() -> None:
    while _open_loans:
        DLManagedTensor.from_address(_open_loans.popitem()[0]).deleter = Deleter()
