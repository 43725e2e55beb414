"""Where a conversion goes, and as what: one file, a store, shards, or a file for each tensor."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple, TypeAlias

from dltensor.files import atomic
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.files.output import already_exists
from dltensor.files.resolve import resolve
from dltensor.formats import shards
from dltensor.formats.base import Input, ReadOptions, WriteOptions
from dltensor.formats.registry import FORMATS, Format, format_by_suffix, format_named, formats_with
from dltensor.model import urls
from dltensor.model.errors import DltError, ExistsError, IoError, UsageError, located
from dltensor.model.info import parse_dims
from dltensor.model.units import parse_size

PathLike: TypeAlias = str | os.PathLike[str]
Form: TypeAlias = Literal["file", "store", "shards", "tensors"]


class Destination(NamedTuple):
    """The output, as plain data. If it has an index, `path` is the index's less its suffix."""

    path: str
    format_name: str
    form: Form
    options: WriteOptions
    force: bool
    sync: bool
    shard_nbytes: int = 0
    by_suffix: bool = False

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    @property
    def name(self) -> str:
        return os.path.basename(urls.shown(self.path))

    @staticmethod
    def parse(
        path: PathLike,
        to_format: str | None = None,
        *,
        compress: str | None = None,
        chunks: str | Iterable[int] | None = None,
        shard_size: str | int | None = None,
        force: bool = False,
        sync: bool = False,
    ) -> Destination:
        path = os.fspath(path)
        with located(path):
            target, form, final = _settle(path, to_format, shard_size is not None)
            if chunks is not None and not target.chunked:
                able = " and ".join(row.name for row in formats_with("chunked"))
                raise UsageError(f"{target.name} has no chunks; {able} have")
        options = WriteOptions(
            _file_name(final, target, to_format, form),
            None if compress is None else target.compression(compress),
            None if chunks is None else _parse_chunks(chunks),
        )
        size = 0 if shard_size is None else parse_size(str(shard_size))
        if shard_size is not None and not size:
            raise UsageError("--shard-size must be more than 0")
        return Destination(final, target.name, form, options, force, sync, size, not to_format)


def _file_name(path: str, target: Format, to_format: str | None, form: Form) -> str:
    """Return the file name that the writer is told. `--to tsv` stands for that suffix."""
    name, asked = os.path.basename(urls.shown(path)), f".{(to_format or '').lower().lstrip('.')}"
    if form == "tensors":
        return "x" + (asked if asked in target.suffixes else target.usual_suffix)
    if asked in target.suffixes[1:]:
        return "x" + asked + ".gz" * (name.endswith(".gz") and not asked.endswith(".gz"))
    return name


def _parse_chunks(text: str | Iterable[int]) -> tuple[int, ...]:
    sides = parse_dims(text, "--chunks", "256x-1")
    if not sides or 0 in sides:
        raise UsageError(f'--chunks "{text}" must have sides of 1 or more, or -1 for a whole axis')
    return sides


def _settle(path: str, to_format: str | None, sharded: bool) -> tuple[Format, Form, str]:
    if path == urls.STREAM:
        if to_format is None:
            raise UsageError("standard output has no suffix; name the format with --to")
        if sharded or format_named(to_format).store_marks:
            raise UsageError("only one file can go to standard output")
        return format_named(to_format), "file", path
    bare = path.rstrip("/" + os.sep) or path
    bare = bare.removesuffix(shards.SUFFIX) if sharded else bare
    by_suffix = format_by_suffix(urls.shown(bare))
    target = format_named(to_format) if to_format else by_suffix
    is_folder = path.endswith(("/", os.sep))
    if sharded:
        is_folder = is_folder or by_suffix is None or os.path.isdir(path)
        target = target or formats_with("shard_name")[0]
        if not target.shard_name:
            able = " and ".join(row.name for row in formats_with("shard_name"))
            raise UsageError(f"--shard-size is for {able}, not {target.name}")
        return target, "shards", f"{bare}/{target.shard_name}" if is_folder else bare
    if target and target.store_marks:
        return target, "store", bare
    if is_folder and target and target.one_tensor:
        return target, "tensors", f"{bare}/{shards.OF_A_FOLDER.removesuffix(shards.SUFFIX)}"
    if is_folder or os.path.isdir(path):
        raise IoError(
            "cannot write: this names a folder; name a file in it, or add --shard-size 5GB for a "
            f"model folder, or end with / and add --to {formats_with('one_tensor')[0].name} for a "
            "file for each tensor"
        )
    if target is None:
        suffixes = ", ".join(row.suffixes[0] for row in FORMATS.values() if row.suffixes)
        raise UsageError(f"the suffix names no format; use one of {suffixes}, or --to")
    if not to_format and bare.lower().endswith(target.read_suffixes):
        way = f"to write {target.name}, use {target.suffixes[0]}"
        if target.one_tensor:
            way = (
                f"to write each tensor as a {target.suffixes[0]} file, use OUT/ --to {target.name}"
            )
        raise UsageError(f"{os.path.splitext(bare)[1]} files can only be read; {way}")
    return target, "file", path


