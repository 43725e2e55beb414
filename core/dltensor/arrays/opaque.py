"""Slices, transposes and joins of strings and records, which read nothing until they are read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from dltensor.arrays.entry import Opaque
from dltensor.model.box import Box, box_shape
from dltensor.model.indexing import parse_basic_index
from dltensor.model.lazy import NDArray, np


def sliced_items(found: Opaque, index: Any) -> Opaque:
    """Return what numpy's basic indexing selects. Raise `IndexError` where numpy would."""
    assert found.items
    assert found.shape is not None
    inner = found.items
    ranges, axes, shape = parse_basic_index(index, found.shape)

    def read(box: Box) -> NDArray:
        parts = dict(zip(axes, box, strict=True))
        taken = [r[parts[axis]] if axis in parts else r for axis, r in enumerate(ranges)]
        if not all(taken):
            return np.empty(box_shape(box), inner.dtype)
        cover = tuple(slice(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in taken)
        steps: Any = (*(slice(None, None, r.step) for r in taken), ...)
        values: NDArray = inner.read(cover)[steps].reshape(box_shape(box))
        return values

    dims = found.dims and tuple(None if axis is None else found.dims[axis] for axis in axes)
    return found._replace(shape=shape, items=inner._replace(read=read, cells=()), dims=dims)


def transposed_items(found: Opaque, axes: Sequence[int]) -> Opaque:
    assert found.items
    assert found.shape is not None
    inner = found.items

    def read(box: Box) -> NDArray:
        return inner.read(tuple(box[axes.index(axis)] for axis in range(len(box)))).transpose(axes)

    return found._replace(
        shape=tuple(found.shape[axis] for axis in axes),
        items=inner._replace(read=read, cells=()),
        dims=found.dims and tuple(found.dims[axis] for axis in axes),
    )


def joined_items(parts: Sequence[Opaque], axis: int) -> Opaque:
    """Join along an axis. The other axes must agree. Raise `TypeError` if the types do not."""
    readers = [part.items for part in parts if part.items]
    shapes, dtypes = [part.shape or () for part in parts], [items.dtype for items in readers]
    if len({np.dtype(dtype).kind == "S" for dtype in dtypes}) > 1:
        raise TypeError("bytes and text")
    dtype = dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*dtypes)
    starts = [0, *itertools.accumulate(shape[axis] for shape in shapes)]

    def read(box: Box) -> NDArray:
        out, wanted = np.empty(box_shape(box), dtype), box[axis]
        for items, start, end in zip(readers, starts, starts[1:], strict=False):
            if (first := max(start, wanted.start)) < (stop := min(end, wanted.stop)):
                inner = (*box[:axis], slice(first - start, stop - start), *box[axis + 1 :])
                place = slice(first - wanted.start, stop - wanted.start)
                out[(slice(None),) * axis + (place,)] = items.read(inner)
        return out

    shape = (*shapes[0][:axis], starts[-1], *shapes[0][axis + 1 :])
    return parts[0]._replace(
        shape=shape, items=readers[0]._replace(dtype=dtype, read=read, cells=())
    )
