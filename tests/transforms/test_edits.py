"""Slices, transposes and reshapes on the way through. numpy is the oracle."""

import math
import os
import shlex
import struct

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dltensor
from dltensor.arrays.sinks import FileSink
from helpers import assert_holds, assert_same_bits, kinds, read_all, write_sparse_npz

VALUES = np.arange(24, dtype="f4").reshape(2, 3, 4)
SOURCES = [
    ("in.safetensors", {}),
    ("in.npz", {"compress": "gzip"}),
    ("in.h5", {"compress": "gzip", "chunks": "3x2"}),
    ("in.npz", {"stype": "coo"}),
    ("in.npz", {"stype": "row_sparse"}),
    ("in.h5", {"stype": "csc"}),
]


def as_text(index):
    def word(item):
        if isinstance(item, slice):
            return ":".join("" if n is None else str(n) for n in (item.start, item.stop, item.step))
        return "..." if item is Ellipsis else str(item)

    return ", ".join(map(word, index if isinstance(index, tuple) else (index,))) or "..."


@pytest.mark.usefixtures("tiny_boxes")
@settings(max_examples=250)
@given(st.data())
def test_any_combination(data):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=2, max_side=9))
    values = (np.arange(math.prod(shape), dtype="f4") % 1000).reshape(shape)
    values[values % 3 == 0] = 0
    np.save("x.npy", np.asfortranarray(values))
    source, options = data.draw(st.sampled_from([("x.npy", None), *SOURCES]))
    if options is not None:
        dltensor.convert("x.npy", source, force=True, **options)

    edits = {"dtype": data.draw(st.sampled_from([None, "float16", "int64"]))}
    if data.draw(st.booleans()):
        index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
        values, edits["slice"] = np.asarray(values[index]), as_text(index)
        assume(values.size)
    if data.draw(st.booleans()):
        edits["transpose"] = data.draw(st.permutations(range(values.ndim)))
        values = values.transpose(edits["transpose"])
    if data.draw(st.booleans()):
        side = data.draw(st.sampled_from([n for n in range(1, 20) if values.size % n == 0]))
        edits["reshape"] = data.draw(st.sampled_from([(side, -1), (-1, 1, side), (-1,)]))
        values = values.reshape(edits["reshape"])
    target = data.draw(st.sampled_from(["out.safetensors", "out.npz", "out.zarr"]))
    dltensor.convert(source, target, force=True, verify=True, **edits)
    assert_holds(target, {"x": values.astype(edits["dtype"] or "f4", order="C")})


@given(arrays.basic_indices(VALUES.shape, allow_newaxis=True))
def test_slicing_an_open_file(index):
    np.save("x.npy", VALUES)
    with dltensor.open("x.npy") as file:
        assert_same_bits(file["x"][index], VALUES[index].copy())


def test_the_order_of_edits_and_the_names_that_globs_see(dlt):
    np.savez("in.npz", a=VALUES, b=VALUES, c=VALUES)
    options = ["--cast", "a=i8", "--reshape", "2x-1", "--transpose", "1,0", "--slice", "1,::-1"]
    options += ["--rename", "s/a/z/", "-x", "c", "--stype", "csr"]
    plan = dlt("convert", "in.npz", "out.h5", *options, "--dry-run")
    assert plan.out.splitlines()[1].split()[:3] == ["z", "int8", "2x6"]
    assert "a, float32, 2x3x4, dense" in plan.out
    assert "96 B" in plan.out
    record = dlt("convert", "in.npz", "out.h5", *options, "-n", "--json").json["tensors"][0]
    assert (record["shape"], record["source"]["shape"]) == ([2, 6], [2, 3, 4])
    assert dlt("convert", "in.npz", "out.h5", *options).code == 0
    expected = VALUES[1, ::-1].T.reshape(2, -1)
    assert_holds("out.h5", {"z": expected.astype("i1"), "b": expected})


