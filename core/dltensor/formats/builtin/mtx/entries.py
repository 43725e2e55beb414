"""Parses a block of entries: through numpy if it can, and else line by line, to name a fault."""

from __future__ import annotations

import math
import re
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from dltensor.formats.builtin.mtx.header import Header
from dltensor.formats.shared.text import lines
from dltensor.formats.shared.text.numbers import loaded, overflowed
from dltensor.kernels.numbers import range_of
from dltensor.model.errors import DamagedError
from dltensor.model.lazy import NDArray, np

_FORTRAN = str.maketrans("Dd\u2212", "ee-")
_COMMENTS = re.compile(r"%.*+(?:\n%.*+)*+")
_VALUE_WORDS = {"pattern": 0, "complex": 2}


class Entries(NamedTuple):
    """`positions` has a row and a column for each value, counted from 0; none for an array."""

    positions: NDArray
    values: NDArray


class Parser:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._indices = 2 if header.is_sparse else 0
        self._words = _VALUE_WORDS.get(header.field, 1)
        number = header.dtype.name if header.dtype.is_integer else "float64"
        self._record = np.dtype([("at", "i8", (self._indices,)), ("is", number, (self._words,))])

    def parse(self, block: str, first_line: int) -> Entries:
        records = self._plain(block)
        if records is None:
            numbered = enumerate(lines.split(block), first_line)
            split = ((number, line.partition("%")[0].split()) for number, line in numbered)
            found = [self._checked(number, words) for number, words in split if words]
            records = np.array(found, self._record)
        if not self._words:
            return Entries(records["at"] - 1, np.ones(len(records)))
        values = np.ascontiguousarray(records["is"]).view(self._header.dtype.name)
        return Entries(records["at"] - 1, values.reshape(-1))

    def is_cut(self, line: str) -> bool:
        """Whether a line that does not parse may be the start of one that does."""
        return len(line.split()) < self._indices + self._words or line[-1] in "+-.eEdDiInNaA"

    def _plain(self, block: str) -> NDArray | None:
        if "%" in block:
            block = _COMMENTS.sub("", block)
        if not block or block.isspace():
            return np.empty(0, self._record)
        if "D" in block or "d" in block:
            block = block.translate(_FORTRAN)
        records = loaded(lines.split(block), self._record)
        if records is None or overflowed(records["is"], block):
            return None
        records = records.reshape(-1)
        at = records["at"]
        is_inside = not at.size or (at.min() > 0 and (at <= self._header.shape).all())
        return records if is_inside else None

    def _checked(self, line: int, words: list[str]) -> tuple[list[float], list[float]]:
        header, wanted = self._header, self._indices + self._words
        if len(words) != wanted:
            raise DamagedError(
                f"line {line:,}, column {min(len(words), wanted) + 1}: an entry of this "
                f"{header.field} matrix is {wanted} numbers, not {len(words):,}"
            )
        numbers = []
        for column, word in enumerate(words):
            try:
                if column < self._indices:
                    what = ("row", "column")[column]
                    numbers.append(_integer(word, 1, header.shape[column], f"a {what}"))
                elif header.dtype.is_integer:
                    numbers.append(_integer(word, *range_of(header.dtype)[:2], "an integer"))
                else:
                    numbers.append(_real(word))
            except DamagedError as error:
                place = f"line {line:,}, column {column + 1}: {lines.shown(word)}"
                raise DamagedError(f"{place} {error.detail}") from None
        return numbers[: self._indices], numbers[self._indices :]


def _real(word: str) -> float:
    try:
        value = float(word.translate(_FORTRAN).replace("_", "!"))
    except ValueError:
        raise DamagedError("is not a number") from None
    if math.isinf(value) and "inf" not in word.lower():
        raise DamagedError("is too large for float64")
    return value


def _integer(word: str, least: float, most: float, what: str) -> float:
    """2.0 and 2e0 will do, since `savetxt` writes indices so."""
    try:
        value = Decimal(word.translate(_FORTRAN).replace("_", "!"))
        if least <= value <= most and value == value.to_integral_value():
            return int(value)
    except InvalidOperation:
        pass
    raise DamagedError(f"is not {what} from {least:,} to {most:,}")
