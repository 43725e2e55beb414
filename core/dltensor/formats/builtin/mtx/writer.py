"""Writes a sparse tensor as `coordinate` and a dense one as `array`, always `general`."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dltensor.arrays.base import Array, Move, Scratch, Transfer
from dltensor.arrays.sinks import FileSink
from dltensor.arrays.sparse import canonical
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Transposed, astype
from dltensor.files.output import DiskFile, temporary_file
from dltensor.formats.builtin.mtx.reader import FIELDS
from dltensor.formats.shared.text.printing import UINT64, TextWriter, matrix_shape, steps
from dltensor.model.box import Box
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE


class Writer(TextWriter):
    def plan_text(self) -> int:
        entry, shape = self.entry, matrix_shape(self.entry.shape)
        if self.dtype == UINT64:
            message = "written as unsigned-integer, which SciPy reads but the standard lacks"
            self.warn(message, entry.name)
        if entry.dtype != self.dtype:  # a reader would add repeats in the wider type, to other sums
            self.entry = entry = canonical(entry)
        layout, sizes, index_nbytes = "array", shape, 0
        if entry.stype != DENSE:
            layout, sizes = "coordinate", (*shape, entry.data.size)
            index_nbytes = len(f"{shape[0]} {shape[1]} ")
        field = next(word for word, dtype in FIELDS.items() if dtype == self.dtype)
        self._header = f"%%MatrixMarket matrix {layout} {field} general\n"
        self._header += " ".join(map(str, sizes)) + "\n"
        return len(self._header) + entry.data.size * (index_nbytes + self.value_nbytes)

    def write(self, file: DiskFile, move: Move) -> None:
        name, indices = self.entry.name, self.entry.indices
        if indices is None:
            self.print(file, move, Transposed(self.matrix()), _text_of, self._header)
            return
        # A line needs both axes at once, which a compressed source gives one after the other.
        with temporary_file(None, indices.memory_nbytes) as spill:
            move([Transfer(name, indices, FileSink(spill, 0, indices))])
            spilled = StoredArray(spill, 0, indices.dtype, indices.shape)
            text_of = functools.partial(_text_of, indices=spilled)
            self.print(file, move, astype(self.entry.data, self.dtype), text_of, self._header)


def _text_of(box: Box, values: NDArray, indices: Array | None = None) -> Iterator[str]:
    flat, fields = values.reshape(-1), list[NDArray]()
    if indices:
        found = np.empty((indices.shape[0], len(flat)), indices.dtype.carrier)
        indices.read((slice(0, len(found)), *box), found, Scratch())
        fields += list(found.astype(np.int64) + 1)
        fields += [np.ones(len(flat), np.int64)] * (2 - len(fields))  # a vector is one column
    fields += [flat.real, flat.imag] if flat.dtype.kind == "c" else [flat]
    line = " ".join("%r" if field.dtype.kind == "f" else "%d" for field in fields) + "\n"
    for step in steps(len(flat)):
        numbers: list[float] = [0] * (len(fields) * (step.stop - step.start))
        for at, field in enumerate(fields):
            numbers[at :: len(fields)] = field[step].tolist()
        yield line * (step.stop - step.start) % tuple(numbers)
