import contextlib
import json
import random
import struct
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.arrays.entry import Attribute
from dltensor.formats.base import Contents, WriteOptions
from dltensor.formats.builtin.gguf import header, writer
from helpers import assert_holds, assert_same_bits, kinds, random_bits, read_all, run_python

F32, F16, Q4_0, Q5_0, Q8_0, Q4_K, Q8_K, BF16 = 0, 1, 2, 6, 8, 12, 15, 30
U8, U16, U32, I32, FLOAT, BOOL, TEXT, ARRAY, U64, I64, DOUBLE = 0, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12
CODES = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
ONES = ("x", (2,), F32, np.ones(2, "<f4").tobytes())


def packed(kind, value, order="<"):
    """An array's value is (the type of its items, the items)."""
    if kind == TEXT:
        data = value if isinstance(value, bytes) else value.encode()
        return struct.pack(order + "Q", len(data)) + data
    if kind == ARRAY:
        items = b"".join(packed(value[0], item, order) for item in value[1])
        return struct.pack(order + "IQ", value[0], len(value[1])) + items
    return struct.pack(order + CODES[kind], value)


def build(path, tensors=(ONES,), keys=(), *, order="<", version=3, alignment=32, offsets=None):
    """Tensors are (name, shape, type, bytes), and keys are (name, type, value)."""
    head, data = b"GGUF" + struct.pack(order + "IQQ", version, len(tensors), len(keys)), b""
    for key, kind, value in keys:
        head += packed(TEXT, key, order) + packed(U32, kind, order) + packed(kind, value, order)
    for at, (name, shape, kind, raw) in enumerate(tensors):
        fields = len(shape), *shape[::-1], kind, offsets[at] if offsets else len(data)
        head += packed(TEXT, name, order) + struct.pack(f"{order}I{len(shape)}QIQ", *fields)
        data += raw + bytes(-len(raw) % alignment)
    Path(path).write_bytes(whole := head + bytes(-len(head) % alignment) + data)
    return whole


def q8_0(name="q", rows=6, order="<"):
    """A tensor with two blocks in a row, and its values."""
    chance = np.random.default_rng(rows)
    blocks = np.empty((rows, 2), [("scale", order + "f2"), ("codes", "i1", 32)])
    blocks["scale"] = chance.uniform(0.01, 0.03, (rows, 2))
    blocks["codes"] = chance.integers(-127, 128, (rows, 2, 32))
    expected = blocks["scale"].astype("f4")[..., None] * blocks["codes"]
    return (name, (rows, 64), Q8_0, blocks.tobytes()), expected.reshape(rows, 64)


def metadata_of(path):
    with dltensor.open(path) as file:
        return file.metadata


def build_split(count=3, first_keys=(), total=None, alignment=32):
    """The first part has no tensors, as llama.cpp can make it."""
    for no in range(count):
        keys = [("split.no", U16, no), ("split.count", U16, count)]
        keys += [("split.tensors.count", I32, total or count - 1), *(() if no else first_keys)]
        tensors = [(f"tensor.number.{no}", (1,), F32, packed(FLOAT, no))] if no else []
        build(f"m-{no + 1:05}-of-{count:05}.gguf", tensors, keys, alignment=alignment)
    return {f"tensor.number.{no}": np.full(1, no, "f4") for no in range(1, count)}


EVERY_KEY = [
    *((f"one.{kind}", kind, 1) for kind in CODES),
    *((f"many.{kind}", ARRAY, (kind, [1, 0])) for kind in CODES),
    *((f"none.{kind}", ARRAY, (kind, [])) for kind in (*CODES, TEXT)),
    ("epsilon", FLOAT, 1e-5),
    ("extremes", ARRAY, (FLOAT, [float("nan"), float("-inf"), -0.0])),
    ("huge", U64, 2**64 - 1),
    ("digits", TEXT, "12"),
    ("tokens", ARRAY, (TEXT, ["größe", "", b"\xff\xe2\x82", "a\0b"])),
    (b"key\xfe", TEXT, b"\x80"),
    ("general.file_type", U32, 15),
]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("order", "<>")
def test_versions_and_byte_orders(order, version):
    matrix = np.arange(6, dtype="f4").reshape(2, 3)
    tensors = [("m", (2, 3), F32, matrix.astype(order + "f4").tobytes())]
    tensors += [("s", (), F16, struct.pack(order + "e", 1.5))]
    tensors += [("b", (1,), BF16, struct.pack(order + "H", 0x3FC0))]
    keys = [("n", I32, -2), ("nest", ARRAY, (ARRAY, [(U16, [1, 2]), (TEXT, ["é"])]))]
    build("a.gguf", tensors, keys, order=order, version=version)
    found = read_all("a.gguf")
    assert_same_bits(found["m"], matrix)
    assert (found["s"].tolist(), found["b"].tolist()) == (1.5, [1.5])
    assert metadata_of("a.gguf") == {"n": -2, "nest": [[1, 2], ["é"]]}


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("alignment", [1, 32, 128])
def test_gguf_to_gguf_keeps_every_byte(alignment):
    tensors = [ONES, q8_0()[0], ("k", (2, 256), Q8_K, bytes(range(146)) * 4), ("e", (0,), F16, b"")]
    keys = [*EVERY_KEY, ("general.alignment", U32, alignment)]
    whole = build("a.gguf", tensors, keys, alignment=alignment)
    assert dltensor.convert("a.gguf", "b.gguf").changes == []
    assert Path("b.gguf").read_bytes() == whole


