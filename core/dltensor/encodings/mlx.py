"""MLX: `code * scales + biases` in groups along each row, or a small float times a scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.affine import Affine, Codes
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import reinterpreted
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import (
    E2M1,
    E8M0,
    FLOATS,
    WORDS,
    Weight,
    needs_config,
    prefixes,
    setting,
    sizes,
    trailing,
)
from dltensor.model.dtype import DTYPES, UINT8
from dltensor.model.errors import DamagedError

_E4M3 = DTYPES["float8_e4m3fn"]
# The types of the codes and of the scales, in each mode but `affine`.
_FLOAT_MODES = {"mxfp4": (E2M1, E8M0), "mxfp8": (_E4M3, E8M0), "nvfp4": (E2M1, _E4M3)}


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for prefix in prefixes(entries, "scales"):
        if (words := entries.get(f"{prefix}weight")) and words.dtype == "uint32":
            weight = Weight(entries, prefix, ("weight", "scales", "biases"))
            yield weight.encoded("mlx", partial(_decode, hints))


def _decode(hints: Hints, weight: Weight) -> Array:
    if not hints.settings:
        raise needs_config("how many bits a code has")
    own = hints.settings.get(weight.prefix.removesuffix("."))
    # A module's own settings replace the model's whole, as they are the arguments of one call.
    settings = own if isinstance(own, dict) else hints.settings
    mode = setting(settings, "mode", "affine", *_FLOAT_MODES)
    bits, words = setting(settings, "bits", 4, 2, 3, 5, 6, 8), weight.part("weight", WORDS, rank=2)
    (size,), length = sizes(settings, "group_size"), 32 * words.shape[-1] // bits
    codes, block = Codes(words, bits, length), trailing(words.shape, (size,))
    weight.shape, counts = codes.shape, (*words.shape[:-1], length // size)
    if length % size or (mode != "affine" and _FLOAT_MODES[mode][0].bits != bits):
        raise DamagedError(f"its rows are not groups of {size} {mode} codes of {bits} bits")
    if mode == "affine":
        scale, bias = (weight.part(suffix, FLOATS, counts) for suffix in ("scales", "biases"))
        return Affine(codes, block, scale, bias=bias)
    levels, of_scales = _FLOAT_MODES[mode]
    scale = reinterpreted(weight.part("scales", [UINT8], counts), of_scales)
    return Affine(codes._replace(levels=levels), block, scale)
