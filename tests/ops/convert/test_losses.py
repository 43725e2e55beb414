"""What a conversion says of precision and tensors that it loses, and of room that it wastes."""

import os
import re
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import dltensor
from helpers import assert_holds, flip_byte, kinds, read_all

MODEL = {name: np.arange(at, at + 1000, dtype="f4") for at, name in enumerate("abc")}


def relative_l2(values, dtype):
    exact = values.astype("f8")
    return np.linalg.norm(values.astype(dtype).astype("f8") - exact) / np.linalg.norm(exact)


def errors(report):
    return {c.kind: (c.name, c.relative_l2) for c in report.changes if c.relative_l2 is not None}


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".zarr"])
def test_a_cast_names_its_worst_tensor_and_warns_if_that_is_beyond_rounding(dlt, suffix):
    noise = np.random.default_rng(0).standard_normal(300_000, "f4")
    model = {"exact": np.ones(9, "f4"), "usual": noise, "small": noise / 1000, "less": noise / 500}
    dltensor.save("in.safetensors", model)
    fp8 = ml_dtypes.float8_e4m3fn

    report = dltensor.convert("in.safetensors", "a" + suffix, dtype=fp8, include=["exact", "usual"])
    assert errors(report) == {"cast_error": ("usual", pytest.approx(relative_l2(noise, fp8), 1e-4))}
    done = dlt("convert", "in.safetensors", "b" + suffix, "--dtype", "float8_e4m3fn", "--json")
    (warning,) = (c for c in done.json["changes"] if "relative_l2" in c)
    assert (warning["kind"], warning["name"]) == ("precision", "small")
    assert warning["relative_l2"] == pytest.approx(relative_l2(model["small"], fp8), 1e-4)
    assert "the worst of 2 such tensors" in done.err


def test_an_exact_cast_reports_no_error():
    dltensor.save("in.npz", MODEL)
    assert errors(dltensor.convert("in.npz", "a.npz", dtype="f16")) == {}
    assert errors(dltensor.convert("in.npz", "b.npz", dtype="f64")) == {}


@pytest.fixture
def pruned():
    weights = np.random.default_rng(0).standard_normal((200, 200), "f4")
    weights *= abs(weights) > 1.645
    np.save("w.npy", weights)
    return weights


def test_the_advice_for_a_pruned_tensor_gives_the_size_that_it_promises(dlt, pruned):
    minus = int((np.signbit(pruned) & (pruned == 0)).sum())
    stats = dlt("inspect", "w.npy", "--stats", "--json").json["tensors"][0]["stats"]
    assert stats["minus_zeros"] == minus
    flags = re.search(r"as sparse \(convert (.*)\)", dlt("inspect", "w.npy", "--stats").out)[
        1
    ].split()
    report = dlt("convert", "w.npy", "w.npz", *flags, "--to", "scipy", "--verify", "--json").json
    assert report["tensors"][0]["nbytes"] <= stats["smaller_as"]["nbytes"]
    matrix = scipy.sparse.load_npz("w.npz")
    assert matrix.nnz == np.count_nonzero(pruned)
    assert np.array_equal(matrix.toarray(), pruned)


def test_minus_zeros_are_kept_and_counted_unless_dropped(pruned):
    minus = int((np.signbit(pruned) & (pruned == 0)).sum())
    report = dltensor.convert("w.npy", "kept.h5", stype="coo")
    assert [c.count for c in report.changes if c.kind == "minus_zeros"] == [minus]
    report = dltensor.convert("kept.h5", "dropped.h5", drop_minus_zeros=True)
    assert report.tensors[0].stored == np.count_nonzero(pruned)
    dltensor.convert("w.npy", "dense.npy", drop_minus_zeros=True)
    assert np.load("dense.npy").tobytes() == (pruned + np.float32(0)).tobytes()


