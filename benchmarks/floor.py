"""Whole processes against `floor.c`, a bare C loop. Needs Linux and cc.

The floor is the quicker of that program's two ways, through the page cache and past it.
"""

import os
import statistics
from functools import partial

from harness import DLT, benchmark, compiled, layers, paired, run, write_model, writing

CORES = len(os.sched_getaffinity(0))


def cold(path, command):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run(command)


def quickest(job, timing):
    """Return the name and the runner of the quicker way. `timing` runs a command."""
    ways = {
        way: partial(timing, [floor, job, way, threads, model])
        for way, threads in (("cached", CORES), ("direct", 2 * CORES))
    }
    best = min(ways, key=lambda way: statistics.median(ways[way]().seconds for _ in range(5)))
    return f"the floor ({best})", ways[best]


with benchmark(__doc__) as (args, folder, report):
    floor, model = compiled("floor", folder), folder / "model.safetensors"
    write_model(model, layers(32, args.mib))
    convert, to_file = [*DLT, "convert", model], partial(writing, output=folder / "out.bin")

    name, peer = quickest("cast", to_file)
    for dtype in ("bfloat16", "float16"):
        ours = partial(writing, [*convert, "--dtype", dtype], folder / "out.safetensors")
        report.times(f"cast to {dtype}", name, paired(ours, peer, args.rounds), at_most=1.5)
    name, peer = quickest("copy", to_file)
    for suffix in ("safetensors", "params", "h5"):
        ours = partial(writing, convert, folder / f"out.{suffix}")
        report.times(f"to .{suffix}", name, paired(ours, peer, args.rounds), at_most=1.5)
    name, peer = quickest("read", partial(cold, model))
    for job in (["load"], ["inspect", "--stats"]):
        runs = paired(partial(cold, model, [*DLT, *job, model]), peer, args.rounds)
        report.times(f"cold `{' '.join(job)}`", name, runs, at_most=1.25)
