"""Our Flax files against the msgpack package and, where it is installed, Flax itself."""

from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.builtin.flax import writer
from helpers import DTYPE_NAMES, assert_holds, assert_same_bits, random_bits

msgpack = pytest.importorskip("msgpack")


def as_extension(array):
    return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))


def test_each_length_takes_the_form_that_msgpack_gives_it():
    lengths = [*range(20), 31, 32, 127, 128, *range(240, 258), *range(65_520, 65_538)]
    tree = {
        "sizes": {str(n): random_bits("int8", (n,)) for n in lengths},
        "keys": {"k" * n: np.zeros((0, n << 16), "f4") for n in lengths},
        "dtypes": {name: random_bits(name, (2, 3)) for name in DTYPE_NAMES},
        "ranks": {str(rank): np.ones((1,) * rank) for rank in range(20)},
    }
    flat = {f"{top}.{key}": array for top in tree for key, array in tree[top].items()}
    dltensor.save("ours.msgpack", flat)
    assert Path("ours.msgpack").read_bytes() == msgpack.packb(tree, default=as_extension)
    assert_holds("ours.msgpack", flat)


def test_every_kind_of_number_is_read():
    numbers = [
        sign * (1 << bits) for bits in (0, 5, 6, 7, 8, 15, 16, 31, 32, 63) for sign in (1, -1)
    ]
    facts = {"numbers": numbers, "single": 0.25, "flags": [True, False, None]}
    Path("state").write_bytes(msgpack.packb(facts, use_single_float=True))
    with dltensor.open("state") as file:
        assert file.metadata == facts


def test_flax_itself_both_ways(monkeypatch):
    serialization = pytest.importorskip("flax.serialization")
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 64)
    monkeypatch.setattr(writer, "CHUNK_BYTES", 64)
    arrays = {name: random_bits(name, (9, 23)) for name in DTYPE_NAMES}
    tree = {"params": arrays, "state": (np.array(3), np.float32([1, 2]))}
    flat = {f"params.{name}": array for name, array in arrays.items()}
    flat |= {f"state.{at}": array for at, array in enumerate(tree["state"])}
    Path("theirs").write_bytes(serialization.to_bytes(tree))
    assert_holds("theirs", flat)
    dltensor.convert("theirs", "ours.msgpack")
    assert Path("ours.msgpack").read_bytes() == Path("theirs").read_bytes()
    restored = serialization.from_bytes(tree, Path("ours.msgpack").read_bytes())
    for name, array in arrays.items():
        assert_same_bits(restored["params"][name], array)
