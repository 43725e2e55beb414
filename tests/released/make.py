"""Write one small file for each stored convention, with whichever release is installed.

    python tests/released/make.py

The files go to a folder named after the version. Run this once for each release, and never again
for an older one: `test_stored.py` shows that what those releases wrote still opens.
"""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import dltensor

MATRIX = np.array([[0, 1.5, 0], [0, 0, 0], [-2, 0, 4]], "f4")
SPARSE = ("csr", "csc", "coo", "row_sparse")
DENSE = {
    "bfloat16": np.array([1, -0.5, 256], ml_dtypes.bfloat16),
    "float8": np.array([448, -0.25], ml_dtypes.float8_e4m3fn),
    "int4": np.array([-8, 0, 7], ml_dtypes.int4),
    "zarr.json": np.array([[1, 2]], "i2"),  # a name that Zarr has to escape
}
METADATA = {"step": 3, "note": "größe"}


def dlt(*args):
    command = [sys.executable, "-m", "dltensor_cli", *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def write_all(folder):
    sparse = {stype: dltensor.MXTensor(MATRIX).tostype(stype) for stype in SPARSE}
    for name in ("all.h5", "all.zarr"):
        dltensor.save(folder / name, DENSE | sparse, metadata=METADATA)
    dltensor.save(folder / "all.npz", DENSE | sparse)
    for name in ("npy", "raw"):
        dltensor.save(f"{folder}/{name}/", DENSE, to_format=name)

    dlt("load", folder / "all.h5", "--keep", "released")
    from dltensor.model.shared_names import path_of

    shutil.copyfile(path_of("released"), folder / "all.shm")
    dlt("free", "released")

    objects = {
        "dense": dltensor.MXTensor(DENSE["bfloat16"]),
        "sparse": sparse["csr"],
        "dtype": dltensor.DType.parse("bfloat16"),
        "device": dltensor.Device.parse("cuda:1"),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects, protocol=4))
    bench = dlt("bench", "alloc", "--sizes", "4KiB", "--device", "cpu", "--json")
    (folder / "bench.json").write_bytes(bench)


if __name__ == "__main__":
    (target := Path(__file__).parent / dltensor.__version__).mkdir()
    write_all(target)
