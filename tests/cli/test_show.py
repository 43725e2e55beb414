"""`dlt show`."""

import sys
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files.source import LocalFile
from helpers import DTYPE_NAMES, random_bits, write_sparse_npz

RAMP = np.arange(6000, dtype="i4").reshape(2, 30, 100)


@pytest.mark.parametrize("index", ["...", "0", "1,2", "1,2,3", ":,::-1,5:95", "0,:6", "0,0,None"])
def test_values_are_printed_as_numpy_prints_them(index, dlt):
    np.save("x.npy", RAMP)
    expected = np.array2string(np.asarray(eval(f"RAMP[{index}]")), max_line_width=sys.maxsize)
    assert dlt("show", "x.npy", "--slice", index).out.split("\n", 1)[1] == expected + "\n"


def test_only_what_is_printed_is_read(dlt, monkeypatch):
    np.lib.format.open_memmap("x.npy", "w+", "f4", (5000, 5000))[-1, -1] = 7
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *a: (sizes.append(len(a[2])), read_into(*a)))
    record = dlt("show", "x.npy", "--json").json
    assert record["indices"] == [[0, 1, 2, 4997, 4998, 4999]] * 2
    assert record["values"][-1] == [0, 0, 0, 0, 0, 7]
    assert sum(sizes) < 4096


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype_in_every_way(name, dlt):
    dltensor.save("x.npy", {"x": random_bits(name, (40, 40))})
    for options in ([], ["--json"], ["--hist", "--heatmap"], ["--hist", "--heatmap", "--json"]):
        assert dlt("show", "x.npy", *options)[::2] == (0, "")


def test_choosing_the_tensor(dlt, refused):
    np.savez("m.npz", first=RAMP, second=np.zeros((0, 4)))
    assert "first, second" in refused("usage", "show", "m.npz")
    assert "nearest: first" in refused("not_found", "show", "m.npz", "frist")
    assert dlt("show", "m.npz", "s*").out == "second: float64 0x4\n[]\n"
    assert np.array_equal(dlt("show", "m.npz", "first", "--all", "--json").json["values"], RAMP)


@pytest.mark.usefixtures("tiny_boxes")
def test_the_histogram_is_exact(dlt):
    values = np.random.default_rng(0).standard_normal(900)
    np.save("x.npy", np.append(values, [np.nan, np.inf]))
    found = dlt("show", "x.npy", "--hist", "--json").json["histogram"]
    counts, edges = np.histogram(values, 20)
    assert found.pop("missing") == 0
    assert found == {"counts": counts.tolist(), "edges": pytest.approx(edges), "nan": 1, "inf": 1}
    np.save("x.npy", [1, 1, 3])
    assert dlt("show", "x.npy", "--hist", "--json").json["histogram"]["counts"] == [2, 0, 1]


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("order", "CF")
def test_the_heatmap_is_of_block_means(order, dlt):
    values = RAMP.astype("f4", order)
    values[1, 29, 99] = np.inf
    np.save("x.npy", values)
    found = dlt("show", "x.npy", "--heatmap", "--json").json["heatmap"]
    expected = RAMP.reshape(20, 3, 50, 2).mean((1, 3)).tolist()
    expected[-1][-1] = "nan"
    assert (found["block"], found["cells"]) == ([3, 2], expected)
    assert "@!|" in dlt("show", "x.npy", "--heatmap").out


def test_a_sparse_matrix_shows_its_pattern(dlt):
    last = 10**6 - 1
    write_sparse_npz("m.npz", "coo", (10**6, 10**6), data=[4.0, 5], indices=[[0, last], [last, 0]])
    lines = dlt("show", "m.npz", "--heatmap").out.splitlines()[1:25]
    marks = [(y, x) for y, line in enumerate(lines) for x, c in enumerate(line[1:79]) if c != " "]
    assert marks == [(0, 77), (23, 0)]
    assert dlt("show", "m.npz", "--json").json["values"][0] == [0, 0, 0, 0, 0, 4]


def test_plots(dlt, refused):
    pytest.importorskip("matplotlib")
    np.savez("m.npz", **{"$\\odd{ 权重": RAMP, "flat": np.ones(3), "nan": np.full(3, np.nan)})
    for name in ("$*", "flat", "nan"):
        assert dlt("show", "m.npz", name, "--plot", "p.png", "-f")[::2] == (0, "")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    assert "--force" in refused("exists", "show", "m.npz", "flat", "--plot", "p.png")
    dlt("show", "m.npz", "$*", "--hist", "--plot", "p.svg")
    assert "mean 3000" in Path("p.svg").read_text()
    assert ".png or .svg" in refused("usage", "show", "m.npz", "flat", "--plot", "p.doc")


def test_the_largest_floats_do_not_overflow_in_a_heatmap(dlt):
    np.save("x.npy", np.full((400, 400), 1.7e308))
    done = dlt("show", "x.npy", "--heatmap", "--json")
    np.testing.assert_allclose(np.array(done.json["heatmap"]["shown"], float), 1.7e308)
    assert "!" not in dlt("show", "x.npy", "--heatmap").out
