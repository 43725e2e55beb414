"""Parses the rows, a block at a time: regular blocks in bulk, the others line by line.

Whether the table is integers is known only at its end. So every value is spooled as float64, and
the integers too large for that are spooled once more, exactly, with their positions.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from dltensor.arrays.base import Array
from dltensor.formats.base import Input
from dltensor.formats.builtin.csv.batch import EXACT_BELOW, Batch
from dltensor.formats.builtin.csv.bulk import mixed_rows, plain_rows
from dltensor.formats.builtin.csv.cells import SWAP_MARKS, decimal_mark
from dltensor.formats.builtin.csv.columns import Columns
from dltensor.formats.builtin.csv.outline import Outline
from dltensor.formats.builtin.csv.records import Record, Splitter, has_comments
from dltensor.formats.builtin.csv.rows import RowFilter
from dltensor.formats.shared.text import lines
from dltensor.formats.shared.text.numbers import has_fraction, overflowed
from dltensor.formats.shared.text.spool import Spool
from dltensor.model.dtype import FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, UsageError
from dltensor.model.lazy import NDArray, np
from dltensor.model.limits import Limit

_OPEN_ROW = Limit("the length of a row with line breaks in its cells", 4 << 20)
# Quotes, and the letters that are not in 1e3, nan or infinity. Labels mostly show one at a glance.
_NOT_PLAIN, _GLANCE = re.compile(r'(?i)["b-dghj-mo-su-xz]'), 256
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
        is_between_rows = not self._unfinished and not self.filter.is_waiting
        if is_between_rows and (self._take_plain(block) or self._take_mixed(block)):
            return
        held = self._unfinished + lines.split(block)
        records, self._unfinished = self._splitter.records(held, self._line, self.filter.comment)
        for batch in self.filter.rows(records):
            self._take_records(batch)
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
                values = np.where(np.abs(values) < EXACT_BELOW, values, 0).astype(np.int64)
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
        if (
            not block.isascii()
            or not block
            or block.isspace()
            or _NOT_PLAIN.search(block, 0, _GLANCE)
        ):
            return False
        shows_point = self.decimal is None and "." in block
        if self.decimal == delimiter or (shows_point and delimiter == ";"):
            return False
        if self.decimal == ",":
            block = block.translate(SWAP_MARKS)
        is_float = has_fraction(block)
        dtype = np.float64 if is_float or "-0" in block else np.int64
        values, line_count = plain_rows(block, delimiter, self._width, dtype)
        if values is None:
            return False
        values = values.astype(np.float64, copy=False)
        is_large = (np.abs(values) >= EXACT_BELOW).any()
        if is_large and (overflowed(values, block) or _LONG_INTEGER.search(block)):
            return False
        self.decimal = "." if shows_point else self.decimal
        self.columns.is_float |= is_float
        self.filter.count += len(values)
        self._line += line_count
        self._store(values, [])
        return True

    def _take_mixed(self, block: str) -> bool:
        """Whether the block was nothing but full rows, whatever their cells."""
        if has_comments(block):
            return False
        mixed = mixed_rows(block, self._splitter.delimiter, self._width, self.decimal)
        if mixed is None or not self.filter.are_ordinary(mixed.cells, mixed.places):
            return False
        values, large = mixed.values.reshape(-1, self._width), list[tuple[int, int]]()
        if mixed.cells:
            numbers = range(self._line, self._line + len(values))
            mixed.values[mixed.places], large = self._parse(mixed.cells, mixed.places, numbers)
        self.columns.is_float |= mixed.has_fraction
        self.filter.count += len(values)
        self._line += len(values)
        self._store(values, large)
        return True

    def _take_records(self, records: list[Record]) -> None:
        cells = list(itertools.chain.from_iterable(cells for _, cells in records))
        values, large = self._parse(cells, np.arange(len(cells)), [line for line, _ in records])
        self._store(values.reshape(-1, self._width), large)

    def _parse(
        self, cells: list[str], places: NDArray, line_numbers: Sequence[int]
    ) -> tuple[NDArray, list[tuple[int, int]]]:
        batch = Batch(cells, places, line_numbers, self.columns)
        if self.decimal is None:
            mark = decimal_mark(cells, self._splitter.delimiter)
            if isinstance(mark, int):
                raise UsageError(
                    f"{batch.cell(mark)} may have a decimal mark or a thousands mark, and no cell "
                    "near it shows which; pass --decimal . or --decimal ,"
                )
            self.decimal = mark
        return batch.parse(self.decimal == ",")
