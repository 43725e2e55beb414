"""ONNX files laid out here, field by field, including forms that the onnx package never writes."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import read_altered, refusals_of_cuts
from dltensor.files.source import LocalFile
from helpers import assert_holds, assert_same_bits, kinds, read_all, run_python

FLOAT, INT8, INT32, INT64, STRING, FLOAT16, DOUBLE, INT4 = 1, 3, 6, 7, 8, 10, 11, 22


def varint(value):
    value %= 1 << 64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def each(number, values):
    return b"".join(field(number, value) for value in values)


def packed(number, values):
    return field(number, b"".join(map(varint, values)))


def tensor(name, code, dims, data=b""):
    return each(1, dims) + field(2, code) + field(8, name) + data


def floats(name, *values):
    return tensor(name, FLOAT, [len(values)], field(9, np.float32(values).tobytes()))


def external(name, count, location, **keys):
    pairs = [field(1, k) + field(2, str(v)) for k, v in {"location": location, **keys}.items()]
    return tensor(name, FLOAT, [count], each(13, pairs) + field(14, 1))


def sparse(indices, index_dims, dims):
    positions = tensor("", INT64, index_dims, packed(7, indices))
    return field(1, floats("s", 5, 7)) + field(2, positions) + each(3, dims)


def node(op, output, **attributes):
    named = [field(1, name) + value for name, value in attributes.items()]
    return field(1, "x") + field(2, output) + field(4, op) + each(5, named)


def graph(*initializers, nodes=()):
    return each(1, nodes) + field(2, "g") + each(5, initializers)


def write(body, after=b"", path="m.onnx"):
    Path(path).write_bytes(field(1, 9) + field(2, "tests") + field(7, body) + after)


def f32(*values):
    return np.float32(values)


def write_everything():
    branch = field(6, graph(floats("w", 2)))
    nodes = [
        node("Constant", "c", value_ints=each(8, [1, -2])),
        node("If", "y", then_branch=branch, else_branch=branch),
    ]
    typed = tensor("i", INT32, [3], packed(5, [1, -1, 300]))
    body = graph(floats("w", 1), typed, external("e", 1, "data", offset=4), nodes=nodes)
    Path("data").write_bytes(f32(1, 2).tobytes())
    write(body + field(15, sparse([1, 5], [2], [2, 3])))


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("form", ["packed", "tagged", "mixed"])
def test_repeated_numbers_in_any_form(form):
    chance = np.random.default_rng(0)
    whole = chance.integers(-(1 << 63), 1 << 63, 9000) >> chance.integers(0, 64, 9000)
    real = chance.standard_normal(9000, "f4")
    cut = {"packed": 9000, "tagged": 0, "mixed": 4001}[form]
    ints = packed(7, whole[:cut].tolist()) + each(7, whole[cut:].tolist())
    reals = field(4, real[:cut].tobytes()) + each(4, real[cut:].tolist())
    write(graph(tensor("i", INT64, [90, 100], ints), tensor("f", FLOAT, [90, 100], reals)))
    expected = {"i": whole.reshape(90, 100), "f": real.reshape(90, 100)}
    assert_holds("m.onnx", expected)
    with dltensor.open("m.onnx") as file:
        for name, values in expected.items():
            assert_same_bits(file[name][80:3:-7, 5:9], values[80:3:-7, 5:9])


def test_bit_patterns_may_be_signed_or_not():
    halves = tensor("h", FLOAT16, [2], packed(5, [0xC000, 0xC000 - 0x10000]))
    short = tensor("i", INT32, [1], packed(5, [0xFFFFFFFF]))
    write(graph(halves, short, tensor("n", INT4, [3], packed(5, [0xF1, 7]))))
    found = {name: values.tolist() for name, values in read_all("m.onnx").items()}
    assert found == {"h": [-2, -2], "i": [-1], "n": [1, -1, 7]}


def test_fields_in_any_order_and_unknown_ones():
    data = field(8, "t") + field(9, f32(1, 2).tobytes()) + field(99, 5) + field(2, FLOAT)
    Path("file").write_bytes(data + packed(1, [2, 1]))
    assert_holds("file", {"t": f32([1], [2])})


@pytest.mark.parametrize(
    ("code", "data", "words"),
    [
        (FLOAT, field(9, bytes(8)), "needs 12 bytes, but it has 8"),
        (FLOAT, field(4, bytes(16)), "needs 3 numbers, but it has 4"),
        (FLOAT, field(4, bytes(13)), "does not end"),
        (FLOAT, b"", "has no such values"),
        (DOUBLE, field(4, bytes(24)), "has no such values"),
        (INT64, packed(7, [1, 1000]), "needs 3 numbers, but it has 2"),
        (INT64, packed(7, [1, 2, 3, 4]), "needs 3 numbers, but it has 4"),
        (INT64, field(7, b"\1\2\3\x80"), "does not end"),
        (INT64, field(7, b"\1\2" + b"\x80" * 10 + b"\1"), "11 bytes long"),
        (INT8, packed(5, [1, 2, 300]), "300 does not fit int8"),
        (0, field(9, bytes(12)), "no data type"),
    ],
)
def test_values_that_contradict_their_tensor(refused, code, data, words):
    write(graph(tensor("t", code, [3], data)))
    message = refused("damaged", "convert", "m.onnx", "out.npz")
    assert words in message
    assert '"t"' in message


def test_a_huge_shape_over_few_numbers_allocates_nothing(refused):
    write(graph(tensor("t", INT64, [1 << 50], packed(7, [1]))))
    assert "but it has 1" in refused("damaged", "inspect", "m.onnx")


def test_listing_reads_no_weights_and_needs_no_numpy(monkeypatch):
    count = 1 << 20
    fields = [(FLOAT, field(9, bytes(4 * count))), (FLOAT, field(4, bytes(4 * count)))]
    fields.append((INT64, field(7, bytes(count))))
    write(graph(*(tensor(str(at), code, [count], data) for at, (code, data) in enumerate(fields))))
    sizes, real = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *a: (sizes.append(len(a[2])), real(*a)))
    with dltensor.open("m.onnx") as file:
        assert len(file) == 3
    assert sum(sizes) < count // 8
    write_everything()
    code = "import sys, dltensor; print(len(dltensor.open('m.onnx')), 'numpy' in sys.modules)"
    assert run_python(code) == "7 False"


def test_constants_and_other_attributes(dlt):
    constants = {
        "t": {"value": field(5, floats("ignored", 1, 2))},
        "f": {"value_float": field(2, 1.5)},
        "fs": {"value_floats": each(7, [1.0, 2.0])},
        "i": {"value_int": field(3, -4)},
        "is": {"value_ints": packed(8, [3, -300])},
        "zero": {"value_int": field(20, 2)},
        "none": {"value_ints": field(20, 7)},
        "word": {"value_string": field(4, "hello")},
    }
    nodes = [node("Constant", name, **attribute) for name, attribute in constants.items()]
    nodes.append(node("Conv", "y", pads=each(8, [1, 1]), value_int=field(3, 1)))
    nodes.append(node("Tree", "z", splits=field(5, floats("", 3)), all=field(10, floats("", 4))))
    write(graph(tensor("words", STRING, [1], field(6, "a")), tensor("new", 99, []), nodes=nodes))
    expected = {"t": f32(1, 2), "f": np.float32(1.5), "fs": f32(1, 2), "i": np.int64(-4)}
    expected |= {"is": np.int64([3, -300]), "zero": np.int64(0), "none": np.int64([])}
    assert_holds("m.onnx", expected | {"z.splits": f32(3), "z.all.0": f32(4)})
    others = dlt("inspect", "m.onnx", "--json").json["others"]
    assert [other["name"] for other in others] == ["words", "new", "word"]


def test_every_tensor_of_one_name_comes_out():
    then, otherwise = graph(floats("w", 2), floats("only", 5)), graph(floats("w", 3))
    choice = node("If", "y", then_branch=field(6, then), else_branch=field(6, otherwise))
    body = [
        node("Constant", "w", value=field(5, floats("", 4))),
        node("Constant", "given", value_float=field(21, "alpha")),
    ]
    function = field(1, "Fn") + each(7, body) + field(11, field(1, "k") + field(5, floats("", 6)))
    training = field(2, graph(floats("w", 7)))
    write(
        graph(floats("w", 1), floats("w", 8), nodes=[choice]),
        field(20, training) + field(25, function),
    )
    expected = {"w": 1, "y.then_branch.w": 2, "y.else_branch.w": 3, "Fn.w": 4, "only": 5}
    expected |= {"Fn.k": 6, "training_info.algorithm.w": 7, "w#2": 8}
    assert_holds("m.onnx", {name: f32(value) for name, value in expected.items()})


def test_deep_graphs(refused):
    body = graph(floats("w", 1))
    for depth in range(1, 202):
        body = graph(nodes=[node("Loop", "y", body=field(6, body))])
        if depth == 200:
            write(body)
            assert_holds("m.onnx", {"w": f32(1)})
    write(body)
    assert "nesting" in refused("limit", "inspect", "m.onnx")


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize(("indices", "dims"), [([1, 5], [2]), ([0, 1, 1, 2], [2, 2])])
def test_sparse_positions_or_coordinates(indices, dims):
    write(field(15, sparse(indices, dims, [2, 3])))
    dltensor.convert("m.onnx", "out.npz")
    for path in ("m.onnx", "out.npz"):
        assert_holds(path, {"s": f32([0, 5, 0], [0, 0, 7])})


@pytest.mark.parametrize(
    ("indices", "dims"), [([1, 6], [2]), ([-1, 2], [2]), ([0, 1, 2, 0], [2, 2])]
)
def test_sparse_indices_out_of_range(refused, indices, dims):
    write(field(15, sparse(indices, dims, [2, 3])))
    assert "is outside 0 to" in refused("damaged", "convert", "m.onnx", "out.npz")


def test_metadata():
    opsets = each(8, [field(2, 17), field(1, "com.microsoft") + field(2, 1)])
    properties = [field(1, key) + field(2, "mine") for key in ("author", "producer_name")]
    write(graph(floats("w", 1)), opsets + each(14, properties) + field(6, ""))
    with dltensor.open("m.onnx") as file:
        assert file.metadata == {
            "ir_version": 9,
            "producer_name": "tests",
            "opset_import": {"ai.onnx": 17, "com.microsoft": 1},
            "author": "mine",
            "metadata_props.producer_name": "mine",
        }


def test_external_data_through_cache_symlinks():
    for folder in ("blobs", "snapshot"):
        os.mkdir(folder)
    tensors = external("a", 2, "m.data", offset=4, length=8), external("b", 1, "./m.data")
    write(graph(*tensors), path="blobs/1")
    Path("blobs/2").write_bytes(f32(1, 2, 3).tobytes())
    os.symlink("../blobs/1", "snapshot/m.onnx")
    os.symlink("../blobs/2", "snapshot/m.data")
    assert_holds("snapshot/m.onnx", {"a": f32(2, 3), "b": f32(1)})


def test_more_external_files_than_may_be_open():
    pytest.importorskip("resource")
    for number in range(300):
        Path(f"w{number}").write_bytes(f32(number).tobytes())
    write(graph(*(external(str(number), 1, f"w{number}") for number in range(300))))
    run_python(
        "import resource, dltensor; resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100));"
        "dltensor.convert('m.onnx', 'out.safetensors')"
    )
    assert_holds("out.safetensors", {str(number): f32(number) for number in range(300)})


def test_checking_many_large_external_files(dlt):
    values = np.ones(300_000, "f4")
    for number in range(34):
        values.tofile(f"w{number}")
    write(graph(*(external(str(number), values.size, f"w{number}") for number in range(34))))
    outcome = dlt("check", "m.onnx", "--json")
    assert (outcome.code, len(outcome.json["whole"]), outcome.json["warnings"]) == (0, 34, [])


def test_absent_external_data_is_listed_but_never_read(dlt, refused):
    write(graph(external("far", 2, "m.data"), floats("near", 1)))
    assert len(dlt("inspect", "m.onnx", "--json").json["tensors"]) == 2
    assert '"m.data" is missing' in refused("not_found", "convert", "m.onnx", "out.npz")
    dltensor.convert("m.onnx", "near.npz", exclude="far")
    assert_holds("near.npz", {"near": f32(1)})
    Path("m.data").write_text("version https://git-lfs.github.com/spec/v1\nsize 8\n")
    assert "git lfs pull" in refused("unknown_format", "convert", "m.onnx", "out.npz")


@pytest.mark.parametrize(
    ("location", "keys", "kind", "words"),
    [
        ("m.data", {"offset": 4}, "truncated", "m.data"),
        ("m.data", {"length": 4}, "damaged", "needs 8 bytes"),
        ("m.data", {"offset": -4}, "damaged", 'is "-4"'),
        ("../m.data", {}, "damaged", "outside its own folder"),
        ("/m.data", {}, "damaged", "outside its own folder"),
        ("", {}, "damaged", "names no file"),
    ],
)
def test_bad_external_data(refused, location, keys, kind, words):
    Path("m.data").write_bytes(bytes(8))
    write(graph(external("far", 2, location, **keys)))
    message = refused(kind, "inspect", "m.onnx")
    assert words in message
    assert '"far"' in message


def test_every_cut_is_called_truncated():
    write_everything()
    lengths = range(os.path.getsize("m.onnx"))
    assert set(refusals_of_cuts("m.onnx", lengths).values()) == {"truncated"}
    write(graph(floats("w", 1, 2)), path="model")
    Path("tensor").write_bytes(floats("w", 1, 2))
    for path in ("model", "tensor"):  # with no suffix to go by
        lengths = range(8, os.path.getsize(path))
        assert set(refusals_of_cuts(path, lengths).values()) == {"truncated"}


def test_altered_models_end_in_a_result_or_our_error():
    write_everything()
    assert read_altered("m.onnx", 600)


@pytest.mark.parametrize(
    "content",
    [
        b"\n1,2\n3,4\n",
        b":a:b\n",
        b"B,C\n1,2\n",
        b"BZh91AY&SY\x10\x01\0\0" + bytes(200),
        field(1, 1) + field(2, field(1, field(1, "tensorflow") + field(2, 5))),  # saved_model.pb
        field(1, field(1, "input") + field(2, "Placeholder")) + field(4, field(1, 27)),  # GraphDef
        field(1, "seq") + field(2, 1) + field(3, floats("w", 1)),  # a SequenceProto
    ],
)
def test_other_files_are_not_taken_for_onnx(dlt, refused, content):
    Path("file").write_bytes(content)
    assert dlt("inspect", "file", "--json").json.get("format") != "onnx"
    assert "not an ONNX" in refused("unknown_format", "inspect", "file", "--from", "onnx")


def test_what_is_written():
    dltensor.save("out.pb", {"größe": f32(1, 2)})
    assert Path("out.pb").read_bytes() == floats("größe", 1, 2)
    dltensor.save("in.npz", {"": f32(1)})
    assert kinds(dltensor.convert("in.npz", "stem.pb")) == [("renamed", "")]
    assert_holds("stem.pb", {"stem": f32(1)})


def test_what_is_not_written(dlt):
    np.save("x.npy", f32(1))
    for flags in ([], ["--to", "onnx"]):
        outcome = dlt("convert", "x.npy", "out.ONNX", *flags)
        assert (outcome.code, os.listdir()) == (2, ["x.npy"])
        assert ".pb" in outcome.err
    with pytest.raises(dltensor.UnsupportedError, match="2 GiB.*--slice"):
        dltensor.save("out.pb", {"x": np.broadcast_to(np.uint8(0), (1 << 31) - 8)})


def test_a_message_whose_first_tag_never_ends(refused):
    write(graph(b"\xff" * 40))
    assert "protobuf field" in refused("damaged", "inspect", "m.onnx", "--from", "onnx")
