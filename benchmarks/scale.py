"""Time and memory at ten times the usual size. One round each; needs 21 times `--mib` of disk."""

from pathlib import Path

from harness import DLT, benchmark, layers, python, run, write_model, writing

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

    # The largest file outgrows the cache, so the fair measure of linear time is cp at each size.
    for count, mib in ((32, args.mib), (320, 10 * args.mib), (1, 2 * args.mib)):
        write_model(model, layers(count, mib))
        job = f"{mib / 1024:.3g} GiB in {'one tensor' if count == 1 else 'a file'}"
        runs = [writing([*convert, model], out)], [writing(["cp", model], out)]
        report.times(job, "`cp`", runs, at_most=1.5)
        others = [writing([*convert, "--dtype", "bf16", model], out), run([*DLT, "check", model])]
        report.peak("peak memory of that, a cast and `check`", runs[0] + others, 128)

    runs = []
    for count in (MANY, MANY // 10):
        run(python(MAKE_MANY, model, count, Path(__file__).parent))
        runs.append([writing([*convert, model], out)])
    report.times(f"{MANY:,} tensors", "a tenth as many", runs, at_most=12)
    report.peak("peak memory of that", runs[0], 128 + MANY / 1024)
