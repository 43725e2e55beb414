"""The dialect of a table: its delimiter, decimal mark and comments, and the kinds of its cells.

The delimiter is found by trying each on the first lines. Where two fit, the user has to choose.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from dltensor.formats.base import ReadOptions
from dltensor.formats.shared.text.parsing import has_fraction, normalize_number, quote
from dltensor.model.errors import DamagedError, UsageError

# One letter for each cell, so that a row's kinds are a string.
INTEGER, FLOAT, TRUTH, MISSING, TEXT, EMPTY = "i", "f", "b", "m", "t", " "
NUMBERS = INTEGER + FLOAT + TRUTH
TRUTHS = {"true": "1", "false": "0"}
# With the marks exchanged, numbers with a decimal comma are read like any others.
SWAP_MARKS = str.maketrans(",.", ".,")

_PLAIN = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,9})?")
_ENOUGH_VOTES = 200

# As a delimiter: any run of spaces and tabs.
BLANKS = " "

# A row as it is in the file: the number of its first line, and its cells.
Record: TypeAlias = tuple[int, list[str]]

# The error values of spreadsheets start with # too.
_HASH = r"\#(?!(?i:N/A|NA\b|NV\b|NAME\?|[A-Z/0]+!|\#+(?:[,;|\t]\s*[-+.\d])))"
_COMMENT = re.compile(rf"\ *(?:{_HASH}|%|//|```)")
_ANY_COMMENT = re.compile(r"\n\ *(?:\#|%|//|```)")
_COMMENT_LINES = re.compile(rf"{_ANY_COMMENT.pattern}.*(?:{_ANY_COMMENT.pattern}.*)*")
_BEFORE_REMARK = re.compile(rf"([-+.\d\seE,;|]*[\d.])(?: +{_HASH}|# )")
_WORD = re.compile(r'"((?:[^"]|"")*)"(?![^ \t])|([^ \t\v\f]+)')

# Of two delimiters that do equally well the earlier wins: commas also occur within numbers.
_USUAL_DELIMITERS = "\t;|,"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": BLANKS, "comma": ",", "semicolon": ";"}
_CELLS_TRIED = 100


def normalize_comma_number(cell: str) -> str | None:
    """Do as `normalize_number` for a decimal comma. Take a final comma for a delimiter."""
    return None if cell.rstrip().endswith(",") else normalize_number(cell.translate(SWAP_MARKS))


def kind_of(cell: str) -> str:
    """Return the letter for what a cell holds. A number may have either decimal mark."""
    if plainly := _PLAIN.fullmatch(cell):
        return FLOAT if plainly.lastindex else INTEGER
    word = cell.strip().lower()
    if not word or word in TRUTHS:
        return TRUTH if word else EMPTY
    plain = normalize_number(word) or normalize_comma_number(word)
    if plain is None:
        return TEXT
    if plain == "nan" and word != "nan":
        return MISSING
    return FLOAT if has_fraction(plain) else INTEGER


def kinds_of(cells: Iterable[str]) -> str:
    return "".join(map(kind_of, cells))


def count_numbers(kinds: str) -> int:
    return sum(map(kinds.count, NUMBERS))


def decimal_mark(cells: list[str], delimiter: str) -> str | int | None:
    """Return the decimal mark that most cells need, or None if no number has one.

    If cells such as 1,234 leave it open, return the index of the first of them.
    """
    votes, doubtful, has_points = Counter[str](), None, False
    for at, cell in enumerate(cells):
        if "." not in cell and "," not in cell:
            continue
        as_point, as_comma = normalize_number(cell), normalize_comma_number(cell)
        if bool(as_point) != bool(as_comma):
            votes["." if as_point else ","] += 1
        elif as_point and "." in cell and delimiter == ",":
            votes["."] += 1
        elif as_point:
            has_points = True
            # Semicolons are the delimiter of the countries where 1.234 is over a thousand.
            if doubtful is None and ("," in cell or delimiter == ";"):
                doubtful = at
        if votes.total() == _ENOUGH_VOTES:
            break
    if votes:
        return "," if votes[","] > votes["."] else "."
    return "." if has_points and doubtful is None else doubtful


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


def around_comments(block: str) -> list[str]:
    """Cut a block before and after each run of lines that start like comments."""
    if not any(mark in block for mark in "#%/`"):
        return [block]
    runs = _COMMENT_LINES.finditer(block)
    cuts = [0, *(at + 1 for run in runs for at in run.span()), len(block)]
    return list(filter(None, (block[start:stop] for start, stop in itertools.pairwise(cuts))))


def has_comments(block: str) -> bool:
    """Return whether `Splitter` might leave out a line of the block, or the end of one."""
    if not any(mark in block for mark in ("#", "%", "/", "`")):
        return False
    return bool(_ANY_COMMENT.search("\n" + block)) or (
        "#" in block
        and any(_BEFORE_REMARK.match(line) for line in block.split("\n") if "#" in line)
    )


class Splitter(NamedTuple):
    """Cuts lines into cells, and leaves out comments.

    `labelled_width` is the width of a table whose rows start with a label, which may look like a
    comment, as #ff0000 does.
    """

    delimiter: str
    labelled_width: int = 0

    def records(
        self, lines: list[str], first: int, on_comment: Callable[[Record], None] | None = None
    ) -> tuple[list[Record], list[str]]:
        """Return the records, and the last lines if they end within a quoted cell."""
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


class Trial(NamedTuple):
    """A delimiter's score, over the lines that it cuts in several cells, one of them a number."""

    delimiter: str
    rows: int = 0
    rows_without_text: int = 0
    cells: int = 0
    numbers: int = 0
    digits_in_numbers: int = 0