def test_types_survive_hdf5():
    keys = [key for key in EVERY_KEY if str(key[0]).startswith(("one", "many"))]
    build("a.gguf", keys=keys)
    dltensor.convert("a.gguf", "a.h5")
    dltensor.convert("a.h5", "b.gguf")
    found = Path("b.gguf").read_bytes()
    assert all(packed(TEXT, k) + packed(U32, t) + packed(t, v) in found for k, t, v in keys)


def test_strings_that_straddle_the_reads(monkeypatch):
    monkeypatch.setattr(header.Header, "least_ahead", 5)
    monkeypatch.setattr(header.Header, "most_ahead", 37)
    tokens = ["é" * (length % 31) for length in range(300)]
    build("a.gguf", keys=[("tokens", ARRAY, (TEXT, tokens)), ("after", U8, 9)])
    assert metadata_of("a.gguf") == {"tokens": tokens, "after": 9}


def test_listing_needs_no_numpy():
    build("a.gguf", [q8_0(order=">")[0]], EVERY_KEY, order=">")
    code = "import sys, dltensor; print(dltensor.open('a.gguf')['q'].shape, 'numpy' in sys.modules)"
    assert run_python(code) == "(6, 64) False"


@pytest.mark.usefixtures("tiny_boxes")
def test_blocks_are_dequantized_for_slices_and_other_formats():
    tensor, expected = q8_0()
    build("a.gguf", [tensor])
    with dltensor.open("a.gguf") as file:
        assert (file["q"].dtype, file["q"].nbytes) == ("q8_0", 12 * 34)
        for index in (np.s_[1:4, 5:40], np.s_[::-2, 33], np.s_[2, 32:]):
            assert_same_bits(file["q"][index], expected[index])
    assert kinds(dltensor.convert("a.gguf", "a.npz")) == [("dequantized", "q")]
    assert_holds("a.npz", {"q": expected})


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("scales", "<>")
def test_big_endian_blocks_in_either_writers_manner(scales):
    (large, expected), (small, few) = q8_0(order=scales), q8_0("small", 1, scales)
    weights = np.random.default_rng(0).standard_normal(64).astype("f4").view("u4") >> 16
    halves = ("b", (64,), BF16, weights.astype(scales + "u2").tobytes())
    build("a.gguf", [large, small, halves], order=">")
    dltensor.convert("a.gguf", "b.gguf")
    for path in ("a.gguf", "b.gguf"):
        found = read_all(path)
        assert_same_bits(found["q"], expected)
        assert_same_bits(found["small"], few)
        assert found["b"].view("u2").tolist() == weights.tolist()


def test_big_endian_blocks_that_leave_doubt_are_only_listed(refused):
    build("a.gguf", [("q", (32,), Q8_0, b"\x24\x31" + bytes(32))], order=">")
    assert "either byte order" in refused("unsupported", "convert", "a.gguf", "b.gguf")
    powers = b"".join(struct.pack(">e32x", 2.0**power) for power in (-12, -9, 5, 9))
    build("a.gguf", [("q", (128,), Q8_0, powers)], order=">")
    assert "either byte order" in refused("unsupported", "convert", "a.gguf", "b.gguf")
    build("a.gguf", [q8_0(order=">")[0], ("five", (32,), Q5_0, bytes(22))], order=">")
    assert '"five": q5_0' in refused("unsupported", "convert", "a.gguf", "b.gguf")


