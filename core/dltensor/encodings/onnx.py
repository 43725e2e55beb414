"""The quantized weights of an ONNX graph: `(code - zero) * scale`, as their nodes describe it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial

from dltensor.arrays.affine import Affine, Codes, unpacked
from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.views import Transposed, reshaped
from dltensor.encodings.base import Encoded, Hints, Node
from dltensor.encodings.parts import FLOATS, INDEXES, Weight, prefixes, setting, sizes
from dltensor.model.box import tile_counts
from dltensor.model.dtype import NUMERIC, UINT8, DType
from dltensor.model.errors import DamagedError, UnsupportedError

# For each operator, its inputs that are the codes, scale, zero point and groups, and its usual
# axis. Where a scale is no input, a later node applies it, and onnxruntime names it `W_scale`.
_OPERATORS: dict[str, tuple[tuple[int | None, ...], int]] = {
    "DequantizeLinear": ((0, 1, 2), 1),
    "MatMulInteger": ((1, None, 3), -1),
    "ConvInteger": ((1, None, 3), 0),
    "QLinearMatMul": ((3, 4, 5), -1),
    "QLinearConv": ((3, 4, 5), 0),
    "MatMulNBits": ((1, 2, 3, 4), 0),
    "GatherBlockQuantized": ((0, 2, 3), 0),
    "MatMulBnb4": ((1, 2), 0),
}
_NOT_DECODED = ("GatherBlockQuantized", "MatMulBnb4")
_QUANTIZED = "_quantized"
_CODE_TYPES = frozenset(t for t in NUMERIC if t.is_integer or (t.kind == "float" and t.bits <= 8))


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    # An embedding is gathered before any node scales it, so only its names show what it is.
    named = (
        Node("Gather", (f"{stem}{_QUANTIZED}", f"{stem}_scale", f"{stem}_zero_point"), {})
        for stem in prefixes(entries, _QUANTIZED)
        if f"{stem}_scale" in entries and f"{stem}_zero_point" in entries
    )
    seen, taken = set[str](), set(entries)
    for node in (*hints.nodes, *named):
        places, _ = _OPERATORS.get(node.op_type, _OPERATORS["DequantizeLinear"])
        inputs = dict(enumerate(node.inputs))
        codes = inputs.get(places[0] or 0, "")
        if codes in seen or codes not in entries:
            continue  # if it is not stored, it is an activation
        seen.add(codes)
        stem = re.sub(rf"({_QUANTIZED}|(_DQ)?_Q[248])$", "", codes)
        names = [f"{stem}_scale" if at is None else inputs.get(at, "") for at in places]
        weight = Weight(entries, "", filter(None, names), codes if stem in taken else stem)
        taken.add(stem)
        decode = _of_n_bits if node.op_type == "MatMulNBits" else _linear
        yield weight.encoded("onnx", partial(decode, node, names))._replace(unused=())


def _linear(node: Node, names: list[str], weight: Weight) -> Array:
    if node.op_type in _NOT_DECODED:
        raise UnsupportedError(f"the layout of {node.op_type} is not known")
    codes, scale = weight.part(names[0], _CODE_TYPES), weight.part(names[1], FLOATS)
    block = list(shape := weight.shape or (1,))
    if scale.size != 1:
        if node.op_type not in _OPERATORS:
            raise UnsupportedError("no known node says along which axis its scales lie")
        axis = node.attributes.get("axis", _OPERATORS[node.op_type][1])
        if not -len(shape) <= axis < len(shape):
            raise DamagedError(f"its node has the axis {axis}, and its rank is {len(shape)}")
        is_blocked = bool(node.attributes.get("block_size"))
        block = [1] * len(shape) if is_blocked else block
        block[axis] = sizes(node.attributes, "block_size")[0] if is_blocked else 1
        weight.part(
            names[1], FLOATS, tile_counts(shape, tuple(block)) if is_blocked else (shape[axis],)
        )
    counts = tuple(-(-dim // side) if side else 1 for dim, side in zip(shape, block, strict=True))
    zero = None
    if names[2]:
        fitting = [scale.shape, *([(), (1,)] if scale.size == 1 else [])]
        zero = reshaped(weight.part(names[2], _CODE_TYPES, *fitting), counts)
    values = Affine(
        Codes.plain(reshaped(codes, shape)), tuple(block), reshaped(scale, counts), zero
    )
    return reshaped(values, weight.shape)


def _of_n_bits(node: Node, names: list[str], weight: Weight) -> Array:
    (inputs,), (outputs,), (size,) = (sizes(node.attributes, k) for k in ("K", "N", "block_size"))
    weight.shape, bits = (inputs, outputs), setting(node.attributes, "bits", 4, 2, 8)
    count = -(-inputs // size)

    def rows(name: str, dtypes: frozenset[DType], width: int, *other: tuple[int, ...]) -> Array:
        found = weight.part(name, dtypes, (outputs, width), (outputs * width,), *other)
        return reshaped(found, (outputs, width))

    if size * bits % 8:
        raise DamagedError(f"its blocks of {size} codes do not fill whole bytes")
    in_bytes, width = frozenset([UINT8]), size * bits // 8
    codes = Codes(rows(names[0], in_bytes, count * width, (outputs, count, width)), bits, inputs)
    zero = None
    if not names[2]:
        codes = codes._replace(offset=1 << bits - 1)
    elif weight.part(names[2], FLOATS | in_bytes).dtype == UINT8:
        zero = unpacked(Codes(rows(names[2], in_bytes, -(-count * bits // 8)), bits, count))
    else:
        zero = rows(names[2], FLOATS, count)
    groups = weight.part(names[3], INDEXES, (inputs,)) if names[3] else None
    return Transposed(Affine(codes, (1, size), rows(names[1], FLOATS, count), zero, groups=groups))
