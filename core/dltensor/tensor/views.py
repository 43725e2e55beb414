"""The layouts of a tensor's views. They follow numpy's rules, and touch no memory."""

from __future__ import annotations

from typing import Any

from dltensor.memory.strided import Layout
from dltensor.model import indexing
from dltensor.model.dtype import DType
from dltensor.model.errors import UsageError
from dltensor.model.info import Shape, shape_text


def indexed(layout: Layout, index: Any) -> Layout:
    ranges, axes, shape = indexing.parse_basic_index(index, layout.shape)
    first = sum(taken.start * stride for taken, stride in zip(ranges, layout.strides, strict=True))
    strides = tuple(
        1 if axis is None else layout.strides[axis] * (ranges[axis].step if dim > 1 else 1)
        for axis, dim in zip(axes, shape, strict=True)
    )
    return Layout(layout.dtype, shape, strides, layout.offset + first * layout.dtype.itemsize)


def transposed(layout: Layout, axes: Shape) -> Layout:
    order = indexing.axis_order(axes or tuple(range(len(layout.shape)))[::-1], layout.shape)
    shape, strides = (tuple(sides[axis] for axis in order) for sides in layout[1:3])
    return layout._replace(shape=shape, strides=strides)


def reshaped(layout: Layout, wanted: Shape) -> Layout | None:
    """Return None if only a copy can have that shape."""
    shape = indexing.resolved_shape(wanted, layout.shape)
    strides = indexing.reshaped_strides(layout.shape, layout.strides, shape)
    return None if strides is None else layout._replace(shape=shape, strides=strides)


def broadcast(layout: Layout, shape: Shape) -> Layout:
    """Repeat the values to fill `shape`. Leading axes of length 1 may be dropped."""
    axes = list(zip(layout.shape, layout.strides, strict=True))
    while len(axes) > len(shape) and axes[0][0] == 1:
        del axes[0]
    axes = [(1, 0)] * (len(shape) - len(axes)) + axes
    if len(axes) > len(shape) or any(
        dim not in (1, wanted) for (dim, _), wanted in zip(axes, shape, strict=True)
    ):
        raise UsageError(f"cannot copy {shape_text(layout.shape)} into {shape_text(shape)}")
    return layout._replace(shape=shape, strides=tuple(s if dim > 1 else 0 for dim, s in axes))


def retyped(layout: Layout, dtype: DType) -> Layout:
    old, shape, strides, offset = layout
    if dtype.bits < 8 and dtype != old:
        raise UsageError(f"{dtype} takes a byte for each value here, so bytes are no view of it")
    before, after = old.itemsize, dtype.itemsize
    if before == after:
        return layout._replace(dtype=dtype)
    is_unbroken = bool(shape) and (shape[-1] <= 1 or strides[-1] == 1)
    steps = [stride * (dim > 1) for dim, stride in zip(shape[:-1], strides, strict=False)]
    if not is_unbroken or offset % after or any(n * before % after for n in (*steps, shape[-1])):
        raise UsageError(
            f"{old} {shape_text(shape)} cannot be viewed as {dtype}: the last axis must have no "
            f"gaps, and each row must start and end at a multiple of {after} bytes; copy() it first"
        )
    outer = (stride * before // after for stride in strides[:-1])
    return Layout(dtype, (*shape[:-1], shape[-1] * before // after), (*outer, 1), offset)
