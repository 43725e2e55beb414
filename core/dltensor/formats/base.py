"""What a format module is given and gives back.

A module offers `read(file: Input) -> Contents` and, if it can write, a `Writer` subclass named
`Writer`. Its row in `table.py` says the rest.
"""

from __future__ import annotations

import functools
import json
import os
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dltensor.arrays.base import Move
from dltensor.arrays.entry import Entry
from dltensor.files.output import DiskFile
from dltensor.files.source import LocalFile, Source
from dltensor.model import limits
from dltensor.model.errors import DamagedError, LimitError
from dltensor.model.info import Change, Metadata, Other

if TYPE_CHECKING:
    from dltensor.files.zip_reader import ZipArchive

HEAD_BYTES = 1024


class Input:
    """A file being identified or read. Whatever is put on `resources` closes with it."""

    def __init__(self, path: str, resources: ExitStack) -> None:
        self.path, self.resources = path, resources
        file = LocalFile(path)
        resources.callback(file.close)
        self.source: Source = file
        self.head = file.read(0, min(HEAD_BYTES, file.size))

    @property
    def stem(self) -> str:
        return os.path.splitext(os.path.basename(self.path))[0]

    @functools.cached_property
    def archive(self) -> ZipArchive | None:
        """The file's zip directory, if it is a zip."""
        if not self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return None
        from dltensor.files.zip_reader import ZipArchive

        return ZipArchive(self.source)

    def neighbour(self, name: str) -> str:
        """The path of a file that this one names, which must lie within this one's folder.

        Only the text is judged, because the files of a Hugging Face cache are all symlinks.
        """
        steps = name.replace("\\", "/").split("/")
        if not steps[0] or ".." in steps or ":" in steps[0] or "\0" in name:
            raise DamagedError(f'it names "{name}", which is outside its own folder', self.path)
        return os.path.join(os.path.dirname(self.path), *steps)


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
    file_nbytes: int = 0

    def add(self, entry: Entry) -> None:
        """Of two tensors with one name the later counts, as in the formats' own libraries."""
        if entry.name in self.entries:
            self.others.append(Other(entry.name, "tensor hidden by a later one of the same name"))
        self.entries[entry.name] = entry
        limits.TENSORS.check(len(self.entries))


class Compression(NamedTuple):
    codec: str
    level: int


class Writer(ABC):
    """Lays out a file, then writes it.

    The entries of `contents` already respect the format's row in the table. `lay_out` does no
    I/O, and raises whatever else would make the writing fail.
    """

    def __init__(self, contents: Contents, compression: Compression | None) -> None:
        self.contents, self.compression = contents, compression
        self.changes: list[Change] = []
        self.nbytes = self.lay_out()

    @abstractmethod
    def lay_out(self) -> int:
        """Return the file's size before compression; a close estimate will do."""

    @abstractmethod
    def write(self, file: DiskFile, move: Move) -> None: ...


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
