"""What other libraries pickle, in bare pickles and in NumPy's files."""

import argparse
import gzip
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import dltensor
from helpers import assert_holds, flip_byte, random_bits, read_all, run_python

VALUES = np.arange(12, dtype="f4").reshape(3, 4)
SPARSE = VALUES * (VALUES % 3 == 1)


@pytest.fixture
def listing(dlt):
    return lambda path: dlt("inspect", path, "--json").json


def dump(root, protocol=4):
    Path("x.pkl").write_bytes(pickle.dumps(root, protocol))
    return "x.pkl"


class Appended(np.ndarray):
    def __reduce__(self):
        make, args, state = super().__reduce__()
        return make, args, (*state, ["metres"])


class Nested(np.ndarray):
    def __reduce__(self):
        make, args, state = super().__reduce__()
        return make, args, (state, {"errors": np.ones(2)})


class Private(np.ndarray):
    def __reduce__(self):
        return (*super().__reduce__()[:2], {"text": "0 1 2"})


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("word", ["csr", "csc", "coo", "bsr", "dia"])
def test_a_sparse_matrix_is_one_tensor(word, kind, protocol):
    path = dump({"m": getattr(scipy.sparse, f"{word}_{kind}")(SPARSE)}, protocol)
    dltensor.convert(path, "out.npz", stype="dense")
    assert_holds("out.npz", {"m": SPARSE})
    with dltensor.open(path) as file:
        assert file["m"].stype == (word if word in ("csr", "csc") else "coo")


@pytest.mark.parametrize("word", ["lil", "dok"])
def test_other_sparse_layouts_are_named(word, listing):
    found = listing(dump({"m": scipy.sparse.csr_array(SPARSE).asformat(word), "w": VALUES}))
    assert f"SciPy sparse matrix ({word})" in found["others"][0]["kind"]
    assert (len(found["tensors"]), found["metadata"]) == (1, {})


def test_pickled_sparse_indices_are_checked(refused):
    matrix = scipy.sparse.csr_array(SPARSE)
    matrix.indices[0] = 9
    assert '"m"' in refused("damaged", "convert", dump({"m": matrix}), "out.npz")


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_masked_array_keeps_its_mask(order, protocol, listing):
    masked = np.ma.array(np.asarray(VALUES, order=order), mask=SPARSE > 0)
    assert_holds(dump({"t": masked}, protocol), {"t": VALUES, "t.mask": SPARSE > 0})
    assert '"t": a masked array' in listing("x.pkl")["warnings"][0]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_of_ndarray(listing):
    root = {kind.__name__: VALUES.view(kind) for kind in (np.matrix, Appended, Nested, Private)}
    root["table"] = np.rec.fromarrays([[1], [2.0]], names="a,b")
    assert_holds(dump(root), dict.fromkeys(["matrix", "Appended", "Nested"], VALUES))
    found = listing("x.pkl")
    assert [warning.split(":")[0] for warning in found["warnings"]] == ['"Appended"', '"Nested"']
    others = {other["name"]: other["kind"] for other in found["others"]}
    assert others.keys() == {"Private", "table", "Nested.1.errors"}
    assert ("Private" in others["Private"], others["table"]) == (True, "numpy array of records")


def test_a_data_frame_is_not_taken_apart_in_silence(dlt):
    pandas = pytest.importorskip("pandas")
    outcome = dlt("convert", dump({"df": pandas.DataFrame({"a": [1.0], "b": [2]})}), "out.npz")
    assert outcome.code == 0
    assert "DataFrame is not understood" in outcome.err
    assert "transposed" in outcome.err


def test_only_unknown_objects_with_data_bring_a_warning(listing):
    root = {
        "fitted": Thing(coef=VALUES, inner=Thing(bias=VALUES[0])),
        "hidden": Thing(size=3, _blob=bytes(5000)),
        "settings": Thing(rate=0.1, _cache=None),
        "args": argparse.Namespace(mean=VALUES),
    }
    (warning,) = listing(dump(root))["warnings"]
    assert warning.startswith('"fitted", "hidden": ')
    assert "Thing is not understood" in warning


@pytest.mark.parametrize(("dtype", "count"), [("u2", 1), ("f4", 0)])
def test_paddles_bfloat16_brings_a_warning(dtype, count, listing):
    path = dump({"w": np.ones(2, dtype), "StructuredToParameterName@@": {"w": "w_0"}})
    assert ["bfloat16" in warning for warning in listing(path)["warnings"]] == [True] * count
    assert not listing(dump({"w": np.ones(2, dtype)}))["warnings"]


