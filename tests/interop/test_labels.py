"""xarray, the NetCDF library, SciPy and anndata judge what becomes of labels."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io

import dltensor
from damage import read_altered, refusals_of_cuts
from helpers import assert_same_bits, kinds, read_all

pytestmark = pytest.mark.filterwarnings("ignore")  # the judges warn of much
VARIANTS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4"]


@pytest.fixture
def xr():
    for module in ("netCDF4", "zarr"):
        pytest.importorskip(module)
    return pytest.importorskip("xarray")


@pytest.fixture
def weather(xr):
    rain = np.arange(24.0).reshape(4, 2, 3)
    rain[1, 0, 2] = np.nan
    data = xr.Dataset(
        {
            "rain": (("time", "lat", "lon"), rain, {"units": "mm"}),
            "flag": (("time",), np.array([1, 2, 3, 4], "i1")),
            "name": (("lat",), np.array(["süd", "nord"], object)),
        },
        {"time": ("time", np.arange(4.0) + 1.7e9, {"units": "s"}), "lat": [-1.5, 2.5]},
        {"title": "Regen ü", "version": 3},
    )
    data["rain"].encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}
    return data


def opened(xr, path):
    with xr.open_dataset(path, engine="zarr" if path.endswith("zarr") else "netcdf4") as data:
        return data.load()


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("route", ["nc", "h5", "zarr", "zarr nc", "h5 zarr"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_xarray_finds_a_conversion_identical(variant, route, weather, xr):
    weather.to_netcdf(path := "in.nc", format=variant, unlimited_dims=["time"], engine="netcdf4")
    for suffix in route.split():
        dltensor.convert(path, path := f"out.{suffix}", verify=True)
    xr.testing.assert_identical(opened(xr, path), opened(xr, "in.nc"))
    assert dltensor.diff("in.nc", path).different_others == []


def test_the_library_can_append_to_what_we_write(weather, xr):
    weather.to_netcdf("in.nc", unlimited_dims=["time"])
    dltensor.convert("in.nc", "out.nc", compress="gzip")
    with pytest.importorskip("netCDF4").Dataset("out.nc", "a") as file:
        file["time"][4] = 5.0
    assert opened(xr, "out.nc")["rain"][4].isnull().all()
    assert read_all("out.nc")["rain"][4].tolist() == [[-99] * 3] * 2


def test_isel_and_rename_keep_the_labels_together(weather, xr, dlt, refused):
    weather.to_netcdf("in.nc")
    cuts = ["--isel", "time=1::2", "--isel", "lat=::-1", "--rename", "s/^lat$/y/"]
    assert dlt("convert", "in.nc", "out.zarr", *cuts).code == 0
    want = opened(xr, "in.nc").isel(time=slice(1, None, 2), lat=slice(None, None, -1))
    xr.testing.assert_identical(opened(xr, "out.zarr"), want.rename(lat="y"))
    assert "height" in refused("usage", "convert", "in.nc", "o.nc", "--isel", "height=0")
    assert "--isel" in dlt("convert", "in.nc", "o.h5", "--slice", "::-1").err
    assert "--isel time" in refused("unsupported", "convert", "in.nc", "o.nc", "--slice", "rain=:2")


def test_a_series_is_joined_by_name(weather, xr, refused):
    for day in range(2):
        weather.isel(time=slice(2 * day, 2 * day + 2)).to_netcdf(f"{day}.nc")
    dltensor.convert(["0.nc", "1.nc"], "all.nc", concat="time")
    xr.testing.assert_identical(opened(xr, "all.nc"), weather)
    job = ("convert", "0.nc", "other.nc", "-o", "out.nc", "--concat", "time")
    weather.assign_coords(lat=[0.0, 1.0]).to_netcdf("other.nc")
    assert '"lat"' in refused("usage", *job)
    weather["rain"].encoding["scale_factor"] = 0.25
    weather.to_netcdf("other.nc")
    assert "--decode" in refused("usage", *job)


def test_groups_share_the_dimensions_above_them(xr):
    with pytest.importorskip("netCDF4").Dataset("in.nc", "w") as file:
        file.createDimension("x", 2), file.createDimension("y", 3)
        file.createVariable("x", "f4", ("y", "x"))[:] = np.ones((3, 2))
        file.createGroup("empty")
        inner = file.createGroup("g")
        inner.createDimension("y", 1)
        inner.createVariable("v", "i4", ("x", "y"))[:] = [[1], [2]]
    assert {n: each.dims for n, each in dltensor.inspect("in.nc").labels.items()} == {
        "x": ("y", "x"),
        "g/v": ("x", "y"),
    }
    assert dltensor.convert("in.nc", "out.nc").changes == []
    found, want = (xr.open_groups(path, engine="netcdf4") for path in ("out.nc", "in.nc"))
    assert found.keys() == want.keys()
    for path, group in want.items():
        xr.testing.assert_identical(found[path], group)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("others", [0, 1])
def test_netcdf_3_reads_as_scipy_wrote_it(width, others):
    values = np.arange(4 * width, dtype="i2").reshape(4, width)
    with scipy.io.netcdf_file("in.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("x", width)
        file.createVariable("v", "h", ("t", "x"))[:] = values
        for _ in range(others):
            file.createVariable("d", "d", ("t",))[:] = np.arange(4.0)
    with dltensor.open("in.nc") as file:
        assert (file.format, file["v"].dims) == ("netcdf", ("t", "x"))
        assert_same_bits(file["v"][1:, 1:3], values[1:, 1:3])
        assert not others or file["d"][...].tolist() == [0, 1, 2, 3]
    if width == 3:
        assert 0 < read_altered("in.nc", 300) < 300


def test_a_cut_netcdf_3_is_truncated():
    with scipy.io.netcdf_file("in.nc", "w") as file:
        file.createDimension("t", None)
        for name in "ab":
            file.createVariable(name, "d", ("t",))[:] = np.arange(4.0)
    lengths = range(4, Path("in.nc").stat().st_size)
    assert set(refusals_of_cuts("in.nc", lengths).values()) == {"truncated"}


def test_anndata_finds_a_conversion_identical():
    anndata, pd = pytest.importorskip("anndata"), pytest.importorskip("pandas")
    pytest.importorskip("zarr")
    anndata.settings.allow_write_nullable_strings = True
    obs = pd.DataFrame({"kind": pd.Categorical(["a", None]), "n": [1, 2]}, index=["x", "ü"])
    data = anndata.AnnData(scipy.sparse.csr_matrix(np.eye(2, 3)), obs, uns={"s": "t", "e": {}})
    data.write_h5ad("in.h5ad")
    dltensor.convert("in.h5ad", "out.zarr", verify=True)
    dltensor.convert("out.zarr", "out.h5ad", verify=True)
    for found in (anndata.read_zarr("out.zarr"), anndata.read_h5ad("out.h5ad")):
        pd.testing.assert_frame_equal(found.obs, anndata.read_h5ad("in.h5ad").obs)
        assert (dict(found.uns), found.X.toarray().tolist()) == (
            dict(data.uns),
            np.eye(2, 3).tolist(),
        )


def test_ome_pixels_keep_their_places_or_the_job_says_so():
    zarr = pytest.importorskip("zarr")
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2.0, 3.0]}]}
    image = {"axes": [{"name": n, "type": "space"} for n in "yx"], "datasets": [level]}
    group = zarr.open_group("in.zarr", attributes={"ome": {"multiscales": [image]}})
    group.create_array("0", data=np.ones((4, 6)), dimension_names=["y", "x"])
    dltensor.convert("in.zarr", "out.zarr", isel={"x": slice(1, None, 2)}, transpose="1,0")
    (found,) = zarr.open_group("out.zarr").attrs["ome"]["multiscales"]
    assert [axis["name"] for axis in found["axes"]] == ["x", "y"]
    assert found["datasets"][0]["coordinateTransformations"] == [
        {"type": "scale", "scale": [6.0, 2.0]},
        {"type": "translation", "translation": [3.0, 0.0]},
    ]
    assert ("compatibility", None) in kinds(dltensor.convert("in.zarr", "flat.zarr", reshape="-1"))


def test_our_notes_in_a_store_are_versioned_and_out_of_sight(xr):
    dltensor.save("out.zarr", {"b": np.ones(2), "__a": np.ones((2, 2))})
    data = opened(xr, "out.zarr")
    assert [data.attrs, *(each.attrs for each in data.values())] == [{}] * 3
    assert json.loads(Path("out.zarr/b/dltensor.json").read_text()) == {"version": 1, "chunks": 1}
    with dltensor.open("out.zarr") as file:
        assert (list(file), file["b"].dims, file.metadata) == (["b", "__a"], None, {})


def test_cells_are_carried_and_decoded():
    cells = np.empty((2, 2), object)
    for number, at in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)]):
        cells[at] = np.full((2, number), number, "i2")
    scipy.io.savemat("in.mat", {"c": cells}, do_compression=True)
    dltensor.convert("in.mat", "out.mat", verify=True)
    for found, want in zip(scipy.io.loadmat("out.mat")["c"].flat, cells.flat, strict=True):
        assert_same_bits(found, want)
    dltensor.convert("in.mat", "out.npz", decode=True)
    assert_same_bits(read_all("out.npz")["c.1"], cells[1, 0])
