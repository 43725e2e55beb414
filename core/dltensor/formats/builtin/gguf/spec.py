"""The numbers and keys that reading and writing share."""

from __future__ import annotations

from typing import NamedTuple

from dltensor.model.dtype import DTYPES
from dltensor.model.limits import Limit

MAGIC = b"GGUF"
ALIGNMENT_KEY, USUAL_ALIGNMENT = "general.alignment", 32
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

# In memory a value takes up to forty times its stored size. Real files have under a million.
VALUES = Limit("the number of metadata values", 10_000_000)
ARRAYS = Limit("the number of metadata keys and nested arrays", 500_000)

_TENSOR_TYPES = (
    "0 float32  1 float16  2 q4_0  3 q4_1  6 q5_0  7 q5_1  8 q8_0  9 q8_1  10 q2_k  11 q3_k  "
    "12 q4_k  13 q5_k  14 q6_k  15 q8_k  16 iq2_xxs  17 iq2_xs  18 iq3_xxs  19 iq1_s  20 iq4_nl  "
    "21 iq3_s  22 iq2_s  23 iq4_xs  24 int8  25 int16  26 int32  27 int64  28 float64  29 iq1_m  "
    "30 bfloat16  34 tq1_0  35 tq2_0  39 mxfp4  40 nvfp4  41 q1_0"
)
DTYPE_OF = {int(id_): DTYPES[name] for id_, name in map(str.split, _TENSOR_TYPES.split("  "))}
ID_OF = {dtype: id_ for id_, dtype in DTYPE_OF.items()}


class Number(NamedTuple):
    """A type of metadata value. `code` is the struct module's."""

    id: int
    name: str
    code: str


STRING, ARRAY = 8, 9
NUMBERS = (
    Number(0, "uint8", "B"),
    Number(1, "int8", "b"),
    Number(2, "uint16", "H"),
    Number(3, "int16", "h"),
    Number(4, "uint32", "I"),
    Number(5, "int32", "i"),
    Number(6, "float32", "f"),
    Number(7, "bool", "?"),
    Number(10, "uint64", "Q"),
    Number(11, "int64", "q"),
    Number(12, "float64", "d"),
)


def padded(nbytes: int, alignment: int) -> int:
    return nbytes + -nbytes % alignment
