"""Carries out a plan into a draft, and checks the draft against the plan."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from dltensor.engine.mover import Mover, Progress
from dltensor.files.drafts import Draft
from dltensor.files.filesystem import DISKS
from dltensor.files.output import DiskFile
from dltensor.kernels.cast import Tally
from dltensor.ops.convert.plan import Plan


class Written(NamedTuple):
    """The bytes written, and what each tensor's cast did to its values."""

    nbytes: int
    tallies: dict[str, Tally]


class Hands(ABC):
    """Who moves the values: this process, or the workers of a cluster."""

    @abstractmethod
    def write(self, plan: Plan, draft: Draft, progress: Progress | None) -> Written:
        """Everything but the index and a store's metadata."""

    @abstractmethod
    def verify(self, plan: Plan, path: str, progress: Progress | None) -> None:
        """Raise unless what opens at `path` is what the plan should have produced."""


class LocalHands(Hands):
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def write(self, plan: Plan, draft: Draft, progress: Progress | None) -> Written:
        mover = mover_for(draft, self._threads, progress, plan.nbytes)
        measured = Measured.of(draft)
        if plan.output.store:
            mover(plan.output.store.transfers(measured.inside(plan.to.name)))
        write_files(plan, plan.output.files, measured, mover)
        if progress:
            progress(plan.nbytes, plan.nbytes)
        return Written(measured.nbytes, plan.edited.take_tallies())

    def verify(self, plan: Plan, path: str, progress: Progress | None) -> None:
        from dltensor.ops.convert.verifying import verify_output

        verify_output(plan, path, None, self._threads, progress)


def mover_for(draft: Draft, threads: int, progress: Progress | None, total: int) -> Mover:
    """One that spills beside the output, where there is known to be a real disk."""
    return Mover(
        threads, progress, total, draft.folder.path if draft.folder.place is DISKS else None
    )


def write_files(plan: Plan, names: Iterable[str], draft: Draft, mover: Mover) -> None:
    for name in names:
        with draft.file(name) as file:
            plan.output.files[name].write(file, mover)


@dataclass(frozen=True, kw_only=True)
class Measured(Draft):
    """A draft that notes the size of each file written through it."""

    inner: Draft
    sizes: list[int] = field(default_factory=list)

    @staticmethod
    def of(draft: Draft) -> Measured:
        return Measured(draft.folder, draft.final, inner=draft)

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def file(self, name: str) -> AbstractContextManager[DiskFile]:
        return self._measuring(self.prefix + name)

    @contextmanager
    def _measuring(self, name: str) -> Iterator[DiskFile]:
        with self.inner.file(name) as file:
            yield file
            self.sizes.append(os.fstat(file.fd).st_size)
