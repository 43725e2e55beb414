"""Strings, records and cells: decoded, compared and checked."""

import json

import h5py
import numpy as np
import pytest

import dltensor
from helpers import assert_holds

EVENT = [("id", ">i4"), ("at", [("pos", "f4", (2,)), ("ok", "?")]), ("tag", "S3")]


def events(last=1.0):
    table = np.zeros((30, 4), EVENT)
    table["id"], table["tag"] = np.arange(120).reshape(30, 4), b"abc"
    table["at"]["pos"][-1, -1, 1] = last
    return table


def test_fields_become_tensors_and_text_stays(tiny_boxes):
    np.savez("in.npz", e=(table := events()))
    dltensor.convert("in.npz", "out.npz", decode=True, verify=True)
    at = table["at"]
    assert_holds(
        "out.npz", {"e.id": table["id"].astype("i4"), "e.at.pos": at["pos"], "e.at.ok": at["ok"]}
    )
    with np.load("out.npz") as file:
        assert file["e.tag"].tolist() == table["tag"].tolist()


def test_cells_are_numbered_by_columns():
    scipy_io = pytest.importorskip("scipy.io")
    cells = np.empty((2, 2), object)
    for n, at in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)]):
        cells[at] = np.full((2, n + 1), float(n))
    scipy_io.savemat("in.mat", {"c": cells})
    dltensor.convert("in.mat", "out.npz", decode=True)
    assert_holds("out.npz", {f"c.{n}": np.full((2, n + 1), float(n)) for n in range(4)})


def test_diff_compares_items_whatever_the_container():
    np.savez("a.npz", e=events(np.nan), s=["p", "größer"])
    with h5py.File("b.h5", "w") as file:
        file["e"], file["s"] = events(np.nan), ["p", "größer"]
    assert dltensor.diff("a.npz", "b.h5", strict=True).same
    np.savez("c.npz", e=events(2), t=["p", "grösser"])
    report = dltensor.diff("a.npz", "c.npz", rename="s/^s$/t/", strict=True)
    assert (report.same, report.not_compared) == (False, [])
    records, strings = report.different_others
    assert records.a.endswith("at [29, 3]")
    assert (strings.name, strings.a, strings.b) == ("t", "'größer' at [1]", "'grösser'")


def test_diff_gives_records_the_tolerance():
    np.save("a.npy", events(1))
    np.save("b.npy", events(1.001))
    assert not dltensor.diff("a.npy", "b.npy", strict=True).same
    assert dltensor.diff("a.npy", "b.npy", strict=True, atol=0.01).same


def test_check_finds_nan_in_records(dlt):
    np.savez("in.npz", e=events(np.nan))
    (problem,) = json.loads(dlt("check", "in.npz", "--json").out)["problems"]
    assert problem == {"kind": "nonfinite", "name": "e", "message": "1 NaN in 480 values"}
    assert dlt("check", "in.npz", "--allow-nonfinite", "--strict").code == 0
