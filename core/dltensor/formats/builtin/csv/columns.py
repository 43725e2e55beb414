"""What the whole file has shown of each column, and what follows from it."""

from __future__ import annotations

from typing import NamedTuple

from dltensor.formats.builtin.csv.outline import no_numbers
from dltensor.formats.shared.text.lines import shown
from dltensor.formats.shared.text.numbers import respelled
from dltensor.formats.shared.text.printing import UINT64
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, DltError, UnsupportedError
from dltensor.model.info import Other
from dltensor.model.lazy import NDArray, np
from dltensor.model.units import counted

# So many different words, in a tenth of a column or more, are codes rather than mistakes.
_MANY_WORDS = 10


class Cell(NamedTuple):
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line:,}, column {self.column + 1:,}: {shown(self.text)}"


class Finding:
    """Cells of one sort: how many each column has, and its first."""

    def __init__(self, width: int) -> None:
        self.counts: NDArray = np.zeros(width, np.int64)
        self.first: dict[int, Cell] = {}

    def first_in(self, columns: NDArray) -> Cell | None:
        return min((cell for at, cell in self.first.items() if columns[at]), default=None)


class Columns:
    def __init__(self, width: int, header: list[str]) -> None:
        self.width, self._header, self.rows = width, header, 0
        self.texts, self.truths, self.empty, self.missing = (Finding(width) for _ in range(4))
        # Numbers that need the other decimal mark, and those that no float64 can hold.
        self.foreign, self.too_large, self.inexact = (Finding(width) for _ in range(3))
        self.words: dict[int, set[str]] = {}
        self.has_many_words = np.zeros(width, bool)
        self.is_float, self.is_negative = np.zeros(width, bool), np.zeros(width, bool)
        self.past_int64, self.past_uint64 = np.zeros(width, bool), np.zeros(width, bool)
        # Where the first column counts the rows, the number that it gives to the first.
        self._counts_from = {0, 1} if header[:1] == [""] and width > 1 else set()

    def count_rows(self, values: NDArray) -> None:
        if self._counts_from:
            ahead = values[:, 0] - np.arange(self.rows, self.rows + len(values))
            self._counts_from = {start for start in self._counts_from if (ahead == start).all()}
        if not self.is_float.all():
            self.is_negative |= (values < 0).any(axis=0)
        self.rows += len(values)

    def note_word(self, column: int, word: str) -> None:
        if len(words := self.words.setdefault(column, set())) < _MANY_WORDS:
            words.add(word)
            self.has_many_words[column] = len(words) == _MANY_WORDS

    def choose(self, decimal: str | None) -> tuple[NDArray, list[Other]]:
        """Which columns are values, and a listing of the rest. Raises for a bad cell."""
        texts = self.texts.counts
        numbers = self.rows - texts - self.empty.counts - self.missing.counts
        left_out = {}
        for at in self.words:
            are_codes = self.has_many_words[at] and 9 * texts[at] >= numbers[at]
            # Such as [1 or 3; which are values in some other notation, and must not vanish.
            is_wrapped = respelled(self.texts.first[at].text.strip("[]{};")) not in (None, "nan")
            if (texts[at] > 2 * numbers[at] or are_codes) and not is_wrapped:
                left_out[at] = f"column of text, such as {shown(self.texts.first[at].text)}"
                if numbers[at]:
                    left_out[at] += f", with {counted(int(numbers[at]), 'number')} among it"
        if self._counts_from:
            left_out.setdefault(0, "column of row numbers")

        is_used = self.empty.counts < self.rows
        if self._header:
            is_used |= np.array(list(map(bool, self._header)))
        used = np.flatnonzero(is_used)
        if not self.rows or not len(used):
            raise no_numbers()
        left_out |= dict.fromkeys(range(used[0]), "empty column")
        kept = np.arange(len(is_used)) <= used[-1]  # the rest are trailing delimiters
        kept[list(left_out)] = False
        if not (numbers[kept].any() or (kept.any() and not left_out)):
            raise no_numbers()
        if fault := self._first_fault(kept, numbers, decimal):
            raise fault
        return kept, [Other(self._name(at), kind) for at, kind in sorted(left_out.items())]

    def dtype(self, kept: NDArray) -> DType:
        if not (self.is_float | self.past_uint64)[kept].any():
            if not self.past_int64[kept].any():
                return INT64
            if not self.is_negative[kept].any():
                return UINT64
        if cell := self.inexact.first_in(kept):
            why = "has fractions or gaps" if self.is_float[kept].any() else "fits no integer type"
            raise UnsupportedError(
                f"{cell} would be rounded, since the table {why} and so is float64; "
                "move that column to a file of its own, or add .0 to allow the rounding"
            )
        return FLOAT64

    def _name(self, column: int) -> str:
        return (self._header and self._header[column]) or f"column {column + 1}"

    def _first_fault(self, kept: NDArray, numbers: NDArray, decimal: str | None) -> DltError | None:
        other = "." if decimal == "," else ","
        among_numbers = kept & (self.truths.counts < numbers)
        faults = [
            (self.texts.first_in(kept), "is not a number; correct it, or empty it for NaN"),
            (self.truths.first_in(among_numbers), "is in a column of numbers; write 1 or 0"),
            (self.too_large.first_in(kept), "is too large for float64"),
            (
                self.foreign.first_in(kept),
                f'is not a number with "{decimal or "."}" as the decimal mark; '
                f"correct it, or pass --decimal {other}",
            ),
        ]
        first = min(((cell, why) for cell, why in faults if cell), default=None)
        return DamagedError(f"{first[0]} {first[1]}") if first else None
