"""Checks the figures of `dlt bench` against independent measurements. Needs torch."""

import json
import os
from functools import partial

from harness import DLT, Run, benchmark, paired, python, run, timed

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MEDIAN = """
import statistics, timeit
print(statistics.median(timeit.repeat(job, number=1, repeat=11)[2:]))
"""
COPYTO = """
import numpy as np
source, target = np.ones(256 << 20, np.uint8), np.ones(256 << 20, np.uint8)
job = lambda: np.copyto(target, source)
"""
TORCH_COPY = f"""
import torch
torch.set_num_threads({CORES})
source, target = torch.ones(64 << 20), torch.ones(64 << 20)
job = lambda: target.copy_(source)
"""
POOLED = """
import numpy as np, dltensor
pool = dltensor.MemoryPool("cpu", "page")
job = lambda: np.asarray(pool.allocate(64 << 20))[::4096].fill(1)
"""
EMPTY = """
import numpy as np
job = lambda: np.empty(64 << 20, np.uint8)[::4096].fill(1)
"""


def reported(args: list[object], **wanted: tuple[str, ...]) -> Run:
    """The sum of the medians that `dlt bench` gives for the wanted rows."""
    done = run([*DLT, "bench", *args, "--device", "cpu", "--json"])
    rows = json.loads(next(line for line in done.output.splitlines() if line[0] == "{"))["results"]
    rows = [row for row in rows if all(row[key] in values for key, values in wanted.items())]
    return done._replace(seconds=sum(row["median_ns"] for row in rows) / 1e9)


def reported_copy(threads: int) -> Run:
    return reported(["copy", "--sizes", "256MiB", "--threads", threads], case=("contiguous",))


def reported_touch(strategy: str) -> Run:
    cases = ("allocate", "first_touch")
    return reported(["alloc", "--sizes", "64MiB"], case=cases, strategy=(strategy,))


with benchmark(__doc__) as (args, _, report):
    runs = paired(partial(reported_copy, 1), partial(timed, python(COPYTO + MEDIAN)), args.rounds)
    report.times("copy of 256 MiB, one thread", "`np.copyto`", runs, at_least=0.85, at_most=1.15)
    peer = partial(timed, python(TORCH_COPY + MEDIAN))
    runs = paired(partial(reported_copy, CORES), peer, args.rounds)
    report.times(f"copy of 256 MiB, {CORES} threads", "`torch.Tensor.copy_`", runs, faster=1)
    ours, peer = (partial(timed, python(code + MEDIAN)) for code in (POOLED, EMPTY))
    runs = paired(ours, peer, args.rounds)
    report.times("64 MiB from a pool, touching each page", "`numpy.empty`", runs, faster=2)
    runs = paired(*(partial(reported_touch, way) for way in ("page", "numpy.empty")), args.rounds)
    report.times("64 MiB from a pool, clearing every byte", "`numpy.empty`", runs, faster=2)
    bare = run([*DLT, "bench"]).seconds
    report.row("bare `dlt bench`", f"{bare:.0f} s", "", "", "< 30 s", bare < 30)
