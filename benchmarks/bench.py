"""Checks the figures of `dlt bench` against independent measurements. Needs torch, cc and fio."""

import json
import os
from functools import partial
from pathlib import Path

from harness import DLT, Run, benchmark, compiled, layers, paired, python, run, timed, write_model

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
MEDIAN = """
import statistics, timeit
print(statistics.median(timeit.repeat(job, number=1, repeat=11)[2:]))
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


def json_line(done: Run) -> str:
    return next(line for line in done.output.splitlines() if line[0] == "{")


def reported(args: list[object], **wanted: tuple[str, ...]) -> Run:
    """The sum of the medians that `dlt bench` gives for the wanted rows."""
    done = run([*DLT, "bench", *args, "--device", "cpu", "--json", "--rounds", 1])
    rows = json.loads(json_line(done))["results"]
    rows = [row for row in rows if all(row[key] in values for key, values in wanted.items())]
    return done._replace(seconds=sum(row["median_ns"] for row in rows) / 1e9)


def reported_copy(case: str) -> Run:
    return reported(["copy", "--sizes", "256MiB", "--threads", CORES], case=(case,))


def reported_touch(strategy: str) -> Run:
    cases = ("allocate", "first_touch")
    return reported(["alloc", "--sizes", "64MiB"], case=cases, strategy=(strategy,))


def fio(path: Path) -> Run:
    """A cold read as `dlt bench load` makes it: a share for each core, 1 MiB at a time."""
    share = path.stat().st_size // CORES >> 20
    options = f"--name=r --rw=read --bs=1M --size={share}M --offset_increment={share}M --readonly"
    options += f" --numjobs={CORES} --invalidate=1 --fadvise_hint=0 --output-format=json"
    done = run(["fio", f"--filename={path}", "--group_reporting", *options.split()])
    return done._replace(seconds=json.loads(done.output)["jobs"][0]["read"]["runtime"] / 1e3)


def false_alarms(folder: Path) -> int:
    """In how many of 20 runs does `--compare` call unchanged code faster or slower?"""
    command = [*DLT, "bench", "copy", "--device", "cpu", "--sizes", "4KiB,1MiB", "--json"]
    (old := folder / "old.json").write_text(json_line(run(command)))
    reports = (json.loads(json_line(run([*command, "--compare", old]))) for _ in range(20))
    return sum(any(row["compared"]["verdict"] != "same" for row in r["results"]) for r in reports)


with benchmark(__doc__) as (args, folder, report):
    stream, near = compiled("stream", folder), {"at_least": 0.8, "at_most": 1.25}
    for job, case in (("copy", "contiguous"), ("read", "read"), ("write", "write")):
        peer = partial(timed, [stream, job, 256, CORES])
        runs = paired(partial(reported_copy, case), peer, args.rounds)
        report.times(f"memory, {job} of 256 MiB", "a C loop", runs, **near)
    write_model(model := folder / "model.safetensors", layers(4, args.mib // 4))
    ours = partial(reported, ["load", model], case=("read",), cache=("cold",))
    report.times("disk, a cold read", "fio", paired(ours, partial(fio, model), args.rounds), **near)
    peer = partial(timed, python(TORCH_COPY + MEDIAN))
    runs = paired(partial(reported_copy, "contiguous"), peer, args.rounds)
    report.times(f"copy of 256 MiB, {CORES} threads", "`torch.Tensor.copy_`", runs, faster=1)
    ours, peer = (partial(timed, python(code + MEDIAN)) for code in (POOLED, EMPTY))
    runs = paired(ours, peer, args.rounds)
    report.times("64 MiB from a pool, touching each page", "`numpy.empty`", runs, faster=2)
    runs = paired(*(partial(reported_touch, way) for way in ("page", "numpy.empty")), args.rounds)
    report.times("64 MiB from a pool, clearing every byte", "`numpy.empty`", runs, faster=2)
    bare = run([*DLT, "bench"]).seconds
    report.row("bare `dlt bench`", f"{bare:.0f} s", "", "", "< 30 s", bare < 30)
    alarms = false_alarms(folder)
    report.row(
        "`--compare` of unchanged code", f"{alarms} of 20 differ", "", "", "≤ 1", alarms <= 1
    )
