"""HDF5 files whose meaning the library alone gets wrong."""

import ml_dtypes
import numpy as np
import pytest

from helpers import assert_same_bits, read_all

h5py = pytest.importorskip("h5py")


def small_float(exponent, mantissa):
    h5type = h5py.h5t.IEEE_F32LE.copy()
    h5type.set_fields(exponent + mantissa, mantissa, exponent, 0, mantissa)
    h5type.set_precision(1 + exponent + mantissa)
    h5type.set_size(1)
    h5type.set_ebias(2 ** (exponent - 1) - 1)
    return h5type


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
@pytest.mark.parametrize(
    ("name", "exponent", "mantissa"),
    [("float4_e2m1fn", 2, 1), ("float6_e2m3fn", 2, 3), ("float6_e3m2fn", 3, 2)],
)
def test_every_fp4_and_fp6_value_is_read(name, exponent, mantissa, compression):
    bits = np.tile(np.arange(2 << exponent + mantissa, dtype=np.uint8), 8)
    h5type = small_float(exponent, mantissa)
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset(
            "x", bits.shape, h5py.Datatype(h5type), compression=compression
        )
        dataset.id.write(h5py.h5s.ALL, h5py.h5s.ALL, bits, h5type)
    assert_same_bits(read_all("a.h5")["x"], bits.view(getattr(ml_dtypes, name)))


def test_an_fp4_attribute_keeps_its_largest_values(dlt):
    h5type = small_float(2, 1)
    with h5py.File("a.h5", "w") as file:
        attribute = h5py.h5a.create(file.id, b"k", h5type, h5py.h5s.create_simple((2,)))
        attribute.write(np.array([6, 7], np.uint8), h5type)
    assert dlt("inspect", "a.h5", "--json").json["metadata"] == {"k": [4, 6]}


def test_octaves_layout_is_warned_of(dlt):
    with h5py.File("a.mat", "w") as file:
        file["a/type"], file["a/value"] = np.bytes_("matrix"), np.ones((3, 2))
        file["a"].attrs["OCTAVE_NEW_FORMAT"] = np.uint8(1)
    assert "Octave wrote this file" in dlt("inspect", "a.mat").err
    assert "axes reversed" in dlt("convert", "a.mat", "b.npz").err
