"""Awkward shapes cost few system calls and little memory, and give numpy's values."""

import os
import zlib

import h5py
import numpy as np
import pytest
import scipy.sparse

import dltensor
from dltensor.engine import mover
from dltensor.engine.tiling import Budget
from dltensor.files import syscalls
from helpers import assert_holds, flip_byte, peak_nbytes_of


@pytest.fixture
def calls(monkeypatch):
    """Counts positional reads and writes, with a budget that a few megabytes outgrow."""
    monkeypatch.setattr(mover, "BUDGET", Budget(box=64 << 10, largest_box=256 << 10))
    made = []
    for name in ("read_at", "write_at"):
        real = getattr(syscalls, name)
        monkeypatch.setattr(syscalls, name, lambda *a, real=real: made.append(1) or real(*a))
    return made


def test_rows_to_chunks_of_columns(calls):
    np.save("x.npy", values := np.random.default_rng(0).random((2001, 1003), "f4"))
    dltensor.convert("x.npy", "out.h5", chunks="-1x8")
    assert len(calls) < 40_000  # a read for each row of each chunk would be 250,000
    with h5py.File("out.h5") as file:
        assert file["x"].chunks == (2001, 8)
        assert np.array_equal(file["x"], values)


def test_maps_to_series(calls):
    values = np.random.default_rng(0).random((301, 50, 70), "f4")
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 50, 70), compression=1)
    dltensor.convert("x.h5", "out.npy", transpose="1,2,0")
    assert len(calls) < 10_000
    assert np.array_equal(np.load("out.npy"), values.transpose(1, 2, 0))


def test_one_channel_of_images_needs_no_list_of_offsets():
    np.save("x.npy", values := np.random.default_rng(0).integers(0, 255, (30, 224, 224, 3), "u1"))
    dltensor.convert("x.npy", "warm.npy", slice="0")
    assert peak_nbytes_of(dltensor.convert, "x.npy", "out.npy", slice="...,0") < 2 * values.nbytes
    assert np.array_equal(np.load("out.npy"), values[..., 0])


@pytest.mark.parametrize("stype", ["csr", "csc"])
def test_sparse_slices_and_transposes(stype):
    chance = np.random.default_rng(0)
    where = chance.integers(0, 3000, 2_000_000), chance.integers(0, 5000, 2_000_000)
    matrix = scipy.sparse.coo_matrix((chance.random(2_000_000, "f4"), where)).asformat(stype)
    scipy.sparse.save_npz("m.npz", matrix, compressed=False)
    for index in (np.s_[500:600], np.s_[:, :100], np.s_[900:800:-3, 7::11]):
        peak = peak_nbytes_of(dltensor.convert, "m.npz", "out.npz", slice=index, force=True)
        assert peak < os.path.getsize("m.npz")
        assert (scipy.sparse.load_npz("out.npz") != matrix[index]).nnz == 0
    dltensor.convert("m.npz", "out.npz", transpose="1,0", force=True)
    turned = scipy.sparse.load_npz("out.npz")
    assert (turned.format, turned.has_canonical_format, (turned != matrix.T).nnz) == (
        stype,
        True,
        0,
    )
    flip_byte("m.npz", os.path.getsize("m.npz") - 10_000)
    for edit in ({"transpose": "1,0"}, {"slice": "1:,1:"}):
        with pytest.raises(dltensor.DltError, match="CRC"):
            dltensor.convert("m.npz", "bad.npz", **edit)


@pytest.mark.parametrize("suffix", ["safetensors", "npz", "h5", "pt"])
def test_a_streak_of_tiny_tensors(suffix):
    chance = np.random.default_rng(0)
    shapes = [(500, 300) if n == 60 else (n % 3, 2) if n > 120 else (3, 2) for n in range(130)]
    tensors = {f"t{n}": chance.random(shape, "f4") for n, shape in enumerate(shapes)}
    tensors["t50"][1, 1] = np.nan
    dltensor.save("in.safetensors", tensors)
    dltensor.convert("in.safetensors", f"out.{suffix}", dtype="f16", verify=True)
    assert_holds(f"out.{suffix}", {name: values.astype("f2") for name, values in tensors.items()})
    assert [problem.name for problem in dltensor.check(f"out.{suffix}").problems] == ["t50"]
    tensors["t55"][0, 0] = 1e9
    dltensor.save("in.safetensors", tensors, force=True)
    with pytest.raises(dltensor.DltError, match='"t55"'):
        dltensor.convert("in.safetensors", f"bad.{suffix}", dtype="f16")


def test_comments_among_many_rows_keep_the_line_numbers():
    rows = [f"{n},{n / 8}" if n % 500 else "# a remark\n% another" for n in range(1, 5000)]
    with open("t.csv", "w") as file:
        file.write("\n".join(rows))
    assert_holds("t.csv", {"t": np.loadtxt("t.csv", delimiter=",", comments=["#", "%"])})
    with open("t.csv", "a") as file:
        file.write("\n1,2,3\n")
    with pytest.raises(dltensor.DltError, match="line 5,009"):
        dltensor.load("t.csv")


def test_one_of_very_many_chunks_is_still_checked():
    with h5py.File("x.h5", "w") as file:
        made = file.create_dataset("x", (3000, 8), "i4", chunks=(1, 8), compression=1, fillvalue=7)
        made[:2000] = np.arange(16_000).reshape(-1, 8)
        made.id.write_direct_chunk((0, 0), zlib.compress(bytes(16)))
    with dltensor.open("x.h5") as file:
        assert file["x"][5].tolist() == list(range(40, 48))
        with pytest.raises(dltensor.DamagedError, match="holds 16 bytes"):
            file["x"][0]
        assert file["x"][1999:2001, 0].tolist() == [15_992, 7]
