"""Finds the delimiter by trying each on the first lines. Where two fit, it asks."""

from __future__ import annotations

import re
from typing import NamedTuple

from dltensor.formats.builtin.csv.cells import NUMBERS, TEXT, count_numbers, kind_of, kinds_of
from dltensor.formats.builtin.csv.records import BLANKS, Splitter, is_comment
from dltensor.formats.options import ReadOptions
from dltensor.formats.shared.text.lines import shown
from dltensor.model.errors import DamagedError, UsageError

# Of two that do equally well the earlier wins: commas are also found within numbers.
_USUAL = "\t;|,"
_NAMES = {"tab": "\t", "\\t": "\t", "space": BLANKS, "comma": ",", "semicolon": ";"}
_CELLS_TRIED = 100


class Trial(NamedTuple):
    """How a delimiter does on the lines that it cuts in several cells, with a number among them."""

    delimiter: str
    rows: int = 0
    rows_without_text: int = 0
    cells: int = 0
    numbers: int = 0
    digits_in_numbers: int = 0


def given_delimiter(options: ReadOptions) -> str | None:
    """Checks `--decimal` too."""
    if options.decimal not in (None, ".", ","):
        raise UsageError(f'--decimal is "{options.decimal}"; it must be . or ,')
    if options.delimiter is None:
        return None
    char = _NAMES.get(options.delimiter.lower(), options.delimiter)
    if len(char) != 1 or char.isalnum() or char in '"\r\n\0.+-#':
        raise UsageError(
            f'--delimiter is "{options.delimiter}"; it must be tab, space, '
            "or one character that is not a quote, a # or part of a number"
        )
    return char


def declared_delimiter(line: str) -> str | None:
    found = re.fullmatch(r'(?i)"?sep=([\t ,;|:^~])"?[\t,;]*', line)
    return found[1] if found else None


def tried(lines: list[str], delimiter: str) -> Trial:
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
    usual = [c for c in _USUAL if c in text and (c != decimal or '"' in text)]
    trials = [trial for char in usual if (trial := tried(lines, char)).rows]
    best = max(trials, key=lambda trial: trial.digits_in_numbers, default=None)
    blanks = tried(lines, BLANKS)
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
            f"line {lines.index(rows[-1]) + 1:,}: {shown(rows[-1])} may be cut at commas or at "
            "blanks; pass --delimiter , or --delimiter space"
        )
    title = rows.pop(0) if kind_of(rows[0]) == TEXT else None
    if rows and all(kind_of(row) != TEXT and " " not in row for row in rows):
        signs = [row for row in rows if "," not in row or re.search(r",0\d", row)]
        if signs or (title and "," not in title):
            row = (signs or rows)[0]
            raise UsageError(
                f"line {lines.index(row) + 1:,}: {shown(row)} leaves it open whether this is one "
                "column or two; pass --delimiter , for two, --decimal , for one with decimal "
                "commas, or --delimiter tab for one with thousands"
            )