def test_q2_0_is_decoded_and_copied():
    codes = np.random.default_rng(0).integers(0, 4, (5, 2, 16, 4))
    blocks = np.empty((5, 2), [("scale", "<f2"), ("codes", "u1", 16)])
    blocks["scale"], blocks["codes"] = np.arange(1, 11).reshape(5, 2) / 8, codes @ [1, 4, 16, 64]
    values = (codes.reshape(5, 2, 64) - 1) * blocks["scale"][..., None]
    ternary = ("q", (5, 128), 42, blocks.tobytes())
    for tensors in ([ternary, ONES], [ONES, ternary]):
        whole = build("a.gguf", tensors, [("general.file_type", U32, 41)])
        assert_same_bits(read_all("a.gguf")["q"], values.astype("f4").reshape(5, 128))
        dltensor.convert("a.gguf", "b.gguf", force=True)
        assert Path("b.gguf").read_bytes() == whole
    Path("a.gguf").write_bytes(whole[:-40])
    with pytest.raises(dltensor.TruncatedError):
        dltensor.open("a.gguf")


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize(("kind", "row_nbytes"), [(42, 34), (42, 50), (41, 56), (40, 80)])
def test_a_forks_layout_is_not_taken_for_ggmls(kind, row_nbytes, order, refused):
    build("a.gguf", [("q", (64, 128), kind, bytes(64 * row_nbytes)), ONES][::order])
    assert "another layout" in refused("unsupported", "convert", "a.gguf", "b.npz")
    dltensor.convert("a.gguf", "b.npz", exclude=["q"])
    assert_holds("b.npz", {"x": np.ones(2, "f4")})


@pytest.mark.parametrize(("shape", "count"), [([2, 1, 1], 1), ([2], 0)])
def test_a_tensor_that_comfyui_reshaped_is_warned_of(shape, count, dlt):
    build("a.gguf", keys=[("comfy.gguf.orig_shape.x", ARRAY, (I32, shape))])
    assert dlt("convert", "a.gguf", "b.npz").err.count("ComfyUI's converter reshaped") == count


def test_an_unknown_type_is_listed_and_never_read(dlt, refused):
    build("a.gguf", [("new", (4, 64), 99, bytes(96)), ONES, ("lone", (), 98, bytes(32))])
    listed = dlt("inspect", "a.gguf", "--json").json["tensors"]
    assert [listed[0][key] for key in ("dtype", "shape", "nbytes")] == ["ggml_type_99", [4, 64], 96]
    assert "ggml_type_98" in dlt("inspect", "a.gguf").out
    assert "type 99 is unknown" in refused("unsupported", "convert", "a.gguf", "b.gguf")
    with pytest.raises(dltensor.UnsupportedError):
        read_all("a.gguf")
    dltensor.convert("a.gguf", "b.gguf", include="x")
    assert_holds("b.gguf", {"x": np.ones(2, "f4")})


@pytest.mark.parametrize("part", [1, 3])
def test_a_split_opens_from_any_part(part):
    expected = build_split(first_keys=[("name", TEXT, "m")])
    assert dltensor.convert(f"m-0000{part}-of-00003.gguf", "all.gguf").changes == []
    assert_holds("all.gguf", expected)
    assert b"split" not in Path("all.gguf").read_bytes()
    assert metadata_of("all.gguf") == {"name": "m"}


@pytest.mark.parametrize("of_the_rest", [32, 256])
def test_later_parts_may_or_may_not_share_the_alignment(of_the_rest):
    expected = build_split(first_keys=[("general.alignment", U32, 256)], alignment=of_the_rest)
    assert_holds("m-00001-of-00003.gguf", expected)


def test_a_split_must_be_whole(refused):
    first, second, third = (Path(f"m-0000{number}-of-00003.gguf") for number in (1, 2, 3))
    build_split(total=5)
    assert "hold 2 tensors, and should hold 5" in refused("damaged", "inspect", first)
    build_split()
    third.write_bytes(third.read_bytes()[:-30])
    assert third.name in refused("truncated", "inspect", first)
    second.replace(third)
    assert f"part 2 of 3 is missing: {second}" in refused("not_found", "inspect", first)
    second.write_bytes(third.read_bytes())
    assert "claims to be part 2 of 3" in refused("damaged", "inspect", first)
    assert "MODEL-00001-of-00003" in refused("not_found", "inspect", first.rename("m.gguf"))


def test_a_file_that_llama_cpp_merged_stands_alone():
    keys = [("split.no", U16, 0), ("split.count", U16, 0), ("split.tensors.count", I32, 1)]
    build("a.gguf", keys=keys)
    assert metadata_of("a.gguf") == {}