def test_a_vast_sparse_matrix_is_edited_without_going_dense(dlt):
    dlt("alloc", "m=1000000x2000000", "--stype", "coo", "--density", "1e-10", "-o", "in.npz")
    report = dltensor.convert("in.npz", "out.npz", slice=np.s_[::-1, 1::2], transpose=(1, 0))
    assert kinds(report) == [("sliced", "m"), ("transposed", "m")]
    rows, columns = np.load("in.npz")["m/indices"]
    expected = sorted((c // 2, 999_999 - r) for r, c in zip(rows, columns, strict=True) if c % 2)
    assert list(map(tuple, np.load("out.npz")["m/indices"].T)) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--slice", "2"], '"a": cannot slice 2x3x4: index 2 is out of range for axis 0 of size 2'),
        (["--slice", ":,7:9"], '"a": cannot slice 2x3x4: the slice is empty or out of range'),
        (["--slice", "0,0"], '"b": cannot slice 5: 2 indices are too many'),
        (["--slice", "::0"], "step cannot be zero"),
        (["--slice", "1;2"], "is not a slice"),
        (["--transpose", "0,0,1"], '"a": --transpose 0,0,1 is not a permutation'),
        (["--transpose", "2,1,0"], '"b": --transpose'),
        (["--reshape", "2x-1"], '"b": cannot reshape 5 (5 values) to 2x-1'),
        (["--reshape=-1x-1"], "cannot reshape"),
        (["--reshape", "two"], "2x-1"),
    ],
)
def test_refusals(options, words, refused):
    np.savez("in.npz", a=VALUES, b=np.ones(5))
    assert words in refused("usage", "convert", "in.npz", "out.npz", *options)


@pytest.mark.parametrize(
    ("written", "words"),
    [(struct.pack("<d", 7), "differs in 1 value, first at [0]"), (struct.pack("<d", -0.0), "bits")],
)
def test_verify_catches_a_bad_write_before_it_is_published(written, words, monkeypatch, refused):
    np.savez("in.npz", a=np.zeros(5))
    dltensor.save("out.safetensors", old := {"old": np.ones(1)})
    monkeypatch.setattr(FileSink, "finish", lambda sink: sink.file.write_at(sink.offset, written))
    message = refused("damaged", "convert", "in.npz", "out.safetensors", "--verify", "-f")
    assert message.startswith('error: out.safetensors: "a": verification failed')
    assert words in message
    assert_holds("out.safetensors", old)


def test_verifying_does_not_count_losses_twice():
    np.save("x.npy", np.full(5, 1e-30))
    report = dltensor.convert("x.npy", "out.npy", dtype="f16", verify=True)
    assert report.verified
    assert [change.count for change in report.changes if change.kind == "underflow"] == [5]


@pytest.mark.parametrize(
    ("names", "rule"),
    [
        (["module.a", "module.b"], "'s/^module\\.//'"),
        (["_orig_mod.module.a"], "'s/^_orig_mod\\.module\\.//'"),
        (["model.a", "model.b"], None),
        (["module.a", "b"], None),
    ],
)
def test_a_shared_wrapper_brings_the_rename_that_strips_it(names, rule, dlt):
    dltensor.save("in.pt", {name: np.ones(1) for name in names})
    warning = dlt("convert", "in.pt", "out.safetensors").err
    assert warning.endswith(f"--rename {rule}\n") if rule else not warning
    if rule:
        os.remove("out.safetensors")
        assert not dlt("convert", "in.pt", "out.safetensors", "--rename", rule[1:-1]).err
        assert "a" in read_all("out.safetensors")


def test_a_training_checkpoint_brings_the_flags_that_take_the_model_out(dlt):
    torch = pytest.importorskip("torch")
    torch.save({"state_dict": {"w": torch.ones(1)}, "optimizer": [torch.ones(1)]}, "in.ckpt")
    flags = shlex.split(dlt("convert", "in.ckpt", "all.safetensors").err.partition("that: ")[2])
    assert dlt("convert", "in.ckpt", "out.safetensors", *flags)[::2] == (0, "")
    assert list(read_all("out.safetensors")) == ["w"]


