"""Loading, DLPack exchange and sparse allocation against their peers. Needs safetensors."""

from functools import partial

from harness import DLT, MIB, benchmark, layers, paired, python, run, timed, write_model

LOAD = """
import sys, time
from {} import {} as load
started = time.perf_counter()
tensors = load(sys.argv[1])
print(time.perf_counter() - started)
"""
EXPORT = """
import sys, timeit, numpy as np, dltensor
tensor = dltensor.MXTensor(np.empty(int(sys.argv[1]), np.uint8))
print(min(timeit.repeat(lambda: np.from_dlpack(tensor), number=1000, repeat=9)) / 1000)
"""
EXCHANGES = """
import sys, numpy as np, dltensor
tensor = dltensor.MXTensor(np.ones(8))
for _ in range(int(sys.argv[1])):
    dltensor.from_dlpack(tensor)
"""

with benchmark(__doc__) as (args, folder, report):
    write_model(model := folder / "model.safetensors", layers(32, args.mib))
    ours = partial(timed, python(LOAD.format("dltensor", "load"), model))
    peer = partial(timed, python(LOAD.format("safetensors.numpy", "load_file"), model))
    runs = paired(ours, peer, args.rounds)
    report.times("`dltensor.load`", "`safetensors.numpy.load_file`", runs, faster=1)
    report.peak("its peak memory", runs[0], args.mib + 128)

    huge, tiny = (partial(timed, python(EXPORT, nbytes)) for nbytes in (args.mib * MIB, 8))
    runs = paired(huge, tiny, args.rounds)
    report.times(f"DLPack export of {args.mib} MiB", "of 8 bytes", runs, at_most=1.5)
    few, many = (run(python(EXCHANGES, count)) for count in (1000, 1_000_000))
    report.peak("a million exchanges, against a thousand", [many], few.peak_mib + 2)

    vast = run([*DLT, "alloc", "m=1000000x1000000:f32", "--stype", "csr", "--density", "1e-6"])
    report.peak("alloc of a 10^6 × 10^6 csr with 10^6 values (19 MiB)", [vast], 128 + 19)
