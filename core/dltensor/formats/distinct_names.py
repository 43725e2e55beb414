"""Names that a reader puts together, for formats in which two things can spell the same one."""

from __future__ import annotations

from collections.abc import Container

from dltensor.model import limits


class DistinctNames:
    """Gives the second `w` as `w#2`, so that neither hides the other.

    A made-up name is never one of `reserved`, the names that are known to be wanted later.
    """

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self._uses: dict[str, int] = {}
        self._ledger = limits.NameLedger()

    def claim(self, wanted: str) -> str:
        name = wanted
        while True:
            self._ledger.charge(len(name))
            if name not in self._uses and (name == wanted or name not in self._reserved):
                self._uses[name] = 1
                return name
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
