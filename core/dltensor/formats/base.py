"""What a format is given and gives back. Its row in `registry.py` says the rest.

A format is a module, or a package with the modules `reader` and `writer`. The reader offers
`read(file: Input) -> Contents`; a store's also offers `read_store(folder: Folder)`, one whose row
`claims_folder` offers `read_folder`, and one whose signature is `confirmed` offers
`recognizes(file)`. The writer offers a class named `Writer`.
"""

from __future__ import annotations

import copy
import importlib
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict

from dltensor.arrays.base import Array, Move, Transfer
from dltensor.arrays.entry import Attribute, Entry, Opaque
from dltensor.arrays.sinks import FileSink, PackedFileSink
from dltensor.files.filesystem import LOCAL, FileSystem, Folder
from dltensor.files.output import DiskFile
from dltensor.files.source import Source
from dltensor.model import limits, urls
from dltensor.model.errors import DamagedError, DltError, LimitError, UsageError, located
from dltensor.model.info import Change, Metadata, Other
from dltensor.threads import cached_property

if TYPE_CHECKING:
    from dltensor.encodings.base import Encoded, Node
    from dltensor.files.atomic import Staging
    from dltensor.files.zip.reader import ZipArchive
HEAD_BYTES = 1024


class ReadKeywords(TypedDict, total=False):
    """The keywords of every function that opens a file. They mean what the flags mean.

    Attributes:
        from_format: Read as this format, whatever the content looks like.
        delimiter: For text, the separator; also "tab" or "space".
        decimal: For text, the decimal mark.
        header: For text, whether the first row is headings.
        encoding: For text, the encoding, as in "cp1251".
        raw: Read bare bytes of this dtype and shape, as in "f32:-1x768".
        raw_offset: For bare bytes, how many to skip.
        byte_order: For bare bytes, "little" or "big".
        decode: Give the tensors meant: apply scales, unpack codes, and make missing values NaN.
        stored: Ignore encodings, and take every tensor as it is stored.
    """

    from_format: str | None
    delimiter: str | None
    decimal: str | None
    header: bool | None
    raw: str | None
    raw_offset: int
    byte_order: Literal["little", "big"]
    encoding: str | None
    decode: bool
    stored: bool


class ReadOptions(NamedTuple):
    """How to read a file. None leaves it to the reader. `raw` is `DTYPE:SHAPE`.

    `decode` and `stored` are for `transforms/decode.py`. Readers give what is stored.
    `wanted` has the globs of `-i`, if a reader may leave out what `skips` says they cannot match.
    """

    from_format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    raw: str | None = None
    raw_offset: int = 0
    byte_order: Literal["little", "big"] = "little"
    encoding: str | None = None
    decode: bool = False
    stored: bool = False
    wanted: tuple[str, ...] = ()

    @staticmethod
    def of(keywords: ReadKeywords) -> ReadOptions:
        """Take a public function's extra keywords. Raise `TypeError` for a misspelt one."""
        for stray in keywords.keys() - ReadKeywords.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {stray!r}")
        return ReadOptions(**keywords)

    def skips(self, path: str) -> bool:
        """Return whether no wanted name can be this path, or lie above or below it."""
        for glob in self.wanted:
            start = re.split(r"[*?\[]", f"{glob}/")[0]
            if f"{path}/".startswith(start) or start.startswith(f"{path}/"):
                return False
        return bool(self.wanted)

    @property
    def format_name(self) -> str | None:
        """The format that the options name or imply."""
        if self.byte_order not in ("little", "big"):
            raise UsageError(f'--byte-order is "{self.byte_order}"; choose little or big')
        if self.raw is None and (self.raw_offset or self.byte_order == "big"):
            raise UsageError("--raw-offset and --byte-order go with --raw DTYPE:SHAPE")
        if self.raw is not None and self.from_format not in (None, "raw"):
            raise UsageError(f"--raw reads raw bytes, so --from cannot be {self.from_format}")
        return "raw" if self.raw is not None else self.from_format


