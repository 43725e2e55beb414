"""Sparse conversions: dense to csr against SciPy, and memory between formats. Needs scipy.

`--mib` sizes both jobs; at 2048 the sparse matrix has 5 million values.
"""

import itertools
from functools import partial

from harness import DLT, MIB, benchmark, paired, python, run, writing

MAKE_DENSE = """
import sys, numpy as np
values = np.lib.format.open_memmap(sys.argv[2], "w+", "f4", (int(sys.argv[1]), 8192))
chance = np.random.default_rng(0)
values.reshape(-1)[chance.integers(0, values.size, values.size // 100)] = 1.5
"""
MAKE_SPARSE = """
import sys, numpy as np, scipy.sparse as sparse
chance, count = np.random.default_rng(0), int(sys.argv[1])
places = chance.integers(0, 10**6, (2, count))
matrix = sparse.coo_array((chance.standard_normal(count), places), (10**6, 10**6))
sparse.save_npz(sys.argv[2], matrix, compressed=False)
"""
SCIPY_ROUTE = """
import sys, numpy as np, scipy.sparse as sparse
sparse.save_npz(sys.argv[2], sparse.csr_array(np.load(sys.argv[1])), compressed=False)
"""
# Not row_sparse, in which nearly every row would be stored: 8 TB.
ALL = ("csr", "csc", "coo")
TARGETS = {
    "scipy": ("npz", ALL),
    "npz": ("npz", ALL),
    "hdf5": ("h5", ALL),
    "mxnet": ("params", ("csr",)),
    "mat": ("mat", ("csc",)),
    "torch": ("pt", ALL),
    "mtx": ("mtx", ("coo",)),
    "zarr": ("zarr", ALL),
}


def to(name: str, stype: str) -> list[object]:
    return ["--to", name, "--stype", stype, "--force"]


with benchmark(__doc__) as (args, folder, report):
    convert, dense, out = [*DLT, "convert"], folder / "dense.npy", folder / "out.npz"
    rows = args.mib // 2 * MIB // 4 // 8192
    run(python(MAKE_DENSE, rows, dense))
    ours = partial(writing, [*convert, *to("scipy", "csr"), dense], out)
    runs = paired(ours, partial(writing, python(SCIPY_ROUTE, dense), out), args.rounds)
    report.times("dense to csr, 1% stored", "SciPy", runs, faster=1)
    report.peak("peak memory of that", runs[0], 128 + 48 * rows * 8192 / 100 / MIB)
    dense.unlink()

    # Unsorted and with repeats, so the first conversion to each kind has the most to do.
    count, source = 5_000_000 * args.mib // 2048, folder / "m.npz"
    run(python(MAKE_SPARSE, count, source))
    # Reader and writer know nothing of each other, so each need only meet every storage type.
    for name, (suffix, stypes) in TARGETS.items():
        path, done = folder / f"{name}.{suffix}", []
        for stype, after in itertools.product(stypes, ALL):
            if after == ALL[0]:
                done.append(run([*convert, *to(name, stype), source, path]))
            done.append(writing([*convert, *to("npz", after), path], out))
        report.peak(f"{count:,} values of 10^12 to {name} and back, in each layout", done, 600)
