"""Gives cells their values, and tells `Columns` of those that are not plain numbers."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from dltensor.formats.builtin.csv.cells import SWAP_MARKS, TRUTHS, with_comma
from dltensor.formats.builtin.csv.columns import Cell, Columns, Finding
from dltensor.formats.shared.text.numbers import has_fraction, respelled
from dltensor.model.lazy import NDArray, np

EXACT_BELOW = 2.0**53

# A cell's shape is its text with 1 for every digit. No digit makes a number of what is not one
# with 1 in its place, so the few shapes of a column mostly settle all its cells.
_SHAPE = bytes.maketrans(b"023456789", b"1" * 9)
_INTEGER, _FRACTION, _EMPTY, _MISSING, _TEXT, _UNSETTLED = range(6)


class Batch:
    """Some cells of the rows that are on `lines`. `places` counts along those rows, end to end."""

    def __init__(
        self, cells: list[str], places: NDArray, lines: Sequence[int], columns: Columns
    ) -> None:
        self.cells, self._places, self._lines, self._columns = cells, places, lines, columns
        self._owners = places % columns.width
        self._found: dict[Finding, list[int]] = defaultdict(list)

    def cell(self, at: int) -> Cell:
        row, column = divmod(int(self._places[at]), self._columns.width)
        return Cell(self._lines[row], column, self.cells[at].strip())

    def parse(self, has_decimal_comma: bool) -> tuple[NDArray, list[tuple[int, int]]]:
        """Also gives the place and the lowest 64 bits of each large integer."""
        columns, plain = self._columns, self.cells.copy()
        joined = "\0".join(plain)
        if has_decimal_comma:
            joined = joined.translate(SWAP_MARKS)
            plain = joined.split("\0")
        shapes = joined.encode().translate(_SHAPE).split(b"\0")
        sort_of = {shape: self._sort(shape.decode()) for shape in set(shapes)}
        sorts = np.frombuffer(bytearray(map(sort_of.__getitem__, shapes)), np.uint8)
        self._settle(plain, sorts)

        is_number = sorts <= _FRACTION
        values = np.where(sorts == _TEXT, 0.0, np.nan)
        numbers = map(float, itertools.compress(plain, is_number.tobytes()))
        values[is_number] = np.fromiter(numbers, np.float64)
        columns.is_float[self._owners[(sorts != _INTEGER) & (sorts != _TEXT)]] = True
        large = self._large_integers(plain, values)
        self._report(sorts)
        return values, large

    def _sort(self, shape: str) -> int:
        if _is_plain(shape):
            return _FRACTION if has_fraction(shape) else _INTEGER
        columns, finding = self._columns, self._meaning(shape)[1]
        if finding is columns.texts:
            return _TEXT
        if finding is columns.empty:
            return _EMPTY
        return _MISSING if finding is columns.missing and "1" not in shape else _UNSETTLED

    def _settle(self, plain: list[str], sorts: NDArray) -> None:
        """Respell, in place, the cells whose shapes do not tell enough."""
        known: dict[str, tuple[str, int, Finding | None]] = {}
        for at in np.flatnonzero(sorts == _UNSETTLED).tolist():
            if (meaning := known.get(cell := plain[at])) is None:
                number, finding = self._meaning(cell)
                sort = _FRACTION if has_fraction(number) else _INTEGER
                is_text = finding is self._columns.texts
                meaning = known[cell] = (cell, _TEXT, None) if is_text else (number, sort, finding)
            plain[at], sorts[at], finding = meaning
            if finding:
                self._found[finding].append(at)

    def _meaning(self, cell: str) -> tuple[str, Finding | None]:
        columns, word = self._columns, cell.strip().lower()
        if not word:
            return "nan", columns.empty
        if plain := respelled(word):
            return plain, columns.missing if plain == "nan" else None
        if word in TRUTHS:
            return TRUTHS[word], columns.truths
        if ("," in word or "." in word) and (plain := with_comma(word)):
            return "nan", columns.missing if plain == "nan" else columns.foreign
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
                large.append((int(self._places[at]), exact % 2**64))
                if exact != value:
                    self._found[columns.inexact].append(at)
                if not -(2**63) <= exact < 2**63:
                    past = columns.past_int64 if 0 < exact < 2**64 else columns.past_uint64
                    past[self._owners[at]] = True
        return large

    def _report(self, sorts: NDArray) -> None:
        columns, texts = self._columns, np.flatnonzero(sorts == _TEXT)
        for gaps, sort in ((columns.empty, _EMPTY), (columns.missing, _MISSING)):
            gaps.counts += np.bincount(self._owners[sorts == sort], minlength=columns.width)
        found = {finding: np.array(ats) for finding, ats in self._found.items()}
        for finding, ats in (found | {columns.texts: texts}).items():
            new = ats[finding.counts[self._owners[ats]] == 0]
            if finding is not columns.missing:
                for column, index in zip(
                    *np.unique(self._owners[new], return_index=True), strict=True
                ):
                    finding.first[int(column)] = self.cell(new[index])
            finding.counts += np.bincount(self._owners[ats], minlength=columns.width)
        texts = texts[~columns.has_many_words[self._owners[texts]]]
        words = map(self.cells.__getitem__, texts.tolist())
        for column, word in set(zip(self._owners[texts].tolist(), words, strict=True)):
            columns.note_word(column, word)


def _is_plain(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return "_" not in cell  # float would read 2020_01 as a number
