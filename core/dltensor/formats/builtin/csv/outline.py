"""Tells titles and headings from the first rows of numbers."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from dltensor.formats.builtin.csv.dialect import (
    BLANKS,
    EMPTY,
    FLOAT,
    INTEGER,
    NUMBERS,
    TEXT,
    TRUTH,
    Record,
    count_numbers,
    kinds_of,
)
from dltensor.formats.shared.text.parsing import quote
from dltensor.model.errors import DamagedError, UnknownFormatError, UsageError
from dltensor.model.limits import Limit

COLUMNS = Limit("the number of columns", 2_000_000)

_YEARS = range(1900, 2101)


class Row(NamedTuple):
    line: int
    cells: list[str]
    kinds: str

    @property
    def numbers(self) -> int:
        return count_numbers(self.kinds)

    @property
    def next_line(self) -> int:
        return self.line + 1 + sum(cell.count("\n") for cell in self.cells)


class Outline(NamedTuple):
    """The width of a table, and what lies above its rows, which start at `first_line`.

    A row has `width` cells, but may stop at `least` where the rest are trailing delimiters.
    `header` has a heading for each column, or is empty.
    """

    width: int
    least: int
    is_labelled: bool
    header: list[str]
    titles: list[Row]
    first_line: int
    may_start_with_headings: bool


def find_outline(
    records: list[Record], lines: list[str], delimiter: str, has_header: bool | None
) -> Outline:
    for _, cells in records:
        COLUMNS.check(len(cells))
    rows = [Row(line, cells, kinds_of(cells)) for line, cells in records]
    rows = [row for row in rows if row.kinds.strip()]
    with_truths = [at for at, row in enumerate(rows) if TRUTH in row.kinds]
    if with_truths == [0] and len(rows) > 1 and rows[0].numbers == rows[0].kinds.count(TRUTH):
        rows[0] = rows[0]._replace(kinds=rows[0].kinds.replace(TRUTH, TEXT))  # true,predicted
    return _Sample(rows, lines, delimiter).outline(has_header)


def no_numbers() -> UnknownFormatError:
    return UnknownFormatError("no rows of numbers in this text; see --delimiter if there are some")


class _Sample:
    def __init__(self, rows: list[Row], lines: list[str], delimiter: str) -> None:
        self._rows, self._lines, self._delimiter = rows, lines, delimiter
        numeric_rows = self._numeric_rows()
        widths = Counter[int]()
        for row in numeric_rows:
            widths[len(row.cells)] += 2 * row.numbers - (TEXT in row.kinds and row.numbers > 0)
        self._width = widths.most_common(1)[0][0]
        usual = [row.kinds for row in numeric_rows if len(row.kinds) == self._width]
        self._least = max(len(kinds.rstrip()) for kinds in usual)
        columns = ["".join(column) for column in zip(*usual, strict=True)]
        self._numeric = [count_numbers(c) >= max(c.count(TEXT), 1) for c in columns]
        self._is_labelled = TEXT in columns[0] and not self._numeric[0]

    def _numeric_rows(self) -> list[Row]:
        """Return the rows of numbers after the last row of words. Earlier ones may be settings."""
        runs = itertools.groupby(self._rows, lambda r: r.kinds.count(TEXT) > 1 and not r.numbers)
        found = [[row for row in run if row.numbers] for _, run in runs]
        rows = next(filter(None, reversed(found)), None)
        if not (rows := rows or [row for row in self._rows if TEXT not in row.kinds]):
            raise no_numbers()
        return rows

    def outline(self, has_header: bool | None) -> Outline:
        rows, is_doubtful = self._rows, False
        header: Row | None
        above = list(itertools.takewhile(lambda row: not self._is_data(row), rows))
        named = [] if has_header is False else [row for row in above if self._is_names(row)]
        if named:
            # Titles come before the headings and units after them, and both are usually fewer.
            header = max(
                named if self._width > 1 else named[::-1], key=lambda row: row.kinds.count(TEXT)
            )
            at = rows.index(header)
            titles = [*rows[:at], *itertools.takewhile(self._is_units, above[at + 1 :])]
        else:
            titles = list(itertools.takewhile(self._is_title, above))
            if not (rest := rows[len(titles) :]):
                raise no_numbers()
            if has_header is None:
                self._refuse_odd_headings(titles, rest[0])
                has_header = self._is_numbered_header(rest[0], rest[1:])
                is_doubtful = not has_header and _may_be_headings(rest[0], rest[1:])
            header = rest[0] if has_header else None
        headings = self._headings(header) if header else []
        least = max(self._least, len(header.kinds.rstrip()) if header else 0)
        first_line = max((row.next_line for row in (*titles, header) if row), default=1)
        widths = self._width, min(least, self._width)
        return Outline(*widths, self._is_labelled, headings, titles, first_line, is_doubtful)

    def _value_kinds(self, row: Row) -> str:
        """Return the kinds of the row's cells in the columns that hold numbers."""
        return "".join(itertools.compress(row.kinds, self._numeric))

    def _fits(self, row: Row) -> bool:
        return self._least <= len(row.kinds) and len(row.kinds.rstrip()) <= self._width

    def _is_data(self, row: Row) -> bool:
        if TEXT not in row.kinds:
            return row.numbers > 0
        return self._fits(row) and not self._value_kinds(row).strip(NUMBERS)

    def _lacks_corner(self, row: Row) -> bool:
        """Return whether the row is headings as R writes them, with none over the row names."""
        pair = self._lines[row.line - 1 : row.line + 1]
        is_quoted = all(line.startswith('"') for line in pair)
        return len(row.cells) == self._width - 1 and (
            is_quoted or (self._is_labelled and self._width > 2)
        )

    def _is_names(self, row: Row) -> bool:
        if row.numbers:
            return False
        if self._lacks_corner(row):
            return True
        filled = len(row.kinds) - row.kinds[1:].count(EMPTY)
        return self._fits(row) and TEXT in self._value_kinds(row) and 2 * filled > self._least

    def _is_units(self, row: Row) -> bool:
        """Return whether the row gives units. A label and one word could be a bad row instead."""
        over = self._value_kinds(row)
        is_clear = over.count(TEXT) > 1 or over.count(TEXT) == row.kinds.count(TEXT) > 0
        return is_clear and self._fits(row) and not row.numbers

    def _is_title(self, row: Row) -> bool:
        if not row.kinds.lstrip().startswith(TEXT):
            return False
        if row.numbers:
            return not self._fits(row) and (self._delimiter == BLANKS or not self._is_labelled)
        return not self._is_names(row) and (TEXT in self._value_kinds(row) or not self._fits(row))

    def _headings(self, header: Row) -> list[str]:
        names = [""] * self._lacks_corner(header) + [cell.strip() for cell in header.cells]
        return (names + [""] * self._width)[: self._width]

    def _refuse_odd_headings(self, titles: list[Row], first: Row) -> None:
        """Raise if headings do not match the rows, as happens with unquoted decimal commas."""
        if len(titles) != 1 or self._delimiter == BLANKS or titles[0].next_line != first.line:
            return
        (title,) = titles
        is_prose = self._delimiter + " " in self._lines[title.line - 1]
        if len(title.kinds) > 1 and not title.kinds.strip(TEXT) and not is_prose:
            raise DamagedError(
                f"line {title.line:,} has {len(title.cells):,} headings but the rows have "
                f"{self._width:,} cells; if it is only a title, pass --no-header"
            )

    def _is_numbered_header(self, row: Row, later: list[Row]) -> bool:
        """Return whether a first row with numbers is headings, such as years. Raise if unsure."""
        over = self._value_kinds(row)
        if not row.numbers or not later or not self._fits(row):
            return False
        cells = [c.strip() for c, k in zip(row.cells, row.kinds, strict=True) if k in NUMBERS]
        values = [int(cell) if cell.isdecimal() and len(cell) < 9 else -1 for cell in cells]
        counts_up = values[0] in (0, 1) and values == [*range(values[0], values[0] + len(values))]
        are_years = len(values) > 1 and _are_years(cells) and values == sorted(set(values))
        are_years = are_years and not _are_years(later[0].cells[len(row.cells) - len(cells) :])
        below = "".join(self._value_kinds(other) for other in later)
        has_corner = row.kinds[0] in (EMPTY, TEXT) and row.numbers == len(row.kinds.rstrip()) - 1
        if has_corner and row.kinds[0] == EMPTY:
            is_indexed = all(other.cells[0].strip() for other in later)
            if self._is_labelled or (is_indexed and (are_years or (counts_up and not values[0]))):
                return True
        elif has_corner and (are_years or (counts_up and len(values) > 1 and TEXT in over)):
            return True
        if TEXT in over:
            column = next(
                at for at, kind in enumerate(row.kinds) if kind == TEXT and self._numeric[at]
            )
            raise UsageError(
                f"line {row.line:,}, column {column + 1:,}: {quote(row.cells[column])} is not a "
                "number, but other cells of the row are; if they are all headings, pass --header"
            )
        is_odd_one = FLOAT in below and INTEGER not in below
        if is_odd_one and (are_years or (counts_up and not values[0])):
            raise UsageError(
                f"line {row.line:,}: {quote(self._lines[row.line - 1])} may be headings or values, "
                "being the only row of integers; pass --header or --no-header"
            )
        return False


def _may_be_headings(row: Row, later: list[Row]) -> bool:
    """Return whether the row is rising integers unlike those below, such as pandas' 0, 1, 2."""
    cells = [cell.strip() for cell in row.cells]
    if len(cells) < 3 or not later or not all(c.isdecimal() and len(c) < 9 for c in cells):
        return False
    values = list(map(int, cells))
    if values == list(range(len(values))):
        return later[0].cells[0].strip() != str(len(values))  # or it is only counting
    return values == sorted(set(values)) and not any(INTEGER in other.kinds for other in later)


def _are_years(cells: list[str]) -> bool:
    return all(len(cell) == 4 and cell.isdecimal() and int(cell) in _YEARS for cell in cells)
