"""Element types: all of DLPack's, and ggml's quantized blocks.

In memory, values travel in a *carrier*: the numpy dtype itself where numpy has it, otherwise an
unsigned integer holding the same bits (sub-byte types one to a byte, in the low bits). Moving
bfloat16 or float8 therefore never imports ml_dtypes, which can take a second.
"""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from dltensor.model.errors import DltError, MissingPackageError, UnsupportedError, UsageError
from dltensor.model.install import install_hint
from dltensor.model.lazy import NDArray, np, require

Kind = Literal["bool", "int", "uint", "float", "complex", "block", "opaque"]


@dataclass(frozen=True, slots=True, eq=False)
class DType:
    """An element type. It equals whatever `parse` takes for it: `tensor.dtype == np.float32`.

    `bits` is the stored size of one item: a value or, for a quantized type, a block of
    `block_size` values. `code` is DLPack's type code, which quantized types lack.
    """

    name: str
    kind: Kind
    bits: int
    code: int | None
    carrier: str
    block_size: int = 1

    @staticmethod
    def parse(spec: Any) -> DType:
        """Return the type for a name, a short form such as `bf16`, or a numpy or torch dtype."""
        if isinstance(spec, DType):
            return spec
        if type(spec).__module__ == "torch":
            spec = str(spec).removeprefix("torch.")
        if not isinstance(spec, str):
            return _from_numpy(spec)
        key = spec.strip().lower()
        if found := DTYPES.get(_SHORT_FORMS.get(key, key)):
            return found
        # Few commands can make a quantized type, so suggesting one would lead to another error.
        plain = (name for name, dtype in DTYPES.items() if dtype.kind != "block")
        near = difflib.get_close_matches(key, [*plain, *_SHORT_FORMS], n=3)
        hint = f"did you mean {', '.join(near)}?" if near else "`dlt formats npy` lists them"
        raise UsageError(f'unknown dtype "{spec}"; {hint}')

    @property
    def itemsize(self) -> int:
        """Bytes that one item takes in memory."""
        return (self.bits + 7) // 8

    @property
    def in_numpy(self) -> bool:
        """Whether numpy has this type without ml_dtypes."""
        return self.carrier == self.name

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    def nbytes(self, count: int) -> int:
        """Return the bytes that `count` values take when packed."""
        return (count // self.block_size * self.bits + 7) // 8

    def values_in(self, items: tuple[int, ...]) -> tuple[int, ...]:
        """Return a shape counted in values, given one counted in items."""
        return items if self.block_size == 1 else (*items[:-1], items[-1] * self.block_size)

    def to_numpy(self) -> np.dtype[Any]:
        """Return the numpy or ml_dtypes dtype that shows the true values."""
        if self.in_numpy:
            return np.dtype(self.name)
        if self.kind in ("block", "opaque"):
            raise UnsupportedError(f"{self} has no numpy dtype")
        scalar = getattr(require("ml_dtypes", self.name), self.name, None)
        if scalar is None:
            raise MissingPackageError(install_hint(self.name, "ml_dtypes", upgrade=True))
        found: np.dtype[Any] = np.dtype(scalar)
        return found

    @property
    def dtype(self) -> np.dtype[Any]:
        """The attribute by which numpy takes this for a dtype, as in `np.zeros(2, t.dtype)`."""
        return self.to_numpy()

    __numpy_dtype__ = dtype

    def show(self, carried: NDArray) -> NDArray:
        """View an array of carriers as its true values."""
        return carried.view(self.to_numpy())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self.name == other.name
        try:
            return self.name == DType.parse(other).name
        except DltError:
            return False

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"DType({self.name})"


def _from_numpy(spec: Any) -> DType:
    try:
        name = None if spec is None else np.dtype(spec).name
    except (TypeError, ValueError):
        name = None
    if name is None:
        raise UsageError(f"{spec!r} is not a dtype")
    if name not in DTYPES:
        raise UnsupportedError(f"{name} is not a numeric tensor dtype")
    return DTYPES[name]


# name, kind, bits, DLPack code
_IN_NUMPY: list[tuple[str, Kind, int, int]] = [
    ("bool", "bool", 8, 6),
    *((f"int{bits}", "int", bits, 0) for bits in (8, 16, 32, 64)),
    *((f"uint{bits}", "uint", bits, 1) for bits in (8, 16, 32, 64)),
    *((f"float{bits}", "float", bits, 2) for bits in (16, 32, 64)),
    *((f"complex{bits}", "complex", bits, 5) for bits in (64, 128)),
]
_CARRIED: list[tuple[str, Kind, int, int]] = [
    ("bfloat16", "float", 16, 4),
    ("float8_e3m4", "float", 8, 7),
    ("float8_e4m3", "float", 8, 8),
    ("float8_e4m3b11fnuz", "float", 8, 9),
    ("float8_e4m3fn", "float", 8, 10),
    ("float8_e4m3fnuz", "float", 8, 11),
    ("float8_e5m2", "float", 8, 12),
    ("float8_e5m2fnuz", "float", 8, 13),
    ("float8_e8m0fnu", "float", 8, 14),
    ("float6_e2m3fn", "float", 6, 15),
    ("float6_e3m2fn", "float", 6, 16),
    ("float4_e2m1fn", "float", 4, 17),
    *((f"int{bits}", "int", bits, 0) for bits in (1, 2, 4)),
    *((f"uint{bits}", "uint", bits, 1) for bits in (1, 2, 4)),
    ("complex32", "complex", 32, 5),
    ("bcomplex32", "complex", 32, 18),
    ("handle", "opaque", 64, 3),
]
# name: (values in a block, bytes in a block)
_BLOCKS = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}

DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        *(DType(name, kind, bits, code, name) for name, kind, bits, code in _IN_NUMPY),
        *(DType(n, kind, bits, code, f"uint{max(bits, 8)}") for n, kind, bits, code in _CARRIED),
        *(DType(n, "block", size * 8, None, f"V{size}", k) for n, (k, size) in _BLOCKS.items()),
    )
}
# The types whose items are single numbers.
NUMERIC = frozenset(t for t in DTYPES.values() if t.kind not in ("block", "opaque"))
BLOCKS = frozenset(t for t in DTYPES.values() if t.kind == "block")

# Widths count bits, as in safetensors: `i8` is int8, not numpy's eight-byte integer.
_SHORT_FORMS = {
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"{sign[0]}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)},
    "half": "float16",
    "float": "float32",
    "single": "float32",
    "double": "float64",
    "bf16": "bfloat16",
    "long": "int64",
    "c64": "complex64",
    "c128": "complex128",
    "fp8": "float8_e4m3fn",
    "f8_e4m3": "float8_e4m3fn",
    "e4m3fn": "float8_e4m3fn",
    "f8_e5m2": "float8_e5m2",
    "e5m2": "float8_e5m2",
    "fp4": "float4_e2m1fn",
}

# A name such as "bf16", or a dtype of ours or numpy's, or a type such as `np.float32`.
DTypeLike: TypeAlias = "DType | str | type | np.dtype[Any]"

BOOL, UINT8, INT64 = DTYPES["bool"], DTYPES["uint8"], DTYPES["int64"]
FLOAT16, BFLOAT16 = DTYPES["float16"], DTYPES["bfloat16"]
FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]

# The type of each half of a complex value.
COMPLEX_HALVES = {
    DTYPES["complex32"]: FLOAT16,
    DTYPES["bcomplex32"]: BFLOAT16,
    DTYPES["complex64"]: FLOAT32,
    DTYPES["complex128"]: FLOAT64,
}


def dtypes_named(names: str) -> frozenset[DType]:
    """Return the types in a space-separated list of names."""
    return frozenset(DTYPES[name] for name in names.split())