@pytest.mark.parametrize(
    ("value", "kind", "stored"),
    [
        (True, BOOL, True),
        (7, U32, 7),
        (-7, I32, -7),
        (2**40, I64, 2**40),
        (2**63, U64, 2**63),
        (0.5, FLOAT, 0.5),
        (0.1, DOUBLE, 0.1),
        (1e300, DOUBLE, 1e300),
        ([1, 2], ARRAY, (I32, [1, 2])),
        ([1, 0.5], ARRAY, (FLOAT, [1, 0.5])),
        (["a"], ARRAY, (TEXT, ["a"])),
        *(
            (odd, None, json.dumps(odd))
            for odd in (None, {"a": 1}, [[1], [2]], [1, "a"], [1, True], 2**64, [0.5, 2**60 + 1])
        ),
    ],
)
def test_untyped_metadata_gets_a_type_that_holds_it(value, kind, stored):
    report = dltensor.save("a.gguf", {"x": np.ones(2, "f4")}, metadata={"k": value})
    assert Path("a.gguf").read_bytes() == build("b.gguf", keys=[("k", kind or TEXT, stored)])
    assert kinds(report) == ([] if kind else [("compatibility", None)])


def test_text_in_place_of_a_number_takes_its_type():
    assert writer.typed("8192", "uint32") == packed(U32, U32) + packed(U32, 8192)
    assert writer.typed("1e-6", "float32") == packed(U32, FLOAT) + packed(FLOAT, 1e-6)
    assert writer.typed("10000", "float32") == packed(U32, FLOAT) + packed(FLOAT, 10000)
    assert writer.typed("-1", "uint32") == packed(U32, TEXT) + packed(TEXT, "-1")


def test_metadata_that_ggml_cannot_load_is_dropped():
    bad = {"": 1, "a\0b": 1, "k" * 70_000: 1, "lone": "\ud800"}
    for alignment in (0, 48, -32, "wide", 64.0, True, 1 << 29):
        contents = Contents(groups={"": {"general.alignment": Attribute(alignment, "uint32")}})
        contents.add_metadata(bad)
        laid_out = writer.Writer(contents, WriteOptions())
        assert [change.kind for change in laid_out.changes] == ["dropped_metadata"] * 5
        assert laid_out.nbytes == 32


def test_alignment_can_be_set(dlt):
    build("a.gguf")
    assert dlt("convert", "a.gguf", "b.gguf", "--meta", "general.alignment=256").code == 0
    expected = build("c.gguf", keys=[("general.alignment", U32, 256)], alignment=256)
    assert Path("b.gguf").read_bytes() == expected


@pytest.mark.parametrize(
    ("edits", "number"),
    [
        ({"dtype": "f16"}, 1),
        ({"dtype": "bf16"}, 32),
        ({"dtype": "q8_0"}, 7),
        ({"dtype": "f64"}, None),
        ({"cast": {"q": "f16"}}, 15),
    ],
)
def test_the_file_type_follows_a_cast(edits, number):
    tensors = [("k", (8, 256), Q4_K, bytes(8 * 144)), q8_0()[0], ONES]
    build("a.gguf", tensors, [("general.file_type", U32, 15)])
    report = dltensor.convert("a.gguf", "b.gguf", **edits)
    assert metadata_of("b.gguf").get("general.file_type") == number
    assert any("file_type" in change.message for change in report.changes) == (number != 15)


def test_the_file_type_follows_a_trip_through_another_format():
    build("a.gguf", [q8_0()[0]], [("general.file_type", U32, 7)])
    dltensor.convert("a.gguf", "a.safetensors")
    dltensor.convert("a.safetensors", "b.gguf")
    assert metadata_of("b.gguf")["general.file_type"] == 0


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize(("dtype", "steps"), [("q8_0", 254), ("q4_0", 8)])
def test_quantizing(dtype, steps, refused):
    weights = np.random.default_rng(0).uniform(-1, 1, (9, 96)).astype("f2")
    dltensor.save("a.npz", {"w": weights, "bias": weights[0], "none": weights[:2, :0]})
    outputs = set()
    for threads in (1, 3):
        dltensor.convert("a.npz", "a.gguf", dtype=dtype, threads=threads, force=True)
        outputs.add(Path("a.gguf").read_bytes())
    assert len(outputs) == 1
    found = read_all("a.gguf")
    assert 0 < np.abs(found["w"] - weights).max() < 1.2 / steps
    assert_same_bits(found["bias"], weights[0])
    assert metadata_of("a.gguf") == {"general.quantization_version": 2}

    weights[5, 70] = np.inf
    dltensor.save("a.npz", {"w": weights}, force=True)
    message = refused("overflow", "convert", "a.npz", "b.gguf", "--dtype", dtype)
    assert f'"w": inf does not fit {dtype}' in message


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("é" * 32, (1,), "63 bytes, and this has 64; use --rename"),
        ("a\0b", (1,), "NUL; use --rename"),
        ("x", (0, 3), "only the last axis may be empty.*-x"),
        ("x", (1,) * 5, "rank 4 at most"),
    ],
)
def test_the_limits_of_ggml_are_refused(name, shape, words):
    with pytest.raises(dltensor.UnsupportedError, match=words):
        dltensor.save("a.gguf", {name: np.ones(shape, "f4")})


