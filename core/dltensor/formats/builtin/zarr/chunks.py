"""The values of a Zarr array, in a file for each chunk or for each shard of chunks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from dltensor.arrays.base import Scratch
from dltensor.arrays.chunked import CHUNK_BYTES, Cache, ChunkedArray, ChunkSlice, chunk_slices
from dltensor.arrays.stored import StoredArray
from dltensor.codecs import streams
from dltensor.codecs.compressors import numcodecs_for
from dltensor.files.filesystem import Folder
from dltensor.files.source import LocalFile, MemorySource, Source, coalesce_reads, read_view
from dltensor.files.watch import FolderWatch
from dltensor.formats.builtin.zarr.codecs import ChunkPipeline, Shard
from dltensor.formats.builtin.zarr.items import TEXT, decode_text
from dltensor.formats.builtin.zarr.nodes import CHUNK_STEP
from dltensor.kernels.bits import as_bytes, copy_array, swap_bytes, without_spare_bits
from dltensor.model import errors, limits
from dltensor.model.box import Box, tile_counts, unravelled, view_of, whole
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

# Links can make a few folders into any number.
_STRAYS = limits.Limit("the number of folders in a row that hold no chunk", 50_000)

# Counting an array's files must not make a listing slow.
_MOST_COUNTED = 1 << 16

# Strings get this much room to decompress into, and this much more for each byte that is stored.
_TEXT_ROOM, _TEXT_ROOM_FOR_EACH_BYTE = 64 << 20, 1024

_ABSENT = [(1 << 64) - 1] * 2


class Files(NamedTuple):
    """An array's chunk files.

    If all were written, so that an absent one is lost, `complete_by` names the note that says so.
    `check_exists` raises if a chunk is absent because the whole array is.
    """

    folder: Folder
    prefix: tuple[str, ...]
    separator: str
    complete_by: Callable[[], str | None] = lambda: None
    watch: FolderWatch | None = None
    check_exists: Callable[[], None] | None = None

    @property
    def anchored(self) -> Folder:
        """The folder, by a path that does not depend on the working directory."""
        return Folder(self.folder.fs, self.watch.path) if self.watch else self.folder

    def key(self, position: Shape) -> str:
        return self.separator.join([*self.prefix, *map(str, position)]) or "0"

    def positions(self, counts: Shape) -> Iterator[Shape]:
        """Yield the grid position of each file. Raise `UnsupportedError` if listing is refused."""
        rank, strays = len(self.prefix) + len(counts), 0

        def walk(folder: Folder, steps: list[str]) -> Iterator[Shape | None]:
            """Yield None for each folder, and the position of each file."""
            yield None
            names = folder.names() if folder.fs.is_folder(folder.path) else []
            if self.watch:
                self.watch.check_listing(folder.path)
            for name in filter(CHUNK_STEP.fullmatch, map(str.lower, names)):
                if self.separator == "/" and len(steps) + 1 < rank:
                    inner = Folder(folder.fs, folder.fs.join(folder.path, name))
                    yield from walk(inner, [*steps, name])
                else:
                    indices = [*steps, *name.split(".")][len(self.prefix) :]
                    if (found := _position(indices, counts)) is not None:
                        yield found

        for position in walk(self.anchored, []):
            _STRAYS.check(strays := strays + 1 if position is None else 0)
            if position is not None:
                yield position

    @contextmanager
    def open(self, position: Shape) -> Iterator[Source | None]:
        """Open the file at a grid position, or give None. Errors in the block name the chunk."""
        key = self.key(position)
        try:
            with streams.naming(lambda: f"chunk {key}"):
                if (source := self.anchored.open(key)) is None:
                    self._check_absence()
                elif isinstance(source, LocalFile):  # messages give the path as it was typed
                    source.name = self.folder.fs.join(self.folder.path, key)
                with errors.located(self.folder.path), source or nullcontext():
                    yield source
        finally:  # after a fault too, since a change is then its cause
            if self.watch:
                self.watch.check_file(key)

    def _check_absence(self) -> None:
        """Raise unless an absent chunk stands for the fill value."""
        if note := self.complete_by():
            raise errors.DamagedError(
                "damaged: it is missing, though every chunk was written; to read the fill "
                f"value instead, remove {note} from the array",
                self.folder.path,
            )
        if self.check_exists:
            self.check_exists()


def _position(steps: list[str], counts: Shape) -> Shape | None:
    if not counts:
        return ()
    if len(steps) != len(counts) or not all(step.isdigit() and len(step) < 20 for step in steps):
        return None
    position = tuple(map(int, steps))
    return position if all(map(operator.lt, position, counts)) else None


class Chunks(ChunkedArray):
    """An array read a whole file at a time. `archive_sum` names a zip member's checksum."""

    __slots__ = ("_archive_sum", "_files", "_fill", "_memo", "_pipeline")

    def __init__(
        self,
        shape: Shape,
        pipeline: ChunkPipeline,
        fill: Callable[[], NDArray],
        files: Files,
        archive_sum: str | None = None,
    ) -> None:
        decodes_whole = not pipeline.is_plain or archive_sum is not None
        super().__init__(pipeline.dtype, shape, pipeline.shape, decodes_whole)
        self._pipeline, self._fill, self._files = pipeline, fill, files
        self._archive_sum, self._memo = archive_sum, Cache()
        for step in pipeline.steps:
            CHUNK_BYTES.check(step.nbytes)

    @property
    def read_error(self) -> errors.DltError | None:
        try:
            for step in self._pipeline.steps_on_values():
                if step.codec.needs_numcodecs:
                    numcodecs_for(step.name)
        except errors.MissingPackageError as error:
            return error
        return None

    @property
    def checksum(self) -> str | None:
        sums = (step.checksum for step in self._pipeline.steps_on_values())
        return next(filter(None, sums), self._archive_sum)

    def missing_parts(self) -> str | None:
        """Say how many chunk files are lost, if all were written and they are cheap to count."""
        files, counts = self._files, tile_counts(self.shape, self._file_shape)
        total = math.prod(counts)
        try:
            if (
                not files.folder.fs.lists_cheaply
                or total > _MOST_COUNTED
                or not files.complete_by()
            ):
                return None
        except errors.DltError:
            return "its count of chunk files unreadable"
        keys = map(files.key, itertools.product(*map(range, counts))) if total else ()
        lost = sum(not files.folder.has(key) for key in keys)
        return f"{lost:,} of its {total:,} chunk files missing" if lost else None

    @property
    def _file_shape(self) -> Shape:
        return self.chunk

    def written_chunks(self, enough: int) -> int:
        try:
            return sum(1 for _ in itertools.islice(self._positions(), enough))
        except errors.UnsupportedError:
            return enough

    def written_positions(self, most: int) -> list[Shape] | None:
        try:
            if not self._files.folder.fs.lists_cheaply or self._files.complete_by():
                return None
            found = list(itertools.islice(self._positions(), most + 1))
        except errors.DltError:  # which reading will meet in its turn
            return None
        return found if len(found) <= most else None

    def _positions(self) -> Iterator[Shape]:
        return self._files.positions(tile_counts(self.shape, self.chunk))

    def read_absent(self, piece: ChunkSlice, out: NDArray) -> None:
        out[...] = self._memo.get("fill", 0, self._fill)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self.assemble(self._read_file, box, out, scratch)

    def _read_file(self, position: Shape, box: Box, out: NDArray, scratch: Scratch) -> bool:
        with self._files.open(position) as source:
            if source:
                self._decode(source, box, out, scratch)
                if self._archive_sum:
                    source.verify()
        return source is not None

    def _decode(self, source: Source, box: Box, out: NDArray, scratch: Scratch) -> None:
        if not self._pipeline.shard:
            _decode_values(self._pipeline, source, box, out, scratch)
            return
        held = MemorySource(_undo_steps(self._pipeline, source, None), source.name)
        decoded = Shards(self.chunk, self._pipeline._replace(steps=()), self._fill, self._files)
        decoded.read_shard((0,) * len(box), held, box, out, scratch)


