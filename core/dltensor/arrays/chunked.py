"""Arrays stored as a regular grid of chunks, each decoded whole on the thread that asks for it."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dltensor.arrays.base import PLAIN, Array, Grid, Scratch
from dltensor.arrays.unwritten import MaybeUnwritten
from dltensor.kernels.bits import copy_array
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, slab, tile_count, view_of, whole
from dltensor.model.dtype import DType
from dltensor.model.errors import LimitError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.threads import new_lock

Value = TypeVar("Value")
# Fills an array with a box of the chunk at a position, or returns False if there is no such chunk.
ReadChunk: TypeAlias = Callable[[Shape, Box, NDArray, Scratch], bool]

# HDF5's own limit. A chunk's file may be tiny or absent, so its size cannot bound this.
CHUNK_BYTES = limits.Limit("the size in bytes of a chunk that is decoded whole", 1 << 32)
_KEPT_BYTES, _KEPT_ITEMS = 8 << 20, 1024
_RUN_BYTES = 1 << 20


class ChunkSlice(NamedTuple):
    """The overlap of a box with the chunk at `position`, as counted in the chunk and in the box."""

    position: Shape
    in_chunk: Box
    in_box: Box


def chunk_slices(box: Box, chunk: Shape) -> Iterator[ChunkSlice]:
    if not box:
        return iter([ChunkSlice((), (), ())])
    cuts = itertools.product(*map(_cuts, box, chunk))
    return (ChunkSlice(*zip(*cut, strict=True)) for cut in cuts)


def _cuts(axis: slice, side: int) -> Iterator[tuple[int, slice, slice]]:
    for corner in range(axis.start - axis.start % side, axis.stop, side):
        start, stop = max(axis.start, corner), min(axis.stop, corner + side)
        in_box = slice(start - axis.start, stop - axis.start)
        yield corner // side, slice(start - corner, stop - corner), in_box


class _Slot:
    def __init__(self) -> None:
        self.lock = new_lock()
        self.held: list[Any] = []


_Slots: TypeAlias = collections.OrderedDict[Hashable, _Slot]


class _InUse(threading.local):
    """The caches that one thread used last. Comparing two sparse tensors alternates among four."""

    def __init__(self) -> None:
        self._huge: collections.deque[_Slots] = collections.deque(maxlen=4)
        self._others: collections.deque[_Slots] = collections.deque(maxlen=16)

    def note(self, slots: _Slots, is_huge: bool) -> None:
        latest = self._huge if is_huge else self._others
        if not latest or latest[-1] is not slots:
            others = [each for each in latest if each is not slots]
            latest.clear()
            latest.extend([*others, slots])


class Cache:
    """Keeps the latest few things that one array has decoded, and always the very latest.

    Nothing says when a slice is finished with, so they stay only while a thread has them in use.
    """

    __slots__ = ("_slots",)
    _lock, _in_use = new_lock(), _InUse()

    def __init__(self) -> None:
        self._slots: weakref.ref[_Slots] | None = None

    def get(self, key: Hashable, nbytes: int, make: Callable[[], Value]) -> Value:
        """Return the value for `key`. Of threads that want it, one makes it and the rest wait."""
        with self._lock:
            if (slots := self._slots() if self._slots else None) is None:
                self._slots = weakref.ref(slots := _Slots())
            slot = slots[key] = slots.pop(key) if key in slots else _Slot()
            while len(slots) > max(1, min(_KEPT_ITEMS, _KEPT_BYTES // max(nbytes, 1))):
                slots.popitem(last=False)
        self._in_use.note(slots, nbytes > _KEPT_BYTES)
        with slot.lock:
            if not slot.held:
                slot.held.append(make())
            value: Value = slot.held[0]
        return value

    def clear(self) -> None:
        with self._lock:
            self._drop()

    def _drop(self) -> None:
        if self._slots and (slots := self._slots()):
            slots.clear()

    __del__ = _drop


class ChunkedArray(MaybeUnwritten):
    """An array on a regular grid, whose edge chunks are stored full size, as in HDF5 and Zarr.

    If `decodes_whole`, a reader is only ever asked for all of a chunk.
    """

    __slots__ = ("_cache", "_decodes_whole", "chunk")

    def __init__(self, dtype: DType, shape: Shape, chunk: Shape, decodes_whole: bool) -> None:
        super().__init__(dtype, shape)
        self.chunk, self._decodes_whole, self._cache = chunk, decodes_whole, Cache()
        if decodes_whole:
            CHUNK_BYTES.check(self.chunk_nbytes)

    @abstractmethod
    def read_absent(self, piece: ChunkSlice, out: NDArray) -> None:
        """Fill `out`, which may have any strides, for a chunk that was never written."""

    @property
    def unit(self) -> Shape:
        return self.chunk

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunk) * self.dtype.itemsize

    @property
    def grid(self) -> Grid:
        if tile_count(self.shape, self.chunk) == 1:
            return PLAIN  # a huge one is then held once, and not again in a box of its size
        if self._decodes_whole:
            return Grid(chunk=self.chunk)
        return Grid(chunk=slab(self.chunk, _RUN_BYTES // self.dtype.itemsize))

    def verify(self) -> None:
        self._cache.clear()

    def inside(self, position: Shape) -> Box:
        """Return the part of the array that a chunk holds."""
        sides = zip(position, self.chunk, self.shape, strict=True)
        return tuple(slice(at * side, min((at + 1) * side, dim)) for at, side, dim in sides)

    def assemble(self, read: ReadChunk, box: Box, out: NDArray, scratch: Scratch) -> None:
        """Fill `out`, which may have any strides, from the chunks that `read` gives."""
        for piece in chunk_slices(box, self.chunk):
            part = view_of(out, piece.in_box)
            try:
                found = self._read_piece(read, piece, part, scratch)
            except MemoryError:
                raise LimitError(f"no memory for a chunk of {self.chunk_nbytes:,} bytes") from None
            if not found:
                self.read_absent(piece, part)

    def _read_piece(
        self, read: ReadChunk, piece: ChunkSlice, out: NDArray, scratch: Scratch
    ) -> bool:
        position, box, _ = piece
        if self._decodes_whole and out.shape != self.chunk:
            decode = functools.partial(self._decoded, read, position, scratch)
            needed_again = out.shape != box_shape(self.inside(position))
            values = (
                self._cache.get(position, self.chunk_nbytes, decode) if needed_again else decode()
            )
            if values is not None:
                copy_array(out, view_of(values, box))
            return values is not None
        if out.flags.c_contiguous:
            return read(position, box, out, scratch)
        with scratch.array(box_shape(box), self.dtype) as values:
            if found := read(position, box, values, scratch):
                copy_array(out, values)
        return found

    def _decoded(self, read: ReadChunk, position: Shape, scratch: Scratch) -> NDArray | None:
        values = np.empty(self.chunk, self.dtype.carrier)
        return values if read(position, whole(self.chunk), values, scratch) else None


def choose_chunk(array: Array, asked: Shape | None, aim_nbytes: int) -> Shape:
    """Return a chunk shape. `asked` gives the trailing axes, with -1 for a whole one.

    The other axes make up `aim_nbytes`, and are cut evenly so that the last has little padding.
    """
    shape = tuple(max(dim, 1) for dim in array.shape)
    given = (asked or ())[-len(shape) :] if shape else ()
    free = shape[: len(shape) - len(given)]
    fixed = [d if n < 0 else min(n, d) for n, d in zip(given, shape[len(free) :], strict=True)]
    sides = slab(free, aim_nbytes // array.dtype.itemsize // math.prod(fixed))
    return (*(-(-dim // -(-dim // side)) for dim, side in zip(free, sides, strict=True)), *fixed)


def full_chunks(box: Box, values: NDArray, chunk: Shape) -> Iterator[tuple[Shape, NDArray]]:
    """Cut a box of whole chunks into compact ones, by position, padding those at the edges."""
    for position, in_chunk, in_box in chunk_slices(box, chunk):
        part = view_of(values, in_box)
        if part.shape != chunk or not part.flags.c_contiguous:
            full = np.zeros(chunk, part.dtype)
            copy_array(view_of(full, in_chunk), part)
            part = full
        yield position, part
