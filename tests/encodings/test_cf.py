"""Packed and missing values. xarray is the judge of what they mean."""

import json

import h5py
import numpy as np
import pytest

import dltensor
from helpers import assert_same_bits, read_all

f4, f8 = np.float32, np.float64
PACKINGS = [
    {"scale_factor": f4(0.1), "add_offset": f4(273.15)},
    {"scale_factor": f8(0.1), "add_offset": f8(273.15)},
    {"scale_factor": f4(0.1), "add_offset": f8(273.15)},
    {"scale_factor": f4(0.01)},
    {"add_offset": f4(5)},
    {},
]


def write(values, path="in.h5", name="t", **attributes):
    with h5py.File(path, "a") as file:
        file[name] = values
        file[name].attrs.update(attributes)


def stats(dlt, *flags):
    return json.loads(dlt("inspect", "in.h5", "--stats", "--json", *flags).out)["tensors"][0][
        "stats"
    ]


@pytest.mark.parametrize("stored", ["int8", "uint8", "int16", "int32", "float32"])
@pytest.mark.filterwarnings("ignore")
def test_decoding_gives_what_xarray_gives(stored):
    xarray = pytest.importorskip("xarray")
    values = np.random.default_rng(0).integers(-128, 128, 500).astype(stored)
    other = {"i": {"_Unsigned": "true"}, "u": {"_Unsigned": "false"}, "f": {}}[values.dtype.kind]
    marks = [{}, {"_FillValue": values[0]}, {"_FillValue": values[1]} | other, other]
    cases = {f"t{n}_{m}": p | k for n, p in enumerate(PACKINGS) for m, k in enumerate(marks)}
    for name, attributes in cases.items():
        write(values, name=name, **attributes)
    with dltensor.open("in.h5", decode=True) as file:
        for name, attributes in cases.items():
            want = xarray.decode_cf(xarray.Dataset({"t": ("x", values, attributes)}))["t"].values
            assert (name, file[name].dtype) == (name, want.dtype)
            np.testing.assert_allclose(file[name][...], want, rtol=3e-7, err_msg=name)


def test_decoding_uses_up_the_attributes():
    packed = {"scale_factor": 0.5, "valid_range": np.int16([0, 9]), "_FillValue": np.int16(-1)}
    write(np.int16([4, -1]), units="K", **packed)
    dltensor.convert("in.h5", "out.h5", decode=True, verify=True)
    with h5py.File("out.h5") as file:
        assert_same_bits(file["t"][...], np.array([2, np.nan]))
        assert set(file["t"].attrs) == {"units", "_FillValue"}
        assert np.isnan(file["t"].attrs["_FillValue"])


def test_attributes_that_became_flat_metadata_still_decode():
    write(np.int16([4, -1]), scale_factor=0.5, _FillValue=np.int16(-1))
    dltensor.convert("in.h5", "flat.safetensors")
    dltensor.convert("flat.safetensors", "out.safetensors", decode=True)
    with dltensor.open("out.safetensors", decode=True) as file:
        assert_same_bits(file["t"][...], np.array([2, np.nan]))


def test_a_scale_that_is_no_number_is_an_error(refused):
    write(np.int16([4]), scale_factor="0,5")
    assert "scale_factor" in refused("damaged", "convert", "in.h5", "out.npz", "--decode")


def test_statistics_and_pictures_leave_marked_values_out(dlt, tiny_boxes):
    values = np.random.default_rng(1).uniform(1, 2, (200, 200)).astype("f4")
    values[::3, ::2], values[0, 1] = 1e20, -9
    write(values, _FillValue=1e20, missing_value=[-9.0, -8.0])  # 1e20 is no float32
    present = values[(values < 3) & (values > 0)]
    found = stats(dlt)
    assert found["missing"] == values.size - present.size
    assert (found["min"], found["max"]) == (present.min(), present.max())
    assert found["mean"] == pytest.approx(present.mean(dtype=float))
    assert stats(dlt, "--stored")["min"] == -9
    shown = json.loads(dlt("show", "in.h5", "--hist", "--heatmap", "--json").out)
    assert sum(shown["histogram"]["counts"]) == present.size
    assert 1 <= np.min(shown["heatmap"]["cells"]) <= np.max(shown["heatmap"]["cells"]) <= 2


