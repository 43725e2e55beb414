"""Awkward shapes and many small things, each at two sizes, against the obvious script.

Needs scipy, safetensors and torch. `--only WORD` picks the jobs whose titles have that word.
"""

from functools import partial
from typing import NamedTuple

from harness import DLT, benchmark, paired, python, run, writing

START = "import sys, numpy as np\npath, out = sys.argv[1], sys.argv[-1]\n"
MAKE = f"{START}n, chance = int(out), np.random.default_rng(0)\n"


class Input(NamedTuple):
    name: str
    size: int
    code: str


TALL = Input("tall.npy", 2000, "np.save(path, chance.random((n, 2000), 'f4'))")
IMAGES = Input("images.npy", 200, "np.save(path, chance.integers(0, 255, (n, 224, 224, 3), 'u1'))")
MAPS = Input(
    "maps.h5",
    100,
    "import h5py; h5py.File(path, 'w').create_dataset("
    "'x', data=chance.random((n, 180, 360), 'f4'), chunks=(1, 180, 360))",
)
CHUNKS = Input(
    "chunks.h5",
    800,
    "import h5py; h5py.File(path, 'w').create_dataset("
    "'x', data=chance.random((n, 400), 'f4'), chunks=(1, 16))",
)
CSR = Input(
    "csr.npz",
    10**6,
    "import scipy.sparse as sp; where = chance.integers(0, 20000, (2, n))\n"
    "made = sp.coo_matrix((chance.random(n, 'f4'), where), (20000, 20000)).tocsr()\n"
    "sp.save_npz(path, made, compressed=False)",
)
TINY = Input(
    "tiny.safetensors",
    5000,
    "from safetensors.numpy import save_file\n"
    "save_file({f'layers.{i}.w': chance.random((4, 4), 'f4') for i in range(n)}, path)",
)
TINY_PT = Input(
    "tiny.pt",
    10_000,
    "import torch; torch.save({f'layers.{i}.w': torch.ones(4, 4) for i in range(n)}, path)",
)
COMMENTED = Input(
    "commented.csv",
    20_000,
    "with open(path, 'w') as file:\n for _ in range(n // 1000):\n"
    "  np.savetxt(file, chance.random((1000, 10)), '%.6f', ',', footer='a remark')",
)
H5 = "import h5py; x = h5py.File(path)['x']; "
SPARSE = "import scipy.sparse as sp; sp.save_npz(out, sp.load_npz(path){}, compressed=False)"
LOADED = "from safetensors.numpy import load_file, save_file; tensors = load_file(path)\n"

# The title, the input, dlt's arguments, the output's suffix if there is one, and the script.
JOBS = [
    (
        "to HDF5 in chunks of columns",
        TALL,
        "convert --chunks=-1x16",
        ".h5",
        "import h5py; x = np.load(path)\n"
        "with h5py.File(out, 'w') as file: file.create_dataset('x', data=x, chunks=(len(x), 16))",
    ),
    *(
        (f"images `--slice {cut}`", IMAGES, f"convert --slice {cut}", ".npy", script)
        for cut in ("...,0", ":,::2,::2,0")
        for script in [f"np.save(out, np.ascontiguousarray(np.load(path)[{cut}]))"]
    ),
    (
        "HDF5 maps `--transpose 1,2,0`",
        MAPS,
        "convert --transpose 1,2,0",
        ".npy",
        H5 + "np.save(out, np.ascontiguousarray(x[...].transpose(1, 2, 0)))",
    ),
    *(
        (f"csr `--slice {cut}`", CSR, f"convert --slice {cut}", ".npz", SPARSE.format(f"[{cut}]"))
        for cut in (":,:2000", "500:600")
    ),
    ("csr `--transpose 1,0`", CSR, "convert --transpose 1,0", ".npz", SPARSE.format(".T.tocsr()")),
    (
        "tiny `check`",
        TINY,
        "check",
        "",
        LOADED + "[np.isfinite(t).all() for t in tensors.values()]",
    ),
    (
        "tiny `--stats`",
        TINY,
        "inspect --stats",
        "",
        LOADED + "[(t.min(), t.max(), t.mean(), t.std()) for t in tensors.values()]",
    ),
    (
        "tiny `diff`",
        TINY,
        "diff {}",
        "",
        LOADED + "[np.array_equal(t, tensors[name]) for name, t in load_file(path).items()]",
    ),
    (
        "tiny cast",
        TINY,
        "convert --dtype float16",
        ".safetensors",
        LOADED + "save_file({name: t.astype('f2') for name, t in tensors.items()}, out)",
    ),
    ("tiny .pt listed", TINY_PT, "inspect", "", "import torch; torch.load(path, mmap=True)"),
    (
        "CSV with comments",
        COMMENTED,
        "convert",
        ".npy",
        "np.save(out, np.loadtxt(path, delimiter=','))",
    ),
    ("`show` a row of many chunks", CHUNKS, "show --slice 7", "", H5 + "print(x[7])"),
]

with benchmark(__doc__) as (args, folder, report):
    for title, (name, size, make), words, suffix, script in JOBS:
        for count in (size, 10 * size) if args.only in title else ():
            if not (path := folder / f"{count}-{name}").exists():
                run(python(MAKE + make, path, count))
            jobs = [*DLT, *words.format(path).split(), path], python(START + script, path)
            timing = partial(writing, output=folder / f"out{suffix}") if suffix else run
            runs = paired(*(partial(timing, job) for job in jobs), args.rounds)
            report.times(f"{title}, n = {count:,}", "a script", runs, at_most=1.5)
