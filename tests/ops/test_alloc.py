import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.engine.tiling import Budget
from helpers import DTYPE_NAMES, SAMPLES, read_all


def made(dlt, *args):
    outcome = dlt("alloc", *args, "-o", "out.npz", "-f")
    assert outcome.code == 0, outcome.err
    return read_all("out.npz")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [0, 0, 0, 0]),
        (["--fill", "ones"], [1, 1, 1, 1]),
        (["--fill", "-2.5"], [-2.5] * 4),
        (["--fill", "arange"], [0, 1, 2, 3]),
    ],
)
def test_plain_fills(options, expected, device, dlt):
    tensors = made(dlt, "w=2x2:bf16", "4", "s=scalar", "--device", device, *options)
    assert tensors["w"].reshape(-1).tolist() == tensors["1"].tolist() == expected
    assert (tensors["w"].dtype.name, tensors["1"].dtype, tensors["s"].shape) == (
        "bfloat16",
        "f4",
        (),
    )


def test_a_seed_gives_the_same_bytes_whatever_the_device_or_threads(device, dlt, monkeypatch):
    options = ["a=300x500:f16", "b=300x500:f16", "--fill", "normal", "--seed", 7]
    tensors, first = made(dlt, *options, "--threads", 1), Path("out.npz").read_bytes()
    assert not np.array_equal(tensors["a"], tensors["b"])
    monkeypatch.setattr("dltensor.engine.mover.BUDGET", Budget(box=9000))
    made(dlt, *options, "--threads", 4, "--device", device)
    assert Path("out.npz").read_bytes() == first
    assert not np.array_equal(made(dlt, *options[:-1], 8)["a"], tensors["a"])


def test_distributions(dlt):
    normal = made(dlt, "x=200000", "--fill", "normal")["x"]
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.01)
    specs = [f"{name}=5000:{name}" for name in DTYPE_NAMES]
    for name, values in made(dlt, *specs, "--fill", "uniform").items():
        if dltensor.DType.parse(name).kind == "float":
            assert 0 <= values.astype("f8").min() < 0.01 < values.astype("f8").max() < 1
    assert made(dlt, "x=70000:i32", "--fill", "arange")["x"].tolist() == list(range(70000))


@pytest.mark.parametrize("stype", ["csr", "csc", "coo", "row_sparse"])
def test_density_is_exact(stype, device, dlt):
    tensors = made(dlt, "m=50x40:i8", "--stype", stype, "--density", 0.1, "--device", device)
    assert np.count_nonzero(tensors["m"]) == 200
    with dltensor.open("out.npz") as file:
        assert file["m"].stype == stype


def test_a_vast_sparse_matrix_takes_memory_for_what_it_stores(dlt):
    tracemalloc.start()
    report = dlt(
        "alloc", "m=1000000x1000000:f32", "--stype", "csr", "--density", 1e-7, "--json"
    ).json
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (report["tensors"][0]["stored"], peak < 50 << 20) == (100_000, True)


@pytest.mark.parametrize("sample", ["tiny_model.safetensors", "graph.npz", "convnet-0003.params"])
def test_a_stand_in_has_the_same_names_shapes_and_dtypes(sample, dlt):
    assert dlt("alloc", "--like", SAMPLES / sample, "--fill", "normal", "-o", "m.params").code == 0
    ours, theirs = (
        dlt("inspect", p, "--json").json["tensors"] for p in ("m.params", SAMPLES / sample)
    )
    assert ours == theirs


def test_mxnet_is_told_which_are_arguments(dlt):
    dlt("alloc", "w=2", "aux:mean=2", "-o", "m.params")
    assert list(read_all("m.params")) == ["arg:w", "aux:mean"]


@pytest.mark.parametrize(
    ("kind", "args", "words"),
    [
        ("usage", [], "give a shape"),
        ("usage", ["3x"], "SHAPE"),
        ("usage", ["w=3x-1"], "SHAPE"),
        ("usage", ["3:f33"], "unknown dtype"),
        ("usage", ["3", "--fill", "noise"], "uniform"),
        ("usage", ["3", "--seed", "-1"], "seed"),
        ("usage", ["3", "--density", "0.5"], "--stype"),
        ("usage", ["3x3", "--stype", "csr", "--density", "nan"], "0 to 1"),
        ("collision", ["a=1", "a=2"], '"a"'),
        (
            "unsupported",
            ["2x3x4", "--stype", "csr"],
            "csr needs rank 2, and this tensor has rank 3",
        ),
        ("unsupported", ["2:c128", "-o", "x.safetensors"], "cannot hold complex128"),
        ("unsupported", ["32:q4_0"], "q4_0"),
        ("overflow", ["300:u8", "--fill", "arange"], "299 does not fit uint8"),
        ("device", ["100000000x1000000"], "364 TiB is needed"),
        ("device", ["100000000x1000000", "--stype", "csr"], "is needed"),
        ("device", ["3", "--device", "opencl:99"], "not available"),
        ("limit", ["9999999999x9999999999"], "number of values"),
    ],
)
def test_refusals(kind, args, words, refused):
    assert words in refused(kind, "alloc", *args)
