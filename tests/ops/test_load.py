import os
import weakref

import numpy as np
import pytest

import dltensor
from dltensor.files import syscalls
from dltensor.memory.backend import Capacity
from dltensor.memory.devices import backend_for
from dltensor.model import shared_names
from helpers import SAMPLES, assert_holds, assert_same_bits, read_all, run_python

MODEL = SAMPLES / "tiny_model.safetensors"


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", ["convnet-0003.params", "graph.npz", "survey.h5", "fortran.npy"])
def test_every_value_arrives(device, name):
    np.save("fortran.npy", np.arange(3000.0).reshape(50, 60).T)
    path = name if name == "fortran.npy" else SAMPLES / name
    tensors, expected = dltensor.load(path, device, threads=3), read_all(path)
    assert list(tensors) == list(expected)
    for key, tensor in tensors.items():
        assert tensor.ctx == device
        assert_same_bits(tensor, expected[key])
    dltensor.save("again.npz", tensors)
    assert_holds("again.npz", expected)


def test_one_arena_that_goes_with_the_last_tensor():
    tensors = dltensor.load(MODEL)
    (arena,) = {weakref.ref(t.handle._strided().buffer.root) for t in tensors.values()}
    assert all(tensor.data_ptr % 256 == 0 for tensor in tensors.values())
    view = tensors["embed.weight"].data()
    del tensors
    assert arena() is not None
    del view
    assert arena() is None


def test_several_arenas_where_a_device_caps_an_allocation(monkeypatch):
    monkeypatch.setattr(backend_for("cpu"), "capacity", lambda: Capacity(None, None, 8000))
    roots = {t.handle._strided().buffer.root for t in dltensor.load(MODEL).values()}
    assert (len(roots) > 2, max(root.nbytes for root in roots) <= 8000) == (True, True)


def test_tied_tensors_share_memory():
    dltensor.save("tied.h5", dict.fromkeys("ab", np.ones(3)))
    tensors = dltensor.load("tied.h5")
    assert tensors["a"].is_same(tensors["b"])


def test_the_command(device, dlt):
    options = ["--device", device, "--dtype", "f16", "--stype", "row_sparse", "-i", "embed*"]
    report = dlt("load", MODEL, *options, "--verify", "--dlpack", "--json").json
    (tensor,) = report["tensors"]
    assert (report["device"], report["verified"], report["elapsed_ns"] > 0) == (device, True, True)
    assert (tensor["dtype"], tensor["stype"], tensor["dlpack"]) == ("float16", "row_sparse", None)
    assert tensor["dlpack_parts"]["data"]["strides"] == [16, 1]
    assert f"loaded 1 tensor, 3.75 KiB, on {device}" in dlt("load", MODEL, *options).out


def test_inspect_gives_the_descriptor_that_a_load_would(dlt):
    listed, loaded = (
        dlt(c, MODEL, "--dlpack", "--json").json["tensors"] for c in ("inspect", "load")
    )
    assert [t["dlpack"] for t in listed] == [t["dlpack"] | {"data": None} for t in loaded]
    assert "4,16,1" in dlt("inspect", MODEL, "--dlpack").out


def test_verify_notices_a_wrong_bit(accelerator, monkeypatch, refused):
    upload = backend_for(accelerator).upload
    monkeypatch.setattr(
        backend_for(accelerator), "upload", lambda to, values: upload(to, values | 1)
    )
    message = refused("device", "load", MODEL, "--device", accelerator, "--verify")
    assert "verification failed" in message


def test_refusals(refused, monkeypatch):
    assert "cuda:99 is not available" in refused("device", "load", MODEL, "--device", "gpu:99")
    assert "unknown device" in refused("usage", "load", MODEL, "--device", "tpu")
    assert "cpu_shared" in refused("usage", "load", MODEL, "--device", "cpu", "--keep", "x")
    monkeypatch.setattr(backend_for("cpu"), "capacity", lambda: Capacity(2048, 4096))
    assert "2 KiB free of 4 KiB, and 20.5 KiB is needed" in refused("device", "load", MODEL)


@pytest.fixture
def name():
    name = f"test-{os.getpid()}"
    yield name
    if os.path.exists(path := shared_names.path_of(name)):
        os.unlink(path)
    assert not [file for file in os.listdir(shared_names.folder()) if name in file]


@pytest.mark.parametrize("calls", [syscalls.SUPPORTED, set()])
@pytest.mark.parametrize("path", [MODEL, SAMPLES / "graph.npz"])
def test_a_kept_model_reads_like_its_file(path, calls, name, dlt, refused, monkeypatch):
    monkeypatch.setattr(syscalls, "SUPPORTED", calls)
    assert dlt("load", path, "--keep", name, "--json").json["kept"] == f"shm://{name}"
    assert os.stat(shared_names.path_of(name)).st_mode & 0o777 == 0o600
    kept, file = (dlt("inspect", p, "--hash", "--json").json for p in (f"shm://{name}", path))
    assert (kept["tensors"], kept["metadata"]) == (file["tensors"], file["metadata"])
    assert_holds(f"shm://{name}", read_all(path))
    assert name in dlt("devices").out
    assert "--force" in refused("exists", "load", path, "--keep", name)
    assert dlt("load", f"shm://{name}", "--keep", name, "--force").code == 0

    tensors = dltensor.load(f"shm://{name}")
    assert dlt("free", name).code == 0
    assert "nothing is kept" in refused("not_found", "free", name)
    for key, values in read_all(path).items():
        assert_same_bits(tensors[key], values)


def test_another_process_sees_the_same_pages(name, dlt):
    dlt("load", MODEL, "--keep", name)
    url = f"shm://{name}"
    shared, listed = dltensor.load(url)["position_ids"], dltensor.open(url)["position_ids"][0]
    dltensor.load(url, "cpu")["position_ids"].fill(-1)
    assert (shared.ctx, shared.data()[0, 3]) == ("cpu_shared", 3)
    run_python("import dltensor, sys; dltensor.load(sys.argv[1])['position_ids'].fill(7)", url)
    assert (shared.data()[0, 3], listed[3]) == (7, 7)
    assert dltensor.load(url, cast={"position_ids": "f32"})["position_ids"].data()[0, 3] == 7


def test_a_failed_load_keeps_nothing(name, refused):
    np.save("x.npy", np.array([1e9]))
    refused("overflow", "load", "x.npy", "--dtype", "f16", "--keep", name)
    assert name not in shared_names.names()
    assert "cannot name" in refused("usage", "free", "../x")
