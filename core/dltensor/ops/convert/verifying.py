"""`convert --verify`: opens a draft as any reader would, and compares it with the plan."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import ExitStack

from dltensor.analysis.compare import Comparer, Pair
from dltensor.arrays.entry import Entry
from dltensor.engine.mover import Progress
from dltensor.formats.open import open_contents
from dltensor.formats.options import ReadOptions
from dltensor.kernels.compare import Tolerance
from dltensor.model import urls
from dltensor.model.box import unravelled
from dltensor.model.errors import DamagedError, DltError, located
from dltensor.model.info import shape_text
from dltensor.model.storage import DENSE
from dltensor.model.units import counted, few
from dltensor.ops.convert.arrangement import raw_spec
from dltensor.ops.convert.plan import Plan


def verify_output(
    plan: Plan, path: str, names: Collection[str] | None, threads: int, progress: Progress | None
) -> None:
    """The values of `names` are compared, or of every tensor. The list of names always is."""
    expected = {e.name: e for layout in plan.output.layouts for e in layout.read_back()}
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
        raise DamagedError(f"its names are not those planned: {few(strays)}")
    pairs = [Pair(entry, found[name]) for name, entry in expected.items()]
    for pair in pairs:
        planned, written = (f"{entry.dtype} {shape_text(entry.shape)}" for entry in pair)
        if planned != written:
            raise DamagedError(f"it reads back as {written}, not {planned}", name=pair.a.name)
    return pairs


def _compare(pairs: list[Pair], comparer: Comparer, exact: bool) -> None:
    """Text keeps values but not the bits of a NaN, and sparse indices may have been sorted."""
    doubtful = comparer.not_identical(pairs)
    for (entry, _), gap in zip(doubtful, comparer.gaps(doubtful, Tolerance()), strict=True):
        if gap.first is not None:
            where = list(unravelled(gap.first, entry.shape))
            detail = f"it differs in {counted(gap.unequal, 'value')}, first at {where}"
            raise DamagedError(detail, name=entry.name)
        if exact and entry.stype == DENSE and entry.dtype.kind in ("float", "complex", "block"):
            raise DamagedError("its values are equal but their bits are not", name=entry.name)
