"""The C parser of plain rows, against Python's float."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_same_bits

_native = pytest.importorskip("dltensor.kernels._native")

NUMBER = r"[-+]?([0-9]{1,22}(\.[0-9]{0,22})?|\.[0-9]{1,22})([eE][-+]?[0-9]{1,3})?"


def parse(text, width, room=99):
    out = np.empty(room)
    count = _native.parse_rows(text, ",", width, out)
    return out[: count * width] if count >= 0 else None


@given(
    st.lists(
        st.from_regex(NUMBER, fullmatch=True) | st.floats(-1e9, 1e9).map(repr),
        min_size=1,
        max_size=20,
    )
)
def test_any_spelling_is_rounded_as_by_python(cells):
    assert_same_bits(parse(", ".join(cells), len(cells)), np.array(list(map(float, cells))))


@pytest.mark.parametrize("layout", ["%.4f", "%.15g", "%.16g", "%.18e", "%d"])
def test_many_values(layout):
    cells = [layout % value for value in np.random.default_rng(0).standard_normal(20000) * 1000]
    assert_same_bits(parse("\n".join(cells) + "\n", 1, 20000), np.array(list(map(float, cells))))


def test_digits_next_to_halfway_between_two_doubles():
    cells = []
    for low in np.random.default_rng(0).uniform(1, 10, 5000).tolist():
        halfway = (Fraction(low) + Fraction(np.nextafter(low, 99))) / 2
        cells += [f"{int(halfway * 10**18) + step}e-18" for step in (0, 1)]
    assert_same_bits(parse("\n".join(cells), 1, 10000), np.array(list(map(float, cells))))


@pytest.mark.parametrize(
    "text",
    [
        "1",
        "1,",
        "1,\n",
        ",1",
        "1,2,3",
        "1,2\n3",
        "1,2\n3\n4",
        "1,2\n\n3,4",
        "1,2x",
        "1,.",
        "1,1e",
        "1,-",
        "1,nan",
        "1,2\0",
        "1,2\n ",
        "1,٣",
        "1,2\n3,4\n5,6",
    ],
)
def test_anything_else_is_left_to_the_slow_path(text):
    assert parse(text, 2, room=4) is None
