"""Loading, DLPack and sparse allocation against their peers. Needs safetensors and torch."""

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
MAPPED = """
import sys, time, torch
from {} import {} as load
def private_mib():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10
path, before, started = sys.argv[1], private_mib(), time.perf_counter()
tensors = {}
total = sum(float(tensor.sum()) for tensor in tensors.values()) if sys.argv[2:] else 0
print(private_mib() - before, time.perf_counter() - started)
"""
CALL = """
import sys, timeit, numpy as np, dltensor, safetensors
array = np.ones((4, 6), "f4")
tensor, name = dltensor.MXTensor(array), "layers.0.weight"
lazy = dltensor.open(sys.argv[1])[name]
sliced = safetensors.safe_open(sys.argv[1], "np").get_slice(name)
print(min(timeit.repeat(sys.argv[2], number=2000, repeat=25, globals=globals())) / 2000)
"""
CALLS = {
    "np.from_dlpack(tensor)": "np.from_dlpack(array)",
    "dltensor.from_dlpack(array)": "np.from_dlpack(array)",
    "lazy[5]": "sliced[5]",
}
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

    codes = (
        MAPPED.format(
            "dltensor",
            "load",
            "{n: torch.from_dlpack(t) for n, t in load(path, mmap=True).items()}",
        ),
        MAPPED.format("safetensors.torch", "load_file", "load(path)"),
    )
    for job, more in (("a mapped load into torch", []), ("the same, and a sum of all", ["sum"])):
        runs = paired(*(partial(timed, python(code, model, *more)) for code in codes), args.rounds)
        report.times(job, "`safetensors.torch.load_file`", runs, at_most=1, is_goal=bool(more))
    private = max(int(each.output.split()[-2]) for each in runs[0])
    report.row("its private memory", f"{private} MiB", "", "", "≤ 16 MiB", private <= 16)
    for calls in CALLS.items():
        runs = paired(*(partial(timed, python(CALL, model, call)) for call in calls), args.rounds)
        report.times(f"`{calls[0]}`", f"`{calls[1]}`", runs, at_most=3)

    huge, tiny = (partial(timed, python(EXPORT, nbytes)) for nbytes in (args.mib * MIB, 8))
    runs = paired(huge, tiny, args.rounds)
    report.times(f"DLPack export of {args.mib} MiB", "of 8 bytes", runs, at_most=1.5)
    few, many = (run(python(EXCHANGES, count)) for count in (1000, 1_000_000))
    report.peak("a million exchanges, against a thousand", [many], few.peak_mib + 2)

    vast = run([*DLT, "alloc", "m=1000000x1000000:f32", "--stype", "csr", "--density", "1e-6"])
    report.peak("alloc of a 10^6 × 10^6 csr with 10^6 values (19 MiB)", [vast], 128 + 19)
