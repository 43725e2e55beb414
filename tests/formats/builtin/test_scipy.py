import zipfile
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, flip_byte, run_python

CSR = {"format": b"csr", "shape": (2, 3), "data": [5.0, 7], "indices": [2, 0], "indptr": [0, 1, 2]}
COO = {"format": b"coo", "shape": (2, 3), "data": [5.0, 7], "row": [0, 1], "col": [2, 0]}
COORDS = {"format": b"coo", "shape": (2, 3), "data": [5.0, 7], "coords": [[0, 1], [2, 0]]}
BSR = CSR | {"format": b"bsr", "shape": (2, 6), "data": np.arange(4.0).reshape(2, 1, 2)}
DIA = {"format": b"dia", "shape": (2, 3), "data": [[9.0, 9, 5], [7, 9, 9]], "offsets": [2, -1]}
DENSE = np.array([[0, 0, 5.0], [7, 0, 0]])


@pytest.mark.parametrize(
    "members",
    [
        CSR | {"format": "csr", "shape": np.array([2, 3], "i4")},
        COO | {"row": np.array([0, 1], "u1"), "col": np.array([2, 0], ">i4")},
        DIA,
        DIA | {"data": np.asfortranarray(DIA["data"], ">f8")},
        DIA | {"data": [[9.0] * 4, [9, 9, 5, 9], [7, 9, 9, 9]], "offsets": [-(2**63), 2, -1]},
    ],
)
def test_members_of_unusual_types(members):
    np.savez("m.npz", **members)
    assert_holds("m.npz", {"m": DENSE})


def test_diagonals_narrower_than_the_matrix():
    np.savez("m.npz", **DIA | {"data": [[1.0], [2], [3]], "offsets": [1, 0, -1]})
    assert_holds("m.npz", {"m": np.array([[2.0, 0, 0], [3, 0, 0]])})


@pytest.mark.parametrize(
    ("members", "words"),
    [
        (CSR | {"indices": [3, 0]}, "index 3 is outside 0 to 2"),
        (CSR | {"shape": (3,), "indptr": [0, 1]}, "indptr does not rise from 0 to 2"),
        (CSR | {"indices": ["a", "b"]}, "indices holds strings"),
        (COO | {"col": [2]}, "row 2, col 1"),
        (COO | {"row": [0, -1]}, "index -1"),
        (COO | {"row": [0.0, 1]}, "row is float64"),
        (BSR | {"indices": [3, 0]}, "index 3 is outside 0 to 2"),
        (BSR | {"indptr": [0, 2, 1]}, "indptr does not rise"),
        (BSR | {"shape": (2, 7)}, "do not make a 2x7 matrix"),
        (DIA | {"offsets": [2]}, "offsets 1"),
    ],
)
def test_parts_that_contradict_each_other(members, words, refused):
    np.savez("m.npz", **members)
    message = refused("damaged", "convert", "m.npz", "out.npz", "--to", "scipy")
    assert words in message
    assert 'm.npz: "m"' in message


@pytest.mark.parametrize("members", [CSR, COO, BSR, DIA, COORDS])
def test_a_flipped_bit_in_any_member_fails_its_crc(members, refused):
    for role in members:
        np.savez("m.npz", **members)
        with zipfile.ZipFile("m.npz") as archive:
            crc = archive.getinfo(f"{role}.npy").CRC.to_bytes(4, "little")
        flip_byte("m.npz", Path("m.npz").read_bytes().rindex(crc))
        assert "CRC" in refused("damaged", "convert", "m.npz", "out.npz", "--to", "scipy")


def test_members_added_to_a_matrix_are_kept():
    np.savez("m.npz", **CSR, labels=[1, 2], m=[3], names=["a"])
    assert_holds("m.npz", {"m": DENSE, "labels": np.array([1, 2]), "m/m": np.array([3])})


@pytest.mark.parametrize("word", [np.arange(3), b"csr", b"v2"])
def test_an_archive_that_merely_has_a_member_named_format(word, refused):
    np.savez("m.npz", format=word, data=[1.0], shape=[1])
    with dltensor.open("m.npz") as file:
        assert (file.format, file["data"].shape) == ("npz", (1,))
    assert "SciPy" in refused("unknown_format", "inspect", "m.npz", "--from", "scipy")


def test_neither_scipy_nor_numpy_is_needed_to_list():
    np.savez_compressed("m.npz", **COO)
    code = (
        "import sys, dltensor; dltensor.open('m.npz'); print({'numpy', 'scipy'} & {*sys.modules})"
    )
    assert run_python(code) == "set()"
