"""Where a conversion goes, and as what: a file, a store, shards, or a file for each tensor."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from dltensor.formats import shards
from dltensor.formats.base import WriteOptions
from dltensor.formats.registry import (
    Format,
    format_by_suffix,
    format_named,
    formats_with,
    load_plugins,
)
from dltensor.model import urls
from dltensor.model.errors import IoError, UsageError, located
from dltensor.model.info import parse_dims
from dltensor.model.units import parse_size

PathLike: TypeAlias = str | os.PathLike[str]
Form: TypeAlias = Literal["file", "store", "shards", "tensors"]


class Destination(NamedTuple):
    """The output, as plain data. If it has an index, `path` is the index's less its suffix.

    If `is_model`, the file or shards are the weights of a model folder, which gets the input's
    other files too if `side_files` is set.
    """

    path: str
    format_name: str
    form: Form
    options: WriteOptions
    force: bool
    sync: bool
    shard_nbytes: int = 0
    by_suffix: bool = False
    is_model: bool = False
    side_files: bool = True

    @property
    def format(self) -> Format:
        return format_named(self.format_name)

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
        side_files: bool = True,
    ) -> Destination:
        path = os.fspath(path)
        with located(path):
            target, form, final, is_model = _settle(path, to_format, shard_size is not None)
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
        return Destination(
            final,
            target.name,
            form,
            options,
            force,
            sync,
            size,
            not to_format,
            is_model,
            side_files,
        )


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


def _settle(path: str, to_format: str | None, sharded: bool) -> tuple[Format, Form, str, bool]:
    """Return the format, the form, the path, and whether the output is a model folder."""
    if path == urls.STREAM:
        if to_format is None:
            raise UsageError("standard output has no suffix; name the format with --to")
        if sharded or format_named(to_format).store_marks:
            raise UsageError("only one file can go to standard output")
        return format_named(to_format), "file", path, False
    bare = path.rstrip("/" + os.sep) or path
    bare = bare.removesuffix(shards.SUFFIX) if sharded else bare
    by_suffix = format_by_suffix(urls.shown(bare))
    is_unknown = not (by_suffix or to_format) and "." in os.path.basename(path)
    if is_unknown and load_plugins():
        by_suffix = format_by_suffix(urls.shown(bare))
    target = format_named(to_format) if to_format else by_suffix
    if target and not target.dtypes:
        raise UsageError(f"{target.name} can only be read; `dlt formats` lists what is written")
    is_folder = path.endswith(("/", os.sep))
    names_folder = is_folder or os.path.isdir(path) or (sharded and by_suffix is None)
    usual = formats_with("shard_name")[0]
    if names_folder and target in (None, usual):
        return usual, "shards" if sharded else "file", f"{bare}/{usual.shard_name}", True
    if sharded and target:
        if not target.shard_name:
            able = " and ".join(row.name for row in formats_with("shard_name"))
            raise UsageError(f"--shard-size is for {able}, not {target.name}")
        return target, "shards", f"{bare}/{target.shard_name}" if names_folder else bare, False
    if target and target.store_marks:
        return target, "store", bare, False
    if is_folder and target and target.one_tensor:
        return target, "tensors", f"{bare}/{shards.OF_A_FOLDER.removesuffix(shards.SUFFIX)}", False
    if names_folder:
        raise IoError(
            f"cannot write: this names a folder; name a file in it, or use --to {usual.name} for a "
            f"model folder, or end with / and use --to {formats_with('one_tensor')[0].name} for a "
            "file for each tensor"
        )
    if target is None:
        suffixes = ", ".join(row.suffixes[0] for row in formats_with("dtypes") if row.suffixes)
        raise UsageError(f"the suffix names no format; use one of {suffixes}, or --to")
    if not to_format and bare.lower().endswith(target.read_suffixes):
        way = f"to write {target.name}, use {target.suffixes[0]}"
        if target.one_tensor:
            way = (
                f"to write each tensor as a {target.suffixes[0]} file, use OUT/ --to {target.name}"
            )
        raise UsageError(f"{os.path.splitext(bare)[1]} files can only be read; {way}")
    return target, "file", path, False
