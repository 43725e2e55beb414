"""GGUF tensors that ComfyUI's converter has reshaped, with their true shapes in the metadata."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.views import astype, reshaped
from dltensor.encodings.base import COMFY_SHAPE, Encoded, Hints
from dltensor.encodings.parts import Weight
from dltensor.model.dtype import DTYPES, FLOAT32
from dltensor.model.errors import DamagedError


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for name in entries:
        if shape := hints.metadata.get(key := COMFY_SHAPE + name):
            weight = Weight(entries, name, [""], own="")
            found = weight.encoded("comfy", partial(_decode, shape.value))
            yield found._replace(used_metadata=(key,))


def _decode(shape: object, weight: Weight) -> Array:
    values = weight.part("", DTYPES.values())
    is_shape = isinstance(shape, list) and all(type(dim) is int and dim >= 0 for dim in shape)
    if not isinstance(shape, list) or not is_shape or math.prod(shape) != values.size:
        raise DamagedError(f"its {values.size:,} values do not have the shape {str(shape)[:60]}")
    return reshaped(astype(values, FLOAT32), tuple(shape))
