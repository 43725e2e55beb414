"""Float8 weights with a scale for each block, row or tensor: `weight * scale`.

The scale multiplies even where its name ends in `_inv`. `scale_weight` is ComfyUI's name for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.affine import Affine, Codes
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import FLOAT8, Weight, needs_config, prefixes, sizes, trailing
from dltensor.model.dtype import UINT8

# What tells ComfyUI to look for scales.
_COMFY_MARK = "scaled_fp8"


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    marks = tuple(prefix + _COMFY_MARK for prefix in prefixes(entries, _COMFY_MARK))
    for name, entry in entries.items():
        # Fused experts have no `.weight`, as in `experts.down_proj`.
        own = name.rpartition(".")[2]
        prefix = name.removesuffix(own)
        scales = (f"{own}_scale_inv", f"{own}_scale", f"scale_{own}")
        scale = next((each for each in scales if prefix + each in entries), None)
        if scale is None or not entry.shape:
            continue
        is_mx = scale == "weight_scale" and entries[prefix + scale].dtype == UINT8
        is_ours = entry.dtype in FLOAT8 and not is_mx and f"{name}_zero_point" not in entries
        if hints.settings or is_ours or (scale.endswith("_inv") and entry.dtype.is_integer):
            weight = Weight(entries, prefix, (own, scale), own)
            found = weight.encoded("fp8", partial(_decode, hints, own, scale))
            yield found._replace(unused=found.unused + marks)


def _decode(hints: Hints, own: str, scale: str, weight: Weight) -> Array:
    codes = Codes.plain(weight.part(own, FLOAT8))
    block = weight.plain_block(scale)
    if hints.settings.get("weight_block_size") and len(weight.shape) > 1:
        if weight.parts[scale].data.size > 1 or not block:
            block = trailing(weight.shape, sizes(hints.settings, "weight_block_size", 2))
    elif block is None and not hints.settings:
        raise needs_config("how large the blocks are")
    block = block or trailing(weight.shape, weight.shape[-1:])
    return Affine(codes, block, weight.scales(scale, block))
