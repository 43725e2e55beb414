"""Opens a path or URL as one set of tensors: a file, a shard index, a model folder or a store."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeAlias

from dltensor.files.filesystem import LOCAL, FileSystem, Folder
from dltensor.files.resolve import resolve
from dltensor.formats import shards
from dltensor.formats.base import Contents, Input, ReadOptions
from dltensor.formats.detect import detect
from dltensor.formats.registry import FORMATS, Format, format_by_suffix, format_named
from dltensor.model import shared_names
from dltensor.model.errors import (
    DamagedError,
    DltError,
    MissingPartError,
    NotFoundError,
    UnknownFormatError,
    UnsupportedError,
    UsageError,
    located,
)
from dltensor.model.units import abbreviate

# In a folder with several sets of weights, the first of these is what its library would load.
_USUAL_NAMES = [
    name + ending
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "flax_model.msgpack",
        "tf_model.h5",
    )
    for ending in ("", shards.SUFFIX)
] + [shards.OF_A_FOLDER]
# What lies beside weights under a suffix that could be theirs.
_NOT_WEIGHTS = r"training_args\.bin|(optimizer|scheduler|scaler|rng_state\w*)\.pth?|.*\.txt"
_MOST_LOOKED_INTO = 16
# Sums over the shards, which no longer hold once tensors are cast or left out.
_INDEX_TOTALS = ("total_size", "total_parameters")

ReadFile: TypeAlias = Callable[[Input], Contents]


def format_of(file: Input) -> Format:
    name = file.options.format_name
    return detect(file, None if name is None else format_named(name))


def read_file(file: Input) -> Contents:
    return format_of(file).read(file)


def open_contents(
    path: str, options: ReadOptions, resources: ExitStack, read: ReadFile = read_file
) -> Contents:
    """Read the headers. The entries stay readable until `resources` is closed."""
    if options.format_name is not None:
        format_named(options.format_name)
    if path.startswith(shared_names.SCHEME):
        return _open_kept(path, resources)
    fs, path = resolve(path, resources)
    with located(path):
        return _Opener(fs, options, resources, read).anything(path)


def _open_kept(url: str, resources: ExitStack) -> Contents:
    from dltensor.files.shm import Segment
    from dltensor.formats import shm

    with located(url):
        segment = Segment(url)
        resources.callback(segment.close)
        return shm.read(segment)


class _Opener:
    def __init__(
        self, fs: FileSystem, options: ReadOptions, resources: ExitStack, read: ReadFile
    ) -> None:
        self._fs, self._options, self._resources, self._read = fs, options, resources, read

    def anything(self, path: str) -> Contents:
        if self._fs.is_folder(path):
            return self._folder(Folder(self._fs, path))
        try:
            file = self._input(path)
        except NotFoundError:
            # Shards are written under the name of the one file that they would have been.
            if not self._fs.exists(path + shards.SUFFIX):
                raise
            file = self._input(path + shards.SUFFIX)
        with located(file.path):
            if shards.is_index(file):
                return self._indexed(file)
            contents = self._read(file)
        shard = re.fullmatch(shards.NUMBERED_SHARD, file.name)
        if shard and int(shard[3]) > 1 and len(contents.files) == 1:
            contents.warnings.append(
                f"{file.name} is one shard of {int(shard[3])}; name its folder for them all"
            )
        return contents

    def _input(self, path: str, options: ReadOptions | None = None) -> Input:
        return Input(path, self._resources, options or self._options, self._fs)

    def _folder(self, folder: Folder) -> Contents:
        for row in FORMATS.values():
            if any(map(folder.has, row.store_marks)):
                return row.read_store(folder)
        names = _weights_in(folder)
        if len(names) == 1:
            return self.anything(folder.path_of(names[0]))
        return self._joined(folder, names, shards.Index({}, {}))

    def _indexed(self, file: Input) -> Contents:
        listed = shards.read_index(file)
        names = list(dict.fromkeys(listed.homes.values()))
        contents = self._joined(file.folder, names if listed.format else sorted(names), listed)
        contents.add_metadata({k: v for k, v in listed.metadata.items() if k not in _INDEX_TOTALS})
        return contents

    def _joined(self, folder: Folder, names: list[str], listed: shards.Index) -> Contents:
        absent = set(self._fs.absent(list(map(folder.path_of, names))))
        if missing := [name for name in names if folder.path_of(name) in absent]:
            raise MissingPartError(
                f"{len(missing)} of {len(names)} shards missing: {abbreviate(missing)}"
            )
        joined, unseen = Contents("safetensors"), dict(listed.homes)
        owners = {home: name for name, home in listed.homes.items()} if listed.format else {}
        read_paths: set[str] = set()
        for home in names:
            if (path := folder.path_of(home)) in read_paths:
                continue  # the parts of a split GGUF open one another
            options = self._options
            if listed.format:
                options = ReadOptions(listed.format, raw=(listed.raw or {}).get(home))
            with located(path):
                shard = self._read(self._input(path, options))
            read_paths.update(shard.files)
            for name, entry in shard.entries.items():
                name = owners[home] if owners and len(shard.entries) == 1 else name
                if unseen.get(name) == home:
                    del unseen[name]
                elif name in listed.homes:
                    continue  # a spare copy; the index says which one counts
                joined.add(entry.renamed(name))
            joined.format = shard.format
            joined.absorb(shard)
        for name, home in unseen.items():
            error = DamagedError(f"missing from {home}, where the index puts it", name=name)
            if not joined.faults:
                raise error
            joined.faults.append(error)
        return joined


def _weights_in(folder: Folder) -> list[str]:
    """One file or index, or else all the files of one set."""
    try:
        names = [name for name in folder.names() if not name.startswith(".")]
    except UnsupportedError:  # a web server does not list its folders
        names = next(([name] for name in _USUAL_NAMES if folder.has(name)), [])
    indexes = [name for name in names if name.endswith(shards.SUFFIX)]
    files = [name for name in names if format_by_suffix(name)]
    found = (
        [name for name in _USUAL_NAMES if name in names][:1]
        or [name for name in indexes if "safetensors" in name]
        or indexes
        or [name for name in files if not re.fullmatch(_NOT_WEIGHTS, name)]
    )
    if not found:
        raise _nothing_in(folder, names)
    matches = [re.fullmatch(shards.NUMBERED_SHARD, name) for name in found]
    if all(matches) and len(sets := {match.group(1, 3, 4) for match in matches if match}) == 1:
        stem, count, suffix = sets.pop()
        first = 0 if found[0].startswith(f"{stem}-00000-") else 1
        numbers = range(first, max(first + int(count), len(found)))
        return [shards.shard_name(stem, number, int(count), suffix) for number in numbers]
    if len(found) > 1 and {os.path.splitext(name)[1] for name in found} != {".npy"}:
        raise UsageError(
            f"this is a folder with several tensor files; name one: {abbreviate(found)}"
        )
    return found


def _nothing_in(folder: Folder, names: list[str]) -> DltError:
    inner = (folder.child(name) for name in names[:_MOST_LOOKED_INTO])
    if models := [each.name for each in inner if each and any(map(each.has, _USUAL_NAMES))]:
        return UsageError(
            f"the weights are in folders within this one; name one: {abbreviate(models, 6)}"
        )
    if folder.fs is LOCAL:
        return UnknownFormatError("this is a folder with no shard index or tensor file in it")
    return NotFoundError("not found: there is no store, shard index or model file here")
