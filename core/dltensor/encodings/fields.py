"""Records and MATLAB's cells, which stand for several tensors: `table.x`, and `c.0`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from dltensor.arrays.base import STREAM, Array, Grid, Scratch
from dltensor.arrays.entry import Entry, Items, Opaque
from dltensor.encodings.base import Encoded, Hints
from dltensor.model.box import Box
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray


def find(entries: Mapping[str, Entry], hints: Hints) -> Iterator[Encoded]:
    for name, found in hints.opaque.items():
        if found.items and found.items.what == "records":
            fields = dict(_fields(name, found, found.items))
        elif found.items and found.items.what == "cells":
            cells = enumerate(found.items.cells)
            fields = {f"{name}.{at}": Entry.dense(f"{name}.{at}", cell) for at, cell in cells}
        else:
            continue
        if results := tuple(field for field in fields.values() if isinstance(field, Entry)):
            rest = {key: field for key, field in fields.items() if isinstance(field, Opaque)}
            yield Encoded(name, "fields", (name,), results, opaque=rest)


def _fields(name: str, table: Opaque, items: Items) -> Iterator[tuple[str, Entry | Opaque]]:
    """Yield each field at any depth. One that is itself an array adds its axes to the table's."""
    for key in items.dtype.names:
        dtype, inner = items.dtype[key].base, items.dtype[key].shape
        shape, path = (*(table.shape or ()), *inner), f"{name}.{key}"
        dims = table.dims and (*table.dims, *[None] * len(inner))
        what: Any = "records" if dtype.names else "strings"
        picked = _picked(items, key, len(shape) - len(inner))._replace(what=what, dtype=dtype)
        field: Entry | Opaque = Opaque(f"field of type {dtype}", shape)
        if dtype.names:
            yield from _fields(path, Opaque(what, shape, picked, dims), picked)
            continue
        if dtype.kind in "SUO":
            field = Opaque(what, shape, picked, dims)
        elif dtype.kind in "biufc":
            with suppress(DltError):  # long doubles
                array = _Field(picked, shape, table.items.dtype.itemsize if table.items else 0)
                field = Entry(path, shape, array, dims=dims)
        yield path, field


def _picked(items: Items, key: str, rank: int) -> Items:
    def read(box: Box) -> NDArray:
        index: Any = (..., *box[rank:])
        values: NDArray = items.read(box[:rank])[key][index]
        return values

    return items._replace(read=read)


class _Field(Array):
    """One numeric field. Reading it reads the whole of each record."""

    __slots__ = ("_items", "_record_nbytes")

    def __init__(self, items: Items, shape: Shape, record_nbytes: int) -> None:
        super().__init__(DType.parse(items.dtype.newbyteorder("=")), shape)
        self._items, self._record_nbytes = items, record_nbytes

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        out[...] = self._items.read(box)

    @property
    def grid(self) -> Grid:
        return STREAM  # the records may be compressed

    @property
    def footprint(self) -> int:
        return self.dtype.itemsize + self._record_nbytes
