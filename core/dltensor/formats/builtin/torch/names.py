"""The globals by which torch's pickles name dtypes, storages, layouts and what rebuilds tensors."""

from __future__ import annotations

import re

from dltensor.model.dtype import DTYPES, DType, dtypes_named
from dltensor.model.storage import COO, CSC, CSR

REBUILD = "torch._utils._rebuild_"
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


def is_foreign(name: str, scripted: bool) -> bool:
    return not (
        name in DTYPE_OF or _OWN.fullmatch(name) or (scripted and name.startswith(_SCRIPTED))
    )