class Compression(NamedTuple):
    codec: str
    level: int


class WriteOptions(NamedTuple):
    """`file_name` is the output's, without its folder, for formats whose suffixes differ in kind.

    `chunks` gives the trailing axes of a chunk; -1 is the whole axis.
    """

    file_name: str = ""
    compression: Compression | None = None
    chunks: tuple[int, ...] | None = None


def import_format(name: str, part: Literal["reader", "writer"], path: str = "") -> ModuleType:
    """Import a part of a built-in format, or of the plug-in whose module is at `path`."""
    module = importlib.import_module(path := path or f"dltensor.formats.builtin.{name}")
    return importlib.import_module(f"{path}.{part}") if hasattr(module, "__path__") else module


class Input:
    """A file being identified or read. Whatever is put on `resources` closes with it."""

    def __init__(
        self, path: str, resources: ExitStack, options: ReadOptions, fs: FileSystem = LOCAL
    ) -> None:
        self.path, self.resources, self.options = path, resources, options
        folder, self.name = fs.split(path)
        self.folder = Folder(fs, folder)
        self.source: Source = resources.enter_context(fs.open(path))
        self.head = self.source.read(0, min(HEAD_BYTES, self.source.size))
        self.neighbours: list[Input] = []
        # For the reader to fill, so that what it had found is still there if it fails part-way.
        self.contents = Contents()

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name.removesuffix(".gz"))[0]

    @cached_property
    def archive(self) -> ZipArchive | None:
        """The file's zip directory, if it is a zip."""
        if not self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return None
        from dltensor.files.zip.reader import ZipArchive

        return ZipArchive(self.source)

    def through(self, source: Source) -> Input:
        """Return this input with its bytes taken from `source`. The two fill one `contents`."""
        if source is self.source:
            return self
        twin = copy.copy(self)
        twin.source = source
        vars(twin).pop("archive", None)
        return twin

    def neighbour(self, name: str) -> Input:
        """Open a file that this one names, which must lie within this one's folder."""
        with located(self.path):
            path = self.folder.path_of(name)
        self.neighbours.append(Input(path, self.resources, self.options, self.folder.fs))
        return self.neighbours[-1]


OpenFile: TypeAlias = Callable[[str], Input]


class FlatAttribute(NamedTuple):
    """An attribute with its place. `owner` is a tensor or group, or None for the file itself."""

    owner: str | None
    name: str
    attribute: Attribute


