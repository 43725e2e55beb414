"""The data files of a checkpoint that has an index, which are opened only when they are read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from dltensor.arrays.base import Array
from dltensor.arrays.derived import Mosaic
from dltensor.arrays.stored import Zeros
from dltensor.files.filesystem import Folder
from dltensor.files.source import LocalFile, Source
from dltensor.formats.base import Contents
from dltensor.model.box import Box, whole
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, MissingPartError
from dltensor.model.info import Shape
from dltensor.model.units import abbreviate
from dltensor.threads import new_lock


class _DeferredFile(Source):
    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._fs, self.name, self.size = folder.fs, folder.path_of(name), size
        self._path, self.sequential = self._fs.absolute(self.name), not self._fs.lists_cheaply
        self._lock, self._opened = new_lock(), list[Source]()

    def _source(self) -> Source:
        with self._lock:
            if not self._opened:
                self._opened.append(self._fs.open(self._path))
            return self._opened[0]

    def read_into(self, offset: int, out: memoryview) -> None:
        (source := self._source()).require(offset + len(out), "the data")
        source.read_into(offset, out)

    def on_disk(self) -> tuple[LocalFile, int] | None:
        return self._source().on_disk()

    def prefetch(self, offset: int, nbytes: int) -> bool:
        return self.sequential and self._source().prefetch(offset, nbytes)

    def check_unchanged(self) -> None:
        for source in self._opened:
            source.check_unchanged()

    def close(self) -> None:
        for source in self._opened:
            source.close()


def require_files(folder: Folder, names: Sequence[str]) -> None:
    """Raise unless the folder has all these files of its ranks."""
    absent = set(folder.fs.absent(list(map(folder.path_of, names))))
    if missing := [name for name in names if folder.path_of(name) in absent]:
        detail = f"{len(missing):,} of its {len(names):,} files missing: {abbreviate(missing)}"
        raise MissingPartError(detail, folder.path)


def data_files(
    folder: Folder, sizes: Mapping[str, int], contents: Contents, resources: ExitStack
) -> dict[str, Source]:
    """Add files of at least these sizes to `contents`. Raise if one is lost or short."""
    require_files(folder, list(sizes))
    files: dict[str, Source] = {}
    for name, needed in sizes.items():
        size = folder.fs.size_if_cheap(folder.path_of(name))
        file = files[name] = _DeferredFile(folder, name, needed if size is None else size)
        resources.enter_context(file).require(needed, "its last tensor")
        contents.files.append(file.name)
        contents.sources.append(file)
        contents.file_nbytes += file.size
    return files


def box_at(offsets: Shape, sizes: Shape) -> Box:
    if len(offsets) != len(sizes):
        raise DamagedError(f"damaged: a part of rank {len(sizes)} has {len(offsets)} offsets")
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def assembled(dtype: DType, shape: Shape, tiles: Sequence[tuple[Box, Array]]) -> Array:
    """Return the tensor that the tiles fill. Raise for a gap or an overlap."""
    if 0 in shape:
        return Zeros(dtype, shape)
    # An empty shard may have any offset.
    if not (tiles := [(box, array) for box, array in tiles if array.size]):
        raise DamagedError("damaged: no rank holds any of it")
    is_whole = len(tiles) == 1 and (tiles[0][0], tiles[0][1].shape) == (whole(shape), shape)
    return tiles[0][1] if is_whole else Mosaic(shape, tiles)
