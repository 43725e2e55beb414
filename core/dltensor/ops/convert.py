"""Converts files: open, plan, move, commit."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, Unpack

from dltensor.files.output import check_target, whole_file
from dltensor.formats.base import Contents, Writer
from dltensor.formats.opening import open_contents
from dltensor.formats.options import ReadKeywords, ReadOptions, WriteOptions
from dltensor.formats.table import FORMATS, Format, format_by_suffix, format_named
from dltensor.model.errors import CollisionError, UsageError, located
from dltensor.model.info import Change, Metadata, Other, TensorInfo, parse_dims
from dltensor.model.storage import StorageType
from dltensor.ops.edits import Edits, Step
from dltensor.ops.mover import Mover, Progress
from dltensor.ops.plan import make_plan
from dltensor.ops.selection import Patterns
from dltensor.threads import thread_count

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class ConvertReport:
    """What was written, or with `dry_run` what would be.

    `nbytes` is the output's size; for a dry run, an estimate made before compression.
    """

    outputs: list[str]
    format: str
    changes: list[Change]
    nbytes: int
    elapsed_ns: int
    dry_run: bool
    _steps: list[Step] = field(repr=False)

    @property
    def tensors(self) -> list[TensorInfo]:
        return [step.result.info for step in self._steps]

    @property
    def sources(self) -> list[TensorInfo]:
        """What each of `tensors` was in the input."""
        return [step.source.info for step in self._steps]

    def to_json(self) -> dict[str, Any]:
        """The record that `--json` prints. Long lists are iterators."""
        return {
            "outputs": self.outputs,
            "format": self.format,
            "dry_run": self.dry_run,
            "nbytes": self.nbytes,
            "elapsed_ns": self.elapsed_ns,
            "tensors": (step.result.info.to_json() for step in self._steps),
            "changes": (change._asdict() for change in self.changes),
        }


class Destination(NamedTuple):
    path: str
    format: Format
    options: WriteOptions
    force: bool
    sync: bool

    @staticmethod
    def parse(
        path: PathLike,
        format_name: str | None,
        compress: str | None,
        force: bool,
        sync: bool,
        chunks: str | None = None,
    ) -> Destination:
        path = os.fspath(path)
        check_target(path, force, 0)
        target = format_named(format_name) if format_name else format_by_suffix(path)
        if target is None:
            suffixes = ", ".join(row.suffixes[0] for row in FORMATS.values())
            raise UsageError(f"the suffix names no format; use one of {suffixes}, or --to", path)
        compression = None if compress is None else target.compression(compress)
        sides = None if chunks is None else parse_dims(chunks, "--chunks", "256x-1")
        options = WriteOptions(os.path.basename(path), compression, sides)
        return Destination(path, target, options, force, sync)


def convert(
    source: PathLike | Iterable[PathLike],
    target: PathLike,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Patterns = (),
    dtype: Any = None,
    cast: Mapping[str, Any] | None = None,
    overflow: str = "error",
    stype: StorageType | str | None = None,
    compress: str | None = None,
    meta: Mapping[str, Any] | None = None,
    chunks: str | None = None,
    to_format: str | None = None,
    force: bool = False,
    sync: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> ConvertReport:
    """Convert one file, or merge several, into `target`, which appears whole or not at all.

    The keywords mean what the flags of `dlt convert` mean. `progress` is called with the bytes
    done and the bytes in all.
    """
    edits = Edits.parse(include, exclude, rename, dtype, cast, overflow, stype)
    sources = [source] if isinstance(source, str | os.PathLike) else source
    paths = [os.fspath(path) for path in sources]
    with ExitStack() as inputs:
        opened = [(path, open_contents(path, ReadOptions(**reading), inputs)) for path in paths]
        destination = Destination.parse(target, to_format, compress, force, sync, chunks)
        with located(paths[0] if len(paths) == 1 else None):
            job = Job(edits, plain_metadata(meta), thread_count(threads), progress, dry_run)
            return job.run(_merged(opened), destination, inputs)


class Job(NamedTuple):
    edits: Edits
    meta: Metadata
    threads: int
    progress: Progress | None = None
    dry_run: bool = False

    def run(self, contents: Contents, to: Destination, inputs: ExitStack) -> ConvertReport:
        started = time.perf_counter_ns()
        plan = make_plan(contents, to.format, self.edits, self.meta, to.options)
        nbytes = plan.writer.nbytes
        # How well the data compresses is unknown, so only a full disk can then tell.
        check_target(to.path, to.force, 0 if to.options.compression else nbytes)
        if not self.dry_run:
            total = sum(step.result.nbytes for step in plan.steps)
            mover = Mover(self.threads, self.progress, total, os.path.dirname(to.path) or ".")
            assert isinstance(plan.writer, Writer)
            with whole_file(to.path, to.force, to.sync) as file:
                plan.writer.write(file, mover)
                nbytes = os.fstat(file.fd).st_size
                inputs.close()  # the output may replace an input, which Windows must not have open
                if self.progress:
                    self.progress(total, total)
        changes = [*plan.changes, *plan.edited.losses()]
        elapsed_ns = time.perf_counter_ns() - started
        return ConvertReport(
            [to.path], to.format.name, changes, nbytes, elapsed_ns, self.dry_run, plan.steps
        )


def plain_metadata(meta: Mapping[str, Any] | None) -> Metadata:
    """A caller's metadata as JSON would hold it; numpy scalars and arrays are welcome."""
    try:
        plain: Metadata = json.loads(json.dumps(dict(meta or {}), default=lambda v: v.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"metadata must be text, numbers, lists or dicts ({error})") from error
    return plain


def _merged(opened: list[tuple[str, Contents]]) -> Contents:
    if len(opened) == 1:
        return opened[0][1]
    merged, homes = Contents(), dict[str, str]()
    for path, contents in opened:
        for name, entry in contents.entries.items():
            if name in homes:
                detail = f"it is in {homes[name]} too; convert one of them with --rename first"
                raise CollisionError(detail, path, name)
            homes[name] = path
            merged.add(entry)
        for key, value in contents.metadata.items():
            if str(merged.metadata.setdefault(key, value)) != str(value):
                merged.others.append(
                    Other(key, f"metadata of {path} that an earlier input has too")
                )
        merged.origins = contents.origins | merged.origins
        merged.others += contents.others
    return merged
