"""`inspect --stats`, `--sort` and `--tree`."""

import numpy as np
import pytest

import dltensor
from helpers import write_sparse_npz

NOISE = np.random.default_rng(0).standard_normal((40, 50)).astype("f4")


def stats(dlt, path):
    return {
        t["name"]: t["stats"] for t in dlt("inspect", path, "--stats", "--json").json["tensors"]
    }


def rows(outcome):
    return outcome.out.split("\n\n")[1].splitlines()[1:]


@pytest.mark.usefixtures("tiny_boxes")
def test_figures(dlt):
    odd = np.array([0, -0.0, 3, np.nan, np.inf, -np.inf])
    dltensor.save(
        "m.h5", {"w": NOISE, "tied": NOISE, "odd": odd, "none": odd[3:], "empty": odd[:0]}
    )
    found, wide = stats(dlt, "m.h5"), NOISE.astype("f8")
    keys = "min", "max", "mean", "std", "nan", "inf", "zeros"
    figures = {name: [record[key] for key in keys] for name, record in found.items()}
    assert figures["w"] == pytest.approx([wide.min(), wide.max(), wide.mean(), wide.std(), 0, 0, 0])
    assert figures["tied"] == figures["w"]
    assert figures["odd"] == pytest.approx([0, 3, 1, 2**0.5, 1, 2, 2])
    assert figures["none"] == [None, None, None, None, 1, 2, 0]
    assert figures["empty"] == [None, None, None, None, 0, 0, 0]
    assert dlt("inspect", "m.h5", "--stats").code == 0


def test_sparse_values_are_added_up_and_implicit_zeros_counted(dlt):
    write_sparse_npz(
        "m.npz", "coo", (10**6, 10**6), data=[2.0, 3, 5], indices=[[1, 1, 0], [4, 4, 0]]
    )
    found = stats(dlt, "m.npz")["m"]
    assert (found["min"], found["max"], found["zeros"]) == (0, 5, 10**12 - 2)
    assert (found["mean"], found["std"]) == pytest.approx((1e-11, 50**0.5 / 1e6), rel=1e-9, abs=0)


def test_folding_never_hides_a_bad_layer(dlt):
    layers = [NOISE.copy() for _ in range(12)]
    layers[2][3, 4], layers[5][0, 0], layers[7][:], layers[9][1, 1] = np.nan, 65520, 0, 900
    dltensor.save("m.npz", {f"h.{n}.w": values for n, values in enumerate(layers)})
    shown = {row.split()[0]: row for row in rows(dlt("inspect", "m.npz", "--stats"))}
    assert list(shown) == ["h.[0-1,3-4,6,8,10-11].w", "h.2.w", "h.5.w", "h.7.w", "h.9.w"]
    assert "1 NaN" in shown["h.2.w"]
    assert "overflows float16" in shown["h.5.w"]
    assert "100%" in shown["h.7.w"]
    assert "█" in shown["h.[0-1,3-4,6,8,10-11].w"].split()[-1][3:6]


def test_the_float16_mark_is_where_the_cast_fails(dlt):
    dltensor.save("m.npz", {"fits": np.array([-65519.0]), "over": np.array([-65520.0])})
    assert [found["overflows_float16"] for found in stats(dlt, "m.npz").values()] == [False, True]


def test_a_dense_tensor_that_would_be_much_smaller_as_sparse(dlt):
    dltensor.save("m.npz", {"eye": np.eye(100), "w": NOISE})
    found = stats(dlt, "m.npz")
    real = dltensor.convert("m.npz", "s.npz", include="eye", stype="csr").tensors[0].nbytes
    assert (found["eye"]["smaller_as"], found["w"]["smaller_as"]) == (
        {"stype": "csr", "nbytes": real},
        None,
    )
    assert (
        '"eye" is 99% zeros: as sparse (convert --stype csr)'
        in dlt("inspect", "m.npz", "--stats").out
    )


@pytest.fixture
def model():
    tensors = {
        f"h.{n}.{part}": np.zeros(size, "u1")
        for n in (10, 2, 3)
        for part, size in (("b", 10), ("mlp/w", 90))
    }
    dltensor.save("m.npz", {"embed": np.zeros(200, "u1"), **tensors})


@pytest.mark.usefixtures("model")
def test_sorting(dlt, refused):
    by_size = rows(dlt("inspect", "m.npz", "--sort", "size"))
    assert [row.split()[0] for row in by_size] == ["h.[2-3,10].mlp/w", "embed", "h.[2-3,10].b"]
    by_name = dlt("inspect", "m.npz", "--sort", "name", "-x", "*w", "--json").json["tensors"]
    assert [tensor["name"] for tensor in by_name] == ["embed", "h.2.b", "h.3.b", "h.10.b"]
    assert "size, name" in refused("usage", "inspect", "m.npz", "--sort", "age")


@pytest.mark.usefixtures("model")
def test_the_tree_rolls_sizes_up(dlt):
    assert [" ".join(row.split()) for row in rows(dlt("inspect", "m.npz", "--tree"))] == [
        "embed 1 200 200 B 40% uint8 200",
        "h 6 300 300 B 60%",
        "└─ [2-3,10] 6 300 300 B 60%",
        "├─ b 3 30 30 B 6% uint8 10",
        "└─ mlp/w 3 270 270 B 54% uint8 90",
    ]
    shallow = rows(dlt("inspect", "m.npz", "--depth", 1, "--sort", "size"))
    assert [row.split()[0] for row in shallow] == ["h", "embed"]
