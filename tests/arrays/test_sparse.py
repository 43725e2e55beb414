import zipfile

import numpy as np
import pytest
import scipy.sparse

import dltensor
from dltensor.arrays import sparse
from helpers import assert_holds, kinds, numpy_dtype, random_bits, read_all, write_sparse_npz

SPARSE = ["csr", "csc", "coo", "row_sparse"]
# Unsorted, with (0, 1) given twice.
MESSY = {
    "csr": {"data": [2.0, 1, 3, 7], "indices": [1, 0, 1, 2], "indptr": [0, 3, 3, 4]},
    "csc": {"data": [1.0, 2, 3, 7], "indices": [0, 0, 0, 2], "indptr": [0, 1, 3, 4, 4]},
    "coo": {"data": [7.0, 2, 1, 3], "indices": [[2, 0, 0, 0], [2, 1, 0, 1]]},
    "row_sparse": {"data": [[0.0, 0, 7, 0], [1, 2, 0, 0], [0, 3, 0, 0]], "indices": [2, 0, 0]},
}
MESSY_DENSE = np.array([[1.0, 5, 0, 0], [0, 0, 0, 0], [0, 0, 7, 0]])


def mostly_zero(name, shape):
    values = random_bits(name, shape).copy()
    values[np.random.default_rng(1).random(shape) < 0.8] = np.zeros((), numpy_dtype(name))
    return values


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", ["bfloat16", "bool", "complex128", "int4"])
@pytest.mark.parametrize("second", SPARSE)
@pytest.mark.parametrize("first", SPARSE)
def test_every_bit_survives_every_layout(first, second, name):
    tensors = {"m": mostly_zero(name, (23, 131)), "none": np.zeros((0, 4), numpy_dtype(name))}
    dltensor.save("dense.npz", tensors)
    dltensor.convert("dense.npz", "first.npz", stype=first, compress="gzip")
    report = dltensor.convert("first.npz", "second.h5", stype=second)
    assert {info.stype for info in report.tensors} == {second}
    assert_holds("first.npz", tensors)
    assert_holds("second.h5", tensors)


@pytest.mark.parametrize("stype", ["csr", "csc"])
def test_parts_equal_scipys(stype):
    values = np.nan_to_num(mostly_zero("int32", (40, 30)))
    np.save("m.npy", values)
    dltensor.convert("m.npy", "m.npz", stype=stype)
    expected = scipy.sparse.coo_array(values).asformat(stype)
    with np.load("m.npz") as archive:
        assert (archive["m/format"].item(), archive["m/shape"].tolist()) == (
            stype.encode(),
            [40, 30],
        )
        for role in ("data", "indices", "indptr"):
            assert np.array_equal(archive[f"m/{role}"], getattr(expected, role))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("target", ["npy", "params", "h5"])
@pytest.mark.parametrize("stype", SPARSE)
def test_repeats_add_up(stype, target, compression):
    write_sparse_npz("in.npz", stype, (3, 4), compression, **MESSY[stype])
    dltensor.convert("in.npz", f"m.{target}")
    assert_holds(f"m.{target}", {"m": MESSY_DENSE})


def test_repeats_add_up_before_a_cast():
    write_sparse_npz("in.npz", "coo", (2,), data=[0.6, 0.6], indices=[[1, 1]])
    dltensor.convert("in.npz", "out.npz", dtype="int8")
    assert read_all("out.npz")["m"].tolist() == [0, 1]