def test_a_cast_takes_markers_and_ranges_along():
    write(f8([1.5, 1e20]), _FillValue=1e20, valid_range=[0, 1e300], missing_value=[np.nan, -1])
    dltensor.convert("in.h5", "out.h5", dtype="f32")
    with h5py.File("out.h5") as file:
        attributes = file["t"].attrs
        assert_same_bits(attributes["_FillValue"], file["t"][1])
        assert_same_bits(attributes["valid_range"], f4([0, np.finfo(f4).max]))
        assert_same_bits(attributes["missing_value"], f4([np.nan, -1]))


@pytest.mark.parametrize(
    ("values", "attributes", "flags", "words"),
    [
        (f4([1]), {"_FillValue": f4(1e20)}, ["--dtype", "f16"], "does not fit float16"),
        (np.int16([1]), {"missing_value": -1}, ["--dtype", "uint8"], "does not fit uint8"),
        (
            f4([-9999, -9998]),
            {"_FillValue": f4(-9999)},
            ["--dtype", "bf16"],
            "-9998.0 would become",
        ),
        (
            np.int16([255, 300]),
            {"_FillValue": 255},
            ["--dtype", "uint8", "--overflow", "saturate"],
            "300 would become",
        ),
        (np.int8([-1]), {"_Unsigned": "true"}, ["--dtype", "int16"], "_Unsigned"),
    ],
)
def test_a_cast_that_would_change_what_is_missing_is_refused(dlt, values, attributes, flags, words):
    write(values, **attributes)
    done = dlt("convert", "in.h5", "out.h5", *flags)
    assert done.code == 2
    assert words in " ".join(done.err.split())
    assert dlt("convert", "in.h5", "out.h5", *flags, "--stored").code == 0


def test_dtype_leaves_coordinates_and_bounds_alone():
    seconds = 1.7e9 + np.arange(2.0)
    write(seconds, name="time", _ARRAY_DIMENSIONS=["time"], bounds="edges")
    for name in ("edges", "g/lat", "lat"):
        write(seconds, name=name)
    write(seconds, name="g/t", coordinates="lat")
    dltensor.convert("in.h5", "out.h5", dtype="f32")
    cast = {name for name, values in read_all("out.h5").items() if values.dtype == f4}
    assert cast == {"lat", "g/t"}


def test_check_says_when_nan_is_the_marker(dlt):
    write(f4([np.nan]), _FillValue=f4(np.nan))
    done = dlt("check", "in.h5")
    assert done.code == 1
    assert "declared marker" in done.out


def test_screens_name_axes_and_units(dlt):
    write(np.ones((2, 3)), _ARRAY_DIMENSIONS=["time", "lat"], units="K")
    assert ["t", "float64", "time:2", "x", "lat:3", "48", "B", "K"] in [
        line.split() for line in dlt("inspect", "in.h5").out.splitlines()
    ]
    shown = dlt("show", "in.h5", "--heatmap").out
    assert "time:2 x lat:3, in K" in shown
    assert "rows: time; columns: lat" in shown


def test_a_float_dtype_for_packed_integers_names_decode(dlt, refused):
    tensors = {"t": np.array([1, 2], "i2"), "n": np.arange(2)}
    dltensor.save("in.safetensors", tensors, metadata={"t@scale_factor": "0.5"})
    job = ["convert", "in.safetensors", "out.npz", "--dtype", "f32"]
    assert "add --decode" in refused("usage", *job)
    dlt(*job, "--decode")
    assert np.load("out.npz")["t"].tolist() == [0.5, 1]
