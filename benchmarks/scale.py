"""Time and memory at ten times the usual size.

The long jobs run once. Needs 21 times `--mib` of disk.
"""

from functools import partial
from pathlib import Path

from harness import DLT, benchmark, layers, paired, python, run, write_model, writing

MANY = 1_000_000
MAKE_MANY = """
import sys, pathlib
sys.path.insert(0, sys.argv[3])
from harness import write_model
shapes = {f"model.layers.{n}.self_attn.weight": (4, 4) for n in range(int(sys.argv[2]))}
write_model(pathlib.Path(sys.argv[1]), shapes)
"""

with benchmark(__doc__) as (args, folder, report):
    model, out, convert = folder / "model.safetensors", folder / "out.params", [*DLT, "convert"]

    # The second outgrows the cache, so the fair measure of linear time is cp on it.
    for count, mib in ((1, 2 * args.mib), (320, 10 * args.mib)):
        write_model(model, layers(count, mib))
        job = f"{mib / 1024:.3g} GiB in {'one tensor' if count == 1 else 'a file'}"
        ours, peer = partial(writing, [*convert, model], out), partial(writing, ["cp", model], out)
        runs = paired(ours, peer, args.rounds) if count == 1 else ([ours()], [peer()])
        report.times(job, "`cp`", runs, at_most=1.5)
        others = [writing([*convert, "--dtype", "bf16", model], out), run([*DLT, "check", model])]
        report.peak("peak memory of that, a cast and `check`", runs[0] + others, 128)

    runs = []
    for count in (MANY, MANY // 10):
        run(python(MAKE_MANY, model, count, Path(__file__).parent))
        runs.append([writing([*convert, model], out)])
    report.times(f"{MANY:,} tensors", "a tenth as many", runs, at_most=12)
    report.peak("peak memory of that", runs[0], 128 + MANY / 1024)
