"""Statistics, `diff`, one row and a transpose, against their peers. Needs torch and safetensors."""

import shutil
from functools import partial

from harness import DLT, MIB, Run, benchmark, layers, paired, python, run, write_model, writing

TORCH_STATS = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as file:
    for name in file.keys():
        t = file.get_tensor(name)
        nan, inf = t.isnan().sum().item(), t.isinf().sum().item()
        finite = t[t.isfinite()] if nan or inf else t
        spread = torch.std_mean(finite, correction=0)
        print(name, *finite.aminmax(), *spread, nan, inf, (t == 0).sum())
"""
NUMPY_TRANSPOSE = """
import sys, numpy as np
np.save(sys.argv[2], np.ascontiguousarray(np.load(sys.argv[1]).T))
"""


def inspect_and_import_numpy(path):
    """The two times, less that of starting Python a second time."""
    listing, importing, bare = (
        run([*DLT, "inspect", path]),
        run(python("import numpy")),
        run(python("")),
    )
    return Run(listing.seconds + importing.seconds - bare.seconds, 0, "")


with benchmark(__doc__) as (args, folder, report):
    model, copy = folder / "model.safetensors", folder / "copy.safetensors"
    write_model(model, layers(32, args.mib))

    ours = partial(run, [*DLT, "inspect", "--stats", model])
    stats = paired(ours, partial(run, python(TORCH_STATS, model)), args.rounds)
    report.times("`inspect --stats`", "safetensors + torch", stats, faster=5)
    shutil.copyfile(model, copy)
    ours = partial(run, [*DLT, "diff", model, copy])
    diffs = paired(ours, partial(run, ["cmp", model, copy]), args.rounds)
    report.times("`diff` of equal files", "`cmp`", diffs, at_most=1.5)
    report.peak("peak memory of those", stats[0] + diffs[0], 128)
    copy.unlink()

    ours = partial(run, [*DLT, "show", model, "layers.31.weight", "--slice", "100"])
    rows = paired(ours, partial(inspect_and_import_numpy, model), args.rounds * 4)
    report.times("`show` one row", "`inspect` + importing numpy", rows, at_most=1.25)
    report.peak("peak memory of that", rows[0], 80)

    side = int((2 * args.mib * MIB // 4) ** 0.5)
    write_model(model, {"matrix": (side, side)})
    run([*DLT, "convert", model, matrix := folder / "matrix.npy"])
    model.unlink()
    out = folder / "out.npy"
    ours = partial(writing, [*DLT, "convert", "--transpose", "1,0", matrix], out)
    turns = paired(
        ours, partial(writing, python(NUMPY_TRANSPOSE, matrix), out), min(args.rounds, 3)
    )
    report.times(f"transpose {side}x{side}", "numpy in memory", turns, faster=1)
    report.peak("peak memory of that", turns[0], 256)
