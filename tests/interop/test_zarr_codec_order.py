"""Codecs in any order. zarr-python encodes all that it can; the rest follow the specification."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_same_bits, numpy_dtype

zarr = pytest.importorskip("zarr", minversion="3.1")
numcodecs = pytest.importorskip("numcodecs")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VALUES = np.random.default_rng(0).integers(-900, 900, (4, 6, 5)).astype("i4")
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


TURN, SWAP = codec("transpose", order=[1, 2, 0]), codec("transpose", order=[1, 0, 2])
DELTA = codec("numcodecs.delta", dtype="int32")
NARROW = codec("numcodecs.astype", decode_dtype="int32", encode_dtype="int16")
NARROW_DELTA = codec("numcodecs.delta", dtype="int16")


def assert_reads(values):
    with dltensor.open("a.zarr") as file:
        assert_same_bits(file["a"][...], values)
        assert_same_bits(file["a"][1:], values[1:])


def put_chunk(dtype, shape, codecs, data):
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": codec("regular", chunk_shape=shape),
        "chunk_key_encoding": codec("default", separator="."),
        "fill_value": 0,
        "codecs": codecs,
    }
    Path("a.zarr").mkdir(exist_ok=True)
    Path("a.zarr/zarr.json").write_text(json.dumps(document))
    Path("a.zarr/c" + ".0" * len(shape)).write_bytes(data)


@pytest.mark.parametrize("shards", [None, (4, 6, 4)])
@pytest.mark.parametrize("endian", ["little", "big"])
@pytest.mark.parametrize(
    "filters",
    [[DELTA], [SWAP, DELTA], [TURN, SWAP, NARROW], [TURN, NARROW, NARROW_DELTA]],
    ids=lambda filters: "+".join(each["name"] for each in filters),
)
def test_filters_after_transposes(filters, endian, shards):
    serializer = codec("bytes", endian=endian)
    options = {"chunks": (2, 3, 4), "shards": shards, "serializer": serializer}
    zarr.create_array("a.zarr", data=VALUES, filters=filters, **options)
    assert_reads(VALUES)


@pytest.mark.parametrize("endian", ["little", "big"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_every_order_of_transposes_and_filters(order, endian):
    values, codecs = VALUES, []
    for step in order:
        if step < 2:
            codecs.append([TURN, SWAP][step])
            values = np.ascontiguousarray(values.transpose(codecs[-1]["configuration"]["order"]))
        else:
            name = values.dtype.name
            filter_ = numcodecs.Delta(name) if step == 2 else numcodecs.AsType("int16", name)
            config = filter_.get_config()
            codecs.append(codec(f"numcodecs.{config.pop('id')}", **config))
            values = filter_.encode(values).reshape(values.shape)
    data = values.astype(values.dtype.newbyteorder(endian)).tobytes()
    put_chunk("int32", VALUES.shape, [*codecs, codec("bytes", endian=endian)], data)
    assert_reads(VALUES)


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
def test_fortran_order_with_several_filters(dtype):
    filters = [numcodecs.AsType("<i2", dtype), numcodecs.Delta("<i2"), numcodecs.Shuffle(2)]
    options = {"chunks": (2, 3, 4), "zarr_format": 2, "order": "F"}
    zarr.create_array("a.zarr", data=VALUES.astype(dtype), filters=filters, **options)
    assert_reads(VALUES)


def test_filters_whose_meaning_is_in_doubt_are_refused(refused):
    sharding = codec("sharding_indexed", chunk_shape=[2], codecs=[BYTES], index_codecs=[BYTES])
    for codecs, words in [
        ([DELTA, sharding], "not before sharding"),
        ([codec("numcodecs.delta", dtype=">i4"), BYTES], "big-endian type"),
    ]:
        put_chunk("int32", [4], codecs, bytes(16))
        assert words in refused("unsupported", "convert", "a.zarr", "out.npy")


def packed(numbers, bits, padding="none"):
    text = "".join(f"{int(n) % (1 << bits):0{bits}b}" for n in reversed(numbers))
    data, spare = int(text, 2).to_bytes((len(text) + 7) // 8, "little"), bytes([-len(text) % 8])
    return {"none": data, "first_byte": spare + data, "last_byte": data + spare}[padding]


@pytest.mark.parametrize("padding", ["none", "first_byte", "last_byte"])
@pytest.mark.parametrize(
    ("dtype", "bits"), [("bool", 1), ("uint2", 2), ("int4", 4), ("float6_e2m3fn", 6), ("int8", 8)]
)
def test_packbits(dtype, bits, padding):
    numbers = np.random.default_rng(0).integers(0, 1 << bits, (3, 11111), "u1")
    codecs = [codec("transpose", order=[1, 0]), codec("packbits", padding_encoding=padding)]
    put_chunk(dtype, numbers.shape, codecs, packed(numbers.T.ravel(), bits, padding))
    assert_reads(numbers.view(numpy_dtype(dtype)))


def test_packbits_keeps_a_range_of_bits():
    numbers = [-2048, -1, 0, 5, 2047]
    put_chunk("int32", [5], [codec("packbits", first_bit=2, last_bit=13)], packed(numbers, 12))
    assert_reads(np.array(numbers, "i4") * 4)
    put_chunk("uint16", [5], [codec("packbits", last_bit=11)], packed(numbers, 12))
    assert_reads(np.array([2048, 4095, 0, 5, 2047], "u2"))
    values = np.array([1 - 2j, 0.5 + 3j], "c8")
    put_chunk(
        "complex64", [2], [codec("packbits", first_bit=16)], packed(values.view("u4") >> 16, 16)
    )
    assert_reads(values)


@pytest.mark.parametrize("name", ["packbits", "numcodecs.packbits"])
def test_packbits_before_bytes_is_the_filter_of_numcodecs(name):
    values = VALUES > 0
    put_chunk("bool", values.shape, [name, BYTES], numcodecs.PackBits().encode(values).tobytes())
    assert_reads(values)


@pytest.mark.parametrize(
    ("settings", "data", "kind", "words"),
    [
        ({}, b"\1", "damaged", "chunk c.0"),
        ({}, b"\1\1\1", "damaged", "chunk c.0"),
        ({"padding_encoding": "first_byte"}, b"\1\1\1", "damaged", "1 bits of padding, not 7"),
        ({"last_bit": 1}, b"", "damaged", "first and last bit"),
        ({"start_bit": 0}, b"", "unsupported", "start_bit"),
    ],
)
def test_faults_in_packbits(settings, data, kind, words, refused):
    put_chunk("bool", [9], [codec("packbits", **settings)], data)
    assert words in refused(kind, "convert", "a.zarr", "out.npy")
