"""SciPy reads what we write, and we read what it and MATLAB wrote."""

from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, assert_same_bits, kinds, random_bits, read_all

sparse = pytest.importorskip("scipy.sparse")
io = pytest.importorskip("scipy.io")

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float32", "float64"]
DTYPES += ["complex64", "complex128"]
# SciPy installs its own test files, which MATLAB 4 to 8 wrote on machines of both byte orders.
MATLAB_FILES = Path(io.__file__).parent / "matlab" / "tests" / "data"
DAMAGED = {"bad_miuint32", "corrupted_zlib_checksum", "corrupted_zlib_data", "debigged_m4"}
DAMAGED |= {"malformed1"}
BEYOND_SCIPY = {"testhdf5_7.4_GLNX86", "bad_miutf8_array_name"}


def mostly_zero(shape, dtype="float64"):
    chance = np.random.default_rng(0)
    values = chance.integers(1, 99, shape) * (chance.random(shape) < 0.3)
    return (values * (1 + 2j) if "complex" in dtype else values).astype(dtype)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("shape", [(12, 18), (18, 6), (0, 6)])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_we_read_each_layout(layout, shape, compressed):
    values = mostly_zero(shape, "complex64" if compressed else "int16")
    matrix = sparse.coo_matrix(values)
    matrix = matrix.tobsr((2, 3)) if layout == "bsr" else matrix.asformat(layout)
    sparse.save_npz("m.npz", matrix, compressed)
    with dltensor.open("m.npz") as file:
        assert (file.format, file["m"].stype) == ("scipy", layout if "cs" in layout else "coo")
    assert_holds("m.npz", {"m": values})
    dltensor.convert("m.npz", "out.npz", to_format="scipy")
    assert_same_bits(sparse.load_npz("out.npz").toarray(), values)


@pytest.mark.parametrize(("layout", "shape"), [("csr", (9,)), ("coo", (9,)), ("coo", (3, 4, 5))])
def test_other_ranks_both_ways(layout, shape):
    pytest.importorskip("scipy", "1.17", "SciPy saves and loads these ranks from 1.17")
    values = mostly_zero(shape)
    sparse.save_npz("m.npz", sparse.coo_array(values).asformat(layout))
    assert_holds("m.npz", {"m": values})
    dltensor.save("out.npz", {"m": values}, to_format="scipy")
    assert_same_bits(sparse.load_npz("out.npz").toarray(), values)


@pytest.mark.parametrize("stype", [None, "csc", "coo"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_load_npz_reads_ours(dtype, stype):
    np.save("m.npy", values := mostly_zero((7, 9), dtype))
    dltensor.convert("m.npy", "m.npz", to_format="scipy", stype=stype, compress=stype and "gzip")
    matrix = sparse.load_npz("m.npz")
    assert matrix.format == (stype or "csr")
    assert_same_bits(matrix.toarray(), values)


def test_indices_beyond_32_bits():
    sparse.save_npz("m.npz", sparse.coo_array(([2.5], ([1], [1 << 33])), (2, 1 << 34)))
    dltensor.convert("m.npz", "out.npz", to_format="scipy", stype="csr")
    assert sparse.load_npz("out.npz").indices.tolist() == [1 << 33]


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_every_class_both_ways(compress):
    tensors = {dtype: random_bits(dtype, (5, 3, 7)) for dtype in DTYPES}
    tensors |= {name: mostly_zero((5, 3, 7), name) for name in ("complex64", "complex128")}
    tensors |= {"row": np.ones((1, 3), "i1"), "none": np.zeros((0, 3), "c8")}
    io.savemat("theirs.mat", tensors, do_compression=bool(compress))
    assert_holds("theirs.mat", tensors)
    dltensor.convert("theirs.mat", "ours.mat", compress=compress)
    loaded = io.loadmat("ours.mat")
    assert ("bool", (5, 3, 7), "logical") in io.whosmat("ours.mat")
    for name, values in tensors.items():
        assert_same_bits(loaded[name], values.view("u1") if name == "bool" else values)


@pytest.mark.parametrize("compress", [None, "gzip:1"])
@pytest.mark.parametrize("dtype", ["bool", "float64", "complex128"])
def test_sparse_variables_both_ways(dtype, compress):
    tensors = {"m": mostly_zero((9, 14), dtype), "zeros": np.zeros((3, 2), dtype)}
    variables = {name: sparse.csc_array(values) for name, values in tensors.items()}
    io.savemat("theirs.mat", variables, do_compression=bool(compress))
    assert_holds("theirs.mat", tensors)
    dltensor.convert("theirs.mat", "rows.npz", stype="csr")
    dltensor.convert("rows.npz", "ours.mat", compress=compress)
    loaded = io.loadmat("ours.mat")
    for name, values in tensors.items():
        assert np.array_equal(loaded[name].toarray(), values)
        # SciPy 1.15 and 1.16 give coo, which never claims to be canonical.
        assert loaded[name].format == "coo" or loaded[name].has_canonical_format


def test_matlab_gets_no_repeats_and_no_stored_zeros():
    parts = ([2.0, 1, -2, 0, 4], [1, 0, 1, 0, 2], [0, 3, 5])
    sparse.save_npz("m.npz", sparse.csc_array(parts, (3, 2)))
    assert kinds(dltensor.convert("m.npz", "m.mat")) == [("stype", "m")]
    found = io.loadmat("m.mat")["m"]
    rows = found.row if found.format == "coo" else found.indices
    assert [part.tolist() for part in (found.data, rows)] == [[1, 4], [0, 2]]


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_dotted_names_are_structs(compress):
    long = "n" * 63
    tensors = {"net.w": np.eye(2), "step": np.array(7), f"net.head.{long}": np.arange(3) * 1j}
    dltensor.save("out.mat", tensors, compress=compress)
    loaded = io.loadmat("out.mat", simplify_cells=True)
    assert (loaded["step"], loaded["net"]["w"].tolist()) == (7, [[1, 0], [0, 1]])
    assert loaded["net"]["head"][long].tolist() == [0, 1j, 2j]


def test_version_4():
    tensors = {"a": mostly_zero((3, 4), "int16"), "z": mostly_zero((2, 5), "complex128")}
    io.savemat("old.mat", tensors | {"s": sparse.csr_array(tensors["z"]), "t": "hi"}, format="4")
    assert_holds("old.mat", tensors | {"a": tensors["a"].astype("f8"), "s": tensors["z"]})


def numbers_in(name, value):
    """What loadmat found, under our names."""
    if sparse.issparse(value):
        yield name, value.toarray()
    elif type(value) is np.ndarray and value.dtype.names:
        for at, element in enumerate(value.ravel("F")):
            stem = name if value.size == 1 else f"{name}.{at}"
            for field in value.dtype.names:
                yield from numbers_in(f"{stem}.{field}", element[field])
    elif type(value) is np.ndarray and value.dtype.kind in "biufc":
        yield name, value


@pytest.mark.parametrize("path", sorted(MATLAB_FILES.glob("*.mat")), ids=lambda path: path.stem)
def test_files_from_matlab(path):
    if path.stem in DAMAGED:
        with pytest.raises((dltensor.DamagedError, dltensor.TruncatedError)):
            read_all(path)
        return
    found = read_all(path)
    if path.stem not in BEYOND_SCIPY:
        loaded = {name: value for name, value in io.loadmat(path).items() if name[:2] != "__"}
        expected = dict(pair for item in loaded.items() for pair in numbers_in(*item))
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            assert np.array_equal(found[name], values) or found[name].size == values.size == 0
