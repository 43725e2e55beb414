"""Writes a plan to a staging folder."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from dltensor.engine.mover import Mover, Progress
from dltensor.files.atomic import Staging
from dltensor.kernels.cast import CastCounts
from dltensor.ops.convert.plan import Plan, Request
from dltensor.threads import thread_count


class Written(NamedTuple):
    """The bytes written, and what each tensor's cast did to its values."""

    nbytes: int
    cast_counts: dict[str, CastCounts]


class Executor:
    """Writes a plan's tensors to a staging folder, in this process or, in a subclass, on Dask."""

    def __init__(self, threads: int | None) -> None:
        self._threads = thread_count(threads)

    def take_up(self, request: Request) -> None:
        """Be told the request of the plan that is written next, for workers to plan from."""

    def write(self, plan: Plan, staging: Staging, progress: Progress | None) -> Written:
        """Write everything but the index and a store's metadata."""
        mover = mover_for(staging, self._threads, progress, plan.nbytes)
        if plan.layout.store:
            mover(plan.layout.store.transfers(staging.inside(plan.output.name)))
        write_files(plan, plan.layout.files, staging, mover)
        if progress:
            progress(plan.nbytes, plan.nbytes)
        return Written(sum(staging.sizes), plan.context.take_cast_counts())

    def verify(self, plan: Plan, path: str, progress: Progress | None) -> None:
        from dltensor.ops.convert.verify import verify_output

        verify_output(plan, path, None, self._threads, progress)


def mover_for(staging: Staging, threads: int, progress: Progress | None, total: int) -> Mover:
    return Mover(threads, progress, total, staging.folder.fs.spill_folder(staging.folder.path))


def write_files(plan: Plan, names: Iterable[str], staging: Staging, mover: Mover) -> None:
    for name in names:
        with staging.file(name) as file:
            plan.layout.files[name].write(file, mover)
