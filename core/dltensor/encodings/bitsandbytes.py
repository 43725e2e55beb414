"""bitsandbytes, whose tensors hold all their settings.

4 bits: `quant_map[code] * absmax[i // blocksize]` over the flattened weight, with the high nibble
first. `absmax` may itself be quantized in that way. 8 bits: `weight * SCB[row] / 127`.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.affine import Affine, Codes
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import elementwise
from dltensor.arrays.views import reshaped
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import FLOATS, Weight, prefixes, sizes
from dltensor.model.dtype import DTYPES, UINT8
from dltensor.model.errors import DamagedError, UnsupportedError

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_STATES)
_MOST_STATE_BYTES = 1 << 16


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    names = (name for name in prefixes(entries, ".quant_map", *_STATES) if name in entries)
    weights = [Weight(entries, name, _PARTS, own="") for name in names]
    for weight in weights:
        weight.prefetch(*_STATES)
    yield from (weight.encoded("bitsandbytes", partial(_of_4_bits, hints)) for weight in weights)
    for prefix in prefixes(entries, "SCB", "weight_format"):
        if (stored := entries.get(f"{prefix}weight")) and stored.dtype == "int8":
            weight = Weight(entries, prefix, ("weight", "SCB", "weight_format"))
            yield weight.encoded("bitsandbytes", partial(_of_8_bits, hints))


def _of_4_bits(hints: Hints, weight: Weight) -> Array:
    text = weight.part(next((s for s in _STATES if s in weight.parts), _STATES[0]), [UINT8])
    try:
        state = json.loads(text.read_all().tobytes() if text.size < _MOST_STATE_BYTES else b"")
        weight.shape = sizes(state, "shape", len(state["shape"]))
        offset = float(state.get("nested_offset", 0))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError("its quant_state is not the JSON that it should be") from error
    # With `bnb_4bit_quant_storage`, the same bytes are labelled as floats.
    stored, length = weight.part("", FLOATS | {UINT8}), math.prod(weight.shape)
    count = -(-length // (2 * stored.dtype.itemsize))
    words = reshaped(weight.part("", [stored.dtype], (count, 1), (1, count), (count,)), (count,))
    block = sizes(state, "blocksize")
    blocks = -(-length // block[0])
    scale = weight.part(".absmax", [UINT8] if "nested_blocksize" in state else FLOATS, (blocks,))
    if scale.dtype == UINT8:
        inner = sizes(state, "nested_blocksize")
        levels = weight.part(".nested_quant_map", FLOATS, (256,))
        outer = weight.part(".nested_absmax", FLOATS, (-(-blocks // inner[0]),))
        scale = Affine(Codes(scale, 8, blocks, levels), inner, outer)
        scale = elementwise(("plus", offset), lambda values: values + offset, scale)
    codes = Codes(words, 4, length, weight.part(".quant_map", FLOATS, (16,)), high_first=True)
    weight.prefix = weight.prefix.removesuffix("weight")
    return weight.as_in_model(reshaped(Affine(codes, block, scale), weight.shape), hints)


def _of_8_bits(hints: Hints, weight: Weight) -> Array:
    codes = Codes.plain(weight.matrix("weight", [DTYPES["int8"]]))
    if "weight_format" in weight.parts and weight.part("weight_format", [UINT8], ()).read_all():
        raise UnsupportedError("its weight_format is a tiled layout for GPUs")
    rows = reshaped(weight.part("SCB", FLOATS, weight.shape[:1]), (weight.shape[0], 1))
    scale = elementwise("over 127", lambda most: most / 127, rows)
    return weight.as_in_model(Affine(codes, (1, codes.length), scale), hints)
