"""Casts on one thread: ours, which also counts what does not fit, against numpy's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dltensor.bench.records import BenchCase, Result, Settings, Skipped, verify
from dltensor.bench.timing import measure
from dltensor.kernels.bits import as_bytes
from dltensor.kernels.cast import Caster
from dltensor.model.dtype import DTYPES, DType

PEER = "astype"

_PAIRS = (
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("float16", "float32"),
    ("float16", "bfloat16"),
    ("bfloat16", "float32"),
    ("bfloat16", "float16"),
    ("bfloat16", "float8_e4m3fn"),
    ("float8_e4m3fn", "bfloat16"),
    ("float64", "float32"),
)


def sizes(settings: Settings) -> list[int]:
    usual = settings.sizes_or(256 << 10, 32 << 20)
    return usual[-1:] if settings.brief else usual


def cases(settings: Settings) -> Iterator[BenchCase]:
    for source, target in _PAIRS[:2] if settings.brief else _PAIRS:
        run = partial(_pair, settings, DTYPES[source], DTYPES[target])
        yield BenchCase("cast", f"{source} to {target}", run)


def _pair(settings: Settings, source: DType, target: DType) -> Iterator[Result | Skipped]:
    caster, case = Caster(source, target), f"{source}_to_{target}"
    if caster.has_loop and caster.kernels == "numpy":
        reason = "the C extension is not built, or DLT_KERNELS turns it off"
        yield Skipped("cast", f"{source} to {target} by SIMD", reason)
    normal = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
    weights = normal.astype(source.to_numpy())
    for nbytes in sizes(settings):
        values = np.resize(weights, max(nbytes // source.itemsize, 1))
        ours, theirs = (np.zeros(len(values), target.to_numpy()) for _ in range(2))
        runs: dict[str, Callable[[], object]] = {
            caster.kernels: partial(caster, values.view(source.carrier), ours.view(target.carrier)),
            PEER: partial(np.copyto, theirs, values, casting="unsafe"),
        }
        timings = {kernels: measure(run) for kernels, run in runs.items()}
        verify(np.array_equal(as_bytes(ours), as_bytes(theirs)), f"casting {source} to {target}")
        for kernels, timing in timings.items():
            details = {"source": source.name, "target": target.name, "kernels": kernels}
            yield Result("cast", case, values.nbytes, 1, timing, details)