class Shards(Chunks):
    """A sharded array, read by fetching only the inner chunks that a box needs."""

    __slots__ = ("_indexes", "_shard", "_shard_shape")

    def __init__(
        self, shape: Shape, pipeline: ChunkPipeline, fill: Callable[[], NDArray], files: Files
    ) -> None:
        assert pipeline.shard
        super().__init__(shape, pipeline.shard.inner, fill, files)
        self._shard, self._shard_shape, self._indexes = pipeline.shard, pipeline.shape, Cache()
        limits.HEADER_BYTES.check(self._shard.spans.nbytes)

    @property
    def _file_shape(self) -> Shape:
        return self._shard_shape

    def _positions(self) -> Iterator[Shape]:
        counts = tile_counts(self.shape, self.chunk)
        for shard in self._files.positions(tile_counts(self.shape, self._shard_shape)):
            with self._files.open(shard) as source:
                if source is None:
                    continue
                is_written = (_read_index(self._shard, source) != np.uint64(_ABSENT[0])).any(-1)
            for number in np.flatnonzero(is_written):
                place = unravelled(int(number), is_written.shape)
                inner = zip(shard, is_written.shape, place, strict=True)
                position = tuple(outer * side + at for outer, side, at in inner)
                if all(map(operator.lt, position, counts)):
                    yield position

    def verify(self) -> None:
        super().verify()
        self._indexes.clear()

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for position, _, in_box in chunk_slices(box, self._shard_shape):
            axes = zip(box, in_box, strict=True)
            part = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in axes)
            with self._files.open(position) as source:
                self.read_shard(position, source, part, view_of(out, in_box), scratch)

    def _spans(self, position: Shape, source: Source, box: Box) -> dict[Shape, tuple[int, int]]:
        """Return the offset and length of each chunk that is in `box` and was written."""
        nbytes = self._shard.spans.nbytes
        key = position, source.version  # a shard that was replaced has another index
        index = self._indexes.get(key, nbytes, lambda: _read_index(self._shard, source))
        spans = {}
        for piece in chunk_slices(box, self.chunk):
            span = index[tuple(map(operator.mod, piece.position, index.shape))].tolist()
            if span != _ABSENT:
                spans[piece.position] = span[0], span[1]
        return spans

    def read_shard(
        self, shard: Shape, source: Source | None, box: Box, out: NDArray, scratch: Scratch
    ) -> None:
        """Fill `out` with a box that lies in one shard, whose file is `source` or is absent."""
        spans = self._spans(shard, source, box) if source else {}
        coalesced = source and coalesce_reads(source, spans.values())
        counts = self._shard.spans.shape

        def read_chunk(position: Shape, box: Box, out: NDArray, scratch: Scratch) -> bool:
            if coalesced is None or position not in spans:
                return False
            with streams.naming(lambda: f"inner chunk {list(map(operator.mod, position, counts))}"):
                self._decode(coalesced.view(*spans[position], "it"), box, out, scratch)
            return True

        self.assemble(read_chunk, box, out, scratch)


