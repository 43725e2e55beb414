"""Where the chunks or shards of an array lie, and which of them are there."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from dltensor.codecs import streams
from dltensor.files.filesystem import DISKS, Folder
from dltensor.files.source import Source
from dltensor.formats.builtin.zarr.fields import OURS
from dltensor.formats.builtin.zarr.nodes import CHUNK_STEP
from dltensor.formats.builtin.zarr.zipped import Members
from dltensor.model.errors import DamagedError, DltError
from dltensor.model.info import Shape
from dltensor.model.limits import Limit

# Links can make a few folders into any number.
_STRAYS = Limit("the number of folders in a row that hold no chunk", 50_000)


class Files(NamedTuple):
    """An array's chunk files. Where it `is_complete`, an absent one has been lost."""

    folder: Folder
    prefix: tuple[str, ...] = ("c",)
    separator: str = "/"
    is_complete: bool = False

    @property
    def are_local(self) -> bool:
        """Whether listing them costs no requests."""
        return self.folder.place is DISKS or isinstance(self.folder.place, Members)

    def key(self, position: Shape) -> str:
        return self.separator.join([*self.prefix, *map(str, position)]) or "0"

    def positions(self, counts: Shape) -> Iterator[Shape]:
        """Those of the files in a grid. Raises UnsupportedError where folders cannot be listed."""
        rank, strays = len(self.prefix) + len(counts), 0

        def walk(folder: Folder, steps: list[str]) -> Iterator[Shape | None]:
            """None for each folder."""
            yield None
            names = folder.names() if folder.place.is_folder(folder.path) else []
            for name in filter(CHUNK_STEP.fullmatch, map(str.lower, names)):
                if self.separator == "/" and len(steps) + 1 < rank:
                    inner = Folder(folder.place, folder.place.join(folder.path, name))
                    yield from walk(inner, [*steps, name])
                elif (
                    found := _position([*steps, *name.split(".")][len(self.prefix) :], counts)
                ) is not None:
                    yield found

        for position in walk(self.folder, []):
            _STRAYS.check(strays := strays + 1 if position is None else 0)
            if position is not None:
                yield position

    @contextmanager
    def open(self, position: Shape) -> Iterator[Source | None]:
        """The file at a position in the grid, or None. Errors name it meanwhile."""
        key = self.key(position)
        with streams.naming(lambda: f"chunk {key}"):
            source = self.folder.open(key)
            if source is None and self.is_complete:
                raise DamagedError(
                    "damaged: it is missing, though every chunk was written; to read the fill "
                    f'value instead, remove the attribute "{OURS}" from the array',
                    self.folder.path,
                )
            try:
                with source or nullcontext():
                    yield source
            except DltError as error:
                error.locate(self.folder.path)
                raise


def _position(steps: list[str], counts: Shape) -> Shape | None:
    if not counts:
        return ()
    if len(steps) != len(counts) or not all(step.isdigit() and len(step) < 20 for step in steps):
        return None
    position = tuple(map(int, steps))
    return position if all(map(operator.lt, position, counts)) else None
