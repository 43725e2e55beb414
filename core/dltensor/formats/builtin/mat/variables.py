"""What the versions share: MATLAB's type codes, and how its variables become named tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Items, Opaque
from dltensor.arrays.formulas import cast_lossless, join_complex
from dltensor.arrays.stored import Unreadable
from dltensor.arrays.views import Transposed
from dltensor.model import limits
from dltensor.model.box import Box, box_shape
from dltensor.model.dtype import COMPLEX_HALVES, DTYPES, FLOAT32, FLOAT64, DType
from dltensor.model.errors import LimitError, UnsupportedError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

HEADER_NBYTES = 128

# Version 5's element types, array classes and array flags.
INT8, INT32, UINT32, MATRIX, COMPRESSED = 1, 5, 6, 14, 15
CELL, STRUCT, OBJECT, CHAR, SPARSE, FUNCTION, OPAQUE = 1, 2, 3, 4, 5, 16, 17
IS_LOGICAL, IS_COMPLEX = 0x200, 0x800

# dtype, MATLAB's name, element type, array class
_NUMBERS = (
    ("float64", "double", 9, 6),
    ("float32", "single", 7, 7),
    ("int8", "int8", 1, 8),
    ("uint8", "uint8", 2, 9),
    ("int16", "int16", 3, 10),
    ("uint16", "uint16", 4, 11),
    ("int32", "int32", 5, 12),
    ("uint32", "uint32", 6, 13),
    ("int64", "int64", 12, 14),
    ("uint64", "uint64", 13, 15),
)
DTYPE_OF_ELEMENT: dict[int, DType] = {code: DTYPES[name] for name, _, code, _ in _NUMBERS}
DTYPE_OF_CLASS: dict[int, DType] = {code: DTYPES[name] for name, _, _, code in _NUMBERS}
DTYPE_OF_WORD: dict[str, DType] = {word: DTYPES[name] for name, word, _, _ in _NUMBERS}
ELEMENT_OF = {dtype: code for code, dtype in DTYPE_OF_ELEMENT.items()}
CLASS_OF = {dtype: code for code, dtype in DTYPE_OF_CLASS.items()}

# What a listing calls the values that are not numbers.
TEXT, CELLS, FUNCTION_HANDLE, EMPTY_STRUCT = "text", "cell array", "function handle", "empty struct"


def orders_differ(shape: Shape) -> bool:
    """Return whether column-major and row-major order differ. For a vector they do not."""
    return sum(dim > 1 for dim in shape) > 1


def column_major(shape: Shape, stored: Callable[[Shape], Array]) -> Array:
    """Return a column-major array. `stored(shape)` gives the file's values in C order."""
    return Transposed(stored(shape[::-1])) if orders_differ(shape) else stored(shape)


def complex_type(dtype: DType) -> DType:
    """Return the complex dtype for parts of `dtype`. Integers widen, as no dtype pairs them."""
    return DTYPES["complex64" if dtype == FLOAT32 or dtype.bits <= 16 else "complex128"]


def of_class(dtype: DType, real: Array, imaginary: Array | None = None) -> Array:
    """Return values in their class's `dtype`. MATLAB stores them in the narrowest that fits."""
    if imaginary is None:
        return cast_lossless(real, dtype)
    if dtype.is_integer and dtype.bits == 64:
        error = UnsupportedError(f"no dtype holds every value of MATLAB's complex {dtype}")
        return Unreadable(complex_type(FLOAT64), real.shape, error)
    half = COMPLEX_HALVES[complex_type(dtype)]
    return join_complex(cast_lossless(real, half), cast_lossless(imaginary, half))


class TooManyFieldsError(LimitError):
    """A struct has too many fields. The file's other variables can still be read."""


class Fields:
    """Names the fields of a file's structs, which can multiply far beyond the file's size.

    Fields that differ take a few bytes each even when compressed. Only equal ones take less.
    """

    def __init__(self, file_nbytes: int) -> None:
        self._most = limits.FREE_TENSORS + file_nbytes
        self._count, self._names = 0, limits.NameLedger()

    def has_room(self, count: int) -> bool:
        """Count a cell array's cells, unless there are too many. It is then only listed."""
        fits = self._count + count <= min(self._most, limits.TENSORS.most)
        self._count += count * fits
        return fits

    def check_room(self, count: int) -> None:
        if self._count + count > self._most:
            raise TooManyFieldsError(
                f"its {count:,} fields pass the limit of {self._most:,} that the file's size "
                "allows; save it again with -v6, which does not compress"
            )
        limits.TENSORS.check(self._count + count)

    def names(self, struct: str, shape: Shape, fields: Sequence[str]) -> Iterator[str]:
        """Return the dotted names of all fields. Elements count from 0, in MATLAB's order."""
        elements = math.prod(shape) if fields else 0
        self.check_room(count := max(elements, 1) * len(fields))
        self._count += count
        self._names.charge(elements * sum(len(struct) + len(field) for field in fields), count)
        stems = (struct,) if elements == 1 else (f"{struct}.{at}" for at in range(elements))
        return (f"{stem}.{field}" for stem in stems for field in fields)


def cell_array(shape: Shape, cells: Sequence[object]) -> Opaque:
    """Return a cell array, given its cells in MATLAB's order. Only one of numbers has values."""
    arrays = [cell for cell in cells if isinstance(cell, Array) and not cell.read_error]
    if not arrays or len(arrays) < len(cells):
        return Opaque(CELLS)

    def read(box: Box) -> NDArray:
        out = np.empty(box_shape(box), object)
        for at in np.ndindex(out.shape):
            index = [axis.start + n for axis, n in zip(box, at, strict=True)]
            out[at] = arrays[int(np.ravel_multi_index(index, shape, order="F"))].read_all()
        return out

    return Opaque(CELLS, shape, Items("cells", object, read, arrays))
