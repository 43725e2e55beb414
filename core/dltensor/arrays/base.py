"""The two ends of every move: an `Array` gives boxes of values, and a `Sink` takes them.

Values are always C-contiguous arrays of the dtype's carrier, in native byte order. Shapes and
boxes count items: values, or blocks along the last axis for a quantized type.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from dltensor.files.source import Extent, LocalFile
from dltensor.model.box import Box, whole
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

if TYPE_CHECKING:
    from dltensor.kernels.cast import CastCounts, Caster


class Grid(NamedTuple):
    """The boxes that an array can read, or a sink can write, cheaply.

    `order` lists the axes from slowest to fastest in storage; None is C order. `chunk` is a tile
    that is decoded or encoded as a unit. A `sequential` end wants unbroken runs, one after
    another in that order: a source is merely slow otherwise, but a sink may rely on it.
    """

    order: tuple[int, ...] | None = None
    chunk: Shape | None = None
    sequential: bool = False

    @staticmethod
    def of_strides(strides: Shape) -> Grid:
        return Grid(tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))))

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank)) if self.order is None else self.order

    def in_c_order(self, shape: Shape) -> bool:
        """Return whether an array of this shape is cheap to read from first value to last."""
        long_axes = [axis for axis in self.axes(len(shape)) if shape[axis] > 1]
        return self.chunk is None and long_axes == sorted(long_axes)


PLAIN, STREAM = Grid(), Grid(sequential=True)


class DirectCopy(NamedTuple):
    """Values that come item for item from a plain range of a local file.

    `widths` are an item's bytes in the file and in the array. `recode(bytes, out)` converts
    them; without it they are copied.
    """

    extent: Extent
    widths: tuple[int, int]
    recode: Callable[[memoryview, memoryview], None] | None = None


class DiskLayout(NamedTuple):
    """Values in a local file. Strides count items, and none is negative."""

    file: LocalFile
    offset: int
    strides: Shape


class Repetition(NamedTuple):
    """How an array holds more values than its file stores.

    A view has `strides`, of which some may be 0. A chunked array has `chunk`, and `written(most)`
    lists the chunks outside which all values are equal, or gives None if there are over `most`.
    """

    strides: Shape | None = None
    chunk: Shape | None = None
    written: Callable[[int], list[Shape] | None] = lambda _: None

    def transposed(self, axes: Shape) -> Repetition:
        def turned(sides: Shape) -> Shape:
            return tuple(sides[axis] for axis in axes)

        def written(most: int) -> list[Shape] | None:
            return (positions := self.written(most)) and list(map(turned, positions))

        strides, chunk = (sides and turned(sides) for sides in (self.strides, self.chunk))
        return Repetition(strides, chunk, written)


class Scratch:
    """One thread's working memory, lent out in nested `with` blocks.

    `get_space(nbytes)` supplies a uint8 array. Asking it for more may give a new one; arrays
    already lent keep the old one alive.
    """

    def __init__(self, get_space: Callable[[int], NDArray] | None = None) -> None:
        self._get_space = get_space or (lambda nbytes: np.empty(nbytes, np.uint8))
        self._space: NDArray | None = None
        self._used = 0

    @contextmanager
    def array(self, shape: Shape, dtype: DType) -> Iterator[NDArray]:
        start = self._used
        end = start + math.prod(shape) * dtype.itemsize
        if self._space is None or end > len(self._space):
            self._space = self._get_space(end)
        self._used = end + -end % 64
        try:
            yield self._space[start:end].view(dtype.carrier).reshape(shape)
        finally:
            self._used = start


class Array(ABC):
    """Values that are read on demand. Threads may read different boxes at once."""

    __slots__ = ("dtype", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape, self.size = dtype, shape, math.prod(shape)

    @abstractmethod
    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        """Fill `out`, which has the shape of `box`. The box is never empty."""

    def read_cast(self, box: Box, out: NDArray, scratch: Scratch, caster: Caster) -> CastCounts:
        """Fill `out` with the values cast. An array that computes them may do both in one pass."""
        with scratch.array(out.shape, self.dtype) as values:
            self.read(box, values, scratch)
            return caster(values, out)

    def verify(self) -> None:  # noqa: B027
        """Compare checksums, and free caches. Call it once every box has been read."""

    def prefetch(self, box: Box) -> bool:
        """Start fetching `box`, which is about to be read. Return False if nothing will be.

        That is so for a local source, and for a box that is scattered in a remote one. Raise
        `LimitError` if the box is nearly all of a vast array that was mostly never written.
        """
        return False

    def check_written(self, most_nbytes: int | None = None) -> None:  # noqa: B027
        """Raise `LimitError` if reading everything would fill in too many unwritten values."""

    def repetition(self) -> Repetition | None:
        """Return how values may repeat without being stored, so that a job can skip them."""
        return None

    def unordered(self) -> tuple[Array, Shape]:
        """Return the values with their axes as stored, and the axis there for each of ours."""
        return self, tuple(range(len(self.shape)))

    def flattened(self) -> Array:
        """Return the same values in the same C order, in the shape that is cheapest to read."""
        return self

    def on_disk(self) -> DiskLayout | None:
        """Return where a local file has the values as carriers, so that they can be mapped."""
        return None

    @property
    def read_error(self) -> DltError | None:
        """Why the values cannot be read, where the headers already show it."""
        return None

    def missing_parts(self) -> str | None:
        """Say what is lost of the files that hold the values, where a listing shows it."""
        return None

    def check_readable(self, name: str | None = None) -> None:
        if read_error := self.read_error:
            raise read_error.locate(name=name)

    @property
    def checksum(self) -> str | None:
        """The name of the checksum that reading everything and then `verify` has compared."""
        return None

    @property
    def grid(self) -> Grid:
        return PLAIN

    @property
    def extent(self) -> Extent | None:
        """Where the values lie on disk, if they are there in C order and little-endian."""
        return None

    @property
    def direct_copy(self) -> DirectCopy | None:
        extent, width = self.extent, self.dtype.itemsize
        return extent and DirectCopy(extent, (width, width))

    @property
    def identity(self) -> Hashable | None:
        """A key that is equal for arrays of the same stored values, such as tied weights."""
        return None

    @property
    def footprint(self) -> int:
        """Bytes of memory that a read needs for each item, `out` included."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size when packed."""
        return (self.size * self.dtype.bits + 7) // 8

    @property
    def memory_nbytes(self) -> int:
        """The size as carriers, where sub-byte values take a byte each."""
        return self.size * self.dtype.itemsize

    def read_all(self) -> NDArray:
        """Read everything on the calling thread, for a part that is small or needed whole."""
        out = np.empty(self.shape, self.dtype.carrier)
        if out.size:
            self.prefetch(whole(self.shape))
            self.read(whole(self.shape), out, Scratch())
        self.verify()
        return out


class Sink(ABC):
    """The destination of one array, which is given each of its boxes exactly once."""

    grid = PLAIN
    # Set where sinks share a position in one file. `write` and `finish` are then called one at a
    # time and in the order planned, across all such sinks of a move.
    is_ordered = False

    # Set by a sink that wants no more boxes. The rest of its array is then not read.
    is_done = False

    def on_error(self, fault: DltError) -> None:
        """Handle an error in reading the array. Returning lets the other transfers go on."""
        raise fault

    def window(self, box: Box) -> NDArray | None:
        """Return memory that the box can be read straight into, sparing `encode` and `write`."""
        return None

    def encode(self, box: Box, values: NDArray) -> Any:
        """Do the work that any thread may do in any order, such as compressing."""
        return values

    @abstractmethod
    def write(self, box: Box, encoded: Any) -> None:
        """Store what `encode` gave. Its memory is reused once this returns."""

    def finish(self) -> None:  # noqa: B027
        """End the output. It is called once after the last write, even for an empty array."""


class Transfer(NamedTuple):
    """One array bound for one sink. `name` is the tensor, for messages."""

    name: str
    array: Array
    sink: Sink


Move: TypeAlias = Callable[[Iterable[Transfer]], None]
