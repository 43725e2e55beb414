import struct
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, kinds, write_sparse_npz

V1, V2, V3 = (struct.pack("<I", 0xF993FAC8 + n) for n in range(3))
DENSE, ROWS, CSR = (struct.pack("<i", n) for n in range(3))
GPU_FLOAT32, INT64 = struct.pack("<3i", 2, 1, 0), struct.pack("<i", 6)
PAIR = np.array([1.5, -2], "f4")


def shape(*dims):
    return struct.pack(f"<i{len(dims)}q", len(dims), *dims)


def longs(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def write(records, names=()):
    footer = longs(len(names)) + b"".join(longs(len(name)) + name for name in names)
    Path("m.params").write_bytes(longs(0x112, 0, len(records)) + b"".join(records) + footer)


@pytest.mark.parametrize(
    "start",
    [struct.pack("<2I", 1, 2), V1 + shape(2), V2 + DENSE + shape(2), V3 + DENSE + shape(2)],
    ids=["V0", "V1", "V2", "V3"],
)
def test_every_record_version(start):
    write([start + GPU_FLOAT32 + PAIR.tobytes()] * 2, [b"arg:w", "aux:größe".encode()])
    assert_holds("m.params", {"arg:w": PAIR, "aux:größe": PAIR})


@pytest.mark.parametrize("count", [1, 2])
def test_rank_zero_in_v2_is_a_scalar_or_nothing(count):
    names = [b"a", b"b"][:count]
    write([V2 + DENSE + shape() + longs(1) + bytes(4) + PAIR[:1].tobytes()] * count, names)
    assert_holds("m.params", {name.decode(): PAIR[0] for name in names})
    write([V2 + DENSE + shape()] * count, names)
    with dltensor.open("m.params") as file:
        assert (len(file), len(file.others)) == (0, count)


def test_a_stale_storage_shape_is_ignored():
    head = V2 + CSR + shape(0) + shape(2, 3) + GPU_FLOAT32 + INT64 + shape(3) + INT64 + shape(2)
    write([head + PAIR.tobytes() + longs(0, 0, 2) + longs(2, 0)])
    assert_holds("m.params", {"0": np.array([[0, 0, 0], [-2, 0, 1.5]], "f4")})


def test_a_csr_that_was_never_filled():
    write([V2 + CSR + shape(0) + shape(2, 3) + GPU_FLOAT32 + (INT64 + shape(0)) * 2])
    assert_holds("m.params", {"0": np.zeros((2, 3), "f4")})


def test_written_bytes_of_a_row_sparse():
    rows = np.array([[1.5, -2]], "f4")
    write_sparse_npz("in.npz", "row_sparse", (4, 2), data=rows, indices=np.array([3], "i4"))
    dltensor.convert("in.npz", "out.params")
    head = V2 + ROWS + shape(1, 2) + shape(4, 2) + struct.pack("<3i", 1, 0, 0) + INT64 + shape(1)
    write([head + rows.tobytes() + longs(3)], [b"m"])
    assert Path("out.params").read_bytes() == Path("m.params").read_bytes()


def test_a_list_stays_a_list():
    write([V2 + DENSE + shape(2) + longs(1) + bytes(4) + PAIR.tobytes()] * 2)
    dltensor.convert("m.params", "out.nd")
    assert Path("out.nd").read_bytes() == Path("m.params").read_bytes()


def test_a_scalar_brings_v3_and_makes_sparse_tensors_dense():
    dltensor.save("a.npz", tensors := {"step": np.float32(3), "m": np.eye(2)})
    dltensor.convert("a.npz", "b.npz", stype="csr")
    report = dltensor.convert("b.npz", "out.params")
    assert kinds(report) == [("stype", "m"), ("compatibility", None)]
    assert "mx.npx.set_np()" in report.changes[1].message
    assert Path("out.params").read_bytes().count(V3) == 2
    assert_holds("out.params", tensors)


def test_dtypes_that_mxnet_1_lacks_bring_a_warning():
    (change,) = dltensor.save("m.params", {"ids": np.ones(2, "i2")}).changes
    assert (change.kind, "only MXNet 2" in change.message) == ("compatibility", True)


def test_a_count_that_the_file_cannot_hold(refused):
    Path("m.params").write_bytes(longs(0x112, 0, 2_000_001))
    assert "tensor count" in refused("limit", "inspect", "m.params")
    Path("m.params").write_bytes(longs(0x112, 0, 2_000_000))
    assert "array 1 of 2,000,000" in refused("truncated", "inspect", "m.params")
