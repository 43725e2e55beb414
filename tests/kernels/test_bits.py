import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dltensor.kernels.bits import copy_array, pack, unpack


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6])
@given(data=st.data())
def test_packing_starts_at_the_lowest_bit(bits, data):
    values = data.draw(st.lists(st.integers(0, (1 << bits) - 1), max_size=20))
    number = sum(value << at * bits for at, value in enumerate(values))
    packed = pack(np.array(values, np.uint8), bits)
    assert packed.tobytes() == number.to_bytes((len(values) * bits + 7) // 8, "little")
    assert unpack(packed, bits)[: len(values)].tolist() == values


@pytest.mark.parametrize("shape", [(700, 600), (3, 50_000), (50_000, 3), (30, 70, 90)])
def test_transposed_copy(shape):
    source = np.arange(np.prod(shape)).reshape(shape).T
    target = np.empty(source.shape, source.dtype)
    copy_array(target, source)
    assert np.array_equal(target, source)
