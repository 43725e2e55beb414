"""Parses cells, and tallies what each column holds to choose the columns and the dtype."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from dltensor.formats.builtin.csv.dialect import SWAP_MARKS, TRUTHS, normalize_comma_number
from dltensor.formats.builtin.csv.outline import no_numbers
from dltensor.formats.shared.text.parsing import has_fraction, normalize_number, quote
from dltensor.formats.shared.text.printing import UINT64
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, DltError, UnsupportedError
from dltensor.model.info import Other
from dltensor.model.lazy import NDArray, np
from dltensor.model.units import pluralize

# So many different words, in a tenth of a column or more, are codes rather than mistakes.
_MANY_WORDS = 10

# float64 holds every integer of smaller magnitude.
EXACT_BELOW = 2.0**53

# A cell's pattern is its text with 1 for every digit. A cell is a number only if its pattern is,
# so classifying the few patterns of a column classifies most of its cells.
_PATTERN = bytes.maketrans(b"023456789", b"1" * 9)
_INTEGER, _FRACTION, _EMPTY, _MISSING, _TEXT, _UNRESOLVED = range(6)


class Cell(NamedTuple):
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line:,}, column {self.column + 1:,}: {quote(self.text)}"


class Tally:
    """The cells of one kind: how many each column has, and the first in each."""

    def __init__(self, width: int) -> None:
        self.counts: NDArray = np.zeros(width, np.int64)
        self.first: dict[int, Cell] = {}

    def first_in(self, columns: NDArray) -> Cell | None:
        return min((cell for at, cell in self.first.items() if columns[at]), default=None)


class Columns:
    """What has been seen in each column so far."""

    def __init__(self, width: int, header: list[str]) -> None:
        self.width, self._header, self.rows = width, header, 0
        self.texts, self.truths, self.empty, self.missing = (Tally(width) for _ in range(4))
        # Numbers that need the other decimal mark, and those that no float64 can hold.
        self.other_mark, self.too_large, self.inexact = (Tally(width) for _ in range(3))
        self.words: dict[int, set[str]] = {}
        self.has_many_words = np.zeros(width, bool)
        self.is_float, self.is_negative = np.zeros(width, bool), np.zeros(width, bool)
        self.past_int64, self.past_uint64 = np.zeros(width, bool), np.zeros(width, bool)
        # The numbers from which the first column may still be counting the rows.
        self._index_starts = {0, 1} if header[:1] == [""] and width > 1 else set()

    def count_rows(self, values: NDArray) -> None:
        if self._index_starts:
            ahead = values[:, 0] - np.arange(self.rows, self.rows + len(values))
            self._index_starts = {start for start in self._index_starts if (ahead == start).all()}
        if not self.is_float.all():
            self.is_negative |= (values < 0).any(axis=0)
        self.rows += len(values)

    def note_word(self, column: int, word: str) -> None:
        if len(words := self.words.setdefault(column, set())) < _MANY_WORDS:
            words.add(word)
            self.has_many_words[column] = len(words) == _MANY_WORDS

    def choose(self, decimal: str | None) -> tuple[NDArray, list[Other]]:
        """Return a mask of the columns to keep, and a list of the rest. Raise for a bad cell."""
        texts = self.texts.counts
        numbers = self.rows - texts - self.empty.counts - self.missing.counts
        left_out = {}
        for at in self.words:
            are_codes = self.has_many_words[at] and 9 * texts[at] >= numbers[at]
            example = self.texts.first[at].text
            # Cells such as `[1` or `3;` are values in another notation, and must not be left out.
            is_wrapped = normalize_number(example.strip("[]{};")) not in (None, "nan")
            if (texts[at] > 2 * numbers[at] or are_codes) and not is_wrapped:
                left_out[at] = f"column of text, such as {quote(example)}"
                if numbers[at]:
                    left_out[at] += f", with {pluralize(int(numbers[at]), 'number')} among it"
        if self._index_starts:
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
                self.other_mark.first_in(kept),
                f'is not a number with "{decimal or "."}" as the decimal mark; '
                f"correct it, or if every number has that mark, pass --decimal {other}",
            ),
        ]
        first = min(((cell, why) for cell, why in faults if cell), default=None)
        return DamagedError(f"{first[0]} {first[1]}") if first else None


class Batch:
    """Cells to parse. `positions` are their flat indices in the rows that are on `lines`."""

    def __init__(
        self, cells: list[str], positions: NDArray, lines: Sequence[int], columns: Columns
    ) -> None:
        self.cells, self._positions = cells, positions
        self._lines, self._columns = lines, columns
        self._column_of = positions % columns.width
        self._found: dict[Tally, list[int]] = defaultdict(list)

    def cell(self, at: int) -> Cell:
        row, column = divmod(int(self._positions[at]), self._columns.width)
        return Cell(self._lines[row], column, self.cells[at].strip())

    def parse(self, has_decimal_comma: bool) -> tuple[NDArray, list[tuple[int, int]]]:
        """Return the values, and the position and lowest 64 bits of each large integer."""
        columns, plain = self._columns, self.cells.copy()
        joined = "\0".join(plain)
        if has_decimal_comma:
            joined = joined.translate(SWAP_MARKS)
            plain = joined.split("\0")
        patterns = joined.encode().translate(_PATTERN).split(b"\0")
        kind_of = {pattern: self._classify(pattern.decode()) for pattern in set(patterns)}
        kinds = np.frombuffer(bytearray(map(kind_of.__getitem__, patterns)), np.uint8)
        self._resolve(plain, kinds)

        is_number = kinds <= _FRACTION
        values = np.where(kinds == _TEXT, 0.0, np.nan)
        numbers = map(float, itertools.compress(plain, is_number.tobytes()))
        values[is_number] = np.fromiter(numbers, np.float64)
        columns.is_float[self._column_of[(kinds != _INTEGER) & (kinds != _TEXT)]] = True
        large = self._large_integers(plain, values)
        self._tally(kinds)
        return values, large

    def _classify(self, pattern: str) -> int:
        if _is_plain(pattern):
            return _FRACTION if has_fraction(pattern) else _INTEGER
        columns, tally = self._columns, self._interpret(pattern)[1]
        if tally is columns.texts:
            return _TEXT
        if tally is columns.empty:
            return _EMPTY
        return _MISSING if tally is columns.missing and "1" not in pattern else _UNRESOLVED

    def _resolve(self, plain: list[str], kinds: NDArray) -> None:
        """Classify and normalize, in place, the cells whose patterns do not tell enough."""
        known: dict[str, tuple[str, int, Tally | None]] = {}
        for at in np.flatnonzero(kinds == _UNRESOLVED).tolist():
            if (meaning := known.get(cell := plain[at])) is None:
                number, tally = self._interpret(cell)
                kind = _FRACTION if has_fraction(number) else _INTEGER
                is_text = tally is self._columns.texts
                meaning = known[cell] = (cell, _TEXT, None) if is_text else (number, kind, tally)
            plain[at], kinds[at], tally = meaning
            if tally:
                self._found[tally].append(at)

    def _interpret(self, cell: str) -> tuple[str, Tally | None]:
        """Return a cell spelled as `float` reads it, and the tally that it counts in, if any."""
        columns, word = self._columns, cell.strip().lower()
        if not word:
            return "nan", columns.empty
        if plain := normalize_number(word):
            return plain, columns.missing if plain == "nan" else None
        if word in TRUTHS:
            return TRUTHS[word], columns.truths
        if ("," in word or "." in word) and (plain := normalize_comma_number(word)):
            return "nan", columns.missing if plain == "nan" else columns.other_mark
        return "0", columns.texts

    def _large_integers(self, plain: list[str], values: NDArray) -> list[tuple[int, int]]:
        large, columns = [], self._columns
        for at in np.flatnonzero(np.abs(values) >= EXACT_BELOW).tolist():
            text, value = plain[at], float(values[at])
            if abs(value) == np.inf:
                if "inf" not in text.lower():
                    self._found[columns.too_large].append(at)
            elif not has_fraction(text):
                exact = int(Decimal(text))  # int refuses a long row of leading zeros
                large.append((int(self._positions[at]), exact % 2**64))
                if exact != value:
                    self._found[columns.inexact].append(at)
                if not -(2**63) <= exact < 2**63:
                    past = columns.past_int64 if 0 < exact < 2**64 else columns.past_uint64
                    past[self._column_of[at]] = True
        return large

    def _tally(self, kinds: NDArray) -> None:
        columns, texts = self._columns, np.flatnonzero(kinds == _TEXT)
        for gaps, kind in ((columns.empty, _EMPTY), (columns.missing, _MISSING)):
            gaps.counts += np.bincount(self._column_of[kinds == kind], minlength=columns.width)
        found = {tally: np.array(ats) for tally, ats in self._found.items()}
        for tally, ats in (found | {columns.texts: texts}).items():
            new = ats[tally.counts[self._column_of[ats]] == 0]
            if tally is not columns.missing:
                numbers, firsts = np.unique(self._column_of[new], return_index=True)
                for column, index in zip(numbers, firsts, strict=True):
                    tally.first[int(column)] = self.cell(new[index])
            tally.counts += np.bincount(self._column_of[ats], minlength=columns.width)
        texts = texts[~columns.has_many_words[self._column_of[texts]]]
        words = map(self.cells.__getitem__, texts.tolist())
        for column, word in set(zip(self._column_of[texts].tolist(), words, strict=True)):
            columns.note_word(column, word)


def _is_plain(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return "_" not in cell  # float would read 2020_01 as a number
