"""Whole processes against `floor.c`, a bare C loop. Needs Linux and cc.

In each round, the floor is the quicker of its two ways: through the page cache, and past it.
"""

import os
from functools import partial

from harness import DLT, benchmark, compiled, layers, paired, run, write_model, writing

CORES = len(os.sched_getaffinity(0))


def cold(path, command):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run(command)


def quickest(job, timing):
    """Run both ways, and return the quicker run. `timing` runs a command."""
    ways = (("cached", CORES), ("direct", 2 * CORES))
    runs = [timing([floor, job, way, threads, model]) for way, threads in ways]
    return min(runs, key=lambda done: done.seconds)


with benchmark(__doc__) as (args, folder, report):
    floor, model = compiled("floor", folder), folder / "model.safetensors"
    write_model(model, layers(32, args.mib))
    convert, to_file = [*DLT, "convert", model], partial(writing, output=folder / "out.bin")

    peer = partial(quickest, "cast", to_file)
    for dtype in ("bfloat16", "float16"):
        ours = partial(writing, [*convert, "--dtype", dtype], folder / "out.safetensors")
        report.times(f"cast to {dtype}", "the floor", paired(ours, peer, args.rounds), at_most=1.5)
    peer = partial(quickest, "copy", to_file)
    for suffix in ("safetensors", "params", "h5"):
        ours = partial(writing, convert, folder / f"out.{suffix}")
        report.times(f"to .{suffix}", "the floor", paired(ours, peer, args.rounds), at_most=1.5)
    peer = partial(quickest, "read", partial(cold, model))
    for job in (["load"], ["inspect", "--stats"]):
        runs = paired(partial(cold, model, [*DLT, *job, model]), peer, args.rounds)
        report.times(f"cold `{' '.join(job)}`", "the floor", runs, at_most=1.25)
