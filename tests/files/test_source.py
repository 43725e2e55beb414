"""The one cursor that every header parser reads through."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dltensor
from dltensor.files.source import Cursor, MemorySource

DATA = random.Random(0).randbytes(300)


@given(st.lists(st.tuples(st.integers(-40, 40), st.integers(0, 60)), max_size=30))
def test_any_walk_gives_the_bytes_of_the_source(moves):
    cursor = Cursor(MemorySource(memoryview(DATA), "x"))
    cursor.least_ahead, cursor.most_ahead = 3, 20
    for leap, nbytes in moves:
        cursor.position = start = min(max(cursor.position + leap, 0), len(DATA))
        if start + nbytes <= len(DATA):
            assert cursor.take(nbytes, "a field") == DATA[start : start + nbytes]
            continue
        with pytest.raises(dltensor.TruncatedError, match=f"a field ends at byte {start + nbytes}"):
            cursor.take(nbytes, "a field")
