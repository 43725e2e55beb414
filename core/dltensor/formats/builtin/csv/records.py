"""Cuts lines into cells, and leaves out comments."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from dltensor.formats.builtin.csv.cells import count_numbers, kinds_of
from dltensor.model.errors import DamagedError

# As a delimiter: any run of spaces and tabs.
BLANKS = " "

# The number of its first line, and its cells.
Record: TypeAlias = tuple[int, list[str]]

# The error values of spreadsheets start with # too.
_HASH = r"\#(?!(?i:N/A|NA\b|NV\b|NAME\?|[A-Z/0]+!|\#+(?:[,;|\t]\s*[-+.\d])))"
_COMMENT = re.compile(rf"\ *(?:{_HASH}|%|//|```)")
_ANY_COMMENT = re.compile(r"\n\ *(?:\#|%|//|```)")
_BEFORE_REMARK = re.compile(rf"([-+.\d\seE,;|]*[\d.])(?: +{_HASH}|# )")
_WORD = re.compile(r'"((?:[^"]|"")*)"(?![^ \t])|([^ \t\v\f]+)')


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def has_comments(block: str) -> bool:
    """Whether `Splitter` might leave out a line of the block, or the end of one."""
    if not any(mark in block for mark in ("#", "%", "/", "`")):
        return False
    return bool(_ANY_COMMENT.search("\n" + block)) or (
        "#" in block
        and any(_BEFORE_REMARK.match(line) for line in block.split("\n") if "#" in line)
    )


class Splitter(NamedTuple):
    """`labelled_width` is the width of a table whose rows start with a label, such as #ff0000."""

    delimiter: str
    labelled_width: int = 0

    def records(
        self, lines: list[str], first: int, on_comment: Callable[[Record], None] | None = None
    ) -> tuple[list[Record], list[str]]:
        """Also gives the last lines, if they are a record whose quotes are still open."""
        found, numbered = list[Record](), enumerate(lines, first)
        for number, line in numbered:
            if "#" in line or "%" in line or "//" in line or "`" in line:
                if is_comment(line) and not self._is_labelled_row(line):
                    if on_comment:
                        on_comment((number, self._cut(line)))
                    continue
                if remark := _BEFORE_REMARK.match(line):
                    line = remark[1]
            if line == '""':  # how pandas keeps a lone NaN from looking like a blank line
                found.append((number, ["nan"]))
            elif '"' not in line or self.delimiter == BLANKS:
                found.append((number, self._cut(line)))
            elif cells := self._quoted(number, line, numbered):
                found.append((number, cells))
            else:
                return found, lines[number - first :]
        return found, []

    def _cut(self, line: str) -> list[str]:
        if self.delimiter != BLANKS:
            return line.split(self.delimiter)
        if line.isascii() and '"' not in line:
            return line.split() or [""]
        return [quoted or bare for quoted, bare in _WORD.findall(line)] or [""]

    def _quoted(self, number: int, line: str, rest: Iterator[tuple[int, str]]) -> list[str] | None:
        line = re.sub(f'" +(?={re.escape(self.delimiter)}|$)', '"', line) if '" ' in line else line
        feed = itertools.chain([line], ("\n" + text for _, text in rest))
        reader = csv.reader(feed, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            return next(reader)
        except csv.Error as error:
            if "end of data" in str(error):
                return None
            cause = "is too long, or never closed" if "limit" in str(error) else "has text after it"
            raise DamagedError(f"line {number:,}: a quoted cell {cause}") from None

    def _is_labelled_row(self, line: str) -> bool:
        cells = self._cut(line)
        if len(cells) != self.labelled_width:
            return False
        kinds = kinds_of(cells[1:])
        if line[1:2].isspace():  # only where the mark is the whole label, as among word vectors
            return len(cells[0]) == 1 and count_numbers(kinds) == len(kinds)
        return count_numbers(kinds) > 0
