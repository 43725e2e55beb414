"""Carries out a plan: stage, verify, publish, and report."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from dltensor.engine.mover import Progress
from dltensor.files.atomic import Staging
from dltensor.model.errors import IoError
from dltensor.model.info import Change, TensorInfo
from dltensor.model.units import abbreviate, pluralize, size_text
from dltensor.ops.convert.destination import Destination
from dltensor.ops.convert.execute import Executor, Written
from dltensor.ops.convert.in_place import losses_in_place
from dltensor.ops.convert.model_folder import SideFiles
from dltensor.ops.convert.parts import Part
from dltensor.ops.convert.plan import Plan, Request
from dltensor.ops.convert.publish import Publisher
from dltensor.transforms.edits import TensorPlan


@dataclass(frozen=True, repr=False)
class ConvertReport:
    """What was written, or with `dry_run` what would be.

    `nbytes` is the output's size; for a dry run, an estimate made before compression.
    `removed` are the files of a replaced set that no new file took the place of.
    `side_files` are those written beside the weights of a model folder, which `nbytes` leaves out.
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
    side_files: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        verb = "would write" if self.dry_run else "verified" if self.verified else "wrote"
        facts = f"{self.format}, {pluralize(len(self._steps), 'tensor')}, {size_text(self.nbytes)}"
        kinds = abbreviate(list(dict.fromkeys(change.kind for change in self.changes)), 8)
        return f"<ConvertReport {verb} {self.outputs[-1]!r}: {facts}; changes: {kinds or 'none'}>"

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
            "side_files": self.side_files,
            "removed": self.removed,
            "format": self.format,
            "dry_run": self.dry_run,
            "verified": self.verified,
            "nbytes": self.nbytes,
            "elapsed_ns": self.elapsed_ns,
            "tensors": itertools.starmap(record, self._steps),
            "changes": map(Change.to_json, self.changes),
        }


def run_plan(
    plan: Plan, executor: Executor, progress: Progress | None = None, dry_run: bool = False
) -> ConvertReport:
    """Carry out a plan whose tensors come from no folder."""
    part = Part(Request(plan.output), plan, plan.source)
    return run_parts(plan.output, [part], executor, progress, dry_run)


def run_parts(
    to: Destination,
    parts: list[Part],
    executor: Executor,
    progress: Progress | None = None,
    dry_run: bool = False,
    verify: bool = False,
    close_inputs: Callable[[], object] = lambda: None,
) -> ConvertReport:
    """Write plans to one staging folder and publish it, or with `dry_run` check that we could."""
    started_ns = time.perf_counter_ns()
    nbytes, changes = sum(part.plan.layout.nbytes for part in parts), list[Change]()
    # How well the data compresses is unknown, so only a full disk can then tell.
    room = 0 if to.options.compression else nbytes
    with ExitStack() as resources:
        publisher = Publisher(to, [files for part in parts if (files := part.files)], resources)
        transaction, side = publisher.transaction, SideFiles(to, parts, publisher.folder)
        for part in parts:
            in_place = losses_in_place(part.plan, publisher.paths, publisher.left_over)
            changes += part.named([*part.plan.context.changes, *in_place])
        changes += side.changes
        if dry_run:
            transaction.check_room(0)
            try:
                transaction.check_room(room)
            except IoError as error:  # the plan is still worth seeing
                changes.append(Change("compatibility", error.detail))
        else:
            transaction.sweep()
            transaction.check_room(room)
            staging = publisher.within(resources.enter_context(transaction.begin()))
            side.write(staging, verify)
            nbytes = 0
            for part, shown in zip(parts, _shares_of(progress, parts), strict=True):
                written = _write(part, executor, staging, shown, verify)
                nbytes += written.nbytes
                changes += part.named(part.plan.context.cast_losses(written.cast_counts))
            for part in parts:
                part.plan.source.check_unchanged()
            close_inputs()  # the output may replace an input, which Windows must not have open
            publisher.publish(side.added, side.replacing)
    return ConvertReport(
        outputs=publisher.paths,
        removed=publisher.left_over,
        format=parts[0].plan.output.format_name,
        changes=changes,
        nbytes=nbytes,
        elapsed_ns=time.perf_counter_ns() - started_ns,
        dry_run=dry_run,
        verified=verify and not dry_run,
        _steps=[_before_and_after(t, part.subfolder) for part in parts for t in part.plan.tensors],
        side_files=list(map(publisher.folder.path_of, sorted(side.added + side.replacing))),
    )


def _shares_of(progress: Progress | None, parts: list[Part]) -> list[Progress | None]:
    """Return a callback for each part, which reports its progress as that of the whole."""
    if progress is None or len(parts) == 1:
        return [progress] * len(parts)
    *starts, total = itertools.accumulate((part.plan.nbytes for part in parts), initial=0)

    def report(start: int, done: int, _: int) -> None:
        progress(min(start + done, total), total)

    return [functools.partial(report, start) for start in starts]


def _write(
    part: Part, executor: Executor, staging: Staging, progress: Progress | None, verify: bool
) -> Written:
    """Write a plan's tensors and then its index, or its store's metadata."""
    plan, root = part.plan, part.plan.output.name
    staging = replace(staging, prefix=staging.prefix + part.subfolder, sizes=[])
    executor.take_up(part.request)
    written = executor.write(plan, staging, progress)
    if files := plan.layout.set:
        staging.put(root := files.index_name, files.index_with(""))
    elif store := plan.layout.store:
        for name, data in store.documents():
            staging.inside(root).put(name, data)
    if verify:
        executor.verify(plan, staging.path_of(root), progress)
    return written


def _before_and_after(plan: TensorPlan, prefix: str) -> tuple[TensorInfo, TensorInfo]:
    source, result = plan.source, plan.result
    if prefix:
        source, result = source.renamed(prefix + source.name), result.renamed(prefix + result.name)
    after, before = result.info, None if source is result else source.info
    if before and (dtype := source.final_dtype):  # it is wider only while it is computed
        before = replace(before, dtype=dtype, nbytes=dtype.nbytes(before.size))
    return before or after, after
