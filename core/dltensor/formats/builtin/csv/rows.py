"""Picks the rows of the table from its records, and accounts for the other records."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from dltensor.formats.builtin.csv.cells import NUMBERS, TEXT, kind_of, kinds_of
from dltensor.formats.builtin.csv.outline import Outline
from dltensor.formats.builtin.csv.records import Record
from dltensor.formats.shared.text.lines import shown
from dltensor.model.errors import DamagedError
from dltensor.model.info import Other
from dltensor.model.lazy import NDArray, np
from dltensor.model.units import counted

_MOST_NOTES, _GAPS_AT_ONCE, _WORDS_TRIED = 20, 1 << 16, 4
_TOTALS = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt):?\s*", re.IGNORECASE)
_ANY_TOTALS = re.compile(rf"\0(?i:{_TOTALS.pattern})\0")


class RowFilter:
    """Totals, prose and the empty lines of one column wait to see whether another row follows."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._repeat = outline.header if TEXT in kinds_of(outline.header) else None
        self._words = [word for word in outline.header if kind_of(word) == TEXT][:_WORDS_TRIED]
        self._gaps = 0
        self._totals: Record | None = None
        self._notes: list[Record] = []
        # For each sort of row that is skipped, the line of the first and their number.
        self._skipped: dict[str, tuple[int, int]] = {}
        self.count = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._gaps or self._notes or self._totals)

    def rows(self, records: list[Record]) -> Iterator[list[Record]]:
        """Batches of rows, each of the table's width."""
        batch, width = list[Record](), self._outline.width
        for record in records:
            line, cells = record
            if len(cells) != width or not cells[-1].strip() or cells == self._repeat:
                if not (fitted := self._fitted(line, cells)):
                    continue
                record = line, fitted
            if self._notes:
                raise self._ragged(*self._notes[0])
            if self._totals:
                batch.append(self._totals)
                self._totals = None
            if width > 1 and self.count and _TOTALS.fullmatch(cells[0]):
                self._totals = record
                continue
            while self._gaps:
                count = min(self._gaps, _GAPS_AT_ONCE)
                batch += [(line, [""])] * count
                self._gaps -= count
                if len(batch) >= _GAPS_AT_ONCE:
                    yield batch
                    batch = []
            batch.append(record)
            self.count += 1
        if batch:
            yield batch

    def are_ordinary(self, cells: list[str], places: NDArray) -> bool:
        """Whether `rows` would surely pass some full rows as they are.

        It is given only their cells that are not plain numbers, and the indexes of those.
        """
        width = self._outline.width
        if width == 1:
            return all(map(str.strip, cells)) and not self._may_repeat(cells)
        labels = itertools.compress(cells, (places % width == 0).tobytes())
        if self._may_repeat(cells) or _ANY_TOTALS.search("\0".join(["", *labels, ""])):
            return False
        runs = np.flatnonzero(places[width - 1 :] - places[: 1 - width] == width - 1)
        for first in runs[places[runs] % width == 0].tolist():  # the rows with no plain number
            filled = any(map(str.strip, cells[first + 1 : first + width]))
            if not filled and not (self._outline.is_labelled and cells[first].strip()):
                return False
        return True

    def _may_repeat(self, cells: list[str]) -> bool:
        return bool(self._repeat) and all(word in cells for word in self._words)

    def comment(self, record: Record) -> None:
        """`# of users,30,40` may have been meant as a row, so it must not vanish."""
        line, cells = record
        if len(cells) == self._outline.width > 1 and not kinds_of(cells[1:]).strip(NUMBERS):
            self._skip(line, "comment that looks like a row; quote its first cell if it is one")

    def others(self) -> list[Other]:
        found = [
            Other(f"line {line}", what if count == 1 else f"{what}, and {count - 1:,} more")
            for what, (line, count) in self._skipped.items()
        ]
        if self._totals:
            found.append(Other(f"line {self._totals[0]}", "last row, of totals"))
        for line, cells in self._notes:
            found.append(Other(f"line {line}", f"text below the table: {shown(' '.join(cells))}"))
        return found

    def _fitted(self, line: int, cells: list[str]) -> list[str] | None:
        width, filled = self._outline.width, len(cells)
        while filled and not cells[filled - 1].strip():
            filled -= 1
        if not filled:
            has_begun = bool(self.count or self._outline.header)
            if width == 1:
                self._gaps += has_begun
            elif len(cells) > 1:
                self._skip(line, "row of empty cells")
            return None
        if self._repeat and cells[:width] == self._repeat:
            self._skip(line, "repeat of the headings")
            return None
        fits = self._outline.least <= len(cells) and filled <= width
        if self._is_note(cells[:filled], fits) and len(self._notes) < _MOST_NOTES:
            self._notes.append((line, cells[:filled]))
            return None
        if not fits:
            raise self._ragged(*(self._notes[0] if self._notes else (line, cells)))
        return (cells + [""] * (width - len(cells)))[:width]

    def _is_note(self, cells: list[str], fits: bool) -> bool:
        """Such as `Source: the survey`. A lone label is a row that was cut off."""
        if fits and (self._outline.is_labelled or len(cells) > 1 or self._outline.width == 1):
            return False
        is_prose = re.search(r"[^\W\d]{2}[:\s]", " ".join(cells).strip())
        kinds = kinds_of(cells)
        is_row = self._outline.is_labelled and kinds.strip(TEXT)
        return bool(is_prose) and kinds[0] == TEXT and not is_row

    def _skip(self, line: int, what: str) -> None:
        first, count = self._skipped.get(what, (line, 0))
        self._skipped[what] = first, count + 1

    def _ragged(self, line: int, cells: list[str]) -> DamagedError:
        width = self._outline.width
        return DamagedError(
            f"line {line:,}, column {min(len(cells), width) + 1:,}: the row has "
            f"{counted(len(cells), 'cell')} where the table has {width:,}"
        )
