"""Arrays that are computed from other arrays: by a function, or by laying them side by side."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from dltensor.arrays.base import Array, DiskLayout, Grid, Repetition, Scratch
from dltensor.files.shm import Segment
from dltensor.kernels.bits import copy_array
from dltensor.model import limits
from dltensor.model.box import Box, box_shape, relative, view_of, whole
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, DltError
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.threads import new_lock

Formula: TypeAlias = Callable[[Box, list[NDArray], NDArray], None]
Region: TypeAlias = Callable[[Box], Box]

# Checking a mosaic visits every corner of a tile, and their number doubles with each cut axis.
_CUT_AXES = limits.Limit("the number of axes along which one tensor is split", 12)


class Derived(Array):
    """An array whose values come from `inputs`. Errors, checks and prefetching cover them all."""

    __slots__ = ("inputs",)

    def __init__(self, inputs: Iterable[Array], dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self.inputs = tuple(inputs)

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        """Return the boxes of the inputs that reading `box` will need. By default, the same."""
        return ((array, box) for array in self.inputs)

    def prefetch(self, box: Box) -> bool:
        regions = () if 0 in box_shape(box) else self.regions(box)
        return sum(array.prefetch(region) for array, region in regions) > 0

    def verify(self) -> None:
        for array in self.inputs:
            array.verify()

    def check_written(self, most_nbytes: int | None = None) -> None:
        for array in self.inputs:
            array.check_written(most_nbytes)

    @property
    def read_error(self) -> DltError | None:
        return next(filter(None, (array.read_error for array in self.inputs)), None)

    @property
    def checksum(self) -> str | None:
        names = {array.checksum or "" for array in self.inputs}
        return None if "" in names else ", ".join(sorted(names)) or None

    @property
    def grid(self) -> Grid:
        return Grid(sequential=any(array.grid.sequential for array in self.inputs))

    @property
    def footprint(self) -> int:
        return max((array.footprint for array in self.inputs), default=0) + self.dtype.itemsize

    def _grid_shared_by(self, grids: Sequence[Grid]) -> Grid:
        orders, chunks = {g.axes(len(self.shape)) for g in grids}, {g.chunk for g in grids}
        order, chunk = (found.pop() if len(found) == 1 else None for found in (orders, chunks))
        return Grid(order, chunk, any(array.grid.sequential for array in self.inputs))

    def _identity_with(self, key: Hashable) -> Hashable | None:
        identities = tuple(array.identity for array in self.inputs)
        return (key, *identities) if self.size and all(identities) else None


class Map(Derived):
    """Values that `fn(box, blocks, out)` writes to `out`, from one block of each input.

    `regions` has a function for each input, which gives its part of any box: a scale's blocks, or
    a factor's rows. Without `regions`, each input gives the box itself, and `fn` must treat all
    positions alike. Tied inputs give tied results if there is a `key`, which must then be equal
    only for equal functions. `temporaries` is the bytes that `fn` allocates for each item.
    """

    __slots__ = ("_fn", "_key", "_regions", "_temporaries")

    def __init__(
        self,
        fn: Formula,
        inputs: Sequence[Array],
        dtype: DType,
        shape: Shape,
        *,
        regions: Sequence[Region] = (),
        key: Hashable = None,
        temporaries: int = 0,
    ) -> None:
        super().__init__(inputs, dtype, shape)
        self._fn, self._regions, self._key, self._temporaries = fn, regions, key, temporaries

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        boxes = [region(box) for region in self._regions] or [box] * len(self.inputs)
        return zip(self.inputs, boxes, strict=True)

    @contextmanager
    def blocks(self, box: Box, scratch: Scratch) -> Iterator[list[NDArray]]:
        """Read what each input gives for `box`, into memory that is lent for the `with` block."""
        with ExitStack() as lent:
            blocks = []
            for array, region in self.regions(box):
                blocks.append(lent.enter_context(scratch.array(box_shape(region), array.dtype)))
                if blocks[-1].size:
                    array.read(region, blocks[-1], scratch)
            yield blocks

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with self.blocks(box, scratch) as blocks:
            self._fn(box, blocks, out)

    def repetition(self) -> Repetition | None:
        return self.inputs[0].repetition() if len(self.inputs) == 1 and not self._regions else None

    @property
    def grid(self) -> Grid:
        """Follow the largest inputs. Chunks are scaled where an item stands for several values."""
        largest, grids = max(array.size for array in self.inputs), []
        for array in self.inputs if largest else ():
            if array.size == largest and len(array.shape) == len(self.shape):
                grid = array.grid
                axes = zip(grid.chunk or (), self.shape, array.shape, strict=False)
                chunk = tuple(-(-side * ours // theirs) for side, ours, theirs in axes)
                grids.append(grid._replace(chunk=chunk or None))
        return self._grid_shared_by(grids)

    @property
    def identity(self) -> Hashable | None:
        return None if self._key is None else self._identity_with(self._key)

    @property
    def footprint(self) -> int:
        held = sum(array.footprint * array.size for array in self.inputs)
        return -(-held // max(self.size, 1)) + self.dtype.itemsize + self._temporaries


class Mosaic(Derived):
    """Tiles of one dtype, each filling its box. Raises `DamagedError` for a gap or an overlap."""

    __slots__ = ("_axis", "_boxes", "_reach")

    def __init__(self, shape: Shape, tiles: Sequence[tuple[Box, Array]]) -> None:
        dtype = tiles[0][1].dtype
        for box, array in tiles:
            inside = all(0 <= a.start <= a.stop <= n for a, n in zip(box, shape, strict=False))
            fits = inside and len(box) == len(shape) and array.shape == box_shape(box)
            if not fits or array.dtype != dtype:
                raise DamagedError(
                    f"damaged: a part of {array.dtype} {shape_text(array.shape)} at "
                    f"{[axis.start for axis in box]} does not fit {dtype} {shape_text(shape)}"
                )
        tiles = [(box, array) for box, array in tiles if array.size]
        _check_cover(shape, [box for box, _ in tiles])
        # Sorted along the axis that is cut most, the tiles that a box touches lie together.
        cuts = [len({box[axis].start for box, _ in tiles}) for axis in range(len(shape))]
        axis = self._axis = cuts.index(max(cuts)) if shape else None
        if axis is not None:
            tiles.sort(key=lambda tile: tile[0][axis].start)
            self._reach = list(itertools.accumulate((box[axis].stop for box, _ in tiles), max))
        self._boxes = [box for box, _ in tiles]
        super().__init__((array for _, array in tiles), dtype, shape)

    def _overlaps(self, box: Box) -> Iterator[tuple[Array, Box, Box]]:
        """Yield each tile that `box` touches, and their overlap as counted in each of the two."""
        first, stop = 0, len(self._boxes)
        if (cut := self._axis) is not None:
            first = bisect.bisect_right(self._reach, box[cut].start)
            stop = bisect.bisect_left(self._boxes, box[cut].stop, key=lambda tile: tile[cut].start)
        for array, tile in zip(self.inputs[first:stop], self._boxes[first:stop], strict=True):
            axes = zip(box, tile, strict=True)
            both = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in axes)
            if all(axis.start < axis.stop for axis in both):
                yield array, relative(both, tile), relative(both, box)

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        return ((array, in_tile) for array, in_tile, _ in self._overlaps(box))

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for array, in_tile, in_box in self._overlaps(box):
            if (part := view_of(out, in_box)).flags.c_contiguous:
                array.read(in_tile, part, scratch)
                continue
            with scratch.array(part.shape, self.dtype) as values:
                array.read(in_tile, values, scratch)
                copy_array(part, values)

    @property
    def grid(self) -> Grid:
        return self._grid_shared_by([array.grid for array in self.inputs])

    @property
    def identity(self) -> Hashable | None:
        return self._identity_with(tuple(axis.start for box in self._boxes for axis in box))


def _check_cover(shape: Shape, boxes: list[Box]) -> None:
    """Raise unless the boxes cover each position once.

    The number of boxes over a position is a running sum of their signed corners. So the corners
    must cancel those of the whole, and the first one that does not is the first fault.
    """
    steps = Counter({(0,) * len(shape): -1} if all(shape) else {})
    for box in boxes:
        ends = [(a.start, a.stop)[: 1 + (a.stop < dim)] for a, dim in zip(box, shape, strict=True)]
        _CUT_AXES.check(sum(map(len, ends)) - len(ends))
        for corner in itertools.product(*(zip(pair, (1, -1), strict=False) for pair in ends)):
            steps[tuple(at for at, _ in corner)] += math.prod(sign for _, sign in corner)
    if faults := [index for index, count in steps.items() if count]:
        problem = "leave a gap" if steps[min(faults)] < 0 else "overlap"
        raise DamagedError(f"damaged: its parts {problem} at {list(min(faults))}")


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Return arrays of one dtype joined along an existing axis, as `np.concatenate` does."""
    tiles, end, shape = [], 0, arrays[0].shape
    for array in arrays:
        start, end = end, end + array.shape[axis]
        tiles.append(((*whole(shape[:axis]), slice(start, end), *whole(shape[axis + 1 :])), array))
    return Mosaic((*shape[:axis], end, *shape[axis + 1 :]), tiles)


