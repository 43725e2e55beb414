"""The numbers by which a v5 file names its element types, array classes and flags."""

from __future__ import annotations

from dltensor.model.dtype import DTYPES, DType

HEADER_NBYTES = 128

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
