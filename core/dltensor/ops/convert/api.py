"""Converts files: open, plan, move, verify, publish."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

from dltensor.engine.mover import Progress
from dltensor.files.atomic import Staging
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.model.errors import IoError, UsageError, located
from dltensor.model.info import Change, Metadata, TensorInfo
from dltensor.model.storage import StorageType
from dltensor.ops.convert.destination import Destination, PathLike, Publisher
from dltensor.ops.convert.execute import Executor, LocalExecutor
from dltensor.ops.convert.plan import Plan, make_plan
from dltensor.threads import thread_count
from dltensor.transforms.combine import Inputs
from dltensor.transforms.edits import Edits, TensorPlan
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
    _steps: list[TensorPlan] = field(repr=False)

    @functools.cached_property
    def tensors(self) -> list[TensorInfo]:
        return [step.result.info for step in self._steps]

    @property
    def sources(self) -> list[TensorInfo]:
        """What each of `tensors` was in the input."""
        return [step.source.info for step in self._steps]

    def to_json(self) -> dict[str, Any]:
        """The record that `--json` prints. Long lists are iterators."""

        def record(step: TensorPlan) -> dict[str, Any]:
            was = {"source": step.source.info.to_json()} if self.dry_run else {}
            return step.result.info.to_json() | was

        return {
            "outputs": self.outputs,
            "removed": self.removed,
            "format": self.format,
            "dry_run": self.dry_run,
            "verified": self.verified,
            "nbytes": self.nbytes,
            "elapsed_ns": self.elapsed_ns,
            "tensors": map(record, self._steps),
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
    edits = Edits.parse(include, exclude, rename, dtype, cast, overflow, stype)
    edits = edits.with_geometry(slice, transpose, reshape)
    sources = [source] if isinstance(source, str | os.PathLike) else source
    inputs = Inputs([os.fspath(path) for path in sources], ReadOptions.of(reading))
    with ExitStack() as opened:
        contents = inputs.open(opened)
        to = Destination.parse(
            target,
            to_format,
            compress=compress,
            chunks=chunks,
            shard_size=shard_size,
            force=force,
            sync=sync,
        )
        job = Job(
            edits, to, plain_metadata(metadata), threads, progress, dry_run, verify, started_ns
        )
        with located(inputs.paths[0] if len(inputs.paths) == 1 else None):
            if scheduler is None:
                return job.run(contents, opened)
            from dltensor.ops.convert.dask_client import DaskExecutor

            with DaskExecutor(
                scheduler, inputs, contents, edits, to, job.meta, threads
            ) as executor:
                return job.run(contents, opened, executor)


class Job(NamedTuple):
    edits: Edits
    to: Destination
    meta: Metadata
    threads: int | None = None
    progress: Progress | None = None
    dry_run: bool = False
    verify: bool = False
    started_ns: int = 0

    def run(
        self, contents: Contents, inputs: ExitStack, executor: Executor | None = None
    ) -> ConvertReport:
        """`inputs` is closed before the output is published."""
        started = self.started_ns or time.perf_counter_ns()
        executor = executor or LocalExecutor(thread_count(self.threads))
        plan = make_plan(contents, self.to, self.edits, self.meta)
        nbytes, losses = plan.output.nbytes, list[Change]()
        # How well the data compresses is unknown, so only a full disk can then tell.
        room = 0 if self.to.options.compression else nbytes
        with ExitStack() as resources:
            publisher = Publisher(plan.to, list(plan.output.files), resources)
            if self.dry_run:
                publisher.transaction.check_room(0)
                try:
                    publisher.transaction.check_room(room)
                except IoError as error:  # the plan is still worth seeing
                    losses.append(Change("compatibility", error.detail))
            else:
                publisher.transaction.sweep()
                publisher.transaction.check_room(room)
                staging = publisher.within(resources.enter_context(publisher.transaction.begin()))
                nbytes, cast_counts = executor.write(plan, staging, self.progress)
                losses = list(plan.edited.losses(cast_counts))
                last = _write_documents(plan, staging)
                if self.verify:
                    executor.verify(plan, staging.path_of(publisher.root), self.progress)
                contents.check_unchanged()
                inputs.close()  # the output may replace an input, which Windows must not have open
                publisher.publish(plan.output.set, last)
        return ConvertReport(
            outputs=publisher.paths,
            removed=publisher.left_over,
            format=plan.to.format_name,
            changes=[*plan.changes, *losses],
            nbytes=nbytes,
            elapsed_ns=time.perf_counter_ns() - started,
            dry_run=self.dry_run,
            verified=self.verify and not self.dry_run,
            _steps=plan.steps,
        )


def _write_documents(plan: Plan, staging: Staging) -> str:
    """Write the index, or a store's metadata. Return the name of the last of them."""
    name = ""
    if files := plan.output.set:
        staging.put(name := files.index_name, files.index_with(""))
    elif store := plan.output.store:
        for name, data in store.documents():
            staging.inside(plan.to.name).put(name, data)
    return name


def plain_metadata(meta: Mapping[str, Any] | None) -> Metadata:
    """A caller's metadata as JSON would hold it; numpy scalars and arrays are welcome."""
    try:
        plain: Metadata = json.loads(json.dumps(dict(meta or {}), default=lambda v: v.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"metadata must be text, numbers, lists or dicts ({error})") from error
    return plain
