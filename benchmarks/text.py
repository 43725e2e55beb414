"""CSV against numpy, and Matrix Market at 10^6 x 10^6. Needs scipy.

The targets are for `--mib 2048`, which gives 200 MB of CSV and 5 million sparse values.
"""

from functools import partial

from harness import DLT, benchmark, paired, python, run, writing

MAKE_TABLE = """
import sys, numpy as np
path, nbytes, layout = sys.argv[1], int(sys.argv[2]), sys.argv[3]
values = np.random.default_rng(0).standard_normal((10_000, 20)) * 1000
np.savetxt(path, values, layout, ",")
block = open(path, "rb").read()
with open(path, "wb") as file:
    for _ in range(max(1, round(nbytes / len(block)))):
        file.write(block)
"""
MAKE_MATRIX = """
import sys, numpy as np, scipy.sparse as sp
chance, count, side = np.random.default_rng(0), int(sys.argv[2]), 10**6
where = chance.integers(0, side, (2, count))
sp.save_npz(sys.argv[1], sp.coo_matrix((chance.random(count), where), (side, side)).tocsr())
"""
LOADTXT = "import sys, numpy as np; np.save(sys.argv[2], np.loadtxt(sys.argv[1], delimiter=','))"
SAVETXT = "import sys, numpy as np; np.savetxt(sys.argv[2], np.load(sys.argv[1]), delimiter=',')"


with benchmark(__doc__) as (args, folder, report):
    share, convert, every_run = args.mib / 2048, [*DLT, "convert"], []
    table, array = folder / "table.csv", folder / "table.npy"
    for job, layout in (("integers", "%d"), ("short floats", "%.4f"), ("long floats", "%.18e")):
        run(python(MAKE_TABLE, table, int(200e6 * share), layout))
        ours, peer = [*convert, table], python(LOADTXT, table)
        runs = paired(partial(writing, ours, array), partial(writing, peer, array), args.rounds)
        report.times(f"CSV of {job} to .npy", "`np.loadtxt`", runs, at_most=1.2)
        every_run += runs[0]

    run([*convert, table, array])
    table.unlink()
    ours, peer = [*convert, array], python(SAVETXT, array)
    runs = paired(partial(writing, ours, table), partial(writing, peer, table), args.rounds)
    report.times(".npy to CSV", "`np.savetxt`", runs, faster=3)
    report.peak("peak memory of those", every_run + runs[0], 128)

    matrix, market = folder / "matrix.npz", folder / "matrix.mtx"
    run(python(MAKE_MATRIX, matrix, int(5e6 * share)))
    report.peak("SciPy csr to .mtx", [run([*convert, matrix, market])], 600)
    back = writing([*convert, "--to", "scipy", "--stype", "csr", market], folder / "back.npz")
    report.peak(".mtx to SciPy csr", [back], 600)
