"""A part of a remote file costs a few requests, however much else the file has."""

import h5py
import numpy as np
import pytest

import dltensor

VALUES = np.arange(10_000, dtype="f4").reshape(100, 100)


@pytest.fixture(params=["many.npz", "many.h5"])
def url(request, web, quick_network):
    dltensor.save(request.param, {f"g{n // 10}/t{n}": VALUES + n for n in range(200)})
    return f"{web.url}/{request.param}"


def test_one_tensor_of_many(url, web, dlt):
    for job in (["convert", url, "t.npy"], ["inspect", url], ["load", url], ["show", url]):
        web.requests.clear()
        assert dlt(*job, "-i", "g0/t7").code == 0
        assert len(web.requests) < 25
    assert np.array_equal(np.load("t.npy"), VALUES + 7)


def test_globs_and_wrong_names_are_as_for_a_local_file(url):
    for globs in (["g1/*"], ["g1*9"], ["*/t5", "g3/t3[0-2]"], ["g[1-2]/*5"]):
        remote, local = (dltensor.inspect(p, include=globs) for p in (url, url.split("/")[-1]))
        assert remote.tensors == local.tensors
    with pytest.raises(dltensor.DltError, match="nearest: g7/t77"):
        dltensor.inspect(url, include="t77")


def test_what_a_tensor_depends_on_is_still_found(web, quick_network):
    codes = np.ones((4, 4), dltensor.DType.parse("float8_e4m3fn").dtype)
    dltensor.save("q.h5", {"a.weight": codes, "a.weight_scale": np.float32(3), "b": VALUES})
    found = dltensor.load(f"{web.url}/q.h5", include="a.weight", decode=True)
    assert found["a.weight"].tolist() == [[3] * 4] * 4
    with h5py.File("d.h5", "w") as file:
        file["x"], file["time"] = np.ones(3), np.arange(3)
        file["time"].make_scale()
        file["x"].dims[0].attach_scale(file["time"])
    assert dltensor.inspect(f"{web.url}/d.h5", include="x").labels["x"].dims == ("time",)


def test_a_row_of_many_chunks(web, quick_network):
    with h5py.File("chunks.h5", "w") as file:
        file.create_dataset("x", data=np.tile(VALUES, (4, 4)), chunks=(1, 16))
    dltensor.convert(f"{web.url}/chunks.h5", "row.npy", slice="7")
    assert len(web.requests) < 30
    assert np.array_equal(np.load("row.npy"), np.tile(VALUES[7], 4))
