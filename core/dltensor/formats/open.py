"""Opens a path or URL as one set of tensors: a file, a shard index, a model folder or a store."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

from dltensor.files.filesystem import FileSystem, Folder, first_found
from dltensor.files.isolation import rehearsed_together
from dltensor.files.pipes import Pipe, is_pipe
from dltensor.files.resolve import resolve
from dltensor.formats import shards
from dltensor.formats.base import Contents, Input, ReadOptions
from dltensor.formats.detect import detect
from dltensor.formats.model_folder import checkpoint_in, names_in, weights_in
from dltensor.formats.registry import FORMATS, format_named, formats_with
from dltensor.formats.signatures import SHARDING_KEY, ZERO_FILE, never
from dltensor.model import shared_names, urls
from dltensor.model.errors import (
    DamagedError,
    MissingPartError,
    NotFoundError,
    UsageError,
    located,
)
from dltensor.model.units import abbreviate

# Sums over the shards, which no longer hold once tensors are cast or left out.
_INDEX_TOTALS = ("total_size", "total_parameters")

ReadFile: TypeAlias = Callable[[Input], Contents]


def read_file(file: Input) -> Contents:
    return detect(file).read(file)


def open_contents(
    path: str, options: ReadOptions, resources: ExitStack, read: ReadFile = read_file
) -> Contents:
    """Read the headers. The entries stay readable until `resources` is closed."""
    if options.format_name is not None:
        format_named(options.format_name)
    if path.startswith(shared_names.SCHEME):
        contents = _open_kept(path, resources)
    else:
        pipe = Pipe(path, resources) if is_pipe(path) else None
        fs, resolved = (pipe, pipe.name) if pipe else resolve(path, resources)
        with located(resolved):
            contents = _Opener(fs, options, resources, read).anything(resolved)
    contents.path = urls.shown(path)
    return contents


def open_inputs(
    paths: Sequence[str],
    options: ReadOptions,
    resources: ExitStack,
    open_one: Callable[[str, ReadOptions, ExitStack], Contents] = open_contents,
) -> list[Contents]:
    """Open a conversion's inputs. Refuse options for text that could be meant for its output."""
    first, *rest = (partial(open_one, path, options, resources) for path in paths)
    inputs = [first()]
    row = FORMATS.get(inputs[0].format)
    if rest and row and row.may_crash is not never and all(map(os.path.isfile, paths)):
        inputs += rehearsed_together(rest)
    else:
        inputs += (opening() for opening in rest)
    rows = [FORMATS[contents.format] for contents in inputs if contents.format in FORMATS]
    is_for_tables = (options.delimiter, options.decimal, options.header) != (None, None, None)
    if is_for_tables and not any(row.is_delimited for row in rows):
        raise UsageError(
            "--delimiter, --decimal and --header say how to read text, and no input is text; "
            "text is written with commas, or as --to tsv or --to txt"
        )
    if options.encoding and not any(row.is_text for row in rows):
        raise UsageError("--encoding says how to read text, and no input is text")
    return inputs


def _open_kept(url: str, resources: ExitStack) -> Contents:
    from dltensor.files.shm import Segment
    from dltensor.formats import shm

    with located(url):
        segment = Segment(url)
        resources.callback(segment.close)
        contents = shm.read(segment)
    contents.sources = [segment]
    return contents


def _is_one_rank(file: Input, contents: Contents) -> bool:
    has_shards = any(
        name.endswith(("DTensor", "ShardedTensor")) for name in contents.foreign_globals
    )
    is_named_so = re.fullmatch(rf"{ZERO_FILE}|mp_rank_\d+_model_states\.pt", file.name)
    return bool(has_shards or is_named_so or SHARDING_KEY in contents.groups[""])


class _Opener:
    def __init__(
        self, fs: FileSystem, options: ReadOptions, resources: ExitStack, read: ReadFile
    ) -> None:
        self._fs, self._resources, self._read = fs, resources, read
        # Of a set of files, every tensor is needed to check that they belong together.
        self._lone_options, self._options = options, options._replace(wanted=())

    def anything(self, path: str) -> Contents:
        if self._fs.is_folder(path):
            return self._folder(Folder(self._fs, path))
        try:
            file = self._input(path, self._lone_options)
        except NotFoundError:
            if "*" in (parts := self._fs.split(path))[1]:
                return self._ranks(Folder(self._fs, parts[0]), parts[1])
            # Shards have the name of the one file that they would have been, and TensorFlow's
            # checkpoints go by a prefix.
            indexes = (path + suffix for suffix in (shards.SUFFIX, ".index"))
            if (index := next(filter(self._fs.exists, indexes), None)) is None:
                raise
            file = self._input(index)
        with located(file.path):
            if shards.is_index(file):
                return self._indexed(file)
            contents = self._read(file)
        shard = re.fullmatch(shards.NUMBERED_SHARD, file.name)
        if shard and int(shard[3]) > 1 and len(contents.files) == 1:
            contents.warnings.append(
                f"{file.name} is one shard of {int(shard[3])}; name its folder for them all"
            )
        elif _is_one_rank(file, contents):
            contents.warnings.append(
                "this is one rank's file of a distributed checkpoint; for whole tensors, name its "
                f"folder: {urls.shown(file.folder.path) or '.'}"
            )
        return contents

    def _ranks(self, folder: Folder, glob: str) -> Contents:
        """Read the files of one set of ranks. Its names may say how many there are."""
        names = folder.names_or([glob.replace("*", "0", 1)])
        return formats_with("folder_module")[0].read_folder(folder, names, self._input, glob)

    def _input(self, path: str, options: ReadOptions | None = None) -> Input:
        return Input(path, self._resources, options or self._options, self._fs)

    def _folder(self, folder: Folder) -> Contents:
        for row in FORMATS.values():
            if first_found(row.store_marks, folder.has):
                return row.read_store(folder)
        if ranks := checkpoint_in(folder, listed := names_in(folder)):
            return ranks.read_folder(folder, listed, self._input)
        names = weights_in(folder, listed)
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
                joined.shard_sources[name] = shard.sources
            joined.format = shard.format
            joined.absorb(shard)
        for name, home in unseen.items():
            error = DamagedError(f"missing from {home}, where the index puts it", name=name)
            if not joined.faults:
                raise error
            joined.faults.append(error)
        return joined