def test_the_advice_on_a_dtype_can_be_pasted(dlt, refused):
    np.savez("in.npz", **{"rng state": np.full(3, 200, "u1")})
    advice = refused("unsupported", "convert", "in.npz", "out.gguf")
    flags = shlex.split(advice.partition("cast it with ")[2].partition(",")[0])
    assert dlt("convert", "in.npz", "out.gguf", *flags).code == 0
    assert_holds("out.gguf", {"rng state": np.full(3, 200, "i2")})


def test_only_selected_entries_are_warned_of():
    np.savez("in.npz", x=VALUES, labels=np.array(["a"]))
    assert kinds(dltensor.convert("in.npz", "all.pt")) == [("dropped_entry", "labels")]
    assert kinds(dltensor.convert("in.npz", "some.pt", include="x")) == []


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8"])
def test_repeats_that_overflow_an_integer_are_an_error(dtype, refused):
    most = np.iinfo(dtype).max
    write_sparse_npz("in.npz", "coo", (2,), data=np.array([most - 1, 1], dtype), indices=[[0, 0]])
    assert read_all("in.npz")["m"].tolist() == [most, 0]
    write_sparse_npz("in.npz", "coo", (2,), data=np.array([most, 1], dtype), indices=[[0, 0]])
    assert "repeated index" in refused("overflow", "convert", "in.npz", "out.npy")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (r"s/^fc/head.&/", "head.fc.weight"),
        (r"s/(fc)\./\1\&\$1/", "fc&$1weight"),
        (r"s&fc&a\&b&", "a&b.weight"),
        (r"s/\./\//", "fc/weight"),
    ],
)
def test_replacements_mean_what_they_do_in_sed(rule, expected):
    np.savez("in.npz", **{"fc.weight": np.ones(2)})
    assert dltensor.convert("in.npz", "out.npz", rename=rule).tensors[0].name == expected


@pytest.mark.parametrize(
    ("rule", "words"), [("s/(fc)/$1/", r"write \1"), (r"s/\(fc\)/\1/", "a group is (...)")]
)
def test_another_dialect_of_regex_is_refused(rule, words, refused):
    np.savez("in.npz", fc=np.ones(2))
    assert words in refused("usage", "convert", "in.npz", "out.npz", "--rename", rule)


@pytest.mark.parametrize(
    ("values", "dtype", "count"),
    [
        (np.array([101, 2049, 30521, -256]), "bfloat16", 2),
        (np.array([2**53, 2**53 + 1, 2**63 - 1, -(2**63)]), "float64", 2),
        (np.array([2**64 - 1, 2**63], "u8"), "complex128", 1),
        (np.array([255, 16, 17], "u1"), "float8_e4m3fn", 2),
        (np.array([2**24, -5], "i4"), "float32", 0),
    ],
)
def test_integers_that_a_cast_rounds_are_counted(values, dtype, count):
    np.save("ids.npy", values)
    report = dltensor.convert("ids.npy", "out.h5", dtype=dtype)
    assert sum(change.count for change in report.changes if change.kind == "rounded") == count


@pytest.mark.parametrize(
    ("patterns", "listed"),
    [
        ({"include": "l.[0-11].*"}, ["l.1.label", "l.10.label"]),
        ({"include": "l.[10,12].*"}, ["l.10.label", "l.12.label"]),
        ({"exclude": "l.[0-11].*"}, ["l.12.label"]),
    ],
)
def test_patterns_mean_the_same_for_entries_that_are_not_tensors(patterns, listed):
    with h5py.File("in.h5", "w") as file:
        for number in (1, 10, 12):
            file[f"l.{number}.weight"], file[f"l.{number}.label"] = np.ones(2), "text"
    report = dltensor.convert("in.h5", "out.pt", **patterns)
    assert kinds(report) == [("dropped_entry", name) for name in listed]
