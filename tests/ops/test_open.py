"""A file that stays open: through pickling, changes to it, `chdir` and `fork`."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.analysis import hashing, preview, stats
from dltensor.formats.registry import FORMATS
from helpers import SAMPLES, needs_library_of, run_python

VALUES = np.arange(64, dtype="f4").reshape(2, 32)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def copy_of(value):
    return pickle.loads(pickle.dumps(value))


def age(path):
    """Backdate a file, so that the next write changes its time however coarse the clock is."""
    os.utime(path, (1e9, 1e9))


def assert_copies_read_alike(path, **reading):
    with dltensor.open(path, **reading) as file:
        expected = {name: tensor[...] for name, tensor in file.items()}
        pickled = pickle.dumps((file, dict(file)))
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    again, tensors = pickle.loads(pickled)
    with again:
        assert (again.path, again.format, list(again)) == (file.path, file.format, list(expected))
        assert (repr(again.metadata), again.others) == (repr(file.metadata), file.others)
        for name, values in expected.items():
            assert tensors[name][...].tobytes() == again[name][...].tobytes() == values.tobytes()
    (copy := copy_of(again)).close()
    with pytest.raises(dltensor.UsageError, match="closed"):
        len(copy)


@pytest.mark.parametrize("name", [name for name, row in FORMATS.items() if row.suffixes])
def test_a_pickle_of_any_format_reopens(name):
    needs_library_of(FORMATS[name])
    path = "w" + FORMATS[name].usual_suffix
    dltensor.save(path, {"w": VALUES}, to_format=name)
    assert_copies_read_alike(path, raw="f32:2x32" if FORMATS[name].is_headerless else None)


def test_a_pickle_of_quantized_values():
    dltensor.save("w.npz", {"w": VALUES})
    dltensor.convert("w.npz", "w.gguf", dtype="q8_0")
    assert_copies_read_alike("w.gguf")


@pytest.mark.parametrize("name", ["graph.npz", "survey.h5"])
def test_a_pickle_of_sparse_or_compressed_values(name):
    assert_copies_read_alike(SAMPLES / name)


def test_a_pickle_of_a_url(web, model):
    assert_copies_read_alike(f"{web.url}/model.safetensors")
    with dltensor.open(f"{web.url}/model.safetensors") as file:
        copy = copy_of(file["layers.0.bias"])
    age("../model.safetensors")
    with pytest.raises(dltensor.IoError, match="changed"):
        copy[...]


def test_a_pool_reads_each_file_and_reports_a_changed_one():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for value in (1, 2):
            np.save(f"{value}.npy", np.full(4, value))
            age(f"{value}.npy")
            with dltensor.open(f"{value}.npy") as file:
                (tensor,) = file.values()
                assert pool.submit(np.asarray, tensor).result().tolist() == [value] * 4
        np.save("2.npy", np.full(4, 3))
        with pytest.raises(dltensor.IoError, match="changed since"):
            pool.submit(np.asarray, tensor).result()


@pytest.mark.parametrize("path", ["w.npy", "w.npz"])
def test_indexing_notices_a_write_in_place(path, monkeypatch):
    def write(values):
        np.save(path, values) if path == "w.npy" else np.savez(path, w=values)

    write(VALUES)
    age(path)
    tensor = dltensor.open(path)["w"]
    write(VALUES.astype("f8"))
    monkeypatch.chdir("..")
    for index in (..., 1):
        with pytest.raises(dltensor.IoError, match="changed"):
            tensor[index]


def test_saving_some_tensors_of_a_changed_file():
    np.save("w.npy", VALUES)
    tensor = dltensor.open("w.npy")["w"]
    age("w.npy")
    with pytest.raises(dltensor.IoError, match="changed"):
        dltensor.save("out.npz", {"w": tensor})


def test_a_tensor_asks_only_its_own_shard():
    os.mkdir("d")
    for name in "ab":
        np.save(f"d/{name}.npy", VALUES)
    with dltensor.open("d") as file:
        age("d/b.npy")
        assert np.array_equal(file["a"], VALUES)
        with pytest.raises(dltensor.IoError, match=r"b\.npy.*changed"):
            file["b"][0]


@pytest.mark.parametrize(
    ("module", "step", "args"),
    [
        (hashing, "sha256_of", ["inspect", "--hash"]),
        (stats, "stats_of", ["inspect", "--stats"]),
        (preview, "excerpt", ["show"]),
    ],
)
def test_a_command_notices_a_write(module, step, args, monkeypatch, refused):
    np.save("w.npy", VALUES)
    real = getattr(module, step)
    monkeypatch.setattr(module, step, lambda *given: (age("w.npy"), real(*given))[1])
    assert "changed" in refused("io", *args, "w.npy")


# Forks while a thread is stopped in its first read of values, with every lock on the way held.
FORKING = """
import os, signal, sys, threading, traceback, warnings, dltensor
from dltensor.files import syscalls
warnings.filterwarnings("ignore", ".*multi-threaded")
(tensor,), (twin,) = (dltensor.open(sys.argv[1]).values() for _ in range(2))
expected = twin[1].tolist()
inside, forked, read_at = threading.Event(), threading.Event(), syscalls.read_at
def slow(fd, offset, out):
    is_in_h5py = "readinto" in (f.name for f in traceback.extract_stack())  # a fork waits for it
    if threading.current_thread().name == "reader" and not is_in_h5py:
        inside.set()
        forked.wait()
    return read_at(fd, offset, out)
syscalls.read_at = slow
threading.Thread(target=lambda: tensor[1], name="reader").start()
inside.wait()
if not os.fork():
    signal.alarm(20)
    os._exit(tensor[1].tolist() != expected)
forked.set()
print(os.wait()[1])
"""


@needs_fork
@pytest.mark.parametrize("path", ["gzip.h5", "chunks.zarr", "coo.npz"])
def test_a_fork_while_a_thread_reads(path):
    values = np.random.default_rng(0).random((50, 40))
    with h5py.File("gzip.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(25, 40), compression="gzip")
    if not Path(path).exists():
        options = {"stype": "coo"} if path == "coo.npz" else {"compress": "gzip"}
        dltensor.convert("gzip.h5", path, **options)
    assert run_python(FORKING, path) == "0"
