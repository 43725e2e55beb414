"""AWQ's GEMM layout: `W[n, k] = (qweight[k, n] - qzeros[k // size, n]) * scales[k // size, n]`.

Both integer parts are streams of 4-bit codes along each row, shuffled within each word.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.affine import Affine, Codes, unpacked
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.views import Transposed
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import FLOATS, WORDS, Weight, prefixes, setting, sizes

_FIELD_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for prefix in prefixes(entries, "qweight"):
        weight = Weight(entries, prefix, ("qweight", "qzeros", "scales"))
        # GPTQ has the same names, and as many columns of words as of scales.
        scales, wide = weight.parts.get("scales"), tuple(8 * n for n in weight.shape[1:])
        if hints.settings or (scales and wide and scales.shape[1:] == wide):
            yield weight.encoded("awq", partial(_decode, hints))


def _decode(hints: Hints, weight: Weight) -> Array:
    settings = hints.settings
    setting(settings, "format" if settings.get("format") else "version", "gemm")
    setting(settings, "bits", 4)
    setting(settings, "zero_point", True)
    words = weight.matrix("qweight", WORDS)
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    weight.shape = (outputs, inputs)
    if settings.get("group_size", -1) == -1:
        size = inputs // max(weight.matrix("scales", FLOATS).shape[0], 1)
    else:
        (size,) = sizes(settings, "group_size")
    count = -(-inputs // max(size, 1))
    scales = weight.part("scales", FLOATS, (count, outputs))
    codes, zero = (
        Transposed(unpacked(Codes(part, 4, outputs), _FIELD_OF_COLUMN))
        for part in (words, weight.part("qzeros", WORDS, (count, outputs // 8)))
    )
    values = Affine(Codes.plain(codes), (1, size), Transposed(scales), zero)
    return weight.as_in_model(values, hints)
