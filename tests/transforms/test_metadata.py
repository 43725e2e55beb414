"""Metadata that describes the tensors stays true through edits."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from helpers import kinds


def metadata_of(path):
    with dltensor.open(path) as file:
        return file.metadata


def write_grid(path, **attributes):
    with h5py.File(path, "w") as file:
        file["t"] = np.zeros((2, 2, 2), "i2")
        file["t"].attrs.update(attributes)


@pytest.mark.parametrize("key", ["_ARRAY_DIMENSIONS", "DIMENSION_LABELS"])
@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, ["time", "lat", "lon"]),
        ({"transpose": "2,0,1"}, ["lon", "time", "lat"]),
        ({"slice": ":,0"}, ["time", "lon"]),
        ({"slice": "0", "transpose": "-1,0"}, ["lon", "lat"]),
        ({"slice": "None"}, None),
        ({"reshape": "2x2x2"}, None),
    ],
)
def test_the_names_of_axes_follow_them(key, edits, expected):
    write_grid("in.h5", **{key: ["time", "lat", "lon"]})
    report = dltensor.convert("in.h5", "out.h5", rename="s/t/u/", **edits)
    assert metadata_of("out.h5").get(f"u@{key}") == expected
    assert (("dropped_metadata", None) in kinds(report)) == (expected is None)


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({"slice": "1:"}, ["a", "b", "c"]),
        ({"slice": "0"}, ["a", "b", "c"]),
        ({"slice": ":,::-1"}, ["c", "b", "a"]),
        ({"slice": ":,1:"}, ["b", "c"]),
        ({"slice": ":,1"}, None),
        ({"transpose": "1,0"}, None),
    ],
)
def test_headings_follow_their_columns(edits, expected):
    Path("in.csv").write_text("a,b,c\n1,2,3\n4,5,6\n7,8,9\n")
    dltensor.convert("in.csv", "out.h5", **edits)
    assert metadata_of("out.h5").get("columns") == expected


def test_packed_values_are_pointed_out_where_their_scale_is_not_seen(dlt):
    write_grid("in.h5", scale_factor=0.5, add_offset=280.0)
    note = "without their scale_factor 0.5 and add_offset 280.0"
    assert note in dlt("show", "in.h5").err
    assert note in dlt("convert", "in.h5", "out.npz").err
    assert dlt("convert", "in.h5", "out.h5").err == ""


def test_diff_says_which_metadata_differs(dlt):
    write_grid("a.h5", add_offset=280.0, epoch=3, only_here=1)
    write_grid("b.h5", add_offset=10.0, epoch=3)
    dltensor.convert("b.h5", "b.safetensors")
    report = dltensor.diff("a.h5", "b.safetensors")
    assert (report.same, report.different_metadata) == (True, ["t@add_offset"])
    assert "metadata differs: t@add_offset" in dlt("diff", "a.h5", "b.h5").out


def test_saving_an_open_file_is_converting_it():
    write_grid("in.h5", units="K")
    with h5py.File("in.h5", "a") as file:
        file["note"] = "text"
    with dltensor.open("in.h5") as file:
        report = dltensor.save("out.h5", file)
    assert metadata_of("out.h5") == {"t@units": "K"}
    assert [(change.kind, change.name) for change in report.changes] == [("dropped_entry", "note")]
