"""The layouts from before torch 1.6, and bare pickles. Storages are little-endian in all of them.

Stream: the pickles of a magic number, a version, system facts, the object and the storages' keys;
then for each key an i64 count and the elements.
Tar: the members `storages` and `tensors`, each a count and records, and `pickle`, the object.
"""

from __future__ import annotations

import re
from typing import Any

from dltensor.files.source import Source
from dltensor.formats.shared.pickles import nodes
from dltensor.formats.shared.pickles.nodes import Call, Global, Stored, is_count
from dltensor.formats.shared.pickles.parser import Resolver, Unpickler
from dltensor.formats.shared.pickles.storages import Storage
from dltensor.model import limits
from dltensor.model.errors import DamagedError, UnsupportedError

TAR_MEMBERS = ("storages", "tensors", "pickle")
_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_TAR_BLOCK, _MOST_TAR_MEMBERS = 512, 32


class _StorageTable:
    """The storages of one saved object. Their offsets are known only after it is parsed."""

    def __init__(self) -> None:
        self.kinds: dict[str, tuple[str, int]] = {}
        self._located: dict[str, Storage] = {}

    def find(self, key: str) -> Storage:
        if key not in self._located:
            raise DamagedError(f'damaged: its storage "{key}" is missing from the file')
        return self._located[key]

    def resolve(self, identifier: Any) -> Any:
        match identifier:
            case ("module", Global() as kind, *_):
                return kind
            case (*lead, None | (_, int(), int()) as view) if len(identifier) == 6:
                stored = stored_for(tuple(lead), self.find)
            case _:
                stored, view = stored_for(identifier, self.find), None
        self.kinds.setdefault(stored.key, (stored.kind, stored.count))
        return stored if view is None else _part_of(stored, *view[1:])

    def locate(self, reader: Unpickler, key: str, kind: str, count: int | None = None) -> int:
        """Record the offset of the next storage, step over it, and return its element count."""
        what = f'storage "{key}"'
        if count is not None and reader.left < 8:
            found = count
            reader.skip(8, what)
        else:
            found = reader.integer("<Q", what)
        if kind not in nodes.ELEMENT_OF:
            raise UnsupportedError(f"{what} is a {kind}, whose elements are of no known size")
        if count not in (None, found):
            raise DamagedError(f"damaged: {what} has {found:,} elements, not {count:,}")
        nbytes = found * nodes.ELEMENT_OF[kind].itemsize
        self._located[key] = reader.storage.part(reader.skip(nbytes, what), nbytes)
        return found


def stored_for(identifier: Any, find: Any) -> Stored:
    """Return the storage that a persistent id names, ignoring its device."""
    match identifier:  # class patterns would take most of the time
        case ("storage", kind, key, _, count) if type(kind) is Global and is_count(count):
            if isinstance(key, (str, int)):
                return Stored(find, str(key), _cpu_class(kind.name), count)
    raise DamagedError("damaged pickle: a persistent id is not that of a storage")


def _cpu_class(kind: str) -> str:
    return kind.replace("torch.cuda.", "torch.")


def _part_of(whole: Stored, first: Any, count: Any) -> Stored:
    if not (is_count(first) and is_count(count) and first + count <= whole.count):
        raise DamagedError(f'damaged: a view of storage "{whole.key}" runs past its end')
    return Stored(whole.find, whole.key, whole.kind, count, whole.first + first)


def read_stream(reader: Unpickler, resolve: Resolver | None = None) -> Any:
    """Parse the next object, whether `torch.save` or `pickle.dump` wrote it.

    `resolve` is given the persistent ids of the latter.
    """
    first = reader.load(resolve)
    if type(first) is not int or first != _MAGIC:
        return first
    if type(version := reader.load()) is not int or version != _VERSION:
        raise UnsupportedError(f"the version of this torch file is not {_VERSION}")
    reader.load()
    table = _StorageTable()
    root, keys = reader.load(table.resolve), reader.load()
    if type(keys) is not list or not all(type(key) in (str, int) for key in keys):
        raise DamagedError("damaged: the list of storages is not a list of keys")
    for key in map(str, keys):
        if key not in table.kinds:
            raise DamagedError(f'damaged: storage "{key}" is listed, but nothing gives its type')
        table.locate(reader, key, *table.kinds[key])
    return root


def tar_members(source: Source) -> dict[str, Storage]:
    """List a tar's members without `tarfile`, which allocates whatever a header claims."""
    members: dict[str, Storage] = {}
    at, long_size = 0, None
    for _ in range(_MOST_TAR_MEMBERS):
        if all(name in members for name in TAR_MEMBERS):
            break
        header = source.read(at, _TAR_BLOCK, "a tar header")
        if not any(header):
            break
        name = header[:100].partition(b"\0")[0].decode(errors="replace").removeprefix("./")
        if not (octal := re.fullmatch(rb" *([0-7]+)[ \0]*", header[124:136])):
            raise DamagedError(f'damaged: tar member "{name}" has no size')
        at, size, long_size = at + _TAR_BLOCK, long_size or int(octal[1], 8), None
        source.require(at + size, f'tar member "{name}"')
        if header[156:157] == b"x":
            stated = re.search(rb" size=(\d{1,19})\n", source.read(at, min(size, 1 << 16)))
            long_size = int(stated[1]) if stated else None
        else:
            members[name] = Storage(source, at, size)
        at += size + -size % _TAR_BLOCK
    return members


def read_tar(storages: Unpickler, tensors: Unpickler, root: Unpickler) -> Any:
    table = _StorageTable()
    known: dict[str, Any] = {}

    def resolve(identifier: Any) -> Any:
        match identifier:
            case (Global() as kind, *_):
                return kind
            case str() | int() if str(identifier) in known:
                return known[str(identifier)]
        raise DamagedError("damaged: the pickle refers to a tensor or storage that is missing")

    for _ in range(_count(storages)):
        match storages.load():
            case (int() | str() as key, _, Global(kind)):
                key, kind = str(key), _cpu_class(kind)
                known[key] = Stored(table.find, key, kind, table.locate(storages, key, kind))
            case _:
                raise DamagedError("damaged: a storage has no key and class")
    for view in views if type(views := storages.load()) is list else [None]:
        match view:
            case (int() | str() as key, whole, first, count) if type(resolve(whole)) is Stored:
                known[str(key)] = _part_of(resolve(whole), first, count)
            case _:
                raise DamagedError("damaged: a view of a storage has no key, offset and count")
    for _ in range(_count(tensors)):
        match tensors.load():
            case (int() | str() as key, storage, _):
                rank = tensors.integer("<I4x", "a tensor's rank")
                limits.RANK.check(rank)
                *sides, offset = tensors.unpack(f"<{2 * rank + 1}q", "a shape")
                shape, strides = (sides[:rank], sides[rank:]) if rank else ([0], [1])
                args = resolve(storage), offset, shape, strides
                known[str(key)] = Call(f"{nodes.REBUILD}tensor", args)
            case _:
                raise DamagedError("damaged: a tensor has no key and storage")
    return root.load(resolve)


def _count(reader: Unpickler) -> int:
    if not is_count(count := reader.load()):
        raise DamagedError("damaged: a tar member does not start with its count")
    return int(count)
