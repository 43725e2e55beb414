"""Averages, joins, and edits of some tensors, against numpy."""

import h5py
import numpy as np
import pytest
import scipy.sparse

import dltensor
from helpers import assert_holds, assert_same_bits, kinds, numpy_dtype, read_all
from quantizers import BF16, write_model


def normal(seed, *shape, dtype="f4"):
    return np.random.default_rng(seed).normal(size=shape).astype(numpy_dtype(dtype))


def saved(*inputs):
    paths = [f"in{number}.safetensors" for number in range(len(inputs))]
    for path, tensors in zip(paths, inputs, strict=True):
        dltensor.save(path, tensors)
    return paths


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("weights", [(0.5, 0.25, 0.25), (1, 1, -1)])
def test_an_average_is_rounded_once(dtype, weights):
    inputs = [{"w": normal(n, 9, 40, dtype=dtype), "b": normal(n, dtype=dtype)} for n in range(3)]
    dltensor.convert(saved(*inputs), "out.npz", average=True, weights=weights, verify=True)
    wide = {"complex64": "c8", "float16": "f4", "bfloat16": "f4"}.get(dtype, "f8")
    for name, found in read_all("out.npz").items():
        total = sum(w * each[name].astype(wide) for w, each in zip(weights, inputs, strict=True))
        assert_same_bits(found, np.asarray(total).astype(found.dtype))
        assert found.dtype.name == dtype


def test_an_average_keeps_other_tensors_and_lists_those_that_differ(dlt):
    inputs = [{"w": np.full(2, n, "f2"), "ids": np.arange(3), "step": np.array(n)} for n in (1, 2)]
    outcome = dlt("convert", *saved(*inputs), "-o", "out.npz", "--average")
    assert_holds("out.npz", inputs[0] | {"w": np.full(2, 1.5, "f2")})
    assert ("step" in outcome.err, "ids" in outcome.err) == (True, False)


def test_a_sum_that_does_not_fit_is_an_error(refused):
    paths = saved(*[{"w": np.full(2, 3e38, "f4")}] * 2)
    refused("overflow", "convert", *paths, "-o", "out.npz", "--average", "--weights", "1,1")


def test_an_average_decodes_to_the_dtype_of_the_config():
    want = write_model("q", "gptq")
    other = saved({"m.weight": -want / 2, "norm": np.ones(4, "f4")})
    dltensor.convert(["q", *other], "out/", average=True)
    assert_holds("out", {"m.weight": (want / 4).astype(BF16), "norm": np.ones(4, BF16)})


def test_an_average_of_marked_values_is_missing():
    for number, values in enumerate(([1, -9], [3, 5])):
        with h5py.File(f"{number}.h5", "w") as file:
            file["t"] = np.array(values, "f4")
            file["t"].attrs["_FillValue"] = np.float32(-9)
    dltensor.convert(["0.h5", "1.h5"], "out.h5", average=True)
    np.testing.assert_array_equal(read_all("out.h5")["t"], [2, np.nan])


