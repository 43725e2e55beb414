"""`dlt convert` and `dlt inspect` against their peers. Needs torch and safetensors."""

from functools import partial

from harness import DLT, benchmark, layers, paired, python, run, write_model, writing

TORCH_ROUTE = """
import sys, torch
from safetensors.torch import load_file, save_file
dtype = getattr(torch, sys.argv[2])
save_file({name: t.to(dtype) for name, t in load_file(sys.argv[1]).items()}, sys.argv[3])
"""
TIMES_CP = {"safetensors": 1.5, "params": 1.5, "h5": 1.75, "npz": 2.5}


def cp_and_start_up(model, tiny, out):
    copying, starting = writing(["cp", model], out), writing([*DLT, "convert", tiny], out)
    return copying._replace(seconds=copying.seconds + starting.seconds)


with benchmark(__doc__) as (args, folder, report):
    model, out = folder / "model.safetensors", folder / "out.safetensors"
    write_model(model, layers(32, args.mib))
    convert, every_run = [*DLT, "convert"], []

    for dtype in ("float16", "bfloat16"):
        ours = partial(writing, [*convert, "--dtype", dtype, model], out)
        runs = paired(ours, partial(writing, python(TORCH_ROUTE, model, dtype), out), args.rounds)
        report.times(f"cast to {dtype}", "safetensors + torch", runs, faster=5)
        report.times("the same", "safetensors + torch", runs, faster=8, is_goal=True)
        every_run += runs[0]
    for suffix, most in TIMES_CP.items():
        ours = partial(writing, [*convert, model], folder / f"out.{suffix}")
        runs = paired(ours, partial(writing, ["cp", model], out), args.rounds)
        report.times(f"to .{suffix}", "`cp`", runs, at_most=most)
        every_run += runs[0]
    write_model(tiny := folder / "tiny.safetensors", {"x": (1,)})
    ours = partial(writing, [*convert, model], out)
    runs = paired(ours, partial(cp_and_start_up, model, tiny, out), args.rounds)
    report.times("to .safetensors", "`cp` + start-up", runs, at_most=1, is_goal=True)
    report.peak("peak memory of those", every_run, 128)

    run([*convert, model, folder / "one.npy", "-i", "layers.0.weight"])
    run([*convert, model, folder / "model.params"])
    bare = partial(run, python("import typer, rich.console, rich.table"))
    for path in (model, folder / "one.npy", folder / "model.params"):
        runs = paired(partial(run, [*DLT, "inspect", path]), bare, args.rounds * 4)
        report.times(f"inspect {path.suffix}", "importing typer and rich", runs, at_most=1.5)
    (folder / "model.params").unlink()
