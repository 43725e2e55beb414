"""Carries out a plan into a draft, and checks the draft against the plan.

`convert --verify`: opens a draft as any reader would, and compares it with the plan.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from dltensor.analysis.compare import Comparer, Pair
from dltensor.arrays.entry import Entry
from dltensor.engine.mover import Mover, Progress
from dltensor.files.atomic import Staging
from dltensor.files.filesystem import LOCAL
from dltensor.files.output import DiskFile
from dltensor.formats.base import ReadOptions
from dltensor.formats.open import open_contents
from dltensor.kernels.cast import CastCounts
from dltensor.kernels.compare import Tolerance
from dltensor.model import urls
from dltensor.model.box import unravelled
from dltensor.model.errors import DamagedError, DltError, located
from dltensor.model.info import shape_text
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate, pluralize
from dltensor.ops.convert.plan import Plan, raw_spec


class Written(NamedTuple):
    """The bytes written, and what each tensor's cast did to its values."""

    nbytes: int
    cast_counts: dict[str, CastCounts]


class Executor(ABC):
    """Who moves the values: this process, or the workers of a cluster."""

    @abstractmethod
    def write(self, plan: Plan, staging: Staging, progress: Progress | None) -> Written:
        """Everything but the index and a store's metadata."""

    @abstractmethod
    def verify(self, plan: Plan, path: str, progress: Progress | None) -> None:
        """Raise unless what opens at `path` is what the plan should have produced."""


class LocalExecutor(Executor):
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def write(self, plan: Plan, staging: Staging, progress: Progress | None) -> Written:
        mover = mover_for(staging, self._threads, progress, plan.nbytes)
        measured = Measured.of(staging)
        if plan.output.store:
            mover(plan.output.store.transfers(measured.inside(plan.to.name)))
        write_files(plan, plan.output.files, measured, mover)
        if progress:
            progress(plan.nbytes, plan.nbytes)
        return Written(measured.nbytes, plan.edited.take_cast_counts())

    def verify(self, plan: Plan, path: str, progress: Progress | None) -> None:

        verify_output(plan, path, None, self._threads, progress)


def mover_for(staging: Staging, threads: int, progress: Progress | None, total: int) -> Mover:
    """One that spills beside the output, where there is known to be a real disk."""
    return Mover(
        threads, progress, total, staging.folder.path if staging.folder.fs is LOCAL else None
    )


def write_files(plan: Plan, names: Iterable[str], staging: Staging, mover: Mover) -> None:
    for name in names:
        with staging.file(name) as file:
            plan.output.files[name].write(file, mover)


@dataclass(frozen=True, kw_only=True)
class Measured(Staging):
    """A draft that notes the size of each file written through it."""

    inner: Staging
    sizes: list[int] = field(default_factory=list)

    @staticmethod
    def of(staging: Staging) -> Measured:
        return Measured(staging.folder, staging.final, inner=staging)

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


def verify_output(
    plan: Plan, path: str, names: Collection[str] | None, threads: int, progress: Progress | None
) -> None:
    """The values of `names` are compared, or of every tensor. The list of names always is."""
    expected = {e.name: e for writer in plan.output.writers for e in writer.read_back()}
    for before, after in plan.steps:  # a small slice has not compared its source's checksum yet
        for part in before.parts.values() if names is None or after.name in names else ():
            with located(name=before.name):
                part.verify()
    try:
        with ExitStack() as resources:
            found = open_contents(path, _how_to_read(plan, expected), resources).entries
            pairs = _paired(expected, found, plan.to.format.one_tensor and plan.to.form == "file")
            comparer = Comparer(
                threads, progress, None if urls.is_url(path) else os.path.dirname(path)
            )
            chosen = [pair for pair in pairs if names is None or pair.a.name in names]
            _compare(chosen, comparer, exact=not plan.to.format.is_text)
    except DltError as error:
        if error.path is None or error.path.startswith(os.path.dirname(urls.shown(path))):
            error.path = urls.shown(plan.to.path)
            error.detail = f"verification failed, so nothing was written: {error.detail}"
        raise


def _how_to_read(plan: Plan, expected: dict[str, Entry]) -> ReadOptions:
    if plan.to.format_name == "raw" and plan.to.form == "file":
        return ReadOptions(raw=raw_spec(*expected.values()))
    return ReadOptions(plan.to.format_name)


def _paired(expected: dict[str, Entry], found: dict[str, Entry], is_nameless: bool) -> list[Pair]:
    if is_nameless and len(found) == 1:
        found = dict(zip(expected, found.values(), strict=True))
    if strays := sorted(expected.keys() ^ found.keys()):
        raise DamagedError(f"its names are not those planned: {abbreviate(strays)}")
    pairs = [Pair(entry, found[name]) for name, entry in expected.items()]
    for pair in pairs:
        planned, written = (f"{entry.dtype} {shape_text(entry.shape)}" for entry in pair)
        if planned != written:
            raise DamagedError(f"it reads back as {written}, not {planned}", name=pair.a.name)
    return pairs


def _compare(pairs: list[Pair], comparer: Comparer, exact: bool) -> None:
    """Text keeps values but not the bits of a NaN, and sparse indices may have been sorted."""
    doubtful = comparer.not_identical(pairs)
    for (entry, _), gap in zip(doubtful, comparer.measure(doubtful, Tolerance()), strict=True):
        if gap.first is not None:
            where = list(unravelled(gap.first, entry.shape))
            detail = f"it differs in {pluralize(gap.unequal, 'value')}, first at {where}"
            raise DamagedError(detail, name=entry.name)
        if exact and entry.stype == DENSE and entry.dtype.kind in ("float", "complex", "block"):
            raise DamagedError("its values are equal but their bits are not", name=entry.name)
