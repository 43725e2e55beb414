"""Quantized weights as lazy arrays: streams of codes, and the scales that give them values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dltensor.arrays.base import Array, Grid, Scratch
from dltensor.arrays.derived import Map, Region
from dltensor.arrays.views import astype
from dltensor.kernels.affine import AffineBlock, levels_by_byte, levels_of
from dltensor.kernels.bits import as_bytes, unpack
from dltensor.kernels.cast import CastCounts, Caster
from dltensor.model.box import Box, slab, whole
from dltensor.model.dtype import FLOAT32, UINT8, DType
from dltensor.model.errors import DamagedError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

# Codes that are stored down the columns are read in bands of whole rows, of this many values.
_BAND_VALUES = 1 << 21


class Codes(NamedTuple):
    """`length` codes of `bits` bits along the last axis of `words`, from the lowest bit upward.

    A code's level is its value as the dtype `levels`, less `offset`, or else is looked up in the
    array `levels`. With `high_first`, each byte has its first code in its highest bits.
    """

    words: Array
    bits: int
    length: int
    levels: DType | Array = UINT8
    offset: int = 0
    high_first: bool = False

    @staticmethod
    def plain(array: Array) -> Codes:
        """Return the codes of an array that has one in each item."""
        return Codes(array, 8 * array.dtype.itemsize, array.shape[-1], array.dtype)

    @property
    def shape(self) -> Shape:
        return (*self.words.shape[:-1], self.length)

    @property
    def period(self) -> int:
        """The fewest codes that fill whole words."""
        return math.lcm(self.bits, 8 * self.words.dtype.itemsize) // self.bits

    def region(self, box: Box) -> Box:
        period = self.period
        words = period * self.bits // (8 * self.words.dtype.itemsize)
        stop = min(-(-box[-1].stop // period) * words, self.words.shape[-1])
        return (*box[:-1], slice(box[-1].start // period * words, stop))


def unpacked(codes: Codes, order: Sequence[int] = ()) -> Array:
    """Return each code in a byte of its own. Code `i` of a word is its field `order[i]`."""

    def spread(box: Box, blocks: list[NDArray], out: NDArray) -> None:
        rows = as_bytes(blocks[0]).reshape(out.size // out.shape[-1], -1)
        if spare := -rows.shape[1] % (codes.period * codes.bits // 8):
            rows = np.pad(rows, ((0, 0), (0, spare)))
        fields = unpack(rows.reshape(-1), codes.bits)
        if order:
            fields = np.take(fields.reshape(-1, len(order)), order, axis=1)
        wanted = fields.reshape(len(rows), -1)[:, box[-1].start % codes.period :]
        out.reshape(len(rows), -1)[...] = wanted[:, : out.shape[-1]]

    key = ("unpacked", codes.bits, codes.length, *order)
    return Map(
        spread, [codes.words], UINT8, codes.shape, regions=[codes.region], key=key, temporaries=3
    )


class Affine(Map):
    """The float32 values `(level - zero) * scale + bias`.

    `scale` has one number for each `block` of values, and the last block of an axis may be short.
    `zero` and `bias` have its shape. `groups`, if given, says which column of them each column of
    values uses. The caller has checked the shapes.
    """

    __slots__ = ("_block", "_codes", "_roles")

    def __init__(
        self,
        codes: Codes,
        block: Shape,
        scale: Array,
        zero: Array | None = None,
        bias: Array | None = None,
        groups: Array | None = None,
    ) -> None:
        if codes.bits < 8 and 8 % codes.bits:  # these cross bytes, so no table of bytes serves
            codes = codes._replace(words=unpacked(codes), bits=8)
        self._codes, self._block = codes, tuple(max(side, 1) for side in block)

        def of_scales(box: Box) -> Box:
            axes = zip(box, self._block, strict=True)
            *outer, last = (slice(a.start // n, -(-a.stop // n)) for a, n in axes)
            return (*outer, slice(0, scale.shape[-1]) if groups else last)

        inputs: dict[str, tuple[Array, Region]] = {"codes": (codes.words, codes.region)}
        for role, array in {"scale": scale, "zero": zero, "bias": bias}.items():
            if array:
                inputs[role] = astype(array, FLOAT32), of_scales
        if groups:
            inputs["groups"] = groups, lambda box: box[-1:]
        if isinstance(table := codes.levels, Array):
            inputs["levels"] = astype(table, FLOAT32), lambda _: whole(table.shape)
        self._roles = tuple(inputs)
        arrays, regions = zip(*inputs.values(), strict=True)
        named = codes.high_first if isinstance(table, Array) else table.name
        key = (block, self._roles, codes.bits, codes.length, codes.offset, named)
        super().__init__(self._decode, arrays, FLOAT32, codes.shape, regions=regions, key=key)

    @property
    def grid(self) -> Grid:
        grid = super().grid
        if grid.chunk or grid.sequential or grid.in_c_order(self.shape):
            return grid
        return Grid(chunk=slab(self.shape, _BAND_VALUES))

    def _operands(self, box: Box, blocks: list[NDArray]) -> AffineBlock:
        codes, found = self._codes, dict(zip(self._roles, blocks, strict=True))
        scale, rows = found["scale"], np.zeros(1, np.int32)
        for axis, side, count in zip(box[:-1], self._block, scale.shape, strict=False):
            steps = np.arange(axis.start, axis.stop) // side - axis.start // side
            rows = np.add.outer(rows * count, steps).astype(np.int32).reshape(-1)
        if (groups := found.get("groups")) is not None:
            if len(strays := groups[(groups < 0) | (groups >= scale.shape[-1])]):
                raise DamagedError(
                    f"damaged: it names the group {strays[0]}, and there are {scale.shape[-1]}"
                )
            groups = groups.astype(np.int32, copy=False)
            in_order = np.arange(box[-1].start, box[-1].stop) // self._block[-1]
            if np.array_equal(groups, in_order):  # as most are, and blocks are quicker
                for role in found.keys() & {"scale", "zero", "bias"}:
                    found[role] = np.ascontiguousarray(found[role][..., groups[0] :])
                scale, groups = found["scale"], None
        if isinstance(codes.levels, Array):
            levels = levels_by_byte(found["levels"], codes.bits, codes.high_first)
        else:
            is_wide = codes.bits > 8  # these are their own levels, and need no table
            levels = rows if is_wide else levels_of(codes.levels, codes.offset, codes.bits)
        zero, bias = (found.get(role) for role in ("zero", "bias"))
        return AffineBlock(
            as_bytes(found["codes"]).reshape(len(rows), -1),
            levels,
            rows,
            scale.reshape(-1, scale.shape[-1]),
            None if zero is None else zero.reshape(-1, scale.shape[-1]),
            None if bias is None else bias.reshape(-1, scale.shape[-1]),
            groups,
            box[-1].start % codes.period,
            self._block[-1],
            box[-1].start % self._block[-1],
        )

    def _decode(self, box: Box, blocks: list[NDArray], out: NDArray) -> None:
        operands, matrix = self._operands(box, blocks), out.reshape(-1, out.shape[-1])
        if self._codes.bits > 8:
            operands.apply(blocks[0].reshape(matrix.shape), matrix)
        else:
            operands.decode(matrix)

    def read_cast(self, box: Box, out: NDArray, scratch: Scratch, caster: Caster) -> CastCounts:
        if caster.kernels != "numpy" and self._codes.bits <= 8:
            with self.blocks(box, scratch) as blocks:
                matrix = out.reshape(-1, out.shape[-1])
                if counts := self._operands(box, blocks).decode_cast(matrix, caster):
                    return counts
        return super().read_cast(box, out, scratch, caster)
