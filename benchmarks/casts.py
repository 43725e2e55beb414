"""float8 casts against torch's, in memory and on one thread. Needs torch."""

import json

from harness import Run, benchmark, python, run

# One process times both sides in turn, into targets that have been used before.
TIMING = """
import json, sys, time, torch
from dltensor.kernels.cast import Caster
from dltensor.model.dtype import DType
torch.set_num_threads(1)
rounds, found = int(sys.argv[1]), {}
weights = torch.randn(1 << 25) * 0.02
for pair in sys.argv[2:]:
    names = pair.split(" to ")
    source, target = (weights.to(getattr(torch, name), copy=True) for name in names)
    types = list(map(DType.parse, names))
    views = [t.view(torch.uint8).numpy().view(k.carrier) for t, k in zip((source, target), types)]
    found[pair] = [[], []]
    jobs = lambda: Caster(*types)(*views), lambda: target.copy_(source)
    for _ in range(rounds):
        for times, job in zip(found[pair], jobs):
            started = time.perf_counter()
            job()
            times.append(time.perf_counter() - started)
print(json.dumps(found))
"""
PAIRS = [
    "float32 to float8_e4m3fn",
    "bfloat16 to float8_e4m3fn",
    "float16 to float8_e5m2",
    "float8_e4m3fn to bfloat16",
    "float8_e5m2 to float32",
]

with benchmark(__doc__) as (args, _, report):
    found = json.loads(run(python(TIMING, args.rounds * 3, *PAIRS)).output)
    for pair, sides in found.items():
        runs = tuple([Run(seconds, 0, "") for seconds in side] for side in sides)
        report.times(pair, "torch", runs, faster=1)
