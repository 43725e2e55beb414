"""Flax files laid out here, in msgpack's widest forms, which its own packer would not choose."""

import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dltensor
from damage import read_altered, refusals_of_cuts
from dltensor.formats.builtin.flax import writer
from helpers import assert_holds, assert_same_bits, random_bits, run_python

CHUNKED = "__msgpack_chunked_array__"
ONE, TWO = np.float32([1]), np.int16([2, 3])


def extension(code, payload):
    return bytearray(struct.pack(">BIb", 0xC9, len(payload), code) + payload)


def pack(value):
    match value:
        case bytearray():
            return bytes(value)
        case np.ndarray() | np.generic():
            payload = pack([list(value.shape), value.dtype.name, value.tobytes()])
            return pack(extension(1 if isinstance(value, np.ndarray) else 3, payload))
        case dict():
            items = (pack(key) + pack(item) for key, item in value.items())
            return struct.pack(">BI", 0xDF, len(value)) + b"".join(items)
        case list():
            return struct.pack(">BI", 0xDD, len(value)) + b"".join(map(pack, value))
        case str():
            return struct.pack(">BI", 0xDB, len(value.encode())) + value.encode()
        case bytes():
            return struct.pack(">BI", 0xC6, len(value)) + value
        case None | bool():
            return {None: b"\xc0", False: b"\xc2", True: b"\xc3"}[value]
        case complex():
            return pack(extension(2, b"\x92" + pack(value.real) + pack(value.imag)))
    return struct.pack(*((">Bq", 0xD3) if isinstance(value, int) else (">Bd", 0xCB)), value)


def write(tree, path="checkpoint"):
    Path(path).write_bytes(pack(tree))


def chunked(shape, *chunks):
    numbered = [{str(at): item for at, item in enumerate(items)} for items in (shape, chunks)]
    return {CHUNKED: True, "shape": numbered[0], "chunks": dict(reversed(numbered[1].items()))}


def test_leaves_are_tensors_metadata_or_others(dlt):
    facts = {"step": -7, "loss": 0.5, "name": "run", "no": None, "sizes": [1, 2], "empty": {}}
    scalars = {"f": np.float32(1.5), "b": ml_dtypes.bfloat16(2), "z": 1 + 2j}
    odd = {"blob": b"..", "words": np.array(["a"]), "far": "PLACEHOLDER://far"}
    odd["new"] = extension(9, b"")
    write({"p": {"w": ONE, 3: [TWO, 4]}, "count": np.array(5), "s": scalars, **facts, **odd})
    assert_holds("checkpoint", {"p.w": ONE, "p.3.0": TWO, "count": np.array(5)})
    report = dlt("inspect", "checkpoint", "--json").json
    assert report["metadata"] == {"p.3.1": 4, "s.f": 1.5, "s.b": 2, "s.z": "(1+2j)", **facts}
    assert [other["name"] for other in report["others"]] == list(odd)


def test_listing_needs_no_numpy():
    write({"w": ONE, "loss": np.float32(2)})
    code = "import sys, dltensor as d; print(d.open('checkpoint').metadata, 'numpy' in sys.modules)"
    assert run_python(code) == "{'loss': 2.0} False"


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (ONE, {"checkpoint": ONE}),
        (chunked([2], ONE, ONE), {"checkpoint": np.float32([1, 1])}),
        ([ONE, TWO], {"0": ONE, "1": TWO}),
        ({"a.b": ONE, "a": {"b": TWO}}, {"a.b": ONE, "a.b#2": TWO}),
    ],
)
def test_names(tree, expected):
    write(tree)
    assert_holds("checkpoint", expected)


def test_chunks_join_in_the_order_of_their_numbers():
    values = np.arange(60, dtype="i4")
    write({"w": chunked([6, 10], *np.split(values, [*range(5, 60, 5), 55]))})
    with dltensor.open("checkpoint") as file:
        assert_same_bits(file["w"][...], values.reshape(6, 10))
        assert_same_bits(file["w"][2:5, 3:8], values.reshape(6, 10)[2:5, 3:8])


