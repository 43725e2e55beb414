"""Where the HDF5 library has a limit or a habit of its own."""

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.formats.shared.hdf5 import datasets, library
from helpers import assert_holds, assert_same_bits, kinds, peak_nbytes_of


@pytest.mark.parametrize(("depth", "kind"), [(32, np.ndarray), (33, str)])
def test_metadata_of_too_high_a_rank_is_text(depth, kind):
    value = 1
    for _ in range(depth):
        value = [value]
    dltensor.save("out.h5", {"x": np.ones(1)}, metadata={"deep": value})
    with h5py.File("out.h5") as file:
        assert isinstance(file.attrs["deep"], kind)


def test_attributes_past_the_most_on_an_object_are_listed(monkeypatch):
    with h5py.File("in.h5", "w") as file:
        file["x"] = [1.0]
        file.attrs.update(a=1, b=2, c=3)
        file["x"].attrs.update(a=4, b=5)
    monkeypatch.setattr(library, "MOST_ON_AN_OBJECT", 2)
    assert kinds(dltensor.convert("in.h5", "out.h5")) == [("dropped_metadata", None)]
    with dltensor.open("out.h5") as file:
        assert file.metadata == {"a": 1, "b": 2, "x@a": 4, "x@b": 5}


def test_an_enum_is_bool_only_with_the_usual_values():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=[1, 2], dtype=h5py.enum_dtype({"FALSE": 1, "TRUE": 2}, "i1"))
    assert_holds("in.h5", {"x": np.array([1, 2], "i1")})


def test_a_virtual_dataset_that_can_grow_is_only_listed():
    rest = slice(0, h5py.h5s.UNLIMITED)
    layout = h5py.VirtualLayout((4,), "i8", maxshape=(None,))
    layout[rest] = h5py.VirtualSource("other.h5", "v", (4,), maxshape=(None,))[rest]
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    with dltensor.open("in.h5") as file:
        assert file.others == [("v", "dataset stored in other files, which are not followed")]


def test_a_piece_of_a_split_file(refused):
    with h5py.File("in", "w", driver="split") as file:
        file["x"] = [1.0]
    assert "h5repack" in refused("unsupported", "inspect", "in-m.h5")


@pytest.mark.parametrize("rows", [1024, 512])
def test_a_huge_chunk_in_the_library_is_not_held_again(rows, monkeypatch):
    values = np.arange(1 << 21, dtype="f8").reshape(1024, -1)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(rows, 2048), compression="lzf")
    monkeypatch.setattr(datasets, "HUGE_CHUNK_BYTES", 1 << 20)
    dltensor.convert("in.h5", "turned.npy", transpose="1,0")
    assert_same_bits(np.load("turned.npy"), values.T.copy())
    assert peak_nbytes_of(dltensor.convert, "in.h5", "out.npy", threads=2) < 0.4 * values.nbytes
    assert_same_bits(np.load("out.npy"), values)


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"track_order": True}])
def test_names_come_in_the_order_that_h5py_gives(options, count):
    with h5py.File("in.h5", "w", **options) as file:
        for number in range(count, 0, -1):
            file[f"{'éz'[number % 2]}{number}"] = [number]
        expected = list(file)
    with dltensor.open("in.h5") as file:
        assert list(file) == expected
