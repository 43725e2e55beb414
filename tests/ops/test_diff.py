"""`dlt diff`, and the ways in which other tools have said "same" wrongly."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dltensor
from helpers import DTYPE_NAMES, flip_byte, random_bits, write_sparse_npz

MATRIX = np.arange(1.0, 601).reshape(20, 30)


def compare(a, b, **options):
    for path, tensors in (("a.npz", a), ("b.safetensors", b)):
        tensors = tensors if isinstance(tensors, dict) else {"x": np.asarray(tensors)}
        dltensor.save(path, tensors, force=True, to_format="npz" if path == "a.npz" else "hdf5")
    return dltensor.diff("a.npz", "b.safetensors", **options)


def test_every_tensor_is_compared_and_counted(dlt):
    a = {f"t{n}": np.full(3, n, "f4") for n in range(104)}
    compare(a, a | {"t103": np.array([103, 103, 104], "f4")})
    outcome = dlt("diff", "a.npz", "b.safetensors", "--json")
    assert (outcome.code, outcome.json["same"], outcome.json["compared"]) == (1, False, 104)
    (found,) = outcome.json["different"]
    assert [found[key] for key in ("name", "reason", "count", "max_abs", "first_index")] == [
        "t103",
        "values",
        1,
        1,
        [2],
    ]
    text = dlt("diff", "a.npz", "b.safetensors").out
    assert "104 tensors compared, 1 different" in text
    assert "t102" not in text
    assert dlt("diff", "a.npz", "a.npz")[:2] == (0, "same: 104 tensors compared\n")


def test_an_array_is_not_its_reverse():
    assert compare(np.arange(6), np.arange(6)[::-1]).different[0].count == 6


@pytest.mark.parametrize("shape", [(1, 6), (6, 1), (2, 3), (1,), ()])
def test_shapes_that_would_broadcast_or_reshape(shape):
    (found,) = compare(np.zeros(6), np.zeros(shape)).different
    assert (found.reason, found.count, found.max_abs) == ("shape", None, None)


def test_names_that_collide_are_refused():
    with pytest.raises(dltensor.CollisionError, match='"a1" and "a2"'):
        compare({"a1": MATRIX, "a2": MATRIX}, {"a": MATRIX}, rename=r"s/\d//")


@pytest.mark.parametrize("sides", [("a.pt", "b.pt"), ("b.pt", "a.pt"), ("a.pt", "a.pt")])
def test_a_failed_checksum_is_an_error_and_not_a_difference(sides, refused):
    for path in ("a.pt", "b.pt"):
        dltensor.save(path, {"x": MATRIX})
    flip_byte("a.pt", 2000)
    assert 'a.pt: "x": damaged' in refused("damaged", "diff", *sides)


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype(name):
    values = random_bits(name, (40,))
    assert compare(values, values).same
    assert not compare(values, values[::-1]).same


@pytest.mark.parametrize(
    ("a", "b", "max_abs"),
    [
        (np.int64(2**62 + 1), np.int64(2**62), 1),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2.0**64),
        (np.uint64(2**64 - 1), np.int64(-1), 2.0**64),
        (np.uint64(2**63), np.int64(2**63 - 1), 1),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.int64(2**60), np.float32(2**60), None),
        (np.uint8(1), np.uint8(2), 1),
        (np.int8(1), np.True_, None),
        (0.0, -0.0, None),
        (math.nan, -math.nan, None),
        (math.inf, np.float16("inf"), None),
        (math.inf, -math.inf, math.inf),
        (math.nan, 1.0, math.nan),
        (5e-324, 0.0, 5e-324),
        (1e308, -1e308, math.inf),
        (complex(math.nan, 1), complex(math.nan, 2), math.nan),
        (3 + 4j, 3.0, 4),
        (np.float32(0.5), ml_dtypes.bfloat16(0.5), None),
    ],
)
def test_exactness(a, b, max_abs):
    found = [each.max_abs for each in compare(a, b, ignore_dtype=True).different]
    np.testing.assert_equal(found, [] if max_abs is None else [max_abs])


@pytest.mark.usefixtures("tiny_boxes")
@given(
    arrays.arrays(
        "f8", (2, 7, 9), elements=st.sampled_from([0, 1, 1.05, -2, 40, 43, np.nan, np.inf])
    ),
    st.sampled_from([0, 0.1]),
    st.sampled_from([0, 0.072]),
)
def test_figures_agree_with_numpy(both, atol, rtol):
    a, b = both
    np.save("a.npy", np.asfortranarray(a))
    dltensor.save("b.h5", {"other": b}, compress="gzip", chunks="4x4", force=True)
    report = dltensor.diff("a.npy", "b.h5", atol=atol, rtol=rtol)
    far = ~np.isclose(a, b, rtol, atol, equal_nan=True)
    assert report.same == (not far.any())
    for found in report.different:
        assert (found.count, found.first_index) == (far.sum(), tuple(np.argwhere(far)[0]))
        a, b = (side[np.isfinite(both).all(0)] for side in both)
        if a.any() and b.any():
            norm = np.linalg.norm
            assert found.relative_l2 == pytest.approx(norm(a - b) / norm(b))
            assert found.cosine == pytest.approx(a @ b / norm(a) / norm(b))


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_figures_of_extreme_values(scale):
    (found,) = compare(MATRIX * scale * -2, MATRIX * scale).different
    assert (found.relative_l2, found.cosine) == pytest.approx((3, -1))


def test_dtypes_and_the_order_of_findings():
    a = dict.fromkeys(["dtype", "slight", "gross", "nan", "shape"], MATRIX)
    changed = [MATRIX.astype("f4"), MATRIX + 0.1, MATRIX * 2, MATRIX * np.nan, MATRIX[1:]]
    b = dict(zip(a, changed, strict=True))
    assert [found.name for found in compare(a, b).different] == list(reversed(a))
    assert compare(a, b, ignore_dtype=True, atol=0.2, include=["dtype", "slight"]).same


def test_renames_and_transposes_are_pointed_out(dlt):
    square, cube = MATRIX[:, :20], MATRIX.reshape(4, 5, 30)
    a = {"old": MATRIX, "gone": MATRIX + 1, "kernel": -MATRIX, "w": MATRIX, "s": square, "c": cube}
    b = {"new": MATRIX, "come": MATRIX + 2, "weight": -MATRIX.T, "w": MATRIX.T, "s": square.T}
    report = compare(a, b | {"c": cube.transpose(1, 2, 0)})
    assert (report.only_in_a, report.only_in_b) == (
        ["old", "gone", "kernel"],
        ["new", "come", "weight"],
    )
    assert [(m.a, m.b, m.transposed) for m in report.lookalikes] == [
        ("old", "new", None),
        ("kernel", "weight", (1, 0)),
    ]
    assert {d.name: d.transposed for d in report.different} == {
        "w": (1, 0),
        "s": (1, 0),
        "c": (1, 2, 0),
    }
    text = dlt("diff", "a.npz", "b.safetensors").out
    assert 'renamed? equals "new" in B' in text
    assert "shape 20x30 against 30x20; equal once transposed (1,0)" in text
    for name in ("old", "new"):
        assert compare(a, b, rename="s/old/new/", include=name).compared == 1
    assert compare(MATRIX, MATRIX.reshape(30, 20)).different[0].transposed is None


def test_lone_tensors_are_compared_whatever_their_names(dlt):
    assert compare({"p": MATRIX}, {"q": MATRIX}).same
    assert not compare({"p": MATRIX}, {"q": MATRIX, "r": MATRIX}).same
    np.save("lone.npy", MATRIX)
    MATRIX.tofile("lone.bin")
    for paths in (["lone.npy", "b.safetensors"], ["b.safetensors", "lone.npy"]):
        assert dlt("diff", *paths, "-i", "r").code == 0
    assert dlt("diff", "lone.npy", "lone.bin", "--raw", "f64:20x30").code == 0


def test_sparse_against_sparse_never_goes_dense():
    shape, far = (10**6, 10**6), 999_999
    write_sparse_npz(
        "a.npz", "coo", shape, data=[1.0, 2, 3, 0], indices=[[far, 5, 5, 0], [far, 7, 7, 0]]
    )
    for stype in ("csr", "csc"):
        dltensor.convert("a.npz", "b.h5", stype=stype, force=True)
        assert dltensor.diff("a.npz", "b.h5").same
    write_sparse_npz("c.npz", "coo", shape, data=[5.0, 4], indices=[[5, 8], [7, 9]])
    (found,) = dltensor.diff("b.h5", "c.npz").different
    assert (found.count, found.first_index, found.max_abs) == (2, (8, 9), 4)


def test_sparse_against_dense_and_shards():
    dltensor.save("a.npz", {"x": np.eye(9), "y": MATRIX})
    dltensor.convert("a.npz", "b.pt", stype="csr", shard_size=500)
    assert dltensor.diff("a.npz", "b.pt").compared == 2
    assert dltensor.diff("b.pt", "a.npz").same


def test_what_cannot_be_compared_is_said(dlt, refused):
    np.savez("a.npz", x=MATRIX, labels=np.zeros(1, "M8[D]"))
    assert "not compared: labels" in dlt("diff", "a.npz", "a.npz").out
    assert "no tensors" in refused("usage", "diff", "a.npz", "a.npz", "-x", "x")
    assert "--atol" in refused("usage", "diff", "a.npz", "a.npz", "--atol", "nan")


def test_the_overall_error_covers_every_float_tensor():
    b = {"x": np.array([3.0, 4.0]), "same": np.array([12.0, 0.0]), "ids": np.array([900])}
    np.savez("a.npz", **b | {"x": np.array([3.0, 5.0]), "ids": np.array([1])})
    np.savez("b.npz", **b)
    assert dltensor.diff("a.npz", "b.npz").relative_l2 == pytest.approx(1 / 13)
    assert dltensor.diff("b.npz", "b.npz").relative_l2 is None
