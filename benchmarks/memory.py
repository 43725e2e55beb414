"""Peak memory of `dlt convert` on one huge tensor, and on very many small ones."""

from harness import DLT, benchmark, layers, python, run, write_model, writing

FORTRAN_COPY = """
import sys, numpy as np
values = np.lib.format.open_memmap(sys.argv[2], "w+", "f4", (int(sys.argv[1]), 4096), True)
values.T[:] = 1.5
"""
SUFFIXES = ("safetensors", "params", "h5", "npz")
MANY = 100_000

with benchmark(__doc__) as (args, folder, report):
    model, out = folder / "model.safetensors", folder / "out.safetensors"
    convert = [*DLT, "convert"]

    write_model(model, layers(1, args.mib))
    cast = writing([*convert, "--dtype", "float8_e4m3fn", model], folder / "out.h5")
    report.peak("one huge tensor to float8 in HDF5", [cast], 128)
    packed = run([*convert, "--compress", "gzip:1", model, folder / "packed.h5"])
    unpacked = writing([*convert, "--compress", "gzip:0", folder / "packed.h5"], folder / "out.npz")
    report.peak("one huge tensor to gzip HDF5, and on to npz", [packed, unpacked], 128)
    run(python(FORTRAN_COPY, args.mib * 64, folder / "fortran.npy"))
    turned = [writing([*convert, folder / "fortran.npy"], folder / f"out.{s}") for s in SUFFIXES]
    report.peak("one huge Fortran-order tensor to each format", turned, 128)

    write_model(model, {f"model.layers.{n}.self_attn.weight": (4, 4) for n in range(MANY)})
    for suffix in SUFFIXES:
        there = run([*convert, "--dtype", "float16", model, folder / f"many.{suffix}"])
        back = writing([*convert, folder / f"many.{suffix}"], out)
        report.peak(f"{MANY:,} tensors to .{suffix} and back", [there, back], 128 + MANY / 1024)
