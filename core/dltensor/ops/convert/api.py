"""Converts files: open, plan, move, verify, publish."""

from __future__ import annotations

import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from dltensor.engine.mover import Progress
from dltensor.files.atomic import Staging
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents, open_inputs
from dltensor.formats.salvage import Salvage, blank_ends
from dltensor.model.errors import DltError, IoError, UsageError, located
from dltensor.model.info import Change, Metadata, TensorInfo
from dltensor.model.storage import StorageType
from dltensor.ops.convert.destination import Destination, PathLike, Publisher
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.in_place import losses_in_place
from dltensor.ops.convert.plan import Plan, Request, make_plan
from dltensor.transforms.edits import Edits, TensorPlan
from dltensor.transforms.geometry import Geometry
from dltensor.transforms.select import Patterns


@dataclass(frozen=True)
class ConvertReport:
    """What was written, or with `dry_run` what would be.

    `nbytes` is the output's size; for a dry run, an estimate made before compression.
    `removed` are the files of a replaced set that no new file took the place of.
    """

    outputs: list[str]
    removed: list[str]
    format: str
    changes: list[Change]
    nbytes: int
    elapsed_ns: int
    dry_run: bool
    verified: bool
    _steps: list[tuple[TensorInfo, TensorInfo]] = field(repr=False)

    @functools.cached_property
    def tensors(self) -> list[TensorInfo]:
        return [result for _, result in self._steps]

    @property
    def sources(self) -> list[TensorInfo]:
        """What each of `tensors` was in the input."""
        return [source for source, _ in self._steps]

    def to_json(self) -> dict[str, Any]:
        """Return the record that `--json` prints. Long lists are iterators."""

        def record(source: TensorInfo, result: TensorInfo) -> dict[str, Any]:
            return result.to_json() | ({"source": source.to_json()} if self.dry_run else {})

        return {
            "outputs": self.outputs,
            "removed": self.removed,
            "format": self.format,
            "dry_run": self.dry_run,
            "verified": self.verified,
            "nbytes": self.nbytes,
            "elapsed_ns": self.elapsed_ns,
            "tensors": itertools.starmap(record, self._steps),
            "changes": map(Change.to_json, self.changes),
        }


