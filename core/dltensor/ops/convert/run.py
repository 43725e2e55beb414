"""Carries out a plan: stage, verify, publish, and report."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from dltensor.engine.mover import Progress
from dltensor.files.atomic import Staging
from dltensor.model.errors import IoError
from dltensor.model.info import Change, TensorInfo
from dltensor.ops.convert.destination import Publisher
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.in_place import losses_in_place
from dltensor.ops.convert.plan import Plan
from dltensor.transforms.edits import TensorPlan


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