@pytest.mark.parametrize("target", ["out.npy", "out.npz", "out.params"])
@pytest.mark.parametrize(
    ("stype", "fault", "words"),
    [
        ("csr", {"indices": [1, 0, 1, 4]}, "index 4 is outside 0 to 3"),
        ("csr", {"indices": [1, -1, 1, 2]}, "index -1"),
        ("csr", {"indptr": [0, 3, 2, 4]}, "indptr does not rise"),
        ("csr", {"indptr": [0, 3, 3, 3]}, "indptr does not rise"),
        ("csr", {"indptr": [1, 3, 3, 4]}, "indptr does not rise"),
        ("csr", {"indptr": [0, 4]}, "indptr has shape 2, not 4"),
        ("csr", {"indices": [1.0, 0, 1, 2]}, "not integers"),
        ("coo", {"indices": [[3, 0, 0, 0], [2, 1, 0, 1]]}, "index 3 is outside 0 to 2"),
        ("row_sparse", {"indices": [3, 0, 0]}, "index 3"),
    ],
)
def test_bad_indices(stype, fault, words, target, refused):
    write_sparse_npz("in.npz", stype, (3, 4), **MESSY[stype] | fault)
    message = refused("damaged", "convert", "in.npz", target)
    assert words in message
    assert 'in.npz: "m"' in message


def test_a_vast_matrix_never_becomes_dense_unasked(dlt, refused):
    write_sparse_npz("in.npz", "coo", (10**6, 10**6), data=[1.0], indices=[[999_999], [5]])
    assert "--stype dense" in refused("limit", "convert", "in.npz", "out.safetensors")
    assert dlt("inspect", "in.npz", "--hash", "--json").json["tensors"][0]["sha256"] is None
    dltensor.convert("in.npz", "out.params")
    with dltensor.open("out.params") as file:
        assert (file["m"].stype, file["m"][-1, 4:7].tolist()) == ("csr", [0, 1, 0])


def test_a_layout_that_cannot_apply_is_listed():
    dltensor.save("in.npz", {"bias": np.ones(3), "m": np.eye(2)})
    report = dltensor.convert("in.npz", "out.npz", stype="csr")
    assert [info.stype for info in report.tensors] == ["dense", "csr"]
    assert kinds(report) == [("stype", "bias"), ("stype", "m")]
    assert "left as dense" in report.changes[0].message


def test_rows_too_large_for_memory_are_refused_with_their_size(refused):
    write_sparse_npz("in.npz", "coo", (2, 1 << 50), data=[1.0], indices=[[1], [5]])
    message = refused("limit", "load", "in.npz", "--stype", "row_sparse")
    assert 'in.npz: "m": as row_sparse its 1 stored rows take 8 PiB' in message


def test_an_indptr_too_large_for_memory_is_refused_with_its_size(refused):
    write_sparse_npz("in.npz", "coo", (1 << 50, 2), data=[1.0], indices=[[5], [1]])
    assert "8 PiB" in refused("limit", "convert", "in.npz", "out.npz", "--stype", "csr")


@pytest.mark.parametrize("width", [50, 1 << 53])  # the second leaves the quick sort no spare bits
@pytest.mark.parametrize("index_type", ["u1", "i4", "u8"])
def test_many_repeats_add_up_as_in_scipy(index_type, width):
    chance = np.random.default_rng(0)
    indices, data = chance.integers(0, 40, (2, 900)), chance.integers(-99, 99, 900)
    write_sparse_npz("in.npz", "coo", (40, width), data=data, indices=indices.astype(index_type))
    dltensor.convert("in.npz", "out.npz", stype="csr")
    expected = scipy.sparse.coo_array((data, indices), (40, width)).tocsr()
    with np.load("out.npz") as archive:
        for role in ("data", "indices", "indptr"):
            assert np.array_equal(archive[f"m/{role}"], getattr(expected, role))


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("most_held", [0, 1 << 20])
def test_columns_read_as_rows_are_not_read_over_and_over(most_held, monkeypatch):
    dltensor.save("dense.npz", tensors := {"m": mostly_zero("float32", (12, 300))})
    dltensor.convert("dense.npz", "in.npz", stype="csc")
    lines, pieces = [], sparse.csr_pieces

    def counting(entry, span, scratch):
        lines.append(span.stop - span.start)
        return pieces(entry, span, scratch)

    monkeypatch.setattr(sparse, "csr_pieces", counting)
    monkeypatch.setattr(sparse, "_MOST_HELD", most_held)
    dltensor.convert("in.npz", "out.npz", stype="dense")
    assert sum(lines) <= 4 * 300
    assert_holds("out.npz", tensors)