class Publisher:
    """Checks what an output would replace, begins its `transaction`, and publishes it.

    `names` are the files of a set. A folder that is to hold a set is made if it is not there.
    """

    def __init__(self, to: Destination, names: list[str], resources: ExitStack) -> None:
        self._to, self._names = to, names
        self.name = to.name
        fs, path = (LOCAL, "") if to.path == urls.STREAM else resolve(to.path, resources)
        self._folder = Folder(fs, fs.split(path)[0])
        fs.check_writable(self._folder.path)
        self._is_set = to.form in ("shards", "tensors")
        self._makes_folder = self._is_set and fs.has_folders and not self._has_folder()
        old = self._old()
        self.transaction = self._transaction(replaces=bool(old))
        self.left_over = self._left_over(old)

    def _left_over(self, old: set[str]) -> list[str]:
        return list(map(self._folder.path_of, sorted(old - {*self._names, self.root})))

    @property
    def paths(self) -> list[str]:
        names = [*self._names, self.root] if self._is_set else [self.name]
        return [self._folder.fs.join(self._folder.path, name) for name in names]

    @property
    def root(self) -> str:
        """The name by which the whole output is opened."""
        return self.name + shards.SUFFIX if self._is_set else self.name

    def _transaction(self, replaces: bool) -> atomic.Transaction:
        to, folder = self._to, self._folder
        if to.path == urls.STREAM:
            return atomic.SpooledTransaction(self.name, atomic.send_to_stdout)
        where = folder.fs.split(folder.path) if self._makes_folder else (folder.path, self.name)
        sync, is_one_file = to.sync or replaces, to.form == "file"
        return folder.fs.transaction(*where, force=to.force, sync=sync, is_one_file=is_one_file)

    def _has_folder(self) -> bool:
        fs, path = self._folder
        return fs.exists(path or ".") or fs.is_link(path)

    def within(self, staging: atomic.Staging) -> atomic.Staging:
        """Return the part of the staging folder that stands for the output's own folder."""
        return staging.inside(self.transaction.name) if self._makes_folder else staging

    def publish(self, files: atomic.FileSet | None) -> None:
        if self._makes_folder:
            try:
                self.transaction.publish_folder(self._check_still_absent)
            except ExistsError:
                if not self._folder.fs.is_folder(self._folder.path):
                    raise
                assert files
                assert isinstance(self.transaction, atomic.LocalTransaction)
                self._makes_folder = False
                self.left_over = self._left_over(self._old())
                self.transaction.publish_into_folder(self.name, files, self._old)
        elif files:
            self.transaction.publish_set(files, self._old)
        elif self._to.form == "store":
            self.transaction.publish_folder(self._old)
        else:
            self.transaction.publish_file()

    def _check_still_absent(self) -> None:
        if self._has_folder():
            raise ExistsError("something else made it meanwhile", self._folder.path)

    def _old(self) -> set[str]:
        """Return the names that the output replaces. Raise if it may not."""
        if self._to.path == urls.STREAM or self._makes_folder:
            return set()
        folder, path = self._folder, self._folder.fs.join(self._folder.path, self.name)
        if self._is_set:
            old = self._old_set()
        elif self._to.form == "store":
            old = self._old_store(path)
        else:
            old = {self.name} if folder.fs.is_taken(path) else set()
        if old and not self._to.force:
            raise already_exists(folder.path_of(self.root if self.root in old else min(old)))
        return old

    def _old_store(self, path: str) -> set[str]:
        store, row = self._folder.child(self.name), self._to.format
        # A lock is left only by a run that was killed while it published a store here.
        if store and (
            any(map(store.has, row.store_marks)) or self._folder.has(atomic.lock_name(self.name))
        ):
            return {self.name}
        if store.names() if store else self._folder.has(self.name):
            raise ExistsError(f"it exists and is not a {row.name} store, so it is kept", path)
        return set()

    def _old_set(self) -> set[str]:
        folder = self._folder
        is_there = folder.fs.is_folder(folder.path or ".")
        present = set(folder.names() if is_there else ())
        old = {self.root, *self._names}
        if self._to.form == "shards":
            # Loaders prefer the unsharded file, so leaving one would hide the new weights.
            stem, suffix = os.path.splitext(self.name)
            numbered = re.compile(rf"{re.escape(stem)}-\d{{5}}-of-\d{{5}}{re.escape(suffix)}")
            old |= {self.name, *filter(numbered.fullmatch, present)}
        if self.root in present:
            with ExitStack() as resources, suppress(DltError):
                file = Input(folder.path_of(self.root), resources, ReadOptions(), folder.fs)
                old |= set(filter(format_by_suffix, shards.read_index(file).homes.values()))
        for name in filter(folder.child, old & present) if folder.fs.has_folders else ():
            raise IoError("cannot write: this is a folder", folder.path_of(name))
        return old & present
