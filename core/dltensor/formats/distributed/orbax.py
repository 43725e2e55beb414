"""Orbax: a Zarr array for each leaf that `_METADATA` lists, in folders or in an OCDBT database.

A manager's folder has steps, and a step has items. tensorstore serves only as OCDBT's key-value
store, and our own Zarr reader decodes what is in it.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from dltensor.arrays.entry import Entry, Opaque
from dltensor.files.filesystem import FileSystem, Folder
from dltensor.files.source import MemorySource, Source
from dltensor.formats.base import Contents, Input, OpenFile, parse_json
from dltensor.formats.builtin.zarr import nodes
from dltensor.formats.builtin.zarr.reader import open_array
from dltensor.formats.signatures import ORBAX_ITEM, ORBAX_STEP, orbax_steps
from dltensor.model import limits, urls
from dltensor.model.errors import (
    DamagedError,
    MissingPartError,
    NotFoundError,
    UnsupportedError,
    UsageError,
    located,
)
from dltensor.model.info import Other
from dltensor.model.lazy import require

_MANIFEST = "manifest.ocdbt"


class _Chunks(FileSystem):
    """An item's arrays. If it `is_complete`, a chunk that is absent is lost, and no fill value."""

    def __init__(self, folder: Folder, has_database: bool, is_complete: bool) -> None:
        self._root, self._is_complete = folder, is_complete
        self._folder = Folder(folder.fs, folder.fs.absolute(folder.path))
        self._database = _database(self._folder) if has_database else None
        self.seeks_cheaply = has_database or folder.fs.seeks_cheaply

    def open(self, path: str) -> Source:
        key = path.removeprefix(self._root.path).lstrip("/")
        if source := self._value(key, path) if self._database else self._folder.open(key):
            return source
        if self._is_complete and nodes.CHUNK_STEP.fullmatch(key.rpartition("/")[2]):
            raise DamagedError(f"damaged: {key} is missing, though every chunk was saved")
        raise NotFoundError("no such file", path)

    def _value(self, key: str, path: str) -> Source | None:
        assert self._database
        _refuse_after_fork()
        try:
            found = self._database.read(key.encode(errors="surrogatepass")).result()
        except ValueError as error:
            raise DamagedError(f"damaged: {key}: {str(error).partition(' [')[0]}") from None
        if found.state != "value":
            return None
        if not (value := found.value):  # which is how a lost file of the database reads
            raise DamagedError(f"damaged: {key} is empty; a file of the OCDBT database is missing")
        return MemorySource(memoryview(value), path)

    def exists(self, path: str) -> bool:
        return False

    def is_folder(self, path: str) -> bool:
        return not nodes.CHUNK_STEP.fullmatch(path.rpartition("/")[2])

    def names(self, folder: str) -> list[str]:
        raise UnsupportedError("its chunks are not listed")


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _refuse_after_fork() -> None:
    """Raise where tensorstore would abort: in a fork of a process that has used it."""
    if _first_process() != os.getpid():
        raise UnsupportedError("tensorstore cannot read OCDBT in a forked process; use spawn")


def _database(folder: Folder) -> Any:
    tensorstore, path = require("tensorstore", "Orbax's OCDBT"), folder.path.rstrip("/") + "/"
    if urls.is_url(path) and not re.match(r"(https?|s3|gs)://", path):
        raise UnsupportedError("tensorstore cannot read OCDBT at such a URL; download it first")
    _refuse_after_fork()
    base = path if urls.is_url(path) else {"driver": "file", "path": path}
    # The cache is for the tree's nodes, which every read passes through.
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 16 << 20}})
    try:
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=context).result()
    except ValueError as error:
        raise DamagedError(f"damaged: {str(error).partition(' [')[0]}") from None


def read(file: Input) -> Contents:
    raise UsageError("an Orbax checkpoint is a folder; name that")


def _document(file: Input, contents: Contents) -> dict[str, Any]:
    contents.add_file(file)
    with located(file.path):
        limits.HEADER_BYTES.check(file.source.size)
        document = parse_json(file.source.read(0, file.source.size), file.name)
    return document if isinstance(document, dict) else {}


def read_folder(folder: Folder, names: list[str], open_file: OpenFile) -> Contents:
    contents = Contents()
    if ORBAX_ITEM not in names and ORBAX_STEP not in names:
        steps = orbax_steps(folder, names)
        folder = Folder(folder.fs, folder.path_of(f"{steps[-1]}/"))
        contents.add_metadata({"orbax_step": steps[-1]})
        if len(steps) > 1:
            contents.warnings.append(
                f"of its {len(steps):,} steps, the last was taken: {folder.path}"
            )
    if ".orbax-checkpoint-tmp" in folder.name:
        raise DamagedError("its name says that the save was never finished")
    if folder.has(ORBAX_ITEM):
        _add_item(folder, "", contents, open_file)
        return contents
    listed = _document(open_file(folder.path_of(ORBAX_STEP)), contents).get("item_handlers")
    items = sorted(listed) if isinstance(listed, dict) else []
    for item in (item for item in items if folder.child(f"{item}/") is None):
        raise MissingPartError(f'the folder of its item "{item}" is missing')
    if not (trees := [item for item in items if folder.has(f"{item}/{ORBAX_ITEM}")]):
        raise MissingPartError(f"{ORBAX_ITEM} is missing")
    for item in trees:
        inner = Folder(folder.fs, folder.path_of(item))
        _add_item(inner, f"{item}." if len(trees) > 1 else "", contents, open_file)
    contents.others += (Other(item, "item with no arrays") for item in items if item not in trees)
    return contents


def _add_item(folder: Folder, prefix: str, contents: Contents, open_file: OpenFile) -> None:
    document = _document(open_file(folder.path_of(ORBAX_ITEM)), contents)
    try:
        leaves = {
            ".".join(str(step["key"]) for step in leaf["key_metadata"]): dict(
                leaf["value_metadata"]
            )
            for leaf in document["tree_metadata"].values()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DamagedError(f"damaged: {ORBAX_ITEM} has no tree_metadata that is known") from None
    has_database = folder.has(_MANIFEST)
    if document.get("use_ocdbt") and not has_database:
        raise MissingPartError(f"{_MANIFEST} is missing", folder.path)
    is_complete = bool(document.get("store_array_data_equal_to_fill_value"))
    chunks = Folder(_Chunks(folder, has_database, is_complete), folder.path)
    for key, about in leaves.items():
        kind, name = str(about.get("value_type")), prefix + key
        if about.get("skip_deserialize") or kind == "string":
            is_empty = kind in ("None", "Dict", "List", "Tuple", "NamedTuple")
            contents.others += (
                [] if is_empty else [Other(name, f"{kind[:40]} that is stored apart")]
            )
            continue
        with located(name=name):
            node = nodes.node_in(Folder(chunks.fs, chunks.path_of(key)))
            if node is None or not node.is_array:
                raise MissingPartError("its array is missing", folder.path)
            found = open_array(node)
            contents.add_named(
                name, found if isinstance(found, Opaque) else Entry.dense(name, found)
            )
