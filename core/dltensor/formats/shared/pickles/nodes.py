"""The nodes that a pickle is parsed into, and the globals that torch's pickles name.

None, bools, numbers, text, bytes, lists and tuples stand for themselves. Nodes may be cyclic,
shared or nested without end, so none is ever hashed, compared or printed.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dltensor.formats.shared.pickles.storages import Storage
from dltensor.model.dtype import DTYPES, DType, dtypes_named
from dltensor.model.storage import COO, CSC, CSR

DICT, ORDERED_DICT = "builtins.dict", "collections.OrderedDict"
MAPPINGS = (DICT, ORDERED_DICT, "collections.defaultdict")

REBUILD = "torch._utils._rebuild_"
TENSOR_SUBCLASS = "a tensor subclass"
UNTYPED = "torch.storage.UntypedStorage"
GET_LAYOUT = "torch.serialization._get_layout"
LAYOUTS = {COO: "torch.sparse_coo", CSR: "torch.sparse_csr", CSC: "torch.sparse_csc"}

# torch counts this type in pairs along the last axis.
FLOAT4 = DTYPES["float4_e2m1fn"]

# The older dtypes have a storage class each. The others go with an untyped storage.
STORAGE_OF = {
    DTYPES[dtype]: f"torch.{word}Storage"
    for word, dtype in {
        "Bool": "bool",
        "Byte": "uint8",
        "Char": "int8",
        "Short": "int16",
        "Int": "int32",
        "Long": "int64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Float": "float32",
        "Double": "float64",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}
QUANTIZED_STORAGES = {
    "torch.QInt8Storage": DTYPES["int8"],
    "torch.QUInt8Storage": DTYPES["uint8"],
    "torch.QInt32Storage": DTYPES["int32"],
}
PACKED_STORAGES = ("torch.QUInt4x2Storage", "torch.QUInt2x4Storage")
ELEMENT_OF = {
    **{storage: dtype for dtype, storage in STORAGE_OF.items()},
    **QUANTIZED_STORAGES,
    **dict.fromkeys((UNTYPED, "torch.storage._UntypedStorage", *PACKED_STORAGES), DTYPES["uint8"]),
}

_NEWER = "uint16 uint32 uint64 complex32 float8_e8m0fnu"
_FLOAT8 = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
GLOBAL_OF: dict[DType, str] = {
    **{dtype: f"torch.{dtype}" for dtype in (*STORAGE_OF, *dtypes_named(f"{_NEWER} {_FLOAT8}"))},
    FLOAT4: "torch.float4_e2m1fn_x2",
}
DTYPE_OF = {name: dtype for dtype, name in GLOBAL_OF.items()}

# What torch.load allows by default. `_load_from_bytes` is not here: it unpickles its argument.
_OWN = re.compile(
    r"torch\._(utils|tensor)\._rebuild_\w+|torch\.serialization\._get_layout"
    r"|torch\.((cuda|storage)\.)?\w*(Storage|Tensor)|torch\.nn\.parameter\.Parameter"
    r"|torch\.(Size|device|per_(tensor|channel)_\w+|(q?u?int|bits)\d[\dx]*)"
    r"|collections\.(OrderedDict|Counter)|builtins\.(set|complex|bytes|bytearray)|_codecs\.encode"
)
# TorchScript's own reader compiles these from the archive, or has them built in.
_SCRIPTED = ("__torch__.", "torch.jit._pickle.")


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """Something that the pickle would import."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """The object that calling `name` would make, and what the pickle then does to it.

    A dict is a call to `DICT`. Its `items` are keys and values in turn.
    """

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] | None = None
    appended: list[Any] | None = None

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        if self.name in MAPPINGS and self.args and type(self.args[0]) is list:  # Python 2's way
            for pair in self.args[0]:
                is_pair = type(pair) in (list, tuple) and len(pair) == 2
                yield (pair[0], pair[1]) if is_pair else (None, pair)
        items = iter(self.items or ())
        yield from zip(items, items, strict=True)


@dataclass(slots=True, eq=False, repr=False)
class Long:
    """Text, bytes or an integer that is too long to load. `kind` says which."""

    kind: str
    storage: Storage
    start: int
    nbytes: int


@dataclass(slots=True, eq=False, repr=False)
class Stored:
    """`count` elements of a storage, from element `first`. `kind` is the storage's class."""

    find: Callable[[str], Storage]
    key: str
    kind: str
    count: int
    first: int = 0


def fields(node: Any, most: int | None = None) -> dict[str, Any]:
    """Return those of a dict's first `most` items whose keys are text. Other nodes have none."""
    pairs = itertools.islice(node.pairs(), most) if type(node) is Call else ()
    return {key: value for key, value in pairs if type(key) is str}


def counts(node: Any) -> tuple[int, ...] | None:
    """Return the node as a shape or strides, or None if it cannot be one."""
    if type(node) is Call and node.name == "torch.Size" and node.args:
        node = node.args[0]
    if type(node) in (tuple, list) and len(node) <= 1024 and all(map(is_count, node)):
        return tuple(node)
    return None


def is_count(node: Any) -> bool:
    return type(node) is int and 0 <= node < 1 << 63


def is_foreign(name: str, scripted: bool) -> bool:
    return not (
        name in DTYPE_OF or _OWN.fullmatch(name) or (scripted and name.startswith(_SCRIPTED))
    )