@pytest.mark.parametrize("compress", [0, "zlib", "gzip", "bz2", "xz", "lzma"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_joblib(compress, protocol, listing):
    joblib = pytest.importorskip("joblib")
    arrays = {
        "c": random_bits("float32", (300, 40)),
        "fortran": np.asfortranarray(VALUES),
        "empty": np.ones((0, 2)),
        "lone": np.array(True),
        "bfloat16": random_bits("bfloat16", (4,)),
    }
    others = {"text": np.array(["abc"]), "days": np.zeros(3, "M8[D]"), "rows": np.ones(2, "i1,f8")}
    more = {"ragged": np.array([VALUES, 1], object), "big": VALUES.astype(">f4")}
    joblib.dump(others | more | arrays, "m.joblib", compress, protocol)
    assert_holds("m.joblib", {"ragged.0": VALUES, "big": VALUES} | arrays)
    found = listing("m.joblib")
    assert ([other["name"] for other in found["others"]], found["warnings"]) == (list(others), [])
    assert "joblib.numpy_pickle.NumpyArrayWrapper" in found["foreign_globals"]
    Path("m.joblib").write_bytes(Path("m.joblib").read_bytes()[:-100])
    if compress != "bz2":  # of which nothing can be told before the end of a block
        with pytest.raises(dltensor.TruncatedError):
            read_all("m.joblib")


def test_joblib_with_lz4_is_refused_by_name(refused):
    pytest.importorskip("lz4")
    pytest.importorskip("joblib").dump({"w": VALUES}, "m.joblib", "lz4")
    assert "lz4 -d" in refused("unsupported", "inspect", "m.joblib")


def test_a_compressed_pickle_is_checked_and_closed():
    Path("x.pkl.gz").write_bytes(gzip.compress(pickle.dumps({"w": np.ones(9000)}), 0))
    with dltensor.open("x.pkl.gz") as file:
        tensor = file["w"]
        assert tensor[8999] == 1
    with pytest.raises(dltensor.UsageError, match="closed"):
        tensor[0]
    flip_byte("x.pkl.gz", 50_000)
    with pytest.raises(dltensor.DamagedError):
        read_all("x.pkl.gz")


def test_a_dict_in_an_npy(listing):
    np.save("x.npy", {"w": VALUES, "layer": {"b": VALUES[0]}, "epoch": 3, "trap": Trap()})
    assert_holds("x.npy", {"w": VALUES, "layer.b": VALUES[0]})
    found = listing("x.npy")
    assert found["metadata"] == {"epoch": 3}
    assert f"{os.mkdir.__module__}.mkdir" in found["foreign_globals"]
    assert not Path("ran").exists()
    code = "import dltensor, sys; print(len(dltensor.open('x.npy')), 'numpy' in sys.modules)"
    assert run_python(code) == "2 False"


def test_arrays_after_a_pickle_in_an_npy():
    with open("x.npy", "wb") as file:
        np.save(file, {"w": VALUES})
        np.save(file, VALUES[0])
    assert_holds("x.npy", {"1": VALUES[0], "0.w": VALUES})


def test_a_cut_pickle_in_an_npy(refused):
    np.save("x.npy", {"w": VALUES})
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-30])
    refused("truncated", "inspect", "x.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_objects_in_an_npz(save, listing):
    large, rows = random_bits("float32", (100, 100)), np.array([(Trap(), 1)], "O,i4")
    members = {"p.w": VALUES, "p": {"w": large}, "rows": rows, "names": np.array(["a"], object)}
    save("x.npz", **members)
    assert_holds("x.npz", {"p.w": VALUES, "p.w#2": large})
    found = listing("x.npz")
    assert [other["kind"] for other in found["others"]] == ["records", "pickled objects"]
    assert f"{os.mkdir.__module__}.mkdir" in found["foreign_globals"]


def test_a_pickle_beyond_the_limits_leaves_the_other_members_readable(listing):
    nested = [VALUES]
    for _ in range(210):
        nested = [nested, {}]
    np.savez("x.npz", w=VALUES, deep={"a": nested})
    assert_holds("x.npz", {"w": VALUES})
    assert '"deep": its pickle is not read' in listing("x.npz")["warnings"][0]


def test_bytes_around_a_zip_are_counted(listing):
    with open("x.npz", "wb") as file:
        np.savez(file, w=np.zeros(2))
        before = file.tell()
        np.savez(file, w=np.ones(2))
        file.write(b"end")
    assert_holds("x.npz", {"w": np.ones(2)})
    first, second = listing("x.npz")["warnings"]
    assert f"{before} bytes before" in first
    assert "3 bytes after" in second