def given_delimiter(options: ReadOptions) -> str | None:
    """Return the character that `--delimiter` names, if any. Check it and `--decimal`."""
    if options.decimal not in (None, ".", ","):
        raise UsageError(f'--decimal is "{options.decimal}"; it must be . or ,')
    if options.delimiter is None:
        return None
    char = _DELIMITER_NAMES.get(options.delimiter.lower(), options.delimiter)
    if len(char) != 1 or char.isalnum() or char in '"\r\n\0.+-#':
        raise UsageError(
            f'--delimiter is "{options.delimiter}"; it must be tab, space, '
            "or one character that is not a quote, a # or part of a number"
        )
    return char


def declared_delimiter(line: str) -> str | None:
    """Return the delimiter of a line such as Excel's `sep=;`, or None for any other line."""
    found = re.fullmatch(r'(?i)"?sep=([\t ,;|:^~])"?[\t,;]*', line)
    return found[1] if found else None


def try_delimiter(lines: list[str], delimiter: str) -> Trial:
    starts = [line if '"' in line else line[: 40 * _CELLS_TRIED] for line in lines]
    try:
        records, _ = Splitter(delimiter).records(starts, 1)
    except DamagedError:
        return Trial(delimiter)
    rows = clean = cells = numbers = digits = 0
    for _, row in records:
        kinds = kinds_of(row[:_CELLS_TRIED]).rstrip()
        # One number before a tab or a semicolon may be two, and one before a comma cannot.
        is_cut = len(kinds) > 1 or (len(row) > 1 and "," not in row[0])
        if is_cut and (count := count_numbers(kinds)):
            rows, clean = rows + 1, clean + (TEXT not in kinds)
            cells, numbers = cells + len(kinds), numbers + count
            spelled = "".join(c for c, kind in zip(row, kinds, strict=False) if kind in NUMBERS)
            digits += sum(map(spelled.count, "0123456789"))
    return Trial(delimiter, rows, clean, cells, numbers, digits)


def find_delimiter(lines: list[str], decimal: str | None) -> str:
    text = "\n".join(lines)
    usual = [c for c in _USUAL_DELIMITERS if c in text and (c != decimal or '"' in text)]
    trials = [trial for char in usual if (trial := try_delimiter(lines, char)).rows]
    best = max(trials, key=lambda trial: trial.digits_in_numbers, default=None)
    blanks = try_delimiter(lines, BLANKS)
    if best is None:
        # With one column, a later line that has a comma is then an error and not a guess.
        return BLANKS if blanks.rows else next(iter(usual), ";" if decimal == "," else ",")
    gain = blanks.digits_in_numbers - best.digits_in_numbers
    if gain > 0 and blanks.rows_without_text > best.rows_without_text:
        return BLANKS
    if best.delimiter == "," and not decimal:
        rows = [line for line in lines if line.strip() and not is_comment(line)]
        if not any("," in row and not re.search(r"\d", row) for row in rows):  # such as headings
            _refuse_doubtful_commas(best, blanks, rows, lines)
    return best.delimiter


def _refuse_doubtful_commas(
    commas: Trial, blanks: Trial, rows: list[str], lines: list[str]
) -> None:
    is_as_clean = blanks.rows_without_text >= commas.rows_without_text > 0
    if is_as_clean or (blanks.numbers > commas.numbers and blanks.rows == commas.rows):
        raise UsageError(
            f"line {lines.index(rows[-1]) + 1:,}: {quote(rows[-1])} may be cut at commas or at "
            "blanks; pass --delimiter , or --delimiter space"
        )
    title = rows.pop(0) if kind_of(rows[0]) == TEXT else None
    if rows and all(kind_of(row) != TEXT and " " not in row for row in rows):
        clues = [row for row in rows if "," not in row or re.search(r",0\d", row)]
        if clues or (title and "," not in title):
            row = (clues or rows)[0]
            raise UsageError(
                f"line {lines.index(row) + 1:,}: {quote(row)} leaves it open whether this is one "
                "column or two; pass --delimiter , for two, --decimal , for one with decimal "
                "commas, or --delimiter tab --decimal . for one with thousands"
            )
