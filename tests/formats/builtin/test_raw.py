from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import DTYPE_NAMES, assert_same_bits, random_bits


def read(spec, **options):
    with dltensor.open("x.raw", raw=spec, **options) as file:
        return file["x"][...]


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_the_flag_that_writing_names_reads_it_back(name):
    (change,) = dltensor.save("x.raw", {"w": (values := random_bits(name, (7, 31)))}).changes
    assert change.message.endswith(f"--raw {name}:7x31")
    assert_same_bits(read(f"{name}:7x31"), values)


def test_the_bytes_are_bare_little_endian_and_packed():
    dltensor.save("x.raw", {"w": np.array([[1, 2], [3, 4]], ">i2").T})
    assert Path("x.raw").read_bytes() == b"\1\0\3\0\2\0\4\0"
    Path("x.raw").write_bytes(b"\x21\x43")
    assert read("uint4:-1").tolist() == [1, 2, 3, 4]


def test_offset_byte_order_and_open_axis():
    values = (np.arange(6) + 1j).astype("c8").reshape(2, 3)
    Path("x.raw").write_bytes(b"GGUF!" + values.astype(">c8").tobytes())
    assert_same_bits(read("c64:-1x3", raw_offset=5, byte_order="big"), values)
    assert read("f32:scalar", raw_offset=49, byte_order="big") == 1


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ("", "usage", "pass --raw DTYPE:SHAPE"),
        ("--raw f32:3x3", "truncated", "takes 36 bytes but the file has 26 bytes"),
        ("--raw f32:2x3", "usage", "takes 24 bytes but the file has 26 bytes"),
        ("--raw f32:-1x3", "usage", "2 times 3 float32 values and 2 bytes more"),
        ("--raw f32:-1x-1", "usage", "one -1"),
        ("--raw f32:0x-1", "usage", "one -1"),
        ("--raw 2x3:f32", "usage", "is not DTYPE:SHAPE"),
        ("--raw f32", "usage", "is not DTYPE:SHAPE"),
        ("--raw q4_0:32", "usage", "single numbers"),
        ("--raw u8:-1 --raw-offset 27", "usage", "the file has 26 bytes"),
        ("--raw u8:99999999999x99999999999", "limit", "over the limit"),
    ],
)
def test_refusals(refused, flags, kind, message):
    Path("x.raw").write_bytes(b"\xff" * 26)
    assert message in refused(kind, "inspect", "x.raw", *flags.split())
