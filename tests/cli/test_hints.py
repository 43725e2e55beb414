"""Advice in an error leads to a command that works."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import dltensor
from helpers import read_all


def test_a_sparse_complex_matrix_is_advised_a_cast_that_keeps_its_values(dlt):
    matrix = scipy.sparse.csr_array(([1 + 2j], ([3], [4])), (40_000, 40_000), np.complex64)
    scipy.sparse.save_npz("m.npz", matrix)
    flags = re.search("sparse with (.*)", dlt("convert", "m.npz", "m.mat").err)[1]
    assert dlt("convert", "m.npz", "m.mat", *shlex.split(flags)).code == 0
    assert scipy.io.loadmat("m.mat", spmatrix=False)["m"].tocsr()[3, 4] == 1 + 2j


def test_a_column_with_thousands_is_advised_flags_that_read_it(dlt):
    Path("a.csv").write_text("1,000\n2,000\n")
    flags = re.search("or (--delimiter tab.*) for", dlt("convert", "a.csv", "a.npy").err)[1]
    assert dlt("convert", "a.csv", "a.npy", *flags.split()).code == 0
    assert read_all("a.npy")["a"].ravel().tolist() == [1000, 2000]


@pytest.mark.parametrize(
    ("spec", "output"), [("4x4", "a.mat"), ("w=2x2x2", "a.csv"), ("w=4:c64", "a.gguf")]
)
def test_alloc_is_not_advised_the_flags_of_convert(dlt, spec, output):
    done = dlt("alloc", spec, "-o", output)
    assert done.code == 2
    assert " -" not in done.err


def test_the_only_tensor_is_not_to_be_left_out(dlt):
    cube = np.ones((2, 2, 2, 2, 2), "f4")
    dltensor.save("one.npz", {"a": cube})
    dltensor.save("two.npz", {"a": cube, "b": cube[0]})
    assert " -x" not in dlt("convert", "one.npz", "a.gguf").err
    assert " -x" in dlt("convert", "two.npz", "a.gguf").err
