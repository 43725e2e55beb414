"""Metadata that describes the tensors stays true through edits."""

import json
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.arrays.entry import Attribute
from dltensor.formats.base import ReadOptions
from dltensor.formats.open import open_contents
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
    assert "--decode" in dlt("show", "in.h5").err
    assert note in dlt("convert", "in.h5", "out.npz").err
    assert dlt("convert", "in.h5", "out.h5").err == ""


def test_diff_says_which_metadata_differs(dlt):
    write_grid("a.h5", add_offset=280.0, epoch=3, only_here=1)
    write_grid("b.h5", add_offset=10.0, epoch=3)
    dltensor.convert("b.h5", "b.safetensors")
    report = dltensor.diff("a.h5", "b.safetensors")
    assert (report.same, report.different_metadata) == (True, ["t@add_offset", "t@only_here"])
    assert "metadata differs: t@add_offset" in dlt("diff", "a.h5", "b.h5").out


def test_saving_an_open_file_is_converting_it():
    write_grid("in.h5", units="K")
    with h5py.File("in.h5", "a") as file:
        file["note"] = "text"
    with dltensor.open("in.h5") as file:
        report = dltensor.save("out.h5", file)
    assert metadata_of("out.h5") == {"t@units": "K"}
    assert report.changes == []
    with h5py.File("out.h5") as file:
        assert file["note"].asstr()[()] == "text"


@pytest.mark.parametrize(
    ("edits", "dims"),
    [
        ({"dtype": "f32", "rename": "s/t/u/"}, ("time", "lat", "lon")),
        ({"stype": "coo", "transpose": "1,2,0"}, ("lat", "lon", "time")),
        ({"stype": "row_sparse", "slice": "..., 0"}, ("time", "lat")),
        ({"reshape": "-1"}, None),
    ],
)
def test_labels_are_on_the_entry_through_every_edit(edits, dims):
    write_grid("in.h5", _ARRAY_DIMENSIONS=["time", "lat", "lon"], level=np.int8(3))
    dltensor.convert("in.h5", "sparse.h5", stype="coo")
    for number, source in enumerate(("in.h5", "sparse.h5")):
        dltensor.convert(source, target := f"{number}.h5", **edits)
        with ExitStack() as resources:
            (entry,) = open_contents(target, ReadOptions(), resources).entries.values()
        assert (entry.dims, entry.attributes) == (dims, {"level": Attribute(3, "int8")})


def test_a_tensor_that_is_saved_by_itself_brings_its_labels():
    write_grid("in.h5", units="K", _ARRAY_DIMENSIONS=["time", "lat", "lon"])
    with dltensor.open("in.h5") as file:
        dltensor.save("out.zarr", {"air": file["t"]})
    document = json.loads(Path("out.zarr/air/zarr.json").read_text())
    assert document["dimension_names"] == ["time", "lat", "lon"]
    assert document["attributes"]["units"] == "K"


def test_the_axes_of_a_store_that_is_one_array_follow_a_transpose():
    zarr = pytest.importorskip("zarr")
    zarr.create_array("in.zarr", data=np.eye(2, 3), dimension_names=["lat", "lon"])
    dltensor.convert("in.zarr", "out.h5", transpose="1,0")
    assert metadata_of("out.h5") == {"in@_ARRAY_DIMENSIONS": ["lon", "lat"]}


def test_meta_replaces_an_attribute_where_it_is():
    write_grid("in.h5", units="K")
    dltensor.convert("in.h5", "out.h5", metadata={"t@units": "degC", "t@new": 1})
    with h5py.File("out.h5") as file:
        assert (dict(file["t"].attrs), dict(file.attrs)) == ({"units": "degC"}, {"t@new": 1})


def test_hard_links_share_their_attributes():
    write_grid("in.h5", units="K", fill=np.nan)
    with h5py.File("in.h5", "a") as file:
        file["u"] = file["t"]
    dltensor.convert("in.h5", "out.h5")
    with h5py.File("out.h5") as file:
        assert (file["u"] == file["t"], file["u"].attrs["units"], dict(file.attrs)) == (
            True,
            "K",
            {},
        )


def test_a_tensor_keeps_its_attributes_at_the_path_of_an_emptied_group():
    write_grid("in.h5", k="tensor")
    with h5py.File("in.h5", "a") as file:
        file.create_group("g").attrs["k"] = "group"
    dltensor.convert("in.h5", "out.h5", rename="s/t/g/")
    with h5py.File("out.h5") as file:
        assert (file["g"].attrs["k"], list(file.attrs.values())) == ("tensor", ["group"])


def test_a_merge_lists_just_the_attributes_that_it_leaves_out():
    for name in "ab":
        with h5py.File(f"{name}.h5", "w") as file:
            file[f"g/{name}"], file["g"].attrs["k"], file.attrs["same"] = np.ones(1), name, 1
    assert kinds(dltensor.convert(["a.h5", "b.h5"], "ab.h5")) == [("dropped_entry", "g@k")]
    dltensor.convert("a.h5", "a.safetensors")
    assert kinds(dltensor.convert(["a.safetensors", "b.h5"], "flat.h5")) == []
    assert {"a", "b"} <= set(metadata_of("flat.h5").values())
