"""Parses the entries once, into spools, and fills in the half that a symmetry leaves out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from dltensor.arrays.base import Array, Grid, Scratch
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import read_span
from dltensor.arrays.views import Transposed
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.mtx.entries import Entries, Parser
from dltensor.formats.builtin.mtx.header import Header, read_header
from dltensor.formats.shared.text import lines
from dltensor.formats.shared.text.spool import Spool
from dltensor.kernels.numbers import range_of
from dltensor.model.box import Box
from dltensor.model.dtype import INT64
from dltensor.model.errors import DamagedError, TruncatedError
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO


def read(file: Input) -> Contents:
    blocks = lines.blocks(file)
    header, rest = read_header(blocks)
    entries = _entries(header, itertools.chain([rest], blocks))
    contents = Contents(nameless=True)
    contents.add((_sparse if header.is_sparse else _dense)(file, header, entries))
    if header.comments:
        contents.metadata["comments"] = header.comments
    return contents


def _entries(header: Header, blocks: Iterator[str]) -> Iterator[Entries]:
    parser, line, count = Parser(header), header.last_line + 1, 0
    for block in blocks:
        try:
            found = parser.parse(block, line)
        except DamagedError:
            # A last line with no end is a block of its own. It may be half of an entry.
            left = header.entries - count
            if "\n" in block or not left or (left == 1 and not parser.is_cut(block)):
                raise
            break
        line, count = line + block.count("\n"), count + len(found.values)
        if count > header.entries:
            raise DamagedError(
                f"damaged: it has more than the {header.entries:,} entries "
                f"that line {header.last_line:,} calls for"
            )
        if header.is_skew and header.dtype == INT64 and range_of(INT64).low in found.values:
            raise DamagedError("damaged: it is skew-symmetric, but -2^63 has no negative in int64")
        yield found
    if count < header.entries:
        raise TruncatedError(
            f"truncated: it has {count:,} of the {header.entries:,} entries that line "
            f"{header.last_line:,} calls for; the download or copy may be incomplete"
        )


def _mirrored(header: Header, values: NDArray) -> NDArray:
    if header.is_skew:
        return -values
    return values.conj() if header.symmetry == "hermitian" else values


def _sparse(file: Input, header: Header, blocks: Iterator[Entries]) -> Entry:
    indices, data = (Spool(file.source.name, file.resources) for _ in range(2))
    sides = set[bool]()
    for positions, values in blocks:
        indices.append(positions)
        data.append(values)
        if header.symmetry == "general":
            continue
        is_off = positions[:, 0] != positions[:, 1]
        if header.is_skew and values[~is_off].any():
            raise DamagedError("damaged: it is skew-symmetric, but its diagonal is not zero")
        off = positions[is_off]
        sides.update(np.unique(off[:, 0] > off[:, 1]).tolist())
        if len(sides) > 1:
            raise DamagedError(
                f"it is {header.symmetry} but has entries on both sides of the diagonal, which "
                'mirroring could count twice; if all are there, write "general" in line 1'
            )
        indices.append(off[:, ::-1])
        data.append(_mirrored(header, values[is_off]) + 0)  # the mirror of 0 is not -0
    count = data.size // header.dtype.itemsize
    by_axis = Transposed(indices.array(INT64, (count, 2)))
    return Entry(file.stem, header.shape, data.array(header.dtype, (count,)), COO, by_axis)


def _dense(file: Input, header: Header, blocks: Iterator[Entries]) -> Entry:
    data = Spool(file.source.name, file.resources)
    for _, values in blocks:
        data.append(values)
    if header.symmetry == "general":
        return Entry.dense(file.stem, Transposed(data.array(header.dtype, header.shape[::-1])))
    return Entry.dense(file.stem, _Unfolded(header, data.array(header.dtype, (header.entries,))))


class _Unfolded(Array):
    """A square matrix from its lower half, which is stored column by column."""

    def __init__(self, header: Header, half: Array) -> None:
        super().__init__(header.dtype, header.shape)
        self._header, self._half = header, half

    @property
    def grid(self) -> Grid:
        return Grid(chunk=(256, 256))  # a box costs a read for each of its rows and columns

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        out.fill(0)
        rows, columns = box
        for at, first, values in self._columns(columns, rows, 1, scratch):
            out[at, first:] = _mirrored(self._header, values)
        for at, first, values in self._columns(rows, columns, self._header.is_skew, scratch):
            out[first:, at] = values

    def _columns(
        self, rows: slice, columns: slice, below: int, scratch: Scratch
    ) -> Iterator[tuple[int, int, NDArray]]:
        """Each column's values from `below` rows under the diagonal, and their place in the box."""
        side, skipped = self.shape[0], self._header.is_skew
        for column in range(columns.start, min(columns.stop, rows.stop - below)):
            first = max(rows.start, column + below)
            row_zero = column * side - column * (column + 1) // 2 - skipped * (column + 1)
            values = read_span(self._half, row_zero + first, row_zero + rows.stop, scratch)
            yield column - columns.start, first - rows.start, values