@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        (chunked([3], ONE, ONE), "needs 3 values, but its chunks have 2"),
        (chunked([3], ONE, TWO), "differ in dtype"),
        (chunked([1], 5), "not arrays"),
        ({**chunked([1]), "chunks": {"1": ONE}}, "not numbered from 0"),
        (extension(1, pack([[3], "int8", b"12"])), "needs 3 bytes, not 2"),
        (extension(1, pack([[-1], "int8", b""])), "not a shape"),
        (extension(1, pack([[1], "int8", b"1"]) + b"\0"), "the record that holds them"),
        (bytearray(b"\xc1"), "expected a msgpack value"),
    ],
)
def test_damage_is_named(refused, leaf, words):
    write({"first": ONE, "p": {"w": leaf}})
    message = refused("damaged", "inspect", "checkpoint")
    assert words in message
    assert '"p.w"' in message


def test_repeated_keys_extra_bytes_and_deep_nesting(refused):
    Path("x.msgpack").write_bytes(b"\x82" + (pack("w") + pack(ONE)) * 2)
    assert "twice" in refused("damaged", "inspect", "x.msgpack")
    Path("x.msgpack").write_bytes(pack({"w": ONE}) * 2)
    assert "follow the tree" in refused("damaged", "inspect", "x.msgpack")
    Path("x.msgpack").write_bytes(b"\x81\xa1a" * 5000 + b"\0")
    assert "nesting" in refused("limit", "inspect", "x.msgpack")


def test_cut_and_altered_files():
    tree = {"p": {"w": TWO, "big": chunked([2], ONE, ONE)}, "s": [np.float32(1), 1j, "a"]}
    write(tree)
    lengths = range(11, os.path.getsize("checkpoint"))  # from the first key on
    assert set(refusals_of_cuts("checkpoint", lengths).values()) == {"truncated"}
    write(tree)
    assert read_altered("checkpoint", 600)


@pytest.mark.parametrize(
    "content",
    [
        b"\x89HDF\r\n\x1a\n",
        b"\x89PNG\r\n\x1a\n" + bytes(99),
        "אב,גד\n1,2\n".encode(),
        b"\xdcber,a\n",
    ],
)
def test_other_files_are_not_taken_for_flax(dlt, content):
    Path("file").write_bytes(content)
    outcome = dlt("inspect", "file", "--json")
    assert outcome.json.get("format") != "flax"
    assert "the tree" not in outcome.err


def test_any_dots_in_a_name_read_back():
    names = ["a.b", "a.c.0", ".x", "y.", "a..b", "...z", "0", "k" * 70_000, "d." * 197 + "d"]
    tensors = {name: np.int32([at]) for at, name in enumerate(names)}
    dltensor.save("out.msgpack", tensors)
    assert_holds("out.msgpack", tensors)
    dltensor.save("empty.msgpack", {"": ONE})
    assert_holds("empty.msgpack", {"": ONE})


@pytest.mark.parametrize(
    ("names", "error"),
    [
        (["a", "a.b"], dltensor.CollisionError),
        (["a.b.c.d", "a.b"], dltensor.CollisionError),
        ([f"a.{CHUNKED}"], dltensor.UnsupportedError),
        (["a." * 300], dltensor.UnsupportedError),
    ],
)
def test_names_that_would_not_read_back(names, error):
    with pytest.raises(error, match="--rename"):
        dltensor.save("out.msgpack", dict.fromkeys(names, ONE))
    assert os.listdir() == []


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("edit", [[], ["--dtype", "float16"], ["--transpose", "1,0"]])
def test_long_arrays_are_written_in_chunks(dlt, monkeypatch, edit):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 256)
    values = random_bits("uint8", (31, 23)).astype("f4")
    np.save("w.npy", values)
    assert dlt("convert", "w.npy", "out.msgpack", *edit).code == 0
    assert CHUNKED.encode() in Path("out.msgpack").read_bytes()
    expected = values.T if "1,0" in edit else values.astype("f2") if edit else values
    assert_holds("out.msgpack", {"w": expected})
