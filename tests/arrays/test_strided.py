from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dltensor.arrays import views
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Sliced, Transposed
from dltensor.files.source import LocalFile
from dltensor.model.dtype import DTYPES

VALUES = np.arange(4000, dtype="i2")


@pytest.fixture
def source():
    Path("values").write_bytes(VALUES.tobytes())
    with LocalFile("values") as file:
        yield file


@pytest.mark.parametrize(("near", "step"), [(0, 8), (16, 200), (8192, 1 << 20)])
@settings(max_examples=50)
@given(axes=st.lists(st.tuples(st.integers(1, 7), st.integers(0, 60)), max_size=4))
def test_any_view_equals_numpys(source, monkeypatch, near, step, axes):
    monkeypatch.setattr(views, "_NEAR_BYTES", near)
    monkeypatch.setattr(views, "_STEP_BYTES", step)
    shape, strides = tuple(dim for dim, _ in axes), tuple(stride for _, stride in axes)
    expected = np.lib.stride_tricks.as_strided(VALUES[5:], shape, [2 * s for s in strides])
    view = views.strided_view(source, 10, DTYPES["int16"], shape, strides)
    assert np.array_equal(view.read_all(), expected)
    inside = (slice(1, None),) * len(shape)
    assert np.array_equal(Sliced(view, inside).read_all(), expected[inside])


def test_compact_views_keep_the_fast_paths(source):
    def kind(shape, strides):
        return type(views.strided_view(source, 0, DTYPES["int16"], shape, strides))

    assert kind((3, 1, 4), (4, 99, 1)) is StoredArray
    assert kind((2, 3, 4), (12, 1, 3)) is Transposed
    assert kind((3, 4), (5, 1)) is views.StridedView