def convert(
    source: PathLike | Iterable[PathLike],
    target: PathLike,
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Patterns = (),
    slice: Any = None,
    transpose: str | Iterable[int] | None = None,
    reshape: str | Iterable[int] | None = None,
    dtype: Any = None,
    cast: Mapping[str, Any] | None = None,
    overflow: str = "error",
    stype: StorageType | str | None = None,
    drop_minus_zeros: bool = False,
    salvage: bool = False,
    to_format: str | None = None,
    compress: str | None = None,
    chunks: str | Iterable[int] | None = None,
    shard_size: str | int | None = None,
    metadata: Mapping[str, Any] | None = None,
    force: bool = False,
    sync: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> ConvertReport:
    """Convert one file, or merge several, into `target`, which appears whole or not at all.

    The keywords mean what the flags of `dlt convert` mean. `progress` is called with the bytes
    done and the bytes in all.
    """
    started_ns = time.perf_counter_ns()
    edits = Edits.parse(include, exclude, rename, dtype, cast, overflow, stype, drop_minus_zeros)
    edits = replace(edits, geometry=Geometry.parse(slice, transpose, reshape), salvage=salvage)
    if salvage and scheduler is not None:
        raise UsageError("--salvage runs in one process; drop --scheduler")
    sources = [source] if isinstance(source, str | os.PathLike) else source
    paths, options = tuple(os.fspath(path) for path in sources), ReadOptions.of(reading)
    with ExitStack() as cluster, ExitStack() as opened:
        inputs = (_open_damaged if salvage else open_inputs)(paths, options, opened)
        output = Destination.parse(
            target,
            to_format,
            compress=compress,
            chunks=chunks,
            shard_size=shard_size,
            force=force,
            sync=sync,
        )
        request = Request(output, paths, options, edits, plain_metadata(metadata))
        with located(paths[0] if len(paths) == 1 else None):
            if scheduler is None:
                executor = Executor(threads)
            else:
                from dltensor.files.remote import pinned
                from dltensor.ops.convert.dask_client import DaskExecutor

                request = request._replace(inputs=tuple(pinned(path, opened) for path in paths))
                executor = cluster.enter_context(DaskExecutor(scheduler, request, threads))
            try:
                plan = make_plan(request, inputs)
            except DltError as error:
                if sum(len(contents.entries) for contents in inputs) == 1:  # none would be left
                    error.detail = error.detail.removesuffix(", or leave it out with -x")
                raise
            report = run_plan(plan, executor, progress, dry_run, verify, opened.close)
    return replace(report, elapsed_ns=time.perf_counter_ns() - started_ns)


def _open_damaged(paths: Iterable[str], options: ReadOptions, opened: ExitStack) -> list[Contents]:
    """Open inputs as far as they can be read. What is wrong with them becomes a warning."""
    inputs = [open_contents(path, options, opened, Salvage().read) for path in paths]
    for contents in inputs:
        if contents.faults and not contents.entries:
            raise contents.faults[0]
        contents.warnings += (f"{fault}; the output may lack tensors" for fault in contents.faults)
        contents.warnings += blank_ends(contents)
    return inputs


def run_plan(
    plan: Plan,
    executor: Executor,
    progress: Progress | None = None,
    dry_run: bool = False,
    verify: bool = False,
    close_inputs: Callable[[], object] = lambda: None,
) -> ConvertReport:
    """Write a plan to a staging folder and publish it, or with `dry_run` check that we could."""
    started_ns = time.perf_counter_ns()
    nbytes, losses = plan.layout.nbytes, list[Change]()
    # How well the data compresses is unknown, so only a full disk can then tell.
    room = 0 if plan.output.options.compression else nbytes
    with ExitStack() as resources:
        publisher = Publisher(plan.output, list(plan.layout.files), resources)
        transaction = publisher.transaction
        losses += losses_in_place(plan, publisher.paths, publisher.left_over)
        if dry_run:
            transaction.check_room(0)
            try:
                transaction.check_room(room)
            except IoError as error:  # the plan is still worth seeing
                losses.append(Change("compatibility", error.detail))
        else:
            transaction.sweep()
            transaction.check_room(room)
            staging = publisher.within(resources.enter_context(transaction.begin()))
            nbytes, cast_counts = executor.write(plan, staging, progress)
            losses += plan.context.cast_losses(cast_counts)
            _write_documents(plan, staging)
            if verify:
                executor.verify(plan, staging.path_of(publisher.root), progress)
            plan.source.check_unchanged()
            close_inputs()  # the output may replace an input, which Windows must not have open
            publisher.publish(plan.layout.set)
    return ConvertReport(
        outputs=publisher.paths,
        removed=publisher.left_over,
        format=plan.output.format_name,
        changes=[*plan.context.changes, *losses],
        nbytes=nbytes,
        elapsed_ns=time.perf_counter_ns() - started_ns,
        dry_run=dry_run,
        verified=verify and not dry_run,
        _steps=list(map(_before_and_after, plan.tensors)),
    )


def _before_and_after(plan: TensorPlan) -> tuple[TensorInfo, TensorInfo]:
    after = plan.result.info
    return after if plan.source is plan.result else plan.source.info, after


def _write_documents(plan: Plan, staging: Staging) -> None:
    """Write the index, or a store's metadata."""
    if files := plan.layout.set:
        staging.put(files.index_name, files.index_with(""))
    elif store := plan.layout.store:
        for name, data in store.documents():
            staging.inside(plan.output.name).put(name, data)


def plain_metadata(meta: Mapping[str, Any] | None) -> Metadata:
    """Return a caller's metadata as JSON would hold it. numpy scalars and arrays are welcome."""
    try:
        plain: Metadata = json.loads(json.dumps(dict(meta or {}), default=lambda v: v.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"metadata must be text, numbers, lists or dicts ({error})") from error
    return plain
