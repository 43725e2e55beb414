"""TVM files laid out here, as its releases old and new write them."""

import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dltensor
from damage import read_altered, refusals_of_cuts
from helpers import assert_holds, kinds


def record(code, bits, dims, data, lanes=1):
    head = struct.pack("<2Q3iBBH", 0xDD5E40F096B4A13F, 0, 1, 0, len(dims), code, bits, lanes)
    return head + struct.pack(f"<{len(dims)}qq", *dims, len(data)) + data


def params(**records):
    names = b"".join(struct.pack("<Q", len(name.encode())) + name.encode() for name in records)
    count = struct.pack("<Q", len(records))
    return (
        struct.pack("<2Q", 0xF7E58D4F05049CB7, 0)
        + count
        + names
        + count
        + b"".join(records.values())
    )


def write(**records):
    Path("x.params").write_bytes(params(**records))


def test_the_layout_both_ways():
    tensors = {"größe": np.float32([[1, 2]]), "step": np.array(3), "mask": np.array([True, False])}
    write(
        größe=record(2, 32, [1, 2], tensors["größe"].tobytes()),
        step=record(0, 64, [], tensors["step"].tobytes()),
        mask=record(6, 8, [2], b"\1\0"),
    )
    assert_holds("x.params", tensors)
    assert kinds(dltensor.convert("x.params", "out.tvm")) == []
    assert Path("out.tvm").read_bytes() == Path("x.params").read_bytes()


def test_the_older_bool():
    write(mask=record(1, 1, [2], b"\0\1"))
    assert_holds("x.params", {"mask": np.array([False, True])})


def test_the_older_float8_is_not_taken_for_bool(refused):
    write(w=record(6, 8, [2], b"\0\x38"))
    assert "float8_e4m3fn" in refused("unsupported", "convert", "x.params", "out.npz")


def test_true_is_written_as_one():
    dltensor.save("out.tvm", {"mask": np.uint8([0, 255]).view(bool)})
    assert_holds("out.tvm", {"mask": np.array([False, True])})


def test_code_7_brings_a_warning_unless_a_newer_code_settles_it(dlt):
    write(w=record(7, 8, [1], b"\x30"))
    assert_holds("x.params", {"w": np.ones(1, ml_dtypes.float8_e3m4)})
    assert "float8_e5m2" in dlt("inspect", "x.params").err
    assert "float8_e5m2" in dlt("convert", "x.params", "a.npz").err
    assert ("compatibility", None) in kinds(dltensor.convert("a.npz", "a.tvm"))
    write(w=record(7, 8, [1], b"\x30"), v=record(10, 8, [1], b"\x38"))
    assert kinds(dltensor.convert("x.params", "b.tvm")) == []


@pytest.mark.parametrize(
    ("unsure", "words"),
    [
        (record(17, 4, [2], b"\x21\0"), "packs float4_e2m1fn"),
        (record(8, 4, [2], b"\x21\0"), "packs float4_e2m1fn"),
        (record(0, 4, [2], b"\x21\0"), "packs int4"),
        (record(2, 32, [2], bytes(8), lanes=4), "4-lane"),
    ],
)
def test_values_that_cannot_be_known_are_listed_but_not_read(dlt, refused, unsure, words):
    write(unsure=unsure, sure=record(1, 8, [1], b"\7"))
    assert len(dlt("inspect", "x.params", "--json").json["tensors"]) == 2
    assert words in refused("unsupported", "convert", "x.params", "out.npz")
    dltensor.convert("x.params", "out.npz", exclude="unsure")
    assert_holds("out.npz", {"sure": np.uint8([7])})


def test_whole_vectors_and_unknown_codes(dlt):
    write(v=record(1, 8, [1], b"\1\2", lanes=2), custom=record(130, 16, [1], b"ab"))
    assert_holds("x.params", {"v": np.uint8([[1, 2]])})
    assert dlt("inspect", "x.params", "--json").json["others"][0]["name"] == "custom"


def test_a_shape_that_tvm_cannot_load_brings_a_warning():
    dltensor.save("in.npz", {"w": np.zeros((3, 0))})
    assert kinds(dltensor.convert("in.npz", "out.tvm")) == [("compatibility", None)]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (record(2, 32, [3], bytes(8)), "needs 12 bytes, but it has 8"),
        (record(2, 32, [-1], b""), "not a shape"),
        (bytes(64), "does not start a tensor"),
        (record(1, 8, [1], b"\1") + b"more", "4 bytes follow"),
    ],
)
def test_damage_is_named(refused, bad, words):
    write(w=bad)
    assert words in refused("damaged", "inspect", "x.params")


def test_cut_and_altered_files():
    records = {"a": record(2, 32, [1, 2], bytes(8)), "b": record(6, 8, [], b"\1")}
    write(**records)
    lengths = range(8, os.path.getsize("x.params"))
    assert set(refusals_of_cuts("x.params", lengths).values()) == {"truncated"}
    write(**records)
    assert read_altered("x.params", 400)
