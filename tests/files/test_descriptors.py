"""More files than may be open at once."""

import os

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.files import descriptors
from helpers import assert_holds, run_python

COUNT = 80
EXPECTED = {f"t{n}": np.full(3, n) for n in range(COUNT)}

JOBS = """
import glob, os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (40, int(sys.argv[1])))
from dltensor_cli.main import run
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
codes = [run(job.split()) for job in (
    "inspect d --hash",
    "check d",
    f"convert {' '.join(glob.glob('d/*'))} -o merged.safetensors --threads 4",
    "convert merged.safetensors folder/ --to npy --verify",
    "convert folder shards/m.safetensors --shard-size 24 --verify",
    "diff shards folder",
)]
print(codes)
"""


@pytest.fixture
def many():
    os.mkdir("d")
    for name, values in EXPECTED.items():
        np.save(f"d/{name}.npy", values)


@pytest.fixture
def few_open(monkeypatch):
    monkeypatch.setattr(descriptors, "_MOST", 8)


@pytest.mark.parametrize("hard_limit", [40, 400])
def test_every_job_under_a_limit(many, hard_limit):
    pytest.importorskip("resource")
    assert run_python(JOBS, hard_limit).splitlines()[-1] == str([0] * 6)
    assert_holds("shards", {name: EXPECTED[name] for name in dltensor.open("shards")})
    assert len(os.listdir("shards")) == COUNT + 1


def test_hdf5_inputs_under_a_limit():
    pytest.importorskip("resource")
    for name, values in EXPECTED.items():
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset(name, data=values, compression="lzf")
    run_python(
        "import resource, sys, dltensor; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40));"
        "dltensor.convert(sys.argv[1:], 'out.npz')",
        *(f"{name}.h5" for name in EXPECTED),
    )
    assert_holds("out.npz", EXPECTED)


def test_a_file_is_reopened_by_its_absolute_path(many, few_open):
    with dltensor.open("d") as file:
        os.chdir("d")
        assert all(np.array_equal(file[name], values) for name, values in EXPECTED.items())


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_file_that_went_while_it_was_not_open(many, few_open, is_replaced):
    with dltensor.open("d") as file:
        status = os.stat("d/t0.npy")
        os.rename("d/t0.npy", "old")
        if is_replaced:
            np.save("d/t0.npy", np.full(3, 7))
            os.utime("d/t0.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(dltensor.IoError, match=r"t0\.npy.*changed"):
            file["t0"][...]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_files_close_when_nothing_refers_to_them(many, few_open):
    def ours():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum(link.startswith(os.getcwd()) for link in links)

    file = dltensor.open("d")
    assert ours() == 8
    del file
    assert ours() == 0
