"""Tells prose with a few figures in it from a table with a few titles."""

from __future__ import annotations

import re
from collections import Counter

from dltensor.formats.builtin.csv.dialect import (
    FLOAT,
    INTEGER,
    TEXT,
    count_numbers,
    is_comment,
    kinds_of,
    try_delimiter,
)
from dltensor.model.errors import UnknownFormatError

# Four words in a row, or the full stop of a script that has no spaces.
_SENTENCE = re.compile(r"\b(?:[^\W\d_]++[,.:]? ){3}[^\W\d_]|\u3002")
_CHARS_TRIED = 400


def refuse_prose(sample: list[str]) -> None:
    """Raise if the first lines have more sentences than there are numbers in rows among them."""
    lines = [line for line in sample if line.strip() and not is_comment(line)]
    sentences = sum(_is_sentence(line[:_CHARS_TRIED]) for line in lines)
    if sentences < 2:
        return
    has_headings = len(lines[0].split()) == len(lines[1].split()) > 1
    if sentences - has_headings <= _numbers_between_blanks(lines):
        return
    # Half, because in a table whose rows are sentences with a score some scores may be missing.
    if all(2 * try_delimiter(lines, delimiter).numbers < sentences for delimiter in "\t;|,"):
        raise UnknownFormatError(
            "this text is mostly sentences, not a table; if it has one, pass --delimiter"
        )


def _is_sentence(line: str) -> bool:
    """A row of marks for missing values, such as NA, is not one."""
    return bool(_SENTENCE.search(line)) and TEXT in kinds_of(line.split())


def _numbers_between_blanks(lines: list[str]) -> int:
    """Count the numbers in lines that have no words, or have them where most lines do."""
    rows = (kinds_of(line[:_CHARS_TRIED].split()).replace(FLOAT, INTEGER) for line in lines)
    return sum(
        count * count_numbers(kinds)
        for kinds, count in Counter(rows).items()
        if TEXT not in kinds or 2 * count > len(lines)
    )
