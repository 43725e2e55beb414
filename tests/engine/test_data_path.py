"""Every kind of source against every kind of sink, with numpy as the oracle."""

import hashlib
import math
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import dltensor
from dltensor.arrays.base import Grid
from dltensor.engine.tiling import Budget, Spill, TiledSpill, choose_tiling
from dltensor.files import syscalls
from helpers import SAMPLES, assert_holds, assert_same_bits, random_bits, write_sparse_npz

VALUES = np.arange(7 * 11 * 13, dtype=np.float32).reshape(7, 11, 13)


def chunked(chunks, dtype="<f4"):
    def write(path, values):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, dtype=dtype, chunks=chunks, compression="gzip")

    return write


def zipped(save, change):
    def write(path, values):
        with open(path, "wb") as file:
            save(file, x=change(values))

    return write


def lone(change):
    def write(path, values):
        with open(path, "wb") as file:
            np.save(file, change(values))

    return write


SOURCES = {
    "plain": lone(np.asarray),
    "fortran": lone(np.asfortranarray),
    "big-endian": lone(lambda values: values.astype(">f4")),
    "stored": zipped(np.savez, np.asarray),
    "stored fortran": zipped(np.savez, np.asfortranarray),
    "deflated": zipped(np.savez_compressed, np.asarray),
    "deflated fortran": zipped(np.savez_compressed, np.asfortranarray),
    "chunks": chunked((2, 3, 4)),
    "column chunks": chunked((7, 11, 1), ">f4"),
}
SINKS = [("npy", None), ("npz", None), ("npz", "gzip"), ("h5", None), ("h5", "gzip")]


def read_with_its_library(path):
    if path.endswith("h5"):
        with h5py.File(path) as file:
            return file["x"][...]
    if path.endswith("npy"):
        return np.load(path)
    with np.load(path) as archive:
        return archive["x"]


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr("dltensor.formats.shared.hdf5.writer._CHUNK_BYTES", 100)


@pytest.mark.usefixtures("tiny_boxes", "tiny_chunks")
@pytest.mark.parametrize("dtype", [None, "float64"])
@pytest.mark.parametrize(("suffix", "compress"), SINKS)
@pytest.mark.parametrize("source", SOURCES)
def test_values_survive_and_threads_change_no_byte(source, suffix, compress, dtype):
    SOURCES[source]("x.in", VALUES)
    for threads in (1, 5):
        dltensor.convert(
            "x.in", f"{threads}.{suffix}", compress=compress, dtype=dtype, threads=threads
        )
    assert_same_bits(read_with_its_library(f"5.{suffix}"), VALUES.astype(dtype or "f4"))
    assert Path(f"1.{suffix}").read_bytes() == Path(f"5.{suffix}").read_bytes()


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("source", SOURCES)
def test_the_hash_ignores_the_layout(source, dlt):
    SOURCES[source]("x.in", VALUES)
    (tensor,) = dlt("inspect", "x.in", "--hash", "--json").json["tensors"]
    assert tensor["sha256"] == hashlib.sha256(VALUES.tobytes()).hexdigest()


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("source", SOURCES)
def test_slices(source, monkeypatch):
    monkeypatch.setattr("dltensor.arrays.views._STEP_BYTES", 64)
    SOURCES[source]("x.in", VALUES)

    @given(basic_indices(VALUES.shape))
    def check(index):
        assert_same_bits(file["x"][index], VALUES[index])

    with dltensor.open("x.in") as file:
        check()


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e2m3fn"])
def test_boxes_that_cut_packed_bytes(name):
    values = random_bits(name, (4, 35, 7))
    dltensor.save("a.safetensors", {"x": values.T})
    assert_holds("a.safetensors", {"x": values.T})
    with dltensor.open("a.safetensors") as file:
        assert_same_bits(file["x"][1:, 3:20:2, 1], values.T[1:, 3:20:2, 1])


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_without_the_calls_that_only_linux_has(dtype, monkeypatch):
    monkeypatch.setattr(syscalls, "SUPPORTED", set())
    np.save("x.npy", VALUES)
    dltensor.convert("x.npy", "out.h5", dtype=dtype, threads=4)
    assert_same_bits(read_with_its_library("out.h5"), VALUES.astype(dtype or "f4"))


@pytest.mark.parametrize("source", ["fortran", "deflated fortran", "chunks", "sparse"])
def test_memory_does_not_grow_with_the_tensor(source, monkeypatch):
    monkeypatch.setattr("dltensor.engine.mover.BUDGET", Budget(1 << 15, 1 << 18, 1 << 10, 1 << 18))
    values = np.zeros((64, 256, 128), np.float32)
    values[::9, ::31, ::17] = 1
    if source == "sparse":
        values = values.reshape(4096, -1)
        rows, columns = values.nonzero()
        indptr = np.searchsorted(rows, np.arange(4097))
        parts = {"data": values[rows, columns], "indices": columns, "indptr": indptr}
        write_sparse_npz("x.in", "csr", values.shape, zipfile.ZIP_DEFLATED, **parts)
    else:
        (chunked((8, 32, 32)) if source == "chunks" else SOURCES[source])("x.in", values)
    dltensor.convert(SAMPLES / "survey.h5", "imports.npz", dtype="float16")
    tracemalloc.start()
    try:
        dltensor.convert("x.in", "out.npz", dtype="float16", stype="dense")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes / 3
    with np.load("out.npz") as archive:
        assert np.array_equal(archive[archive.files[0]], values)


@st.composite
def grids(draw, shape):
    order = tuple(draw(st.permutations(range(len(shape)))))
    kind = draw(st.sampled_from(["plain", "chunked", "sequential"]))
    chunk = tuple(draw(st.integers(1, min(dim, 40))) for dim in shape)
    return Grid(order, chunk if kind == "chunked" else None, kind == "sequential")


@given(array_shapes(max_dims=4, max_side=100_000), st.data())
def test_tilings_respect_the_sink_and_the_budget(shape, data):
    source, sink, budget = data.draw(grids(shape)), data.draw(grids(shape)), Budget()
    tiling = choose_tiling(shape, 4, source, sink, budget, data.draw(st.booleans()))
    if isinstance(tiling, Spill):
        assert source.sequential or sink.sequential
        return
    if isinstance(tiling, TiledSpill):
        assert source.chunk or sink.chunk
        assert math.prod(tiling.reading.box) <= budget.largest_box // 4
        tiling = tiling.writing
    chunks = [2 * math.prod(grid.chunk) for grid in (source, sink) if grid.chunk]
    assert math.prod(tiling.box) <= max([budget.largest_box // 4, *chunks])
    for side, step, dim in zip(tiling.box, sink.chunk or (), shape, strict=False):
        assert side % step == 0 or side == dim
    if sink.sequential:
        cut = [tiling.box[axis] < shape[axis] for axis in sink.order]
        thick = [tiling.box[axis] > 1 for axis in sink.order]
        assert not any(thick[a] and any(cut[a + 1 :]) for a in range(len(shape)))
