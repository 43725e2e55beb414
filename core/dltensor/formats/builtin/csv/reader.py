"""Reads a table in one pass, and recognizes one in a file whose suffix does not tell."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress

from dltensor.arrays.entry import Entry
from dltensor.formats import foreign
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.csv import dialect
from dltensor.formats.builtin.csv.body import Body
from dltensor.formats.builtin.csv.dialect import BLANKS, TEXT, count_numbers, is_comment, kinds_of
from dltensor.formats.builtin.csv.outline import Outline, find_outline
from dltensor.formats.builtin.csv.prose import refuse_prose
from dltensor.formats.shared.text import parsing
from dltensor.model.errors import DamagedError, UnknownFormatError
from dltensor.model.info import Metadata, Other

_LONG_ROW = 1 << 18
# For each length, the number of rows at least that long at which the sample ends.
_ENOUGH_ROWS = {0: 200, 1 << 9: 20, _LONG_ROW: 3}
_MOST_SAMPLE_LINES = 100_000


def recognizes(file: Input) -> bool:
    """Return whether most of the first lines are rows. Prose with a figure in it is not one."""
    if parsing.is_gzip(file) and file.name.lower().endswith((".csv.gz", ".tsv.gz", ".txt.gz")):
        return True
    if foreign.octave_table_shape(file):
        return True
    text = parsing.peek(file)
    if not text or text.lstrip().startswith(("{", "[", "<")):
        return False
    sample, _ = _sample(iter([text]))
    rows = [line for line in sample if line.strip() and not is_comment(line)]
    words = [kinds_of([row[:100]]) for row in rows]
    if 2 * count_numbers("".join(words)) >= max(len(rows), 1):
        return True
    for delimiter in dialect.given_delimiter(file.options) or (*"\t;|,", BLANKS):
        trial = dialect.try_delimiter(sample, delimiter)
        if 2 * trial.rows_without_text >= max(len(rows), 1):
            return True
        is_mostly_numbers = trial.numbers * (1.5 if delimiter == BLANKS else 4) >= trial.cells
        if trial.rows > 1 and 2 * trial.rows > len(rows) and is_mostly_numbers:
            return True
    return False


def read(file: Input) -> Contents:
    if not file.options.from_format and (shape := foreign.octave_table_shape(file)):
        with suppress(DamagedError):  # other variables need not fit the first one's columns
            contents = _read_table(file)
            (entry,) = contents.entries.values()
            if math.prod(entry.shape) == math.prod(shape) and not contents.others:
                return contents
        raise foreign.several_octave_variables()
    try:
        return _read_table(file)
    except DamagedError as error:
        # A .txt file need not be a table, and is then not a damaged one.
        is_claimed = file.options.from_format or not file.name.lower().endswith(".txt")
        if is_claimed or recognizes(file):
            raise
        detail = f"this text does not look like a table, and fails as one at {error.detail}"
        raise UnknownFormatError(detail) from error


def _read_table(file: Input) -> Contents:
    delimiter, blocks = dialect.given_delimiter(file.options), parsing.blocks(file)
    sample, rest = _sample(blocks)
    if sample and (declared := dialect.declared_delimiter(sample[0])):
        delimiter, sample[0] = delimiter or declared, ""
    if not delimiter:
        refuse_prose(sample)
    filled = [line for line in sample if line.strip()]
    # Where every row starts like #1001, those are labels: a file of only comments has no point.
    are_tagged = len(filled) > 1 and all(re.match(r"#\w", line) for line in filled[1:])
    are_tagged = are_tagged and not count_numbers(kinds_of(re.split("[,;|\t ]", filled[0])[:1]))
    rows = [line.removeprefix("#") for line in sample] if are_tagged else sample
    delimiter = delimiter or dialect.find_delimiter(rows, file.options.decimal)
    splitter = dialect.Splitter(delimiter, filled[1].count(delimiter) + 1 if are_tagged else 0)
    outline = find_outline(splitter.records(sample, 1)[0], sample, delimiter, file.options.header)

    body = Body(file, delimiter, outline)
    start = [line + "\n" for line in sample[outline.first_line - 1 :]] + [rest]
    if sum(map(len, start)) < 4 * _LONG_ROW:  # more cells at once say more of the decimal mark
        start = ["".join(start)]
    for block in itertools.chain(start, blocks):
        body.take(block)
    body.end()
    kept, others = body.columns.choose(body.decimal)
    data = body.array(kept, body.columns.dtype(kept))

    contents = Contents(nameless=True, warnings=file.contents.warnings)
    contents.add_metadata(_title_and_comments(sample, outline))
    if any(headings := list(itertools.compress(outline.header, kept))):
        contents.add_metadata({"columns": headings})
    if outline.header[:1] == [""] and kept[0] and kept[1:].any():
        contents.warnings.append(
            "column 1 has no heading, so it may be an index; "
            "`dlt convert --slice ':,1:'` leaves it out"
        )
    if outline.may_start_with_headings:
        contents.warnings.append(
            "the first row was read as values, but may be headings; see --header"
        )
    contents.others = [
        Other(f"line {row.line}", f"text above the table: {parsing.quote(sample[row.line - 1])}")
        for row in outline.titles
        if row.numbers and TEXT in row.kinds
    ]
    contents.others += others + body.filter.others()
    contents.add(Entry.dense(file.stem, data))
    return contents


def _sample(blocks: Iterator[str]) -> tuple[list[str], str]:
    """Return the first lines, and the rest of the block in which they end."""
    sample, wanted, spent = list[str](), dict(_ENOUGH_ROWS), 0
    for block in blocks:
        used = 0
        for line in parsing.split(block):
            sample.append(line)
            used += len(line) + 1
            if line.strip() and not is_comment(line):
                wanted = {least: n - (len(line) >= least) for least, n in wanted.items()}
            is_too_much = (
                spent + used > parsing.LINE_LENGTH.most or len(sample) > _MOST_SAMPLE_LINES
            )
            if is_too_much or not all(wanted.values()):
                return sample, block[used:]
        spent += used
    return sample, ""


def _title_and_comments(sample: list[str], outline: Outline) -> Metadata:
    titles = [" ".join(filter(None, map(str.strip, row.cells))) for row in outline.titles]
    comments = []
    for number, line in enumerate(sample, 1):
        if is_comment(line):
            comments.append(line.strip().lstrip("#%/`").strip())
        elif number >= outline.first_line and line.strip():
            break
    found = {"title": "\n".join(titles), "comments": "\n".join(comments).strip()}
    return {key: text for key, text in found.items() if text}
