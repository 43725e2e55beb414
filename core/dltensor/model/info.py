"""Plain records that describe tensors and what happens to them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from dltensor.model import limits
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, UsageError
from dltensor.model.storage import DENSE, StorageType

Shape: TypeAlias = tuple[int, ...]
# Values are what JSON can hold, and non-finite floats.
Metadata: TypeAlias = dict[str, Any]
ChangeKind = Literal[
    "cast",
    "not_cast",
    "underflow",
    "overflow",
    "rounded",
    "cast_error",
    "precision",
    "minus_zeros",
    "dequantized",
    "decoded",
    "combined",
    "stype",
    "untied",
    "sliced",
    "transposed",
    "reshaped",
    "renamed",
    "dropped_entry",
    "dropped_metadata",
    "compatibility",
]


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What a header says of one tensor.

    `nbytes` is the size as stored, before compression: packed for sub-byte and block types,
    values plus indices for sparse. `stored` counts the values that a sparse tensor keeps.
    """

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    stype: StorageType = DENSE
    stored: int | None = None

    @property
    def size(self) -> int:
        """The number of values in the dense form."""
        return math.prod(self.shape)

    @property
    def dense_nbytes(self) -> int:
        return self.dtype.nbytes(self.size)

    def to_json(self) -> dict[str, Any]:
        record = {
            "name": self.name,
            "dtype": self.dtype.name,
            "shape": list(self.shape),
            "stype": self.stype.value,
            "nbytes": self.nbytes,
        }
        return record if self.stored is None else record | {"stored": self.stored}


class Other(NamedTuple):
    """An entry of a file that is not a numeric tensor."""

    name: str
    kind: str

    def dropped(self) -> Change:
        return Change("dropped_entry", f"left out: {self.kind}", self.name)


@dataclass(frozen=True, slots=True)
class Change:
    """One way in which an output differs from its input.

    `name` is the tensor, if there is one. Where values were counted, `count` is their number,
    and the message ends with it, after a colon. A cast's error is in `relative_l2`.
    """

    kind: ChangeKind
    message: str
    name: str | None = None
    count: int | None = None
    relative_l2: float | None = None

    def to_json(self) -> dict[str, Any]:
        record = {
            "kind": self.kind,
            "message": self.message,
            "name": self.name,
            "count": self.count,
        }
        return record if self.relative_l2 is None else record | {"relative_l2": self.relative_l2}


_INTEGER = frozenset([int])


def checked_shape(dims: Iterable[object]) -> Shape:
    """Return `dims` from a file as a shape. Raise `DamagedError` or `LimitError` if it is none."""
    found = tuple(dims)
    limits.RANK.check(len(found))
    shape: Any = found
    if not _INTEGER.issuperset(map(type, found)) or (found and min(shape) < 0):
        raise DamagedError(f"{str(list(found))[:80]} is not a shape")
    if (span := math.prod(filter(None, shape))) > limits.VALUES.most:
        limits.VALUES.check(min(span, 10**30))  # longer numbers cannot be printed
    return tuple(shape)


def parse_dims(spec: str | Iterable[int], flag: str, example: str, least: int = -1) -> Shape:
    """Parse numbers as a user types them: `2x-1` or `2,-1`. The caller gives -1 its meaning."""
    text = spec if isinstance(spec, str) else ",".join(map(str, spec)) or "scalar"
    words = re.split("[x,×]", "".join(text.lower().split()).strip("()[]").removesuffix(","))
    if words == ["scalar"]:
        return ()
    if not all(re.fullmatch("-?[0-9]{1,18}", word) and int(word) >= least for word in words):
        raise UsageError(f'{flag} "{text}" is not understood; write it like {example}')
    limits.RANK.check(len(words))
    return tuple(map(int, words))


def index_text(index: Shape) -> str:
    return f"[{', '.join(map(str, index))}]"


def shape_text(shape: Shape, dims: Sequence[str | None] | None = None) -> str:
    """Return `12x90`, or `time:12 x lat:90` if the axes have names."""
    if dims and any(dims):
        return " x ".join(f"{d}:{n}" if d else str(n) for d, n in zip(dims, shape, strict=True))
    return "x".join(map(str, shape)) if shape else "scalar"
