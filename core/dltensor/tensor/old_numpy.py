"""Makes the deleter of numpy 1.23's capsule safe to call without the GIL.

It is wrapped in a Python callback, which does take the GIL. Since such a callback must not run
while Python shuts down, the deleters of loans still open are then set to NULL, as DLPack allows.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable

from dltensor.model.dlpack import Deleter, DLManagedTensor
from dltensor.tensor.capsules import holding_the_gil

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
