"""Remote files over loopback, and the planning of a terabyte. Needs curl, and the remote extra."""

import json
import os
import sys
from functools import partial
from pathlib import Path

from harness import DLT, benchmark, layers, paired, python, run, write_model, writing

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from servers import serving

SHARDS, TENSORS, SHAPE = 160, 90_000, (1024, 7168)  # bfloat16: 1.3 TB in all
MAKE_MANY = """
import sys, h5py, numpy as np
values = np.ones((100, 100), "f4")
np.savez(sys.argv[1] + "/many.npz", **{f"t{n}": values for n in range(200)})
with h5py.File(sys.argv[1] + "/many.h5", "w") as file:
    for n in range(200):
        file[f"g{n // 10}/t{n}"] = values
with h5py.File(sys.argv[1] + "/chunks.h5", "w") as file:
    file.create_dataset("x", data=np.ones((400, 6400), "f4"), chunks=(1, 256))
"""
COUNTING = """
import atexit, io, sys, h5py, numpy as np
class Counted(io.FileIO):
    reads = []
    def readinto(self, out):
        return self.reads.append(1) or super().readinto(out)
    def read(self, *size):
        return self.reads.append(1) or super().read(*size)
file = Counted(sys.argv[1])
atexit.register(lambda: print(len(file.reads)))
"""
PARTS = [
    ("many.npz", "-i t77", "np.load(file)['t77']"),
    ("many.h5", "-i g7/t77", "with h5py.File(file) as root: root['g7/t77'][...]"),
    ("chunks.h5", "--slice 7", "with h5py.File(file) as root: root['x'][7]"),
]


def write_hollow_checkpoint(folder):
    """Real headers; the data is holes, which take no room on disk."""
    homes, nbytes = {}, 2 * SHAPE[0] * SHAPE[1]
    for shard in range(SHARDS):
        home, header = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", {}
        for at, n in enumerate(range(shard * TENSORS // SHARDS, (shard + 1) * TENSORS // SHARDS)):
            homes[name := f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.weight"] = home
            span = [at * nbytes, (at + 1) * nbytes]
            header[name] = {"dtype": "BF16", "shape": SHAPE, "data_offsets": span}
        text = json.dumps(header).encode()
        (folder / home).write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(folder / home, 8 + len(text) + len(header) * nbytes)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


with benchmark(__doc__) as (args, folder, report), serving(folder) as server:
    model, out = folder / "model.safetensors", folder / "out.safetensors"
    write_model(model, shapes := layers(32, args.mib))
    url = f"{server.url}/{model.name}"
    with model.open("rb") as file:
        header = int.from_bytes(file.read(8), "little")

    run([*DLT, "inspect", url])
    count, extra = len(server.requests), server.sent - header
    result, met = (
        f"requests: {count}; header + {extra / 1024:.0f} KiB",
        count <= 4 and extra <= 256 << 10,
    )
    report.row("list a remote file", "", "", result, "≤ 4; header + 256 KiB", met)

    server.sent = 0
    writing([*DLT, "convert", "-i", "layers.7.weight", url], out)
    share = server.sent / (4 * shapes["layers.7.weight"][0] * shapes["layers.7.weight"][1])
    report.row("fetch one tensor", "", "", f"{share:.4f}× its size", "≤ 1.1×", share <= 1.1)

    ours = partial(writing, [*DLT, "convert", url], folder / "out.params")
    runs = paired(ours, partial(writing, ["curl", "-sS", url, "-o"], out), args.rounds)
    report.times("convert a remote file", "`curl`", runs, faster=0.9)
    report.peak("peak memory of that", runs[0], 256)

    run(python(MAKE_MANY, folder))
    for name, words, code in PARTS:
        server.requests.clear()
        writing([*DLT, "convert", f"{server.url}/{name}", *words.split()], folder / "out.npy")
        count, reads = len(server.requests), int(run(python(COUNTING + code, folder / name)).output)
        job, met = f"`{words}` of {name}", count <= 2 * reads
        report.row(job, f"{count} requests", f"{reads} reads", "", "≤ 2×", met)

    (hollow := folder / "hollow").mkdir()
    write_hollow_checkpoint(hollow)
    planning = [
        *DLT,
        "convert",
        hollow,
        f"{folder}/out/",
        "--shard-size=5GB",
        "--dtype=float16",
        "-n",
    ]
    seconds = sorted(run(planning).seconds for _ in range(3))[1]
    report.row("plan 1.3 TB in 90,000 tensors", f"{seconds:.1f} s", "", "", "< 10 s", seconds < 10)
