"""What a conversion promises about values and names."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dltensor
from helpers import assert_holds, kinds, read_all

MODEL = {
    "w": np.array([[1, 1e-9], [2, 3]], "f4"),
    "b": np.array([0.5], ml_dtypes.bfloat16),
    "ids": np.array([1, 300]),
    "mask": np.array([True]),
}


@pytest.fixture(autouse=True)
def _model():
    dltensor.save("in.safetensors", MODEL)


def dtypes(report):
    return {info.name: info.dtype for info in report.tensors}


def test_dtype_leaves_ids_and_masks_alone():
    report = dltensor.convert("in.safetensors", "out.h5", dtype="fp16")
    assert dtypes(report) == {"w": "float16", "b": "float16", "ids": "int64", "mask": "bool"}
    assert sorted(kinds(report)) == [
        *[("cast", "b"), ("cast", "w"), ("cast_error", "w")],
        *[("not_cast", "ids"), ("not_cast", "mask"), ("underflow", "w")],
    ]
    assert [c.count for c in report.changes if c.kind == "underflow"] == [1]
    assert_holds("out.h5", MODEL | {name: MODEL[name].astype("f2") for name in "wb"})


def test_dtype_casts_a_lone_tensor_whatever_it_is():
    dltensor.convert("in.safetensors", "out.npy", include="ids", dtype="float32")
    assert np.load("out.npy").tolist() == [1.0, 300.0]


def test_cast_wins_over_dtype_and_a_later_cast_over_an_earlier(dlt):
    casts = ["--cast", "[wi]*=i32", "--cast", "w=f64", "--dtype", "f16"]
    report = dlt("convert", "in.safetensors", "out.h5", *casts, "--json").json
    found = {tensor["name"]: tensor["dtype"] for tensor in report["tensors"]}
    assert found == {"w": "float64", "b": "float16", "ids": "int32", "mask": "bool"}


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("usage", ["--dtype", "int8"], "--cast"),
        ("usage", ["--dtype", "f16", "-x", "w", "-x", "b"], "finds no float"),
        ("usage", ["--dtype", "flaot16"], "did you mean float16"),
        ("usage", ["--cast", "w"], "GLOB=TYPE"),
        ("usage", ["--overflow", "wrap"], "saturate"),
        ("usage", ["--compress", "gzip:10"], "0 to 9"),
        ("usage", ["--compress", "rar"], "use gzip"),
        ("usage", ["--threads", "0"], "1 or more"),
        ("usage", ["--rename", "s/(/x/"], "regex"),
        ("usage", ["--rename", "s/w/\\1/"], "regex"),
        ("usage", ["--rename", "w=x"], "s/OLD/NEW/"),
        ("usage", ["-x", "*"], "no tensors to write"),
        ("usage", ["--to", "doc"], "unknown format"),
        ("not_found", ["-i", "masks"], "nearest: mask"),
        ("not_found", ["--cast", "idz=i8"], "nearest: ids"),
        ("not_found", ["--rename", "s/q/x/"], "matches no name"),
        ("collision", ["--rename", "s/^b$/w/"], 'both be named "w"'),
        ("overflow", ["--cast", "ids=int8"], '"ids": 300 does not fit int8 (-128 to 127)'),
        ("unsupported", ["--to", "npz", "--meta", "a=b"], "cannot hold metadata"),
        ("unsupported", ["--to", "safetensors", "--stype", "csr"], "cannot hold csr"),
        ("unsupported", ["--dtype", "q4_k"], "q4_k"),
    ],
)
def test_refusals(kind, options, words, refused):
    assert words in refused(kind, "convert", "in.safetensors", "out.h5", *options)


def test_saturating_is_counted():
    report = dltensor.convert("in.safetensors", "out.h5", cast={"ids": "i8"}, overflow="saturate")
    assert read_all("out.h5")["ids"].tolist() == [1, 127]
    assert [(c.name, c.count) for c in report.changes if c.kind == "overflow"] == [("ids", 1)]


def test_a_dry_run_reports_the_same_and_writes_nothing():
    planned = dltensor.convert("in.safetensors", "out.params", dtype="bf16", dry_run=True)
    assert os.listdir() == ["in.safetensors"]
    done = dltensor.convert("in.safetensors", "out.params", dtype="bf16")
    from_headers = [change for change in done.changes if change.kind != "cast_error"]
    assert (planned.tensors, planned.changes) == (done.tensors, from_headers)
    assert planned.nbytes == done.nbytes == Path("out.params").stat().st_size


def test_meta_adds_and_overrides(dlt):
    dlt("convert", "in.safetensors", "out.safetensors", "--meta", "format=np", "--meta", "eq=a=b")
    with dltensor.open("out.safetensors") as file:
        assert file.metadata == {"format": "np", "eq": "a=b"}


def test_merging_needs_the_output_flag(dlt, refused):
    np.save("extra.npy", np.ones(2))
    assert "-o OUT" in refused("usage", "convert", "in.safetensors", "extra.npy", "out.h5")
    assert "extra.npy too" in refused(
        "collision", "convert", "extra.npy", "extra.npy", "-o", "o.h5"
    )
    assert dlt("convert", "in.safetensors", "extra.npy", "-o", "out.h5").code == 0
    assert_holds("out.h5", MODEL | {"extra": np.ones(2)})


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("l.[0-10].w", ["l.0.w", "l.2.w", "l.10.w"]),
        ("l.[2,11].*", ["l.2.w", "l.11.w"]),
        ("l.[02].w", ["l.0.w", "l.2.w"]),
        ("x[0]", ["x[0]"]),
    ],
)
def test_patterns(pattern, expected):
    names = ["l.0.w", "l.2.w", "l.10.w", "l.11.w", "x[0]", "x0"]
    dltensor.save("names.npz", {name: np.ones(1) for name in names})
    report = dltensor.convert("names.npz", "out.npz", include=pattern)
    assert [info.name for info in report.tensors] == expected


def test_progress_rises_to_the_total(tiny_boxes):
    np.save("x.npy", np.ones((50, 40), "f4", order="F"))
    calls = []
    dltensor.convert("x.npy", "x.npz", dtype="f16", progress=lambda *call: calls.append(call))
    assert len(calls) > 5
    assert calls == sorted(calls)
    assert calls[-2] == calls[-1] == (4000, 4000)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("suffix", ["npy", "npz"])  # straight through the C loop, and by boxes
def test_a_long_cast_counts_and_refuses_wherever_the_value_is(suffix, refused):
    values = np.linspace(1, 2, 1001, dtype="f4")
    values[[5, 600, 1000]] = 1e-9, -1e-9, 1e9
    np.save("x.npy", values)
    assert "does not fit float16" in refused(
        "overflow", "convert", "x.npy", f"o.{suffix}", "--dtype", "f16"
    )
    report = dltensor.convert("x.npy", f"o.{suffix}", dtype="f16", overflow="saturate", threads=3)
    found = [(c.kind, c.count) for c in report.changes[1:]]
    assert found == [("overflow", 1), ("underflow", 2), ("precision", None)]
    (found,) = read_all(f"o.{suffix}").values()
    assert found.tobytes() == np.minimum(values, 65504).astype("f2").tobytes()
