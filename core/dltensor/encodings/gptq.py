"""GPTQ: `W[n, k] = (qweight[k, n] - qzeros[g_idx[k], n]) * scales[g_idx[k], n]`.

`qweight` is a stream down each column, and `qzeros` one along each row. The first version of the
format stores each zero point less one, and only the config says which version a file has.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.affine import Affine, Codes, unpacked
from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Entry
from dltensor.arrays.formulas import elementwise
from dltensor.arrays.views import Transposed
from dltensor.encodings.base import Encoded, Hints
from dltensor.encodings.parts import (
    FLOATS,
    INDEXES,
    WORDS,
    Weight,
    needs_config,
    prefixes,
    setting,
    sizes,
)
from dltensor.model.box import Box
from dltensor.model.errors import UnsupportedError
from dltensor.model.lazy import NDArray, np

_BITS = (4, 2, 3, 8)


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for prefix in prefixes(entries, "qweight"):
        weight = Weight(entries, prefix, ("qweight", "qzeros", "scales", "g_idx"))
        if weight.parts["qweight"].dtype.is_integer:
            yield weight.encoded("gptq", partial(_decode, hints))


def _decode(hints: Hints, weight: Weight) -> Array:
    settings, words, groups = hints.settings, weight.matrix("qweight", WORDS), None
    rows, outputs = words.shape
    bits = setting(settings, "bits", *_BITS)
    if "g_idx" in weight.parts or settings.get("desc_act") or settings.get("dynamic"):
        # `dynamic` gives some modules other settings, so the shapes have the last word.
        groups = weight.part("g_idx", INDEXES, rank=1)
        bits = next((n for n in _BITS if n * groups.size == 32 * rows), bits)
        weight.part("g_idx", INDEXES, (32 * rows // bits,))
    weight.shape = (outputs, inputs := 32 * rows // bits)
    if not settings:
        raise needs_config("how the zero points are stored")
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = setting(settings, key, "gptq", "gptq_v2")
    setting(settings, "pack_dtype", "int32")
    if settings.get("is_marlin_format"):
        raise UnsupportedError("the config says that its layout is Marlin's")
    (size,) = (inputs,) if settings.get("group_size") == -1 else sizes(settings, "group_size")
    is_free = settings.get("dynamic")
    count = weight.matrix("scales", FLOATS).shape[0] if is_free else -(-inputs // max(size, 1))
    scales = weight.part("scales", FLOATS, (count, outputs))
    zeros = Codes(weight.part("qzeros", WORDS, (count, -(-outputs * bits // 32))), bits, outputs)
    zero = _one_more(zeros) if version == "gptq" else unpacked(zeros)
    codes = Codes(Transposed(words), bits, inputs)
    values = Affine(codes, (1, size), Transposed(scales), Transposed(zero), groups=groups)
    return weight.as_in_model(values, hints)


def _one_more(zeros: Codes) -> Array:
    """Undo the subtraction. It was done on whole words, so a zero borrowed from its neighbour."""
    if zeros.bits == 3:
        return elementwise("one more of 8", lambda zero: (zero + 1) % 8, unpacked(zeros))
    ones = 0xFFFFFFFF // ((1 << zeros.bits) - 1)

    def add(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        np.add(blocks[0].view(np.uint32), np.uint32(ones), out=out.view(np.uint32))

    words = zeros.words
    return unpacked(zeros._replace(words=Map(add, [words], words.dtype, words.shape, key=ones)))
