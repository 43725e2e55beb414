"""What a cell is, and which decimal mark a set of them uses."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from dltensor.formats.shared.text.numbers import has_fraction, respelled

# One letter for each cell, so that a row's kinds are a string.
INTEGER, FLOAT, TRUTH, MISSING, TEXT, EMPTY = "i", "f", "b", "m", "t", " "
NUMBERS = INTEGER + FLOAT + TRUTH
TRUTHS = {"true": "1", "false": "0"}
# With the marks exchanged, numbers with a decimal comma are read like any others.
SWAP_MARKS = str.maketrans(",.", ".,")

_PLAIN = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,9})?")
_ENOUGH_VOTES = 200


def with_comma(cell: str) -> str | None:
    """`respelled` for a decimal comma. One that ends the cell is more likely a delimiter."""
    return None if cell.rstrip().endswith(",") else respelled(cell.translate(SWAP_MARKS))


def kind_of(cell: str) -> str:
    """With either decimal mark."""
    if plainly := _PLAIN.fullmatch(cell):
        return FLOAT if plainly.lastindex else INTEGER
    word = cell.strip().lower()
    if not word or word in TRUTHS:
        return TRUTH if word else EMPTY
    plain = respelled(word) or with_comma(word)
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
    """The mark that most cells need. If cells such as 1,234 leave it open, the first one's index.

    None if no number has a mark.
    """
    votes, doubtful, has_points = Counter[str](), None, False
    for at, cell in enumerate(cells):
        if "." not in cell and "," not in cell:
            continue
        as_point, as_comma = respelled(cell), with_comma(cell)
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