@dataclass
class Contents:
    """Everything that the headers of a file say.

    A tensor's attributes are on its entry. `groups` has those of each group, by path, and the
    file's own under "".
    """

    format: str = ""
    path: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)
    groups: dict[str, dict[str, Attribute]] = field(default_factory=lambda: {"": {}})
    others: list[Other] = field(default_factory=list)
    # The members and groups that `ReadOptions.skips` let the reader pass over.
    skipped: list[str] = field(default_factory=list)
    # Whether arrays have their axes named by other arrays, as with HDF5's dimension scales.
    has_scales: bool = False
    # Those of `others` that are arrays, by name.
    opaque: dict[str, Opaque] = field(default_factory=dict)
    # The dimensions that may grow, as NetCDF has them.
    unlimited: set[str] = field(default_factory=set)
    # The folder of the file or its index, where a model keeps its config.
    folder: Folder | None = None
    # The nodes of a graph that say how its tensors are quantized.
    nodes: list[Node] = field(default_factory=list)
    # How stored tensors stand for those that are meant, once `transforms/decode.py` has looked.
    encodings: list[Encoded] = field(default_factory=list)
    # The model's config.json, and why its tensors cannot be decoded, if that was found then.
    config: Mapping[str, Any] = field(default_factory=dict)
    config_changes: dict[str, Any] = field(default_factory=dict)
    decode_error: DltError | None = None
    # How many ranks' files a distributed checkpoint was put together from.
    ranks: int | None = None
    # The names are ours, made up for a file that has none.
    nameless: bool = False
    files: list[str] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    # For a tensor of a shard set, those of `sources` that hold it.
    shard_sources: dict[str, list[Source]] = field(default_factory=dict)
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

    def check_unchanged(self) -> None:
        """Raise if a file has changed since it was opened."""
        for source in self.sources:
            source.check_unchanged()

    @contextmanager
    def watching(self, name: str | None = None) -> Iterator[None]:
        """Raise after the block if a file has changed: any, or one that holds the tensor `name`.

        That error replaces the block's own, since a change looks like damage. Remote files are not
        asked, which would cost a request: they compare versions as they fetch and as they close.
        """
        sources = self.sources if name is None else self.shard_sources.get(name, self.sources)

        def check() -> None:
            for source in () if urls.is_url(self.path) else sources:
                source.check_unchanged()

        try:
            yield
        except Exception:
            check()
            raise
        check()

    def add_file(self, file: Input) -> None:
        self.files.append(file.path)
        self.sources.append(file.source)
        self.file_nbytes += file.source.size

    def arrays(self) -> Iterator[tuple[str, Entry | Opaque]]:
        """Yield the tensors, and then the strings and records, each with its name."""
        yield from self.entries.items()
        yield from self.opaque.items()

    def add_metadata(self, metadata: Metadata) -> None:
        """Set attributes of the file itself that have no numeric type of their own."""
        self.groups[""].update((key, Attribute(value)) for key, value in metadata.items())

    def flat_attributes(self) -> dict[str, FlatAttribute]:
        """Return every attribute, keyed `NAME` if it is the file's own and else `OWNER@NAME`.

        Those of a file's one, nameless tensor are keyed as the file's own. A key that is spelled in
        two ways gets `#2` after it the second time.
        """
        flat = {key: FlatAttribute(None, key, found) for key, found in self.groups[""].items()}
        groups = (item for item in self.groups.items() if item[0])
        tensors = ((name, found.stored_attributes) for name, found in self.arrays())
        lone = self.entries if self.nameless and len(self.entries) == 1 else ()
        for owner, attributes in itertools.chain(tensors, groups):
            for name, attribute in attributes.items():
                key, number = name if owner in lone and name not in flat else f"{owner}@{name}", 1
                while key in flat:
                    key = f"{owner}@{name}#{(number := number + 1)}"
                flat[key] = FlatAttribute(owner, name, attribute)
        return flat

    def flat_metadata(self) -> Metadata:
        """Return the values of `flat_attributes`: what reports and flat formats call metadata."""
        return {key: found.attribute.value for key, found in self.flat_attributes().items()}

    def caveats(self, select: Callable[[set[str]], set[str]]) -> Iterator[Change]:
        """Yield what a job should report. `select` gives those of some names that it wants."""
        yield from (Change("compatibility", warning) for warning in self.warnings)
        if self.changes or self.others:
            wanted = select({*self.entries, *(other.name for other in self.others)})
            yield from (
                change for change in self.changes if change.name in wanted or not change.name
            )
            # In a nameless file, they are parts of the one tensor, such as columns.
            yield from (
                each.dropped()
                for each in self.others
                if each.name in wanted or (self.nameless and each.name not in self.opaque)
            )

    def absorb(self, other: Contents) -> None:
        """Take in all of another file but its entries. A metadata key keeps its first value."""
        for path, attributes in other.groups.items():
            for name, attribute in attributes.items():
                self.groups.setdefault(path, {}).setdefault(name, attribute)
        self.others += other.others
        self.opaque |= other.opaque
        self.unlimited |= other.unlimited
        self.folder = self.folder or other.folder
        self.nodes += other.nodes
        self.encodings += other.encodings
        self.config = self.config or other.config
        self.files += other.files
        self.sources += other.sources
        self.file_nbytes += other.file_nbytes
        self.foreign_globals = sorted({*self.foreign_globals, *other.foreign_globals})
        self.wrappers = sorted({*self.wrappers, *other.wrappers})
        self.changes += other.changes
        self.warnings += other.warnings
        self.faults += other.faults

    def add(self, entry: Entry) -> None:
        """Add a tensor. Of two with one name the later counts, as in the formats' own libraries."""
        if entry.name in self.entries:
            self.others.append(Other(entry.name, "tensor hidden by a later one of the same name"))
        self.entries[entry.name] = entry
        limits.TENSORS.check(len(self.entries))

    def add_named(self, name: str, found: Entry | Array | Opaque) -> None:
        """Add an entry or a dense array under a name, or list what is not a tensor."""
        if isinstance(found, Opaque):
            self.others.append(Other(name, found.kind))
            if found.shape is not None:
                self.opaque[name] = found
        else:
            self.add(found.renamed(name) if isinstance(found, Entry) else Entry.dense(name, found))


