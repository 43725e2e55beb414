"""SciPy's sparse layouts, as its npz files and its pickles hold them. Each has `data`, and these:

csr, csc  indices, indptr; a csr vector is a matrix of one row
coo       row and col, or coords of shape (rank, values)
bsr       indices and indptr, which count blocks; data has shape (blocks, height, width)
dia       offsets; data[k, j] lies in column j of row j - offsets[k], if the matrix has one
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.derived import DeferredArray, Derived
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import cast_lossless
from dltensor.arrays.sparse import read_slots, sparse_entry
from dltensor.arrays.stored import MemoryArray, Zeros
from dltensor.arrays.views import Reshaped, stack
from dltensor.kernels import sparse
from dltensor.model.box import Box
from dltensor.model.dtype import BOOL, INT64, DType
from dltensor.model.errors import DamagedError
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, CSC, CSR
from dltensor.threads import new_lock

_Parts: TypeAlias = dict[str, Array]
_Read: TypeAlias = Callable[[Box, NDArray, Scratch], None]


class _Computed(Derived):
    """An array that `read` computes from scattered parts of its inputs, with int64 temporaries."""

    def __init__(self, read: _Read, inputs: Iterable[Array], dtype: DType, shape: Shape) -> None:
        super().__init__(inputs, dtype, shape)
        self._read = read

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        return ()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self._read(box, out, scratch)

    @property
    def footprint(self) -> int:
        return 64


def _csr(name: str, shape: Shape, parts: _Parts) -> Entry:
    if len(shape) != 1:
        return sparse_entry(name, CSR, shape, parts)
    row = sparse_entry(name, CSR, (1, *shape), parts)
    row.parts["indptr"].read_all()  # which checks it
    return _coo(name, shape, row.data, stack([parts["indices"]]))


def _csc(name: str, shape: Shape, parts: _Parts) -> Entry:
    return sparse_entry(name, CSC, shape, parts)


def _coo(name: str, shape: Shape, data: Array, indices: Array) -> Entry:
    return sparse_entry(name, COO, shape, {"data": data, "indices": indices})


def _coords(name: str, shape: Shape, parts: _Parts) -> Entry:
    return _coo(name, shape, parts["data"], parts["coords"])


def _row_and_col(name: str, shape: Shape, parts: _Parts) -> Entry:
    if parts["row"].shape != parts["col"].shape:
        raise _shape_error(shape, parts)
    return _coo(name, shape, parts["data"], coordinates([parts["row"], parts["col"]]))


def coordinates(axes: list[Array]) -> Array:
    """Return the indices along each axis as the rows of one array."""
    if len({axis.shape for axis in axes}) > 1:
        raise DamagedError("damaged: its axes have different numbers of indices")
    for axis in axes:
        sparse.check_index_type("indices", axis.dtype)
    is_mixed = len({axis.dtype for axis in axes}) > 1
    return stack([cast_lossless(axis, INT64) for axis in axes] if is_mixed else axes)


def _bsr(name: str, shape: Shape, parts: _Parts) -> Entry:
    data, block = parts["data"], parts["data"].shape[1:]
    if not len(shape) == len(block) == 2 or 0 in block:
        raise _shape_error(shape, parts)
    (down, rest_down), (across, rest_across) = map(divmod, shape, block)
    if rest_down or rest_across:
        raise _shape_error(shape, parts)
    blocks = sparse_entry(name, CSR, (down, across), parts | {"data": Zeros(BOOL, data.shape[:1])})
    return _coo(name, shape, _flat(data), _block_indices(blocks, *block))


def _block_indices(blocks: Entry, height: int, width: int) -> Array:
    """Return the coordinates of every value, given a csr entry with one value for each block."""
    inputs, lock = (blocks.parts["indices"], blocks.parts["indptr"]), new_lock()

    @functools.cache
    def corners() -> tuple[NDArray, NDArray]:
        indices, indptr = (part.read_all().astype(np.int64) for part in inputs)
        return sparse.expand_indptr(indptr) * height, indices * width

    def read(box: Box, out: NDArray, _: Scratch) -> None:
        with lock:
            starts = corners()
        number, within = np.divmod(np.arange(box[1].start, box[1].stop), height * width)
        for at, axis in enumerate(range(2)[box[0]]):
            out[at] = starts[axis][number] + (within % width if axis else within // width)

    return _Computed(read, inputs, INT64, (2, blocks.data.size * height * width))


def _dia(name: str, shape: Shape, parts: _Parts) -> Entry:
    """Return the stored values that fall inside the matrix, one diagonal after another."""
    data = parts["data"]
    if not len(shape) == len(data.shape) == 2 or parts["offsets"].shape != data.shape[:1]:
        raise _shape_error(shape, parts)
    sparse.check_index_type("offsets", parts["offsets"].dtype)
    offsets = np.clip(cast_lossless(parts["offsets"], INT64).read_all(), -shape[0], shape[1])
    stops = np.minimum(offsets + shape[0], min(shape[1], data.shape[1]))
    ends = np.cumsum(np.maximum(stops - np.maximum(offsets, 0), 0))
    shifts, flat = stops - ends, _flat(data)
    count = int(ends[-1]) if len(ends) else 0

    def diagonals_and_columns(span: slice) -> tuple[NDArray, NDArray]:
        numbers = np.arange(span.start, span.stop)
        diagonals = np.searchsorted(ends, numbers, "right")
        return diagonals, numbers + shifts[diagonals]

    def read_indices(box: Box, out: NDArray, _: Scratch) -> None:
        diagonals, columns = diagonals_and_columns(box[1])
        out[:] = (columns - offsets[diagonals], columns)[box[0]]

    def read_values(box: Box, out: NDArray, scratch: Scratch) -> None:
        diagonals, columns = diagonals_and_columns(box[0])
        read_slots(flat, diagonals * data.shape[1] + columns, (), out, scratch)

    indices = _Computed(read_indices, [parts["offsets"]], INT64, (2, count))
    return _coo(name, shape, _Computed(read_values, [flat], flat.dtype, (count,)), indices)


def _shape_error(shape: Shape, parts: _Parts) -> DamagedError:
    shapes = ", ".join(f"{role} {shape_text(part.shape)}" for role, part in parts.items())
    return DamagedError(f"damaged: its parts ({shapes}) do not make a {shape_text(shape)} matrix")


def _flat(array: Array) -> Array:
    """Return `array` flattened in C order. One in Fortran order is reordered in memory."""
    flat = Reshaped(array, (array.size,))
    if array.grid.in_c_order(array.shape):
        return flat
    return DeferredArray(
        array, flat.shape, lambda: MemoryArray(array.read_all().ravel(), array.dtype)
    )


class Layout(NamedTuple):
    """One of SciPy's formats: its name, its index members, and the function that reads it."""

    word: str
    roles: tuple[str, ...]
    entry: Callable[[str, Shape, _Parts], Entry]


_LAYOUTS = (
    Layout("csr", ("indices", "indptr"), _csr),
    Layout("csc", ("indices", "indptr"), _csc),
    Layout("coo", ("coords",), _coords),
    Layout("coo", ("row", "col"), _row_and_col),
    Layout("bsr", ("indices", "indptr"), _bsr),
    Layout("dia", ("offsets",), _dia),
)


def layout_of(word: str, has: Callable[[str], bool]) -> Layout | None:
    """Return the layout of that name whose parts are all there, if any."""
    named = (layout for layout in _LAYOUTS if layout.word == word)
    return next((each for each in named if all(map(has, ("shape", "data", *each.roles)))), None)
