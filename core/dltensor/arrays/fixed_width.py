"""Strings and records as arrays of plain bytes, which every `Array` and `Sink` can then move."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from dltensor.arrays.base import STREAM, Array, Grid, Scratch
from dltensor.arrays.entry import Carried, Items
from dltensor.model.box import Box, box_shape, slabs
from dltensor.model.dtype import DType
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.threads import new_lock

# A wider string or record is only listed, since even one is read whole.
MOST_ITEM_BYTES = 1 << 28
_MEASURED_AT_ONCE = 1 << 12


def bytes_dtype(nbytes: int) -> DType:
    return DType(f"bytes{nbytes}", "opaque", 8 * nbytes, None, f"V{nbytes}")


class _DescribedItems(Items):
    """Items whose dtype is made when it is asked for, so that a listing needs no numpy."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return np.dtype(self[1]).newbyteorder("=")


class _Unpooled(Scratch):
    """Scratch memory that can hold Python objects."""

    def array(self, shape: Shape, dtype: DType) -> Any:
        return contextlib.nullcontext(np.empty(shape, dtype.carrier))


def items_of(what: Carried, array: Array, stored: Any) -> Items:
    """Return the items whose bytes `array` holds. `stored` is their numpy dtype, or its code.

    Checksums are compared each time that as many items have been read as there are.
    """
    lock, count = new_lock(), 0

    def read(box: Box) -> NDArray:
        nonlocal count
        out = np.empty(box_shape(box), array.dtype.carrier)
        if out.size:
            if not count:
                array.check_written()
            array.prefetch(box)
            array.read(box, out, _Unpooled())
        with lock:
            is_last = (count := count + out.size) >= array.size
            count = 0 if is_last else count
        if is_last:
            array.verify()
        values = out.view(stored)
        native: NDArray = values.astype(values.dtype.newbyteorder("="), copy=False)
        return native

    return _DescribedItems(what, stored, read)


class FixedWidth(Array):
    """Items laid out as `layout`: little-endian, unpadded, and with text of one length.

    Where text may be of any length, it is all read here to find the longest.
    """

    __slots__ = ("_items", "layout")

    def __init__(self, items: Items, shape: Shape) -> None:
        widths: dict[tuple[str, ...], int] = {}
        for box in slabs(shape, _MEASURED_AT_ONCE) if items.dtype.hasobject else ():
            for path, texts in _texts_in(items.read(box), ()):
                widths[path] = max(widths.get(path, 1), *map(_length, texts.flat), 1)
        self._items, self.layout = items, _packed(items.dtype, widths, ())
        super().__init__(bytes_dtype(self.layout.itemsize), shape)

    @property
    def grid(self) -> Grid:
        return STREAM  # items do not say how they are stored, and may be one compressed stream

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        out.view(self.layout)[...] = self._items.read(box)


def _texts_in(values: NDArray, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], NDArray]]:
    if values.dtype.kind == "O":
        yield path, values
    for name in values.dtype.names or ():
        yield from _texts_in(values[name], (*path, name))


def _length(text: object) -> int:
    if not isinstance(text, str) or text.endswith("\0"):
        raise UnsupportedError(
            f"text of a fixed length cannot hold {repr(text)[-40:]}; leave it out with -x"
        )
    return len(text)


def _packed(dtype: Any, widths: dict[tuple[str, ...], int], path: tuple[str, ...]) -> Any:
    if dtype.subdtype:
        return np.dtype((_packed(dtype.base, widths, path), dtype.shape))
    if dtype.names is not None:
        return np.dtype([(n, _packed(dtype[n], widths, (*path, n))) for n in dtype.names])
    code = f"U{widths.get(path, 1)}" if dtype.kind == "O" else dtype.str
    return np.dtype(code).newbyteorder("<")