class Checked(Derived):
    """Another array's values, unchanged. `check(box, values, scratch)` raises if they are wrong."""

    __slots__ = ("_check", "_key")

    def __init__(
        self, inner: Array, check: Callable[[Box, NDArray, Scratch], None], key: Hashable = None
    ) -> None:
        super().__init__((inner,), inner.dtype, inner.shape)
        self._check, self._key = check, key

    @property
    def identity(self) -> Hashable | None:
        """Tied inputs stay tied if there is a `key`, as in `Map`."""
        return None if self._key is None else self._identity_with(self._key)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self.inputs[0].read(box, out, scratch)
        self._check(box, out, scratch)

    def on_disk(self) -> DiskLayout | None:
        """Give only a kept model's values, which were checked when they were put there."""
        found = self.inputs[0].on_disk()
        return found if found and isinstance(found.file, Segment) else None

    @property
    def grid(self) -> Grid:
        return self.inputs[0].grid


class DeferredArray(Derived):
    """An array that is costly to find or make, and so is made by `make` at the first read.

    `like` lies in the same source, and supplies the dtype, the checksum and any read error.
    """

    __slots__ = ("_lock", "_made", "_make")

    def __init__(self, like: Array, shape: Shape, make: Callable[[], Array]) -> None:
        super().__init__((like,), like.dtype, shape)
        self._make, self._lock = make, new_lock()
        self._made: Array | None = None

    def regions(self, box: Box) -> Iterable[tuple[Array, Box]]:
        return ()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with self._lock:
            made = self._made = self._made or self._make()
        made.read(box, out, scratch)

    def verify(self) -> None:
        self._made = None  # a conversion holds its arrays to the end
        super().verify()
