"""What a format module is given and gives back.

A module offers `read(file: Input) -> Contents`, and a `Writer` or `StoreWriter` subclass named
`Writer`. A store's also offers `read_store(folder: Folder)`, and one whose sign is `confirmed`
offers `recognizes(file)`. Its row in `table.py` says the rest.
"""

from __future__ import annotations

import functools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dltensor.arrays.base import Move, Transfer
from dltensor.arrays.entry import Entry
from dltensor.files.filesystem import DISKS, Folder, Place
from dltensor.files.output import DiskFile
from dltensor.files.source import Source
from dltensor.formats.options import ReadOptions, WriteOptions
from dltensor.model import limits
from dltensor.model.errors import DamagedError, DltError, LimitError, located
from dltensor.model.info import Change, Metadata, Other

if TYPE_CHECKING:
    from dltensor.files.drafts import Draft
    from dltensor.files.zip.reader import ZipArchive

HEAD_BYTES = 1024


class Input:
    """A file being identified or read. Whatever is put on `resources` closes with it."""

    def __init__(
        self, path: str, resources: ExitStack, options: ReadOptions, place: Place = DISKS
    ) -> None:
        self.path, self.resources, self.options = path, resources, options
        folder, self.name = place.split(path)
        self.folder = Folder(place, folder)
        self.source: Source = resources.enter_context(place.open(path))
        self.head = self.source.read(0, min(HEAD_BYTES, self.source.size))
        self.neighbours: list[Input] = []
        # For the reader to fill, so that what it had found is still there if it fails part-way.
        self.contents = Contents()

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name.removesuffix(".gz"))[0]

    @functools.cached_property
    def archive(self) -> ZipArchive | None:
        """The file's zip directory, if it is a zip."""
        if not self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return None
        from dltensor.files.zip.reader import ZipArchive

        return ZipArchive(self.source)

    def neighbour(self, name: str) -> Input:
        """Open a file that this one names, which must lie within this one's folder."""
        with located(self.path):
            path = self.folder.path_of(name)
        self.neighbours.append(Input(path, self.resources, self.options, self.folder.place))
        return self.neighbours[-1]


class Origin(NamedTuple):
    """What a metadata value loses as JSON: its exact type, and the object that it describes.

    The key of a value that has an `owner` is `OWNER@NAME`.
    """

    dtype: str | None = None
    owner: str | None = None


@dataclass
class Contents:
    """Everything that the headers of a file say."""

    format: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    others: list[Other] = field(default_factory=list)
    # The names are ours, made up for a file that has none.
    nameless: bool = False
    files: list[str] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    file_nbytes: int = 0
    # What the format's own loader would import and call, beyond what rebuilds tensors.
    foreign_globals: list[str] = field(default_factory=list)
    # Beginnings of names, such as `state_dict.`, that stand for a container and not for a layer.
    wrappers: list[str] = field(default_factory=list)
    # What the reader has done to a tensor in order to read it.
    changes: list[Change] = field(default_factory=list)
    # Doubts about what the file means, which nothing in it can settle.
    warnings: list[str] = field(default_factory=list)
    # What was wrong with a file that was read as far as it could be. Only `check` does that.
    faults: list[DltError] = field(default_factory=list)

    def confirm(self) -> None:
        """Raise if a file has changed since it was opened."""
        for source in self.sources:
            source.confirm()

    def caveats(self, is_wanted: Callable[[str], bool]) -> Iterator[Change]:
        """What anything made from these tensors should report."""
        yield from (Change("compatibility", warning) for warning in self.warnings)
        yield from (change for change in self.changes if is_wanted(change.name or ""))
        # In a nameless file, they are parts of the one tensor, such as columns.
        yield from (each.dropped() for each in self.others if self.nameless or is_wanted(each.name))

    def absorb(self, other: Contents) -> None:
        """Take in all of another file but its entries. A metadata key keeps its first value."""
        self.metadata |= {k: v for k, v in other.metadata.items() if k not in self.metadata}
        self.origins = other.origins | self.origins
        self.others += other.others
        self.files += other.files
        self.sources += other.sources
        self.file_nbytes += other.file_nbytes
        self.foreign_globals = sorted({*self.foreign_globals, *other.foreign_globals})
        self.wrappers = sorted({*self.wrappers, *other.wrappers})
        self.changes += other.changes
        self.warnings += other.warnings
        self.faults += other.faults

    def add(self, entry: Entry) -> None:
        """Of two tensors with one name the later counts, as in the formats' own libraries."""
        if entry.name in self.entries:
            self.others.append(Other(entry.name, "tensor hidden by a later one of the same name"))
        self.entries[entry.name] = entry
        limits.TENSORS.check(len(self.entries))


class Layout(ABC):
    """Decides where everything goes, before anything is written.

    The entries of `contents` already respect the format's row in the table. `lay_out` writes
    nothing, and raises whatever else would make the writing fail.
    """

    def __init__(self, contents: Contents, options: WriteOptions) -> None:
        self.contents, self.options, self.compression = contents, options, options.compression
        self.changes: list[Change] = []
        self.nbytes = self.lay_out()

    @abstractmethod
    def lay_out(self) -> int:
        """Return the output's size before compression; a close estimate will do."""

    def warn(self, message: str, name: str | None = None) -> None:
        """Note what has to be known before relying on the output."""
        self.changes.append(Change("compatibility", message, name))

    def drop_metadata(self, key: str, why: str) -> None:
        self.changes.append(Change("dropped_metadata", f'dropped metadata "{key}": {why}'))

    def read_back(self) -> Iterable[Entry]:
        """The tensors as reading the output will show them, for `--verify`.

        They are the ones given, unless the format pads a shape or has one dtype for several.
        """
        return self.contents.entries.values()


class Writer(Layout):
    """For a format that is one file."""

    @abstractmethod
    def write(self, file: DiskFile, move: Move) -> None: ...


class StoreWriter(Layout):
    """For a format that is a folder of chunks, which different machines may write."""

    @abstractmethod
    def transfers(self, draft: Draft) -> Iterator[Transfer]:
        """Always the same ones in the same order. No I/O happens until a sink is written to.

        Each sink has a `grid.chunk`, takes boxes of whole chunks in any order and more than once,
        and has nothing to do in `finish`.
        """

    @abstractmethod
    def documents(self) -> Iterator[tuple[str, bytes]]:
        """The other files, by name. The last is the one that makes the folder a store."""


def parse_json(text: bytes, what: str, **options: Any) -> Any:
    try:
        return json.loads(text.decode("utf-8-sig"), **options)
    except RecursionError:
        most = limits.NESTING.most
        raise LimitError(f"the nesting depth of {what} is over the limit of {most}") from None
    except ValueError as error:
        raise DamagedError(f"damaged: {what} is not valid JSON ({error})") from error


def check_nesting(value: Any) -> None:
    """Refuse JSON that later, recursive code could not walk."""
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        limits.NESTING.check(depth)
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]


def as_text(value: Any) -> str:
    """A metadata value for a format that holds only strings."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_unicode(text: str) -> bool:
    """Names that were not UTF-8 in their file hold lone surrogates, which few formats allow."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)
