"""Any tensor, through any two formats: it comes back whole, or is refused before any writing."""

import os
import shutil

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import DTYPE_NAMES, assert_same_bits, random_bits

# Raw bytes say nothing of themselves.
ROWS = [row for row in FORMATS.values() if row.name != "raw"]


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("first", ROWS, ids=lambda row: row.name)
@settings(max_examples=25)
@given(data=st.data())
def test_through_two_formats(first, data):
    second = data.draw(st.sampled_from(ROWS))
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
        codec = data.draw(st.sampled_from([None, *(["gzip"] if row.codecs else [])]))
        options = {"to_format": row.name, "stype": stype, "compress": codec, "verify": True}
        try:
            dltensor.convert(path, f"work/{number}", **options)
        except (dltensor.UnsupportedError, dltensor.CastOverflowError):
            event("refused")
            assert len(os.listdir("work")) == number + 1
            return
        path = f"work/{number}"
        with dltensor.open(path, from_format=row.name) as file:
            (found,) = (tensor[...] for tensor in file.values())
        found = found.reshape(shape) if len(shape) < 2 else found
        if first.is_text or row.is_text:
            with np.errstate(invalid="ignore"):
                assert np.array_equal(found, values.astype(found.dtype), equal_nan=True)
        else:
            assert_same_bits(found, values)
