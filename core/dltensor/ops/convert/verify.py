"""Reads a staged output back as any reader would, for `--verify`."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import ExitStack

from dltensor.analysis.compare import Comparer, Pair
from dltensor.analysis.compare_labels import unlike_others
from dltensor.arrays.entry import Entry, Opaque
from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.kernels.compare import Tolerance
from dltensor.model import urls
from dltensor.model.box import unravelled
from dltensor.model.errors import DamagedError, DltError, located
from dltensor.model.info import shape_text
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate, pluralize
from dltensor.ops.convert.layout import raw_spec
from dltensor.ops.convert.plan import Plan


def verify_output(
    plan: Plan, path: str, names: Collection[str] | None, threads: int, progress: Progress | None
) -> None:
    """Raise unless `path` has the planned names, and the values of `names` or of all tensors."""
    expected = {e.name: e for writer in plan.layout.writers for e in writer.read_back()}
    for sources, result in plan.tensors:  # a small slice has not compared its source's checksum yet
        for source in sources if names is None or result.name in names else ():
            with located(name=source.name):
                for part in source.parts.values():
                    part.verify()
    try:
        with ExitStack() as resources:
            written = open_contents(path, _how_to_read(plan, expected), resources)
            found = written.entries
            pairs = _paired(
                expected, found, plan.output.format.one_tensor and plan.output.form == "file"
            )
            comparer = Comparer(
                threads, progress, None if urls.is_url(path) else os.path.dirname(path)
            )
            chosen = [pair for pair in pairs if names is None or pair.a.name in names]
            _compare(chosen, comparer, exact=not plan.output.format.is_text)
            if names is None:
                _compare_others(plan.context.opaque, written)
    except DltError as error:
        if error.path is None or error.path.startswith(os.path.dirname(urls.shown(path))):
            error.path = urls.shown(plan.output.path)
            error.detail = f"verification failed, so nothing was written: {error.detail}"
        raise


def _compare_others(planned: dict[str, Opaque], written: Contents) -> None:
    found = written.opaque
    if written.nameless and len(planned) == len(found) == 1:
        found = dict(zip(planned, found.values(), strict=True))
    for each in unlike_others(
        planned, {k: v for k, v in found.items() if k in planned}, Tolerance()
    ):
        raise DamagedError(f"it reads back as {each.b or 'nothing'}, not {each.a}", name=each.name)


def _how_to_read(plan: Plan, expected: dict[str, Entry]) -> ReadOptions:
    if plan.output.format.is_headerless and plan.output.form == "file":
        return ReadOptions(raw=raw_spec(*expected.values()))
    return ReadOptions(plan.output.format_name)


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
    """Raise at a difference. Bits must be `exact` too, except in text, which loses a NaN's."""
    doubtful = comparer.not_identical(pairs)
    for (entry, _), gap in zip(doubtful, comparer.measure(doubtful, Tolerance()), strict=True):
        if gap.first is not None:
            where = list(unravelled(gap.first, entry.shape))
            detail = f"it differs in {pluralize(gap.unequal, 'value')}, first at {where}"
            raise DamagedError(detail, name=entry.name)
        if exact and entry.stype == DENSE and entry.dtype.kind in ("float", "complex", "block"):
            raise DamagedError("its values are equal but their bits are not", name=entry.name)