def test_only_whole_rows_of_minus_zeros_count_against_row_sparse():
    np.save("w.npy", np.array([[-0.0, 1], [-0.0, 0], [0, 0]]))
    report = dltensor.convert("w.npy", "w.params", stype="row_sparse")
    assert [c.count for c in report.changes if c.kind == "minus_zeros"] == [1]


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ("m.safetensors", "./m.safetensors", {}),
        ("m.zarr", "m.zarr/", {}),
        ("shards/", "shards/", {"shard_size": "4KB"}),
    ],
)
def test_replacing_the_input_with_part_of_it_names_what_is_lost(source, target, options):
    dltensor.save("in.npz", MODEL)
    dltensor.convert("in.npz", source, **options)
    for dry_run in (True, False):
        report = dltensor.convert(
            source, target, include="b", force=True, dry_run=dry_run, **options
        )
        assert kinds(report) == [("dropped_entry", "a"), ("dropped_entry", "c")]
    assert kinds(dltensor.convert("in.npz", target, include="b", force=True, **options)) == []


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt", ".gguf", ".h5"])
def test_salvage_writes_the_tensors_before_the_cut(dlt, suffix):
    dltensor.save(path := "cut" + suffix, MODEL)
    os.truncate(path, Path(path).read_bytes().rindex(MODEL["c"].tobytes()) + 100)
    assert dlt("convert", path, "out.safetensors").code == 2
    done = dlt("convert", path, "out.safetensors", "--salvage", "--verify")
    assert done.code == 0
    assert "the output may lack tensors" in done.err
    assert_holds("out.safetensors", {name: MODEL[name] for name in "ab"})
    assert '"c"' in done.err


def test_salvage_leaves_out_a_tensor_whose_checksum_fails():
    np.savez("in.npz", **MODEL)
    flip_byte("in.npz", Path("in.npz").read_bytes().rindex(MODEL["b"].tobytes()) + 9)
    report = dltensor.convert("in.npz", "out.h5", salvage=True)
    assert kinds(report) == [("dropped_entry", "b")]
    assert_holds("out.h5", {name: MODEL[name] for name in "ac"})


def test_salvage_changes_nothing_for_a_sound_file_and_refuses_a_hopeless_one(dlt):
    dltensor.save("in.safetensors", MODEL)
    assert kinds(dltensor.convert("in.safetensors", "out.h5", salvage=True)) == []
    assert_holds("out.h5", MODEL)
    for size, words in ((1000, "nothing to salvage"), (20, "cut|truncated")):
        os.truncate("in.safetensors", size)
        done = dlt("convert", "in.safetensors", "no.h5", "--salvage")
        assert done.code == 2
        assert re.search(words, done.err)
        assert not os.path.exists("no.h5")


def test_the_hints_for_onnx_and_for_a_mix_of_llama_cpp_can_be_followed(dlt):
    dltensor.save("in.npz", {name: np.ones((2, 32), "f4") for name in "ab"})
    hint = re.search("use (OUT/.*)", dlt("convert", "in.npz", "out.onnx").err)[1]
    assert dlt("convert", "in.npz", *shlex.split(hint)).code == 0
    assert list(read_all("OUT")) == ["a", "b"]
    said = dlt("convert", "in.npz", "out.gguf", "--dtype", "Q4_K_M").err
    for dtype in re.search(r"write (\w+) or (\w+),", said).groups():
        assert dlt("convert", "in.npz", f"{dtype}.gguf", "--dtype", dtype).code == 0


def test_load_drops_minus_zeros_too(pruned):
    (tensor,) = dltensor.load("w.npy", stype="csr", drop_minus_zeros=True).values()
    assert tensor.parts["data"].shape == (np.count_nonzero(pruned),)


def test_only_what_lies_in_the_replaced_input_is_called_lost():
    dltensor.save("m.npz", MODEL)
    dltensor.save("more.npz", {"d": MODEL["a"]})
    os.symlink("m.npz", "link.npz")
    assert kinds(dltensor.convert("m.npz", "link.npz", include="a", force=True)) == []
    report = dltensor.convert(["m.npz", "more.npz"], "m.npz", exclude=["b", "d"], force=True)
    assert kinds(report) == [("dropped_entry", "b")]


@pytest.mark.parametrize(
    ("part", "whole", "options"),
    [
        ("m.zarr/a", "m.zarr", {}),
        ("s/model-00001-of-00003.safetensors", "s/", {"shard_size": "4KB"}),
    ],
)
def test_replacing_a_whole_by_its_part_is_warned_of(part, whole, options):
    dltensor.save(whole, MODEL, **options)
    report = dltensor.convert(part, whole, force=True, **options)
    assert any("what was not read is lost" in change.message for change in report.changes)


def test_salvage_warns_of_an_unfinished_download_and_of_half_a_sparse_matrix(dlt):
    dltensor.save("blank.safetensors", {"w": np.zeros(1 << 19, "f4")})
    assert "of zeros" in dlt("convert", "blank.safetensors", "a.h5", "--salvage").err
    scipy.sparse.save_npz("cut.npz", scipy.sparse.eye_array(500, format="csr"), compressed=False)
    os.truncate("cut.npz", 3000)
    assert "parts of a sparse tensor" in dlt("convert", "cut.npz", "b.h5", "--salvage").err