def _read_index(shard: Shard, source: Source) -> NDArray:
    nbytes = shard.spans.encoded_nbytes
    with streams.naming(lambda: "the shard's index"):
        start = 0 if shard.index_is_first else max(source.size - nbytes, 0)
        window = source.view(start, nbytes, "it")
        index = np.empty(shard.spans.shape, np.uint64)
        _decode_values(shard.spans, window, whole(index.shape), index, Scratch())
    return index


def _decode_values(
    pipeline: ChunkPipeline, source: Source, box: Box, out: NDArray, scratch: Scratch
) -> None:
    """Decode `box` of a chunk into `out`. It must be the whole chunk unless `is_plain`."""
    dtype, shape, axes, big_endian, steps, _ = pipeline
    big_endian &= dtype.kind != "opaque"  # strings and records are swapped as what they are
    if pipeline.is_permuted:
        stored = tuple(shape[axis] for axis in axes)
        in_order = pipeline._replace(shape=stored, axes=tuple(sorted(axes)))
        with scratch.array(stored, dtype) as values:
            _decode_values(in_order, source, whole(stored), values, scratch)
            copy_array(out.transpose(axes), values)
        return
    if dtype is TEXT:
        most = _TEXT_ROOM + _TEXT_ROOM_FOR_EACH_BYTE * source.size
        steps = tuple(step._replace(nbytes=min(step.nbytes, most)) for step in steps)
        decode_text(_undo_steps(pipeline._replace(steps=steps), source, None), out)
    elif steps:
        room = as_bytes(out).data
        data = _undo_steps(pipeline, source, room)
        streams.check_size(len(data), len(room))
        if data.obj is not room.obj:
            room[:] = data
        if big_endian and dtype.itemsize > 1:
            swap_bytes(out, dtype)
    else:
        if source.size < (nbytes := math.prod(shape) * dtype.itemsize):
            raise errors.TruncatedError(
                f"truncated: it has {source.size:,} of its {nbytes:,} bytes"
            )
        streams.check_size(source.size, nbytes)
        StoredArray(source, 0, dtype, shape, big_endian=big_endian).read(box, out, scratch)
    if dtype.bits < 8:  # some writers extend the sign
        out[...] = without_spare_bits(out, dtype)


def _undo_steps(pipeline: ChunkPipeline, source: Source, room: memoryview | None) -> memoryview:
    """Decode all of `source`. The last codec to run may put its result in `room`."""
    data = read_view(source, 0, source.size)
    for at, step in reversed(list(enumerate(pipeline.steps))):
        data = step.undo(data, None if at else room)
    return data
