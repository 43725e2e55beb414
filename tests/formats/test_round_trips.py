"""Any tensor, through any two formats: it comes back whole, or is refused before any writing."""

import importlib.util
import os
import shutil

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import DTYPE_NAMES, assert_same_bits, needs_library_of, random_bits

# Raw bytes and vecs say nothing of themselves.
ROWS = [row for row in FORMATS.values() if row.dtypes and row.name not in ("raw", "vecs")]


# What a format cannot hold, beyond what its row says. `sparse` is whether it would be stored so.
OWN_LIMITS = {
    **dict.fromkeys(("parquet", "arrow"), lambda t, _: not t.shape or 0 in t.shape[1:]),
    "tiff": lambda t, _: len(t.shape) < 2 or not t.size,
    "csv": lambda t, _: not t.size,
    "gguf": lambda t, _: 0 in t.shape[:-1],
    "safetensors": lambda t, _: t.size * t.dtype.bits % 8,
    "torch": lambda t, sparse: t.dtype.bits == 4 and (sparse or not t.shape or t.shape[-1] % 2),
}


def must_refuse(row, tensor, asked):
    rank = len(tensor.shape)
    if tensor.dtype not in row.dtypes or rank > row.max_rank:
        return True
    if not rank and "dense" not in row.stypes:
        return True
    if not rank and not row.scalars_beside_sparse and asked not in (None, "dense"):
        return True
    stype = asked if asked and asked.allows_rank(rank) else tensor.stype
    stays_sparse = stype in row.stypes or any(s.allows_rank(rank) for s in row.stypes[1:])
    limit = OWN_LIMITS.get(row.name, lambda *_: False)
    return bool(limit(tensor, stype != "dense" and stays_sparse))


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("first", ROWS, ids=lambda row: row.name)
@settings(max_examples=25)
@given(data=st.data())
def test_through_two_formats(first, data):
    second = data.draw(st.sampled_from(ROWS))
    needs_library_of(first, second)
    dtype = data.draw(
        st.sampled_from([n for n in DTYPE_NAMES if n in first.dtypes & second.dtypes])
    )
    rank = min(first.max_rank, second.max_rank, 4)
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=rank, min_side=0, max_side=8))
    values = random_bits(dtype, shape, data.draw(st.integers(0, 9)))
    values.reshape(-1, 1).view("u1")[::2] = 0
    shutil.rmtree("work", ignore_errors=True)
    os.mkdir("work")
    dltensor.save(path := "work/x.npy", {"x": values})
    for number, row in enumerate((first, second)):
        stype = data.draw(st.sampled_from([None, *row.stypes]))
        codec = data.draw(st.sampled_from([None, *list(row.codecs)[:1]]))
        if codec == "zstd" and row.name == "zarr" and not importlib.util.find_spec("numcodecs"):
            codec = None
        options = {"to_format": row.name, "stype": stype, "compress": codec, "verify": True}
        with dltensor.open(path, from_format=first.name if number else None) as file:
            (tensor,) = file.values()
        if must_refuse(row, tensor, stype):
            event("refused")
            with pytest.raises(dltensor.UnsupportedError):
                dltensor.convert(path, f"work/x{number}", **options)
            assert len(os.listdir("work")) == number + 1
            return
        dltensor.convert(path, f"work/x{number}", **options)
        path = f"work/x{number}"
        with dltensor.open(path, from_format=row.name) as file:
            (found,) = (tensor[...] for tensor in file.values())
        found = found.reshape(shape) if len(shape) < 2 else found
        # NetCDF has no bool. It is stored as xarray stores it, in an int8 that is marked.
        if first.is_text or row.is_text or (dtype == "bool" and "netcdf" in (first.name, row.name)):
            with np.errstate(invalid="ignore"):
                assert np.array_equal(found, values.astype(found.dtype), equal_nan=True)
        else:
            assert_same_bits(found, values)
