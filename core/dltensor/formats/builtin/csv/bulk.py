"""Parses a whole block at once, where its rows are regular. The C loops are only shortcuts."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from dltensor.formats.builtin.csv.records import BLANKS
from dltensor.formats.shared.text import lines
from dltensor.formats.shared.text.numbers import loaded
from dltensor.kernels import native
from dltensor.model.lazy import NDArray, np

_NARROW = 6
_FRACTION, _OTHER = 1, 2  # as in kernels/_text.h


class Mixed(NamedTuple):
    """Rows of plain numbers, but for `cells`, whose indexes in the flat `values` are `places`.

    `has_fraction` tells, for each column, whether one of its plain numbers is not an integer.
    """

    values: NDArray
    has_fraction: NDArray
    cells: list[str]
    places: NDArray


def plain_rows(block: str, delimiter: str, width: int, dtype: Any) -> tuple[NDArray | None, int]:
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


def mixed_rows(block: str, delimiter: str, width: int, decimal: str | None) -> Mixed | None:
    """None unless each line is a full row, which `Splitter` would cut into the same cells.

    While `decimal` is unknown, no number with a mark is plain.
    """
    if native.chosen() == "numpy" or not delimiter.isascii() or not block:
        return None
    from dltensor.kernels import _native

    room = len(block) + 1  # a cell takes at least its delimiter; unused pages cost nothing
    values, sorts = np.empty(room), np.empty(room, np.uint8)
    others = np.empty(len(block) * (1 if block.isascii() else 4) + 1, np.uint8)
    mark = ord(decimal) if decimal else -1
    rows, nbytes = _native.parse_cells(block, delimiter, mark, width, values, sorts, others)
    if rows <= 0:
        return None
    text = "\0" + str(others[:nbytes].data, "utf-8")
    if delimiter == BLANKS:  # a run of them is one delimiter
        if re.search(r"\0\0|[\t-\r\x1c-\x1f]", text):
            return None
    elif '"' in block and ("\0 " in text or '" ' in block):
        return None  # blanks beside quotes are dropped
    sorts = sorts[: rows * width]
    return Mixed(
        values[: rows * width],
        (sorts == _FRACTION).reshape(rows, width).any(axis=0),
        text.split("\0")[1:-1],
        np.flatnonzero(sorts == _OTHER),
    )
