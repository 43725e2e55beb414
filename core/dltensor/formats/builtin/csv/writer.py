"""Writes rows with no headings: between tabs for `.tsv`, spaces for `.txt`, and else commas."""

from __future__ import annotations

import os
from collections.abc import Iterator

from dltensor.arrays.base import Move
from dltensor.files.output import DiskFile
from dltensor.formats.builtin.csv.outline import COLUMNS
from dltensor.formats.shared.text.printing import UINT64, TextWriter, matrix_shape, steps
from dltensor.kernels import native
from dltensor.model.box import Box
from dltensor.model.dtype import INT64
from dltensor.model.errors import LimitError, UnsupportedError
from dltensor.model.info import shape_text
from dltensor.model.lazy import NDArray

_DELIMITERS = {".tsv": "\t", ".txt": " "}


class Writer(TextWriter):
    def plan_text(self) -> int:
        name, shape = self.entry.name, self.entry.shape
        suffix = os.path.splitext(self.options.file_name.lower().removesuffix(".gz"))[1]
        self._delimiter, self._width = _DELIMITERS.get(suffix, ","), matrix_shape(shape)[1]
        if not self.entry.data.size:
            raise UnsupportedError(
                f"text cannot hold an empty tensor ({shape_text(shape)}); "
                "write .npy, or leave it out with -x",
                name=name,
            )
        if self._width > COLUMNS.most:
            raise LimitError(
                f"{self._width:,} columns are over the limit of {COLUMNS.most:,} for text; "
                "use --transpose 1,0 or --reshape",
                name=name,
            )
        return self.entry.data.size * self.value_nbytes

    def write(self, file: DiskFile, move: Move) -> None:
        self._needs_uint64 = False
        self.print(file, move, self.matrix(), self._text_of)
        if self.dtype == UINT64 and not self._needs_uint64:
            self.dtype = INT64  # as `read_back` must now say

    def _text_of(self, box: Box, values: NDArray) -> Iterator[str]:
        if self.dtype == UINT64 and int(values.max()) >> 63:
            self._needs_uint64 = True
        flat, width, cell = values.reshape(-1), self._width, "%r" + self._delimiter
        if native.chosen() != "numpy":
            from dltensor.kernels import _native

            yield _native.print_rows(flat, flat.dtype.kind, self._delimiter, box[1].start, width)
            return
        for step in steps(len(flat)):
            column, count = (box[1].start + step.start) % width, step.stop - step.start
            layout = ""
            if count >= width - column:  # it ends the row that it starts in
                rows, rest = divmod(count - (width - column), width)
                layout = cell * (width - column - 1) + "%r\n"
                layout += (cell * (width - 1) + "%r\n") * rows if rows else ""
                count = rest
            yield (layout + cell * count) % tuple(flat[step].tolist())
