"""The experts of gpt-oss: E2M1 codes in `X_blocks`, with a power of two for each 32 in `X_scales`.

`X` is their product with its last two axes swapped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dltensor.arrays.affine import Affine, Codes
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.views import Transposed, reshaped
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import E2M1, Weight, prefixes
from dltensor.model.dtype import UINT8

_BLOCK_BYTES = 16


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for name in prefixes(entries, "_blocks"):
        weight = Weight(entries, name, ("_blocks", "_scales"), own="")
        fits = weight.parts["_blocks"].dtype == UINT8 and weight.shape[3:] == (_BLOCK_BYTES,)
        if fits and (hints.settings or "_scales" in weight.parts):
            yield weight.encoded("mxfp4", _decode)


def _decode(weight: Weight) -> Array:
    experts, outputs, blocks, _ = weight.shape
    words = reshaped(weight.part("_blocks", [UINT8]), (experts, outputs, blocks * _BLOCK_BYTES))
    codes, block = Codes(words, 4, 2 * words.shape[-1], E2M1), (1, 1, 2 * _BLOCK_BYTES)
    weight.shape = codes.shape
    return Transposed(Affine(codes, block, weight.scales("_scales", block)), (0, 2, 1))
