"""A store that changes while it is read, and a file that is read on both sides of a fork."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files.remote import base
from helpers import assert_holds, run_python

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")


@pytest.fixture
def store(web):
    dltensor.save("m.zarr", {"x": np.arange(1.0, 9)}, chunks="2")
    for path in Path("m.zarr").rglob("*"):
        os.utime(path, (1, 1))
    return f"{web.url}/m.zarr"


@pytest.mark.parametrize("is_old", [True, False])
def test_a_store_replaced_mid_read_is_not_published(
    is_old, store, web, tmp_path_factory, monkeypatch, refused
):
    def replace_before_the_third_chunk(number):
        if web.requests[number][0].endswith("c/2") and os.path.exists(new):
            shutil.rmtree("m.zarr")
            os.rename(new, "m.zarr")

    dltensor.save(new := tmp_path_factory.mktemp("new") / "m.zarr", {"x": np.ones(8)}, chunks="2")
    monkeypatch.setattr(base, "RECENT_S", -1e6 if is_old else 3600)
    web.fault = replace_before_the_third_chunk
    assert "changed" in refused("io", "convert", store, "out.npy", "--threads=1")


def test_chunks_rewritten_in_place_are_noticed(store):
    file = dltensor.open(store)
    assert file["x"][:2].tolist() == [1, 2]
    for chunk in Path("m.zarr/x/c").iterdir():
        chunk.write_bytes(bytes(16))
    file["x"][2:]
    with pytest.raises(dltensor.IoError, match="c/0: .*changed"):
        file["x"][:2]
    with pytest.raises(dltensor.IoError, match="c/0: .*changed"):
        file.close()


def test_old_chunks_are_asked_for_once(store, web):
    assert_holds(store, {"x": np.arange(1.0, 9)})
    assert sum("/c/" in path for path, _ in web.requests) == 4


def test_a_failure_is_not_hidden_by_a_change(store):
    def fail():
        with dltensor.open(store):
            shutil.rmtree("m.zarr")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()


def test_a_store_on_s3_replaced_mid_read(bucket):
    dltensor.save(url := f"{bucket.url}/m.zarr", {"x": np.ones(4)}, chunks="2")
    file = dltensor.open(url)
    file["x"][:2]
    dltensor.save(url, {"x": np.full(4, 2.0)}, chunks="2", force=True)
    file["x"][2:]
    with pytest.raises(dltensor.IoError, match="changed"):
        file.close()


FORKING = """
import os, signal, warnings, numpy as np, dltensor
warnings.filterwarnings("ignore", ".*multi-threaded")  # a fetch may still be running, on purpose
ours, file = dltensor.open("model.safetensors"), dltensor.open({url!r})
file["layers.0.weight"][...]
child = os.fork()
signal.alarm(60)
same = all(np.array_equal(file[name][at], ours[name][at]) for at in (99, 9, 150) for name in file)
if not child:
    os._exit(not same)
print(same, os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("service", ["web", "bucket"])
def test_an_open_file_survives_a_fork(service, model, request):
    server = request.getfixturevalue(service)
    if service == "bucket":
        server.put("model.safetensors")
    assert run_python(FORKING.format(url=f"{server.url}/model.safetensors")) == "True 0"


def test_an_archive_with_one_position_is_read_in_turn(model):
    pytest.importorskip("fsspec")
    for tensors in (model, {name: -values for name, values in model.items()}):
        dltensor.save("m.safetensors", tensors, force=True)
        with tarfile.open("all.tar.gz", "w:gz", compresslevel=1) as archive:
            archive.add("m.safetensors")
        assert_holds(f"tar://m.safetensors::file://{os.getcwd()}/all.tar.gz", tensors)
