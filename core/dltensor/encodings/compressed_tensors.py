"""The compressed-tensors library's weights: `(code - zero) * scale`.

Codes are int8 or float8 in `weight`, or a stream in `weight_packed`: offset integers in int32, or
E2M1 in bytes. The stored dtypes say which, and the config gives the bits and the blocks.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from dltensor.arrays.affine import Affine, Codes, unpacked
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import elementwise
from dltensor.arrays.views import Transposed, reshaped
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import (
    E2M1,
    FLOAT8,
    FLOATS,
    INDEXES,
    WORDS,
    Weight,
    needs_config,
    prefixes,
    setting,
    sizes,
    trailing,
)
from dltensor.model.dtype import DTYPES, UINT8
from dltensor.model.errors import DamagedError, UnsupportedError
from dltensor.model.info import Shape

_PACKED, _SCALE, _ZERO, _SHAPE = (
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_shape",
)
_GROUPS, _GLOBAL = "weight_g_idx", "weight_global_scale"
_PARTS = (_PACKED, "weight", _SCALE, _ZERO, _SHAPE, _GROUPS, _GLOBAL)
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "dense"),
)
_BYTES = FLOAT8 | {DTYPES["int8"]}
_MX_BLOCK, _NV_BLOCK = 32, 16


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    setting(hints.settings, "format", *_FORMATS)
    setting(hints.settings.get("sparsity_config") or {}, "format", "dense")
    if hints.settings.get("transform_config"):
        raise UnsupportedError("the config has a transform_config, so the weights are rotated")
    weights = [Weight(entries, prefix, _PARTS) for prefix in prefixes(entries, _PACKED, _SCALE)]
    for weight in weights:
        weight.prefetch(_SHAPE)
    for weight in weights:
        stored = weight.parts.get("weight")
        if _PACKED in weight.parts or (stored and stored.dtype.bits == 8):
            yield weight.encoded("compressed-tensors", partial(_decode, hints))


def _settings_of(module: str, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the `weights` of the group that names the module, or else that of its likely class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            with suppress(re.error):
                return 1 if re.match(target[3:], module) else 5
        likely = "Embedding" if "embed" in module else "Linear"
        return {module: 0, likely: 2}.get(target, 4 if "." in target else 3)

    try:
        groups = [g for g in (settings.get("config_groups") or {}).values() if g.get("weights")]
        group: Mapping[str, Any] = min(
            groups, key=lambda g: min(map(rank, g["targets"])), default={}
        )
        setting(group, "format", *_FORMATS)
        return dict(group.get("weights", {}))
    except (AttributeError, TypeError, KeyError, ValueError) as error:
        raise DamagedError("the config's config_groups are malformed") from error


def _decode(hints: Hints, weight: Weight) -> Array:
    own = _settings_of(weight.prefix.removesuffix("."), hints.settings)
    codes = _codes(weight, own)
    weight.shape = codes.shape
    block = _block(weight, codes, own)
    scale, zero, groups = weight.scales(_SCALE, block), None, None
    if _GLOBAL in weight.parts or (codes.levels == E2M1 and block[-1] == _NV_BLOCK):
        divisor = reshaped(weight.part(_GLOBAL, FLOATS, (1,), ()), ())
        scale = elementwise("divided", lambda a, b: a / b, scale, divisor)
    if _ZERO in weight.parts or own.get("symmetric") is False:
        zero = _zero(weight, codes, scale.shape)
    if _GROUPS in weight.parts or own.get("actorder") in ("group", "dynamic", True):
        groups = weight.part(_GROUPS, INDEXES, weight.shape[-1:])
    return Affine(codes, block, scale, zero, groups=groups)


def _codes(weight: Weight, own: Mapping[str, Any]) -> Codes:
    if _PACKED not in weight.parts:
        return Codes.plain(weight.part("weight", _BYTES, rank=2))
    words = weight.part(_PACKED, WORDS | {UINT8}, rank=2)
    if words.dtype == UINT8:
        return Codes(words, 4, 2 * words.shape[-1], E2M1)
    shape = tuple(weight.part(_SHAPE, INDEXES, (len(words.shape),)).read_all().tolist())
    if min(shape) < 0:
        raise DamagedError(f"its {_SHAPE} is {list(shape)}")
    weight.shape = shape
    fitting = [n for n in range(1, 9) if -(-shape[-1] * n // 32) == words.shape[-1]]
    if not own and len(fitting) != 1:
        raise needs_config("how many bits a code has")
    bits = setting(own, "num_bits", *fitting, *range(1, 9))
    weight.part(_PACKED, WORDS, (*shape[:-1], -(-shape[-1] * bits // 32)))
    return Codes(words, bits, shape[-1], offset=1 << bits - 1)


def _block(weight: Weight, codes: Codes, own: Mapping[str, Any]) -> Shape:
    shape, scale = weight.shape, weight.part(_SCALE, FLOATS | {UINT8})
    strategy = setting(own, "strategy", None, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "block":
        return trailing(shape, sizes(own, "block_structure", 2))
    if strategy in ("group", "tensor_group"):
        return trailing(shape, sizes(own, "group_size"))
    if scale.dtype == UINT8 or codes.levels == E2M1:
        return trailing(shape, (_NV_BLOCK if scale.dtype in FLOAT8 else _MX_BLOCK,))
    if (block := weight.plain_block(_SCALE)) or strategy:
        return block or trailing(shape, shape[-1:])
    is_grouped = _PACKED in weight.parts and scale.size and scale.shape[:-1] == shape[:-1]
    if is_grouped and not shape[-1] % scale.shape[-1]:  # the library packs only whole groups
        return trailing(shape, (shape[-1] // scale.shape[-1],))
    raise needs_config("how large the blocks are")


def _zero(weight: Weight, codes: Codes, shape: Shape) -> Array:
    """Return the zero points. Packed ones are a stream down each column, offset as the codes."""
    stored = weight.part(_ZERO, _BYTES | WORDS | FLOATS)
    if stored.dtype not in WORDS or _PACKED not in weight.parts or len(shape) != 2:
        return reshaped(
            weight.part(_ZERO, [stored.dtype], shape, weight.parts[_SCALE].shape), shape
        )
    words = weight.part(_ZERO, WORDS, (-(-shape[0] * codes.bits // 32), shape[1]))
    fields = Transposed(unpacked(Codes(Transposed(words), codes.bits, shape[0])))
    return elementwise(("less", codes.offset), lambda zero: zero - codes.offset, fields)
