"""Parses the rows, a block at a time: plain blocks through numpy, the others cell by cell.

Whether the table is integers is known only at its end. So every value is spooled as float64, and
the integers too large for that are spooled once more, exactly, with their positions.
"""

from __future__ import annotations

import array
import itertools
import re
from collections import defaultdict
from decimal import Decimal
from typing import Any

from dltensor.arrays.base import Array
from dltensor.formats.base import Input
from dltensor.formats.csv.cells import SWAP_MARKS, TRUTHS, decimal_mark, with_comma
from dltensor.formats.csv.columns import Cell, Columns, Finding
from dltensor.formats.csv.outline import Outline
from dltensor.formats.csv.records import BLANKS, Record, Splitter
from dltensor.formats.csv.rows import RowFilter
from dltensor.formats.text import lines
from dltensor.formats.text.numbers import has_fraction, loaded, overflowed, respelled
from dltensor.formats.text.spool import Spool
from dltensor.kernels import native
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, UsageError
from dltensor.model.lazy import NDArray, np
from dltensor.model.limits import Limit

_OPEN_ROW = Limit("the length of a row with line breaks in its cells", 4 << 20)
_NARROW = 6
_EXACT_BELOW = 2.0**53
_LONG_INTEGER = re.compile(r"(?<![\d.])\d{16,}(?![\d.eE])")


class Body:
    def __init__(self, file: Input, delimiter: str, outline: Outline) -> None:
        self._file, self._width, self._line = file, outline.width, outline.first_line
        self._splitter = Splitter(delimiter, outline.width if outline.is_labelled else 0)
        self._unfinished: list[str] = []
        self._values, self._large = self._spool(), self._spool()
        # For each block, the number of its rows and of its large integers.
        self._blocks: list[tuple[int, int]] = []
        self.decimal = file.options.decimal
        self.filter = RowFilter(outline)
        self.columns = Columns(outline.width, outline.header)

    def take(self, block: str) -> None:
        if self._unfinished or self.filter.is_waiting or not self._take_plain(block):
            held = self._unfinished + lines.split(block)
            records, self._unfinished = self._splitter.records(
                held, self._line, self.filter.comment
            )
            for batch in self.filter.rows(records):
                self._take_cells(batch)
            self._line += len(held) - len(self._unfinished)
            _OPEN_ROW.check(sum(map(len, self._unfinished)))

    def end(self) -> None:
        if self._unfinished:
            raise DamagedError(f"line {self._line:,}: a quoted cell is never closed")

    def array(self, kept: NDArray, dtype: DType) -> Array:
        shape = (self.columns.rows, int(kept.sum()))
        if dtype == FLOAT64 and kept.all():
            return self._values.array(dtype, shape)
        final, first, first_large = self._spool(), 0, 0
        for rows, count in self._blocks:
            values = self._values.array(FLOAT64, (rows, self._width), first).read_all()
            large = self._large.array(INT64, (count, 2), first_large).read_all()
            first, first_large = first + values.size, first_large + large.size
            if dtype != FLOAT64:
                values = np.where(np.abs(values) < _EXACT_BELOW, values, 0).astype(np.int64)
                values.reshape(-1)[large[:, 0]] = large[:, 1]
            final.append(values[:, kept] if not kept.all() else values)
        self._values.close()
        return final.array(dtype, shape)

    def _spool(self) -> Spool:
        return Spool(self._file.source.name, self._file.resources)

    def _store(self, values: NDArray, large: list[tuple[int, int]]) -> None:
        self.columns.count_rows(values)
        self._values.append(values)
        self._large.append(np.array(large, np.uint64))
        self._blocks.append((len(values), len(large)))

    def _take_plain(self, block: str) -> bool:
        """Whether the block was nothing but full rows of plainly spelled numbers."""
        delimiter = self._splitter.delimiter
        if not block.isascii() or not block or block.isspace():
            return False
        shows_point = self.decimal is None and "." in block
        if self.decimal == delimiter or (shows_point and delimiter == ";"):
            return False
        if self.decimal == ",":
            block = block.translate(SWAP_MARKS)
        is_float = has_fraction(block)
        dtype = np.float64 if is_float or "-0" in block else np.int64
        values, line_count = _plain_rows(block, delimiter, self._width, dtype)
        if values is None:
            return False
        values = values.astype(np.float64, copy=False)
        is_large = (np.abs(values) >= _EXACT_BELOW).any()
        if is_large and (overflowed(values, block) or _LONG_INTEGER.search(block)):
            return False
        self.decimal = "." if shows_point else self.decimal
        self.columns.is_float |= is_float
        self.filter.count += len(values)
        self._line += line_count
        self._store(values, [])
        return True

    def _take_cells(self, records: list[Record]) -> None:
        batch, columns = _Batch(records, self._width, self.columns), self.columns
        if self.decimal is None:
            mark = decimal_mark(batch.cells, self._splitter.delimiter)
            if isinstance(mark, int):
                raise UsageError(
                    f"{batch.cell(mark)} may have a decimal mark or a thousands mark, and no cell "
                    "near it shows which; pass --decimal . or --decimal ,"
                )
            self.decimal = mark
        values = batch.parse(self.decimal == ",")
        for at in np.flatnonzero(~columns.is_float).tolist():
            columns.is_float[at] = has_fraction("".join(batch.plain[at :: self._width]))
        large = batch.large_integers(values)
        batch.report()
        self._store(values.reshape(-1, self._width), large)