class BaseWriter(ABC):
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

    def canonical(self, entry: Entry, reader: str) -> Entry:
        """Return a sparse entry sorted and without repeats, and note it if that changed it."""
        from dltensor.arrays.sparse import canonical

        if (result := canonical(entry)) is not entry:
            message = f"sorted its indices and added up repeats, as {reader} expects"
            self.changes.append(Change("stype", message, entry.name))
        return result

    def read_back(self) -> Iterable[Entry]:
        """Return the tensors as reading the output will show them, for `--verify`.

        They are the ones given, unless the format pads a shape or has one dtype for several.
        """
        return self.contents.entries.values()


class Writer(BaseWriter):
    """The writer of a format that is one file."""

    @abstractmethod
    def write(self, file: DiskFile, move: Move) -> None: ...


class StoreWriter(BaseWriter):
    """The writer of a format that is a folder of chunks, which different machines may write."""

    @abstractmethod
    def transfers(self, staging: Staging) -> Iterator[Transfer]:
        """Yield the same transfers in the same order each time, and do no I/O.

        Each sink has a `grid.chunk`, takes boxes of whole chunks in any order and more than once,
        and has nothing to do in `finish`.
        """

    @abstractmethod
    def documents(self) -> Iterator[tuple[str, bytes]]:
        """Yield the other files, by name. The last is the one that makes the folder a store."""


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
    """Return a metadata value as text, for a format that holds only strings."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_unicode(text: str) -> bool:
    """Return False for text with lone surrogates, as a name that was not UTF-8 has."""
    return text.isascii() or not any("\ud800" <= char <= "\udfff" for char in text)


class ContiguousWriter(Writer):
    """The writer of plain bytes and arrays, end to end. `lay_out` returns the exact size."""

    header: bytes | bytearray = b""
    packs_sub_bytes = True

    def parts(self) -> Iterable[bytes | tuple[str, Array]]:
        """Return what follows `header`: bytes, and arrays with the names of their tensors."""
        return ((name, entry.data) for name, entry in self.contents.entries.items())

    def write(self, file: DiskFile, move: Move) -> None:
        file.truncate(self.nbytes)
        file.write_at(0, self.header)
        move(self._transfers(file, len(self.header)))

    def _transfers(self, file: DiskFile, offset: int) -> Iterator[Transfer]:
        for part in self.parts():
            if isinstance(part, bytes):
                file.write_at(offset, part)
                offset += len(part)
                continue
            name, array = part
            is_packed = self.packs_sub_bytes and array.dtype.bits < 8
            yield Transfer(
                name, array, (PackedFileSink if is_packed else FileSink)(file, offset, array)
            )
            offset += array.nbytes if is_packed else array.memory_nbytes


class DistinctNames:
    """Gives the second `w` as `w#2`, so that neither hides the other.

    A made-up name is never one of `reserved`, the names that are known to be wanted later.
    """

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self._uses: dict[str, int] = {}
        self._ledger = limits.NameLedger()

    def claim(self, wanted: str) -> str:
        name = wanted
        while True:
            self._ledger.charge(len(name))
            if name not in self._uses and (name == wanted or name not in self._reserved):
                self._uses[name] = 1
                return name
            self._uses[wanted] += 1
            name = f"{wanted}#{self._uses[wanted]}"