@pytest.mark.parametrize(
    ("other", "flags", "words"),
    [
        ({"w": (1, 4)}, ["--average"], '"w": it is 3x4 in in0.safetensors, and 1x4 in in1'),
        ({"w": (3, 5)}, ["--concat", "0"], "3x4 in in0.safetensors, and 3x5"),
        ({"w": (2, 4)}, ["--stack"], "and 2x4"),
        ({"head": (1,)}, ["--average"], '"head": it is missing from in0'),
        ({}, ["--concat", "2"], "no axis 2"),
        ({}, ["--concat", "time"], 'no dimension "time"'),
        ({}, ["--average", "--weights", "1,2,3"], "3 numbers for 2 inputs"),
        ({}, ["--average", "--weights", "1,x"], "not understood"),
        ({}, ["--weights", "1,2"], "goes with --average"),
        ({}, ["--average", "--stack"], "choose one"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(other, flags, words, refused):
    first = {"w": normal(0, 3, 4), "v": normal(1, 3, 4)}
    paths = saved(first, first | {name: normal(2, *shape) for name, shape in other.items()})
    assert words in refused("usage", "convert", *paths, "-o", "out.npz", *flags)
    if other:
        how = {"average": True} if "--average" in flags else {"concat": 0}
        assert dltensor.convert(paths, "out.npz", exclude=list(other), **how).tensors


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_joins_keep_every_bit_and_the_strings(axis):
    shape = lambda n: [n if axis is not None and at == axis % 2 else 5 for at in range(2)]  # noqa: E731
    inputs = [{"x": normal(n, *shape(n)), "s": np.full(shape(n), "é" * n)} for n in (2, 7, 1)]
    for number, tensors in enumerate(inputs):
        np.savez(f"{number}.npz", **tensors)
    how = {"stack": True} if axis is None else {"concat": axis}
    dltensor.convert(["0.npz", "1.npz", "2.npz"], "out.npz", verify=True, **how)
    with np.load("out.npz") as found:
        for name in ("x", "s"):
            parts = [tensors[name] for tensors in inputs]
            assert_same_bits(
                found[name], np.stack(parts) if axis is None else np.concatenate(parts, axis)
            )


def test_lone_tensors_take_the_outputs_name_and_sparse_ones_stay_sparse():
    for name in "ab":
        scipy.sparse.save_npz(f"{name}.npz", scipy.sparse.csr_array(np.eye(2)))
    report = dltensor.convert(["a.npz", "b.npz"], "both.h5", concat=0)
    assert [(t.name, t.stype) for t in report.tensors] == [("both", "csr")]
    assert_holds("both.h5", {"both": np.vstack([np.eye(2)] * 2)})


def test_unlike_dtypes_are_never_joined_in_silence(refused):
    paths = saved(*({"x": np.array([n], t)} for n, t in ((1, "i1"), (1000, "i4"), (0.5, "f4"))))
    refused("overflow", "convert", *paths[:2], "-o", "out.npz", "--concat", "0")
    assert "int8 and float32" in refused("usage", "convert", *paths[::2], "-o", "o.npz", "--stack")
    assert ("compatibility", "x") in kinds(
        dltensor.convert(paths[:2], "out.npz", concat=0, dtype="i32")
    )
    assert_holds("out.npz", {"x": np.array([1, 1000], "i4")})


def test_a_glob_limits_an_edit(dlt, refused):
    tensors = {"embed": normal(0, 10, 4), "a.kernel": normal(1, 4, 6), "step": np.array(7)}
    (path,) = saved(tensors)
    edits = ["--slice", "embed=:8", "--slice", "*.kernel=1:", "--transpose", "*.kernel=1,0"]
    assert dlt("convert", path, "out.npz", *edits, "--reshape", "step=1").code == 0
    want = {
        "embed": tensors["embed"][:8],
        "a.kernel": tensors["a.kernel"][1:].T,
        "step": np.array([7]),
    }
    assert_holds("out.npz", want)
    dltensor.convert(path, "api.npz", slice={"embed": np.s_[:8]}, include="embed")
    assert_holds("api.npz", {"embed": want["embed"]})
    assert "b.kernel" in refused(
        "not_found", "convert", path, "o.npz", "--transpose", "b.kernel=1,0"
    )


def test_metadata_is_typed_and_dropped(dlt, refused):
    gguf = pytest.importorskip("gguf")
    dltensor.save("in.gguf", {"w": np.ones(2, "f4")}, metadata={"old.a": 1, "old.b": 2, "n": 3})
    given = ["k:uint64=3", "f:float32=5e5", "b:bool=False", "n:string=7", 't:json=["y=z"]', "a:b=c"]
    flags = [word for setting in given for word in ("--meta", setting)]
    assert dlt("convert", "in.gguf", "out.gguf", *flags, "--drop-meta", "old.*").code == 0
    fields = gguf.GGUFReader("out.gguf").fields.items()
    assert {k: (f.types[0].name, f.contents()) for k, f in fields if k[:5] != "GGUF."} == {
        "n": ("STRING", "7"),
        "k": ("UINT64", 3),
        "f": ("FLOAT32", 5e5),
        "b": ("BOOL", False),
        "t": ("ARRAY", ["y=z"]),
        "a:b": ("STRING", "c"),
    }
    for bad in ("k:uint32=-1", "k:uint8=1.5", "k:bool=2", "k:json=[1", "k:float32=1e99"):
        assert "not of the type" in refused("usage", "convert", "in.gguf", "o.gguf", "--meta", bad)
    refused("not_found", "convert", "in.gguf", "o.gguf", "--drop-meta", "absent")
