"""What each release stored still opens whole. `make.py` wrote the files, with that release."""

import os
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.model import shared_names
from helpers import assert_holds, assert_same_bits

HERE = Path(__file__).parent
DENSE, MATRIX, METADATA, SPARSE = map(
    runpy.run_path(str(HERE / "make.py")).get, ("DENSE", "MATRIX", "METADATA", "SPARSE")
)
EVERYTHING = DENSE | dict.fromkeys(SPARSE, MATRIX)

pytestmark = pytest.mark.parametrize(
    "release", sorted(HERE.glob("[0-9]*.*")), ids=lambda folder: folder.name
)


def assert_holds_everything(path, metadata):
    assert_holds(path, EVERYTHING)
    with dltensor.open(path) as file:
        assert list(file) == list(EVERYTHING)
        assert [file[name].stype for name in SPARSE] == list(SPARSE)
        assert (file.metadata, file.others) == (metadata, [])


@pytest.mark.parametrize(
    ("name", "metadata"), [("all.h5", METADATA), ("all.zarr", METADATA), ("all.npz", {})]
)
def test_sparse_tensors_and_extra_dtypes(release, name, metadata):
    assert_holds_everything(release / name, metadata)


def test_the_zarr_attribute_still_shows_a_lost_chunk(release):
    shutil.copytree(release / "all.zarr", "all.zarr")
    os.remove("all.zarr/int4/c/0")
    with dltensor.open("all.zarr") as file, pytest.raises(dltensor.DamagedError, match="missing"):
        file["int4"][...]


@pytest.mark.parametrize("name", ["npy", "raw"])
def test_the_index_of_a_folder_of_tensors(release, name):
    assert_holds(release / name, DENSE)


def test_a_kept_model(release, monkeypatch, tmp_path):
    monkeypatch.setattr(shared_names, "folder", lambda: str(tmp_path))
    shutil.copyfile(release / "all.shm", shared_names.path_of("old"))
    assert_holds_everything("shm://old", METADATA)
    assert_same_bits(dltensor.load("shm://old")["bfloat16"], DENSE["bfloat16"])


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "1.26.1", reason="pickled by numpy 2")
def test_pickles(release):
    found = pickle.loads((release / "objects.pickle").read_bytes())
    assert_same_bits(found["dense"], DENSE["bfloat16"])
    assert found["sparse"].stype == "csr"
    assert_same_bits(found["sparse"].tostype("dense"), MATRIX)
    assert (found["dtype"], found["dtype"].bits) == (dltensor.DType.parse("bfloat16"), 16)
    assert (found["device"], str(found["device"])) == (dltensor.Device("cuda", 1), "cuda:1")


def test_bench_json(release, dlt):
    args = "bench", "alloc", "--sizes", "4KiB", "--device", "cpu", "--json"
    results = dlt(*args, "--compare", release / "bench.json").json["results"]
    assert {result["compared"]["speedup"] > 0 for result in results} == {True}
