"""numpy, SciPy and pandas read the text that we write, and we read theirs."""

import numpy as np
import pytest

import dltensor
from helpers import assert_same_bits, read_all

VALUES = np.random.default_rng(0).standard_normal((6, 6)) * 10.0 ** np.arange(-150, 150, 50)


@pytest.mark.parametrize(
    ("name", "delimiter"), [("t.csv", ","), ("t.tsv.gz", "\t"), ("t.txt", " ")]
)
def test_numpy(name, delimiter):
    np.savetxt(name, VALUES, delimiter=delimiter, header="a b\nc", footer="end")
    assert_same_bits(read_all(name)["t"], VALUES)
    dltensor.save(name, {"x": VALUES}, force=True)
    assert_same_bits(np.loadtxt(name, delimiter=delimiter), VALUES)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index": False, "header": False},
        {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"},
        {"sep": "\t", "encoding": "utf-16", "na_rep": "NULL"},
        {"sep": " ", "index": False, "header": False, "na_rep": "nan"},
        {"quoting": 1, "lineterminator": "\r\n"},
    ],
    ids=str,
)
@pytest.mark.parametrize("columns", [1, 6])
def test_pandas(options, columns):
    pandas = pytest.importorskip("pandas")
    values = VALUES[:, :columns].copy()
    values[2, 0] = np.nan
    pandas.DataFrame(values).to_csv("t.csv", **options)
    assert_same_bits(read_all("t.csv")["t"], values)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("kind", ["real", "integer", "complex"])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
def test_scipy(symmetry, kind, is_sparse):
    io, sparse = pytest.importorskip("scipy.io"), pytest.importorskip("scipy.sparse")
    by_kind = {"real": VALUES, "integer": np.arange(36).reshape(6, 6) % 4}
    half = by_kind.get(kind, VALUES + 1j * VALUES[::-1])
    other = {"symmetric": half.T, "skew-symmetric": -half.T, "hermitian": half.T.conj()}
    values = half + other.get(symmetry, 0)
    is_old = np.lib.NumpyVersion(pytest.importorskip("scipy").__version__) < "1.12.0"
    if is_old and (symmetry, kind, is_sparse) == ("skew-symmetric", "complex", False):
        pytest.skip("before 1.12 SciPy writes the diagonal too, and cannot read that itself")
    matrix = sparse.coo_matrix(values) if is_sparse else values
    # Before 1.12 it gives sparse values one digit too few to come back exactly.
    io.mmwrite("m.mtx", matrix, symmetry=symmetry, precision=17 if is_old else None)
    np.testing.assert_array_equal(read_all("m.mtx")["m"], values, strict=True)
    for name in ("out.mtx", "out.mtx.gz"):
        dltensor.convert("m.mtx", name)
        found = io.mmread(name)
        assert sparse.issparse(found) == is_sparse
        np.testing.assert_array_equal(found.toarray() if is_sparse else found, values, strict=True)


@pytest.mark.parametrize(
    "values",
    [np.array([[0.1, np.nan, -np.inf]], "f4"), np.array([[2**64 - 1]], "u8")],
    ids=["float32", "uint64"],
)
def test_scipy_reads_our_odd_values(values):
    dltensor.save("m.mtx", {"x": values})
    np.testing.assert_array_equal(pytest.importorskip("scipy.io").mmread("m.mtx"), values)
