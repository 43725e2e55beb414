import functools
import gzip
import zipfile
from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import assert_results_and_refusals
from dltensor.formats.shared.text import parsing
from helpers import assert_same_bits, random_bits, read_all, write_sparse_npz

BANNER = "%%MatrixMarket matrix "


@pytest.fixture(autouse=True, params=["whole", "in blocks"])
def _any_blocks(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(parsing, "BLOCK_BYTES", 8)
        monkeypatch.setattr(parsing, "MEMORY_BYTES", 16)


def read(text):
    Path("m.mtx").write_text(BANNER + text)
    return read_all("m.mtx")["m"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate real general\n2 2 3\n2 1 1.5D+02\n1 2 -1\n2 1 1\n", [[0, -1], [151.0, 0]]),
        ("Coordinate REAL General\r\n%\r\n\r\n 1 2 1\r\n% x\r\n1\t2  inf", [[0, np.inf]]),
        ("coordinate integer general\n1 1 1\n1.0 1e0 9007199254740993\n", [[2**53 + 1]]),
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n", [[1.0, 1], [1, 0]]),
        ("coordinate integer symmetric\n2 2 1\n1 2 3\n", [[0, 3], [3, 0]]),
        ("coordinate integer skew-symmetric\n2 2 1\n2 1 3\n", [[0, -3], [3, 0]]),
        ("coordinate complex hermitian\n2 2 2\n1 1 5 0\n2 1 1 2\n", [[5, 1 - 2j], [1 + 2j, 0]]),
        ("coordinate real general\n1 2 0\n", [[0.0, 0]]),
        ("array integer general\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),
        ("array integer symmetric\n2 2\n1\n2\n3\n", [[1, 2], [2, 3]]),
        ("array integer skew-symmetric\n3 3\n1\n2\n3\n", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        ("array complex hermitian\n2 2\n1 0\n2 3\n4 0\n", [[1, 2 - 3j], [2 + 3j, 4]]),
        ("array real general\n0 3\n", np.empty((0, 3))),
    ],
    ids=repr,
)
def test_every_layout_field_and_symmetry(text, expected):
    assert_same_bits(read(text), np.array(expected))


@pytest.mark.parametrize(("symmetry", "sign"), [("symmetric", 1), ("skew-symmetric", -1)])
def test_any_box_of_a_mirrored_array(symmetry, sign):
    half = np.tril(np.arange(1, 50).reshape(7, 7), 0 if sign > 0 else -1)
    full = half + sign * np.tril(half, -1).T
    read(f"array integer {symmetry}\n7 7\n" + "".join(f"{v}\n" for v in half.T.flat if v))
    with dltensor.open("m.mtx") as file:
        for box in np.s_[:, :], np.s_[4:, :3], np.s_[:3, 4:], np.s_[2:5, 1:6], np.s_[3, 3:4]:
            assert_same_bits(file["m"][box], full[box])


def test_comments_are_metadata_and_content_decides_the_format():
    text = BANNER + "coordinate real general\n% one\n%\n%two\n1 1 1\n1 1 2\n"
    Path("m").write_bytes(gzip.compress(text.encode("utf-16")))
    with dltensor.open("m") as file:
        assert (file.format, file.metadata) == ("mtx", {"comments": "one\ntwo"})
        assert file["m"].stype == "coo"


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("coordinate integer general\n2 2 1\n1 1 1.7\n", "damaged", 'line 3, column 3: "1.7"'),
        ("coordinate integer general\n2 2 1\n1 1 " + "9" * 19, "damaged", "not an integer from"),
        ("coordinate real general\n2 2 2\n1 1 1\n0 1 1\n", "damaged", "line 4.*a row from 1 to 2"),
        ("coordinate real general\n2 3 1\n1 4 1\n", "damaged", "a column from 1 to 3"),
        ("coordinate real general\n2 2 1\n1 1 1,5\n", "damaged", '"1,5" is not a number'),
        ("coordinate real general\n2 2 1\n1 1 1e999\n", "damaged", "too large"),
        ("coordinate real general\n2 2 1\n1 1 1 2\n", "damaged", "3 numbers, not 4"),
        ("coordinate real general\n2 2 1\n1 1 1\n2 2 1\n", "damaged", "more than the 1 entr"),
        ("coordinate real general\n2 2\n", "damaged", "rows, columns, entries"),
        ("coordinate real symmetric\n2 3 0\n", "damaged", "not square"),
        ("coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n", "damaged", "both sides"),
        ("coordinate real skew-symmetric\n2 2 1\n1 1 1\n", "damaged", "diagonal"),
        (f"array integer skew-symmetric\n2 2\n{-(2**63)}\n", "damaged", "no negative"),
        ("coordinate quaternion general\n2 2 0\n", "unsupported", '"quaternion"'),
        ("array real general\n99999999 99999999\n1\n", "truncated", "it has 1 of the 9,999"),
    ],
    ids=repr,
)
def test_refusals(text, kind, message):
    with pytest.raises(dltensor.DltError, match=message) as refusal:
        read(text)
    assert refusal.value.kind == kind


def test_a_cut_file_is_truncated():
    whole = (BANNER + "coordinate real general\n% note\n12 12 2\n1 1 -1.5e-07\n12 10 -2\n").encode()
    packed = gzip.compress(whole)
    cuts = [whole[:n] for n in range(1, len(whole) - 1)]
    for name, parts in ("m.mtx", cuts), ("m.mtx.gz", [packed[:n] for n in range(2, len(packed))]):
        for part in parts:
            Path(name).write_bytes(part)
            with pytest.raises(dltensor.TruncatedError):
                read_all(name)


@pytest.mark.parametrize(
    "whole",
    [
        "coordinate complex hermitian\n3 3 2\n1 1 1 0\n3 2 1 2\n",
        "array real symmetric\n2 2\n1\n2\n3\n",
    ],
)
def test_altered_files_end_in_a_result_or_our_error(whole):
    texts = (
        whole[:at] + new + whole[at + 1 :] for at in range(len(whole)) for new in "09 \n-.%xe\xa0"
    )
    assert_results_and_refusals(functools.partial(read, text) for text in texts)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("stype", ["dense", "coo"])
@pytest.mark.parametrize(
    ("name", "wide"),
    [("bool", "i8"), ("int4", "i8"), ("uint64", "u8"), ("bfloat16", "f8"), ("complex64", "c16")],
)
def test_written_values_read_back_exactly(name, wide, stype):
    dltensor.save("in.npy", {"x": (values := random_bits(name, (9, 14)))})
    dltensor.convert("in.npy", "m.mtx.gz", stype=stype)
    with np.errstate(invalid="ignore"):
        expected = values.astype(wide)
    np.testing.assert_array_equal(read_all("m.mtx.gz")["m"], expected, strict=True)


@pytest.mark.usefixtures("tiny_boxes")
def test_repeats_are_added_in_the_source_dtype_and_a_vector_is_a_column():
    parts = {"data": np.array([True, True, True]), "indices": np.array([[255, 0, 255]], "u1")}
    write_sparse_npz("in.npz", "coo", (300,), zipfile.ZIP_DEFLATED, **parts)
    dltensor.convert("in.npz", "m.mtx")
    expected = BANNER + "coordinate integer general\n300 1 2\n1 1 1\n256 1 1\n"
    assert Path("m.mtx").read_text() == expected