def _plain_rows(block: str, delimiter: str, width: int, dtype: Any) -> tuple[NDArray | None, int]:
    """Also gives the number of lines."""
    if native.chosen() != "numpy" and delimiter.isascii():
        from dltensor.kernels import _native

        rows = np.empty((min(block.count("\n"), len(block) // width) + 1, width))
        if (count := _native.parse_rows(block, delimiter, width, rows)) > 0:
            return rows[:count], count
    if width <= _NARROW and block.endswith("\n"):
        # numpy is quicker on one long line than on many short ones, but cannot then count cells.
        full_row = (delimiter * (width - 1) + "\n").encode()
        marks = block.encode().translate(None, bytes(range(256)).translate(None, full_row))
        count = len(marks) // width
        if marks == full_row * count:
            values = loaded([block[:-1].replace("\n", delimiter)], dtype, delimiter)
            if values is not None and values.size == count * width:
                return values.reshape(count, width), count
    held = lines.split(block)
    values = loaded(held, dtype, None if delimiter == BLANKS else delimiter)
    # numpy skips empty lines, which in one column are cells.
    if values is None or values.shape[1] != width or (width == 1 and len(values) != len(held)):
        return None, 0
    return values, len(held)


class _Batch:
    """The cells of some rows, end to end. `plain` has them as `float` reads them."""

    def __init__(self, records: list[Record], width: int, columns: Columns) -> None:
        self._records, self._width, self._columns = records, width, columns
        self.cells = list(itertools.chain.from_iterable(cells for _, cells in records))
        self._found: dict[Finding, list[int]] = defaultdict(list)

    def cell(self, at: int) -> Cell:
        row, column = divmod(at, self._width)
        return Cell(self._records[row][0], column, self.cells[at].strip())

    def parse(self, has_decimal_comma: bool) -> NDArray:
        joined = "\0".join(self.cells).replace("_", "!")  # float would read 2020_01 as a number
        self.plain = (joined.translate(SWAP_MARKS) if has_decimal_comma else joined).split("\0")
        values, rest = array.array("d"), iter(self.plain)
        known: dict[str, tuple[str, Finding | None]] = {}
        while len(values) < len(self.plain):
            try:
                values.extend(map(float, rest))  # which keeps what came before a failure
            except ValueError:
                at = len(values)
                if (meaning := known.get(cell := self.plain[at])) is None:
                    meaning = known[cell] = self._meaning(cell)
                self.plain[at], finding = meaning
                values.append(float(meaning[0]))
                if finding:
                    self._found[finding].append(at)
        return np.frombuffer(values, np.float64)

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

    def large_integers(self, values: NDArray) -> list[tuple[int, int]]:
        """Their positions and their lowest 64 bits."""
        large, columns = [], self._columns
        for at in np.flatnonzero(np.abs(values) >= _EXACT_BELOW).tolist():
            plain, value = self.plain[at], float(values[at])
            if abs(value) == np.inf:
                if "inf" not in plain.lower():
                    self._found[columns.too_large].append(at)
            elif not has_fraction(plain):
                exact = int(Decimal(plain))  # int refuses a long row of leading zeros
                large.append((at, exact % 2**64))
                if exact != value:
                    self._found[columns.inexact].append(at)
                if not -(2**63) <= exact < 2**63:
                    past = columns.past_int64 if 0 < exact < 2**64 else columns.past_uint64
                    past[at % self._width] = True
        return large

    def report(self) -> None:
        columns = self._columns
        for finding, places in self._found.items():
            owners = np.array(places) % self._width
            for column, index in zip(*np.unique(owners, return_index=True), strict=True):
                is_placed = finding not in (columns.empty, columns.missing)
                if is_placed and not finding.counts[column]:
                    finding.first[int(column)] = self.cell(places[index])
            finding.counts += np.bincount(owners, minlength=self._width)
        for at in self._found[columns.texts]:
            columns.note_word(at % self._width, self.cells[at])
