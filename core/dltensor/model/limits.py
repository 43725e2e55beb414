"""Limits that no real file reaches and a damaged one may. Passing one raises `LimitError`."""

from __future__ import annotations

from typing import NamedTuple

from dltensor.model.errors import LimitError
from dltensor.model.lazy import np


class Limit(NamedTuple):
    what: str
    most: int

    def check(self, value: int) -> None:
        if value > self.most:
            raise LimitError(f"{self.what} is {value:,}, over the limit of {self.most:,}")


class _Rank(Limit):
    def check(self, value: int) -> None:
        super().check(value)
        if value > 32 and np.lib.NumpyVersion(np.__version__) < "2.0.0":
            raise LimitError(
                f"{self.what} is {value}, over the limit of 32 in numpy 1; use numpy 2"
            )


HEADER_BYTES = Limit("the header size in bytes", 256 << 20)
TENSORS = Limit("the tensor count", 2_000_000)
RANK = _Rank("the rank", 64)
NESTING = Limit("the nesting depth", 200)
# Offsets are signed 64-bit numbers, and the widest value takes 16 bytes.
VALUES = Limit("the number of values that the shape spans", (1 << 59) - 1)

# Where compression or references make tensors nearly free, a file may list this many, plus one
# for each of its bytes.
FREE_TENSORS = 20_000
DENSIFY_UNASKED_BYTES = 1 << 30
HASH_DENSE_BYTES = 64 << 30


class NameLedger:
    """A limit on the total length of the names that a reader builds by joining paths.

    One long prefix can be repeated in far more names than the file has room for.
    """

    _FREE, _FOR_EACH = 16 << 20, 256

    def __init__(self) -> None:
        self._count = self._length = 0

    def charge(self, length: int, count: int = 1) -> None:
        """Add `count` names of `length` in all. Raise `LimitError` if the total is too long."""
        self._count, self._length = self._count + count, self._length + length
        most = self._FREE + self._FOR_EACH * self._count
        if self._length > most:
            Limit(f"the length of {self._count:,} names together", most).check(self._length)
        HEADER_BYTES.check(self._length)
