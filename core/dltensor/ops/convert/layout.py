"""Divides the planned tensors among the output's files, and has each writer lay its file out."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dltensor.arrays.entry import Entry, find_ties
from dltensor.files.atomic import FileSet
from dltensor.formats import shards
from dltensor.formats.base import BaseWriter, Contents, StoreWriter, Writer
from dltensor.model.info import Change, shape_text
from dltensor.ops.convert.destination import Destination


@dataclass(frozen=True)
class OutputLayout:
    """Either `files`, by name, or a `store`. Several files come with an index, as a `set`."""

    files: dict[str, Writer] = field(default_factory=dict)
    store: StoreWriter | None = None
    set: FileSet | None = None

    @property
    def writers(self) -> list[BaseWriter]:
        return [self.store] if self.store else list(self.files.values())

    @property
    def nbytes(self) -> int:
        return sum(writer.nbytes for writer in self.writers)

    @property
    def changes(self) -> list[Change]:
        """The writers' changes, each once, though every shard may report it."""
        return list(dict.fromkeys(change for writer in self.writers for change in writer.changes))


def lay_out_files(contents: Contents, to: Destination) -> OutputLayout:
    if to.form == "store":
        store = to.format.writer(contents, to.options)
        assert isinstance(store, StoreWriter)
        return OutputLayout(store=store)
    if to.form == "file":
        return OutputLayout({to.name: _writer(contents, to)})
    listed = (_shard_index if to.form == "shards" else _folder_index)(contents, to)
    groups: dict[str, dict[str, Entry]] = {}
    for name, home in listed.homes.items():
        groups.setdefault(home, {})[name] = contents.entries[name]
    files = {
        home: _writer(replace(contents, entries=entries), to) for home, entries in groups.items()
    }
    return OutputLayout(files, set=FileSet(list(files), to.name + shards.SUFFIX, listed.to_bytes))


def _writer(contents: Contents, to: Destination) -> Writer:
    writer = to.format.writer(contents, to.options)
    assert isinstance(writer, Writer)
    return writer


def _shard_index(contents: Contents, to: Destination) -> shards.Index:
    entries = contents.entries
    ties = find_ties(entries.values()) if to.format.keeps_ties else {}
    own = [entry for entry in entries.values() if entry.name not in ties]
    numbers = dict(_shard_numbers(own, to.shard_nbytes))
    stem, suffix = os.path.splitext(to.name)
    count = max(numbers.values())
    names = [shards.shard_name(stem, number, count, suffix) for number in range(count + 1)]
    homes = {name: names[numbers[ties.get(name, name)]] for name in entries}
    return shards.Index(homes, {"total_size": sum(entry.nbytes for entry in own)})


def _shard_numbers(entries: list[Entry], most: int) -> Iterator[tuple[str, int]]:
    """Fill shards in order. A tensor that is larger than a shard gets one to itself."""
    number, held = 1, 0
    for entry in entries:
        if held and entry.nbytes and held + entry.nbytes > most:
            number, held = number + 1, 0
        held += entry.nbytes
        yield entry.name, number


def _folder_index(contents: Contents, to: Destination) -> shards.Index:
    suffix = to.options.file_name[to.options.file_name.index(".") :]
    if to.format.is_text and to.options.compression:
        suffix = suffix.removesuffix(".gz") + ".gz"
    homes = shards.file_names(contents.entries, suffix)
    raw = {homes[name]: raw_spec(entry) for name, entry in contents.entries.items()}
    return shards.Index(homes, {}, to.format_name, raw if to.format.is_headerless else None)


def raw_spec(entry: Entry) -> str:
    """Return what `--raw` needs to read an entry's bare bytes."""
    return f"{entry.dtype}:{shape_text(entry.shape)}"
