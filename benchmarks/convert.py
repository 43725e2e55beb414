"""`dlt convert` and `dlt inspect` against their peers. Needs torch and safetensors."""

from functools import partial
from pathlib import Path

from harness import DLT, Run, benchmark, layers, paired, python, run, write_model

TORCH_ROUTE = """
import sys, torch
from safetensors.torch import load_file, save_file
dtype = getattr(torch, sys.argv[2])
save_file({name: t.to(dtype) for name, t in load_file(sys.argv[1]).items()}, sys.argv[3])
"""
FORTRAN_COPY = """
import sys, numpy as np
values = np.lib.format.open_memmap(sys.argv[2], "w+", "f4", (int(sys.argv[1]), 4096), True)
values.T[:] = 1.5
"""
TIMES_CP = {"safetensors": 1.5, "params": 1.5, "h5": 1.75, "npz": 2.5}
MANY = 100_000


def writing(command: list[object], output: Path) -> Run:
    result = run([*command, output])
    output.unlink()
    return result


with benchmark(__doc__) as (args, folder, report):
    model, out = folder / "model.safetensors", folder / "out.safetensors"
    write_model(model, layers(32, args.mib))
    convert, every_run = [*DLT, "convert"], []

    for dtype in ("float16", "bfloat16"):
        ours = partial(writing, [*convert, "--dtype", dtype, model], out)
        runs = paired(ours, partial(writing, python(TORCH_ROUTE, model, dtype), out), args.rounds)
        report.times(f"cast to {dtype}", "safetensors + torch", runs, faster=5)
        every_run += runs[0]
    for suffix, most in TIMES_CP.items():
        ours = partial(writing, [*convert, model], folder / f"out.{suffix}")
        runs = paired(ours, partial(writing, ["cp", model], out), args.rounds)
        report.times(f"to .{suffix}", "`cp`", runs, at_most=most)
        every_run += runs[0]
    report.peak("peak memory of those", every_run, 128)

    run([*convert, model, folder / "one.npy", "-i", "layers.0.weight"])
    run([*convert, model, folder / "model.params"])
    bare = partial(run, python("import typer, rich.console, rich.table"))
    for path in (model, folder / "one.npy", folder / "model.params"):
        runs = paired(partial(run, [*DLT, "inspect", path]), bare, args.rounds * 4)
        report.times(f"inspect {path.suffix}", "importing typer and rich", runs, at_most=1.5)
    (folder / "model.params").unlink()

    write_model(model, layers(1, args.mib))
    cast = writing([*convert, "--dtype", "float8_e4m3fn", model], folder / "out.h5")
    report.peak("one huge tensor to float8 in HDF5", [cast], 128)
    packed = run([*convert, "--compress", "gzip:1", model, folder / "packed.h5"])
    unpacked = writing([*convert, "--compress", "gzip:0", folder / "packed.h5"], folder / "out.npz")
    report.peak("one huge tensor to gzip HDF5, and on to npz", [packed, unpacked], 128)
    run(python(FORTRAN_COPY, args.mib * 64, folder / "fortran.npy"))
    turned = [writing([*convert, folder / "fortran.npy"], folder / f"out.{s}") for s in TIMES_CP]
    report.peak("one huge Fortran-order tensor to each format", turned, 128)

    write_model(model, {f"model.layers.{n}.self_attn.weight": (4, 4) for n in range(MANY)})
    for suffix in TIMES_CP:
        there = run([*convert, "--dtype", "float16", model, folder / f"many.{suffix}"])
        back = writing([*convert, folder / f"many.{suffix}"], out)
        report.peak(f"{MANY:,} tensors to .{suffix} and back", [there, back], 128 + MANY / 1024)
