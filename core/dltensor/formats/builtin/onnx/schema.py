"""The numbers in `onnx.proto` that both reading and writing a tensor need."""

from __future__ import annotations

from dltensor.formats.shared.protobuf import FIXED32, FIXED64, VARINT, tag
from dltensor.model.dtype import DTYPES

DIMS, DATA_TYPE, NAME, RAW_DATA = tag(1, VARINT), tag(2, VARINT), tag(8), tag(9)
STRING = 8

# The fields that hold values where `raw_data` does not, as the tags of their unpacked forms.
FLOAT_DATA, DOUBLE_DATA = tag(4, FIXED32), tag(10, FIXED64)
INT32_DATA, INT64_DATA, UINT64_DATA = tag(5, VARINT), tag(7, VARINT), tag(11, VARINT)

# Each data type's number, and its field.
_TYPES = {
    "float32": (1, FLOAT_DATA),
    "uint8": (2, INT32_DATA),
    "int8": (3, INT32_DATA),
    "uint16": (4, INT32_DATA),
    "int16": (5, INT32_DATA),
    "int32": (6, INT32_DATA),
    "int64": (7, INT64_DATA),
    "bool": (9, INT32_DATA),
    "float16": (10, INT32_DATA),
    "float64": (11, DOUBLE_DATA),
    "uint32": (12, UINT64_DATA),
    "uint64": (13, UINT64_DATA),
    "complex64": (14, FLOAT_DATA),
    "complex128": (15, DOUBLE_DATA),
    "bfloat16": (16, INT32_DATA),
    "float8_e4m3fn": (17, INT32_DATA),
    "float8_e4m3fnuz": (18, INT32_DATA),
    "float8_e5m2": (19, INT32_DATA),
    "float8_e5m2fnuz": (20, INT32_DATA),
    "uint4": (21, INT32_DATA),
    "int4": (22, INT32_DATA),
    "float4_e2m1fn": (23, INT32_DATA),
    "float8_e8m0fnu": (24, INT32_DATA),
    "uint2": (25, INT32_DATA),
    "int2": (26, INT32_DATA),
    "float6_e2m3fn": (27, INT32_DATA),
    "float6_e3m2fn": (28, INT32_DATA),
}
CODE_OF = {DTYPES[name]: code for name, (code, _) in _TYPES.items()}
DTYPE_OF = {code: dtype for dtype, code in CODE_OF.items()}
FIELD_OF = {DTYPES[name]: field for name, (_, field) in _TYPES.items()}
TYPED = frozenset(FIELD_OF.values())