def test_what_lies_at_the_limits_is_written():
    shapes = {"n" * 63: (1, 2, 3, 4), "": (), "empty": (3, 0)}
    tensors = {name: random_bits("bfloat16", shape) for name, shape in shapes.items()}
    dltensor.save("a.gguf", tensors)
    assert_holds("a.gguf", tensors)


def deep(depth):
    return (ARRAY, [deep(depth - 1)]) if depth else (U8, [])


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ({"version": 1}, "unsupported", "version 1;"),
        ({"version": 4, "order": ">"}, "unsupported", "version 4;"),
        ({"tensors": [ONES, ONES]}, "damaged", "two tensors"),
        ({"keys": [("k", U8, 1)] * 2}, "damaged", '"k" is there twice'),
        ({"keys": [("k", ARRAY, (13, []))]}, "damaged", "value type 13"),
        ({"keys": [("k", ARRAY, deep(201))]}, "limit", "nesting"),
        ({"keys": [("general.alignment", U32, 0)]}, "damaged", "alignment is 0"),
        ({"keys": [("general.alignment", TEXT, "64")]}, "damaged", "not an integer"),
        ({"keys": [("split.count", U64, 2**40)]}, "damaged", "claims to be part 1 of"),
        ({"tensors": [("x", (1 << 40, 2), 99, bytes(4))]}, "truncated", '"x": truncated'),
        ({"offsets": [4]}, "damaged", "not a multiple of 32"),
        ({"offsets": [1 << 63]}, "truncated", '"x": truncated'),
        ({"tensors": [q8_0()[0], ONES], "offsets": [0, 32]}, "damaged", "inside a tensor"),
        ({"tensors": [("q", (2, 48), Q4_0, bytes(54))]}, "damaged", "blocks of 32"),
        ({"tensors": [("q", (), Q4_0, bytes(18))]}, "damaged", "blocks of 32"),
        ({"tensors": [("x", (1,) * 65, F32, bytes(4))]}, "limit", "rank"),
        ({"tensors": [("x", (1 << 62, 0), F32, b"")]}, "limit", "number of values"),
    ],
)
def test_damage_is_named(refused, how, kind, words):
    build("a.gguf", **how)
    assert words in refused(kind, "inspect", "a.gguf")


def test_a_count_beyond_reason_is_refused_before_it_is_read(refused):
    with open("a.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + packed(TEXT, "k"))
        file.write(struct.pack("<IIQ", ARRAY, TEXT, 20_000_000))
        file.truncate(200_000_000)
    assert "metadata values" in refused("limit", "inspect", "a.gguf")


@pytest.mark.parametrize("order", "<>")
def test_cut_and_altered_files_end_in_our_error_or_a_result(order):
    keys = [*EVERY_KEY[-7:], ("nest", ARRAY, deep(2)), ("general.alignment", U32, 8)]
    whole = build("a.gguf", [q8_0(rows=3, order=order)[0], ONES], keys, order=order, alignment=8)
    for length in range(len(whole)):
        Path("a.gguf").write_bytes(whole[:length])
        with pytest.raises(dltensor.TruncatedError):
            dltensor.open("a.gguf")
    chance = random.Random(0)
    for _ in range(300):
        altered = bytearray(whole)
        altered[chance.randrange(len(whole) - 216)] = chance.choice([0, 1, 8, 9, 99, 255])
        Path("a.gguf").write_bytes(altered)
        with contextlib.suppress(dltensor.DltError):
            dltensor.convert("a.gguf", "b.gguf", dry_run=True)
            read_all("a.gguf")
