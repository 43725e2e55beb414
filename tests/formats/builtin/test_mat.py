import contextlib
import random
import shlex
import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.files.source import LocalFile
from helpers import assert_holds, assert_same_bits, flip_byte, kinds, random_bits, read_all

ELEMENTS = {"i1": 1, "u1": 2, "i2": 3, "i4": 5, "u4": 6, "f8": 9, "i8": 12}
STRUCT, CHAR, SPARSE, DOUBLE, UINT8, INT16, INT64 = 2, 4, 5, 6, 9, 10, 14
LOGICAL, COMPLEX = 0x200, 0x800


class V5:
    """Lays files out from the specification, in either byte order."""

    def __init__(self, order="<", packed=False):
        self.order, self.packed = order, packed

    def element(self, code, data):
        if 0 < len(data) <= 4:
            return struct.pack(f"{self.order}I4s", len(data) << 16 | code, data)
        return struct.pack(f"{self.order}2I", code, len(data)) + data + bytes(-len(data) % 8)

    def numbers(self, dtype, values):
        return self.element(ELEMENTS[dtype], np.array(values, self.order + dtype).tobytes("F"))

    def matrix(self, name, flags, shape, *body):
        head = self.numbers("u4", [flags, 0]) + self.numbers("i4", shape)
        return self.element(14, head + self.element(1, name.encode()) + b"".join(body))

    def scalar(self, value, name=""):
        return self.matrix(name, DOUBLE, (1, 1), self.numbers("u1", [value]))

    def struct(self, name, shape, fields, *values):
        names = self.element(1, b"".join(field.encode().ljust(8, b"\0") for field in fields))
        return self.matrix(name, STRUCT, shape, self.numbers("i4", [8]), names, *values)

    def save(self, *variables, objects_at=0, pack=zlib.compress):
        if self.packed:
            packed = map(pack, variables)
            variables = [struct.pack(f"{self.order}2I", 15, len(p)) + p for p in packed]
        ending = struct.pack(f"{self.order}Q2H", objects_at, 0x100, 0x4D49)
        Path("x.mat").write_bytes(b"MATLAB 5.0".ljust(116) + ending + b"".join(variables))


@pytest.fixture(params=[("<", False), (">", False), ("<", True), (">", True)], ids=str)
def v5(request):
    return V5(*request.param)


def others(path):
    with dltensor.open(path) as file:
        return dict(file.others)


def save_one_of_each(v5):
    cube = np.arange(60).reshape(3, 4, 5)
    rows, pointers = v5.numbers("i4", [1, 0, 9]), v5.numbers("i4", [0, 1, 2])  # room for three
    halves = v5.numbers("u1", [1, 2]), v5.numbers("f8", [-0.0, np.inf])
    inner = v5.struct("", (1, 1), ["c", "c"], v5.scalar(3), v5.scalar(4))
    text = v5.matrix("", CHAR, (1, 2), v5.element(16, b"hi"))
    strings = [v5.element(1, word) for word in (b"words", b"MCOS", b"string")]
    v5.save(
        v5.matrix("cube", DOUBLE, cube.shape, v5.numbers("u1", cube)),
        v5.matrix("mask", UINT8 | LOGICAL, (1, 2), v5.numbers("u1", [0, 2])),
        v5.matrix("z", DOUBLE | COMPLEX, (2, 1), *halves),
        v5.matrix("iq", INT16 | COMPLEX, (1, 1), v5.numbers("i2", [-3]), v5.numbers("i2", [4])),
        v5.matrix("s", SPARSE, (2, 2), rows, pointers, v5.numbers("i2", [-5, 6, 9])),
        v5.matrix("on", SPARSE | LOGICAL, (2, 2), rows, pointers, v5.element(9, b"\1\1\0")),
        v5.struct("t", (1, 2), ["a", "b"], v5.scalar(1), inner, text, v5.element(14, b"")),
        v5.struct("nothing", (0, 0), ["a"]),
        v5.element(14, v5.numbers("u4", [17, 0]) + b"".join(strings)),
    )
    return {
        "cube": cube.astype("f8"),
        "mask": np.array([[False, True]]),
        "z": np.array([[complex(1, -0.0)], [complex(2, np.inf)]]),
        "iq": np.array([[-3 + 4j]], "c8"),
        "s": np.array([[0.0, 6], [-5, 0]]),
        "on": np.array([[False, True], [True, False]]),
        "t.0.a": np.array([[1.0]]),
        "t.0.b.c": np.array([[3.0]]),
        "t.0.b._1_c": np.array([[4.0]]),
        "t.1.b": np.zeros((0, 0)),
    }


@pytest.mark.usefixtures("tiny_boxes")
def test_classes_and_containers(v5):
    tensors = save_one_of_each(v5)
    assert_holds("x.mat", tensors)
    assert others("x.mat") == {"t.1.a": "text", "nothing": "empty struct", "words": "string object"}
    dltensor.convert("x.mat", "out.npz", threads=3)
    assert_holds("out.npz", tensors)


def test_the_insides_of_objects_are_no_variable():
    v5 = V5()
    v5.save(first := v5.scalar(1, "a"), v5.scalar(2), objects_at=128 + len(first))
    assert_holds("x.mat", {"a": np.ones((1, 1))})


def test_altered_and_cut_files(v5):
    tensors = save_one_of_each(v5)
    whole, chance = Path("x.mat").read_bytes(), random.Random(0)
    for _ in range(100):
        altered = bytearray(whole)
        altered[chance.randrange(128, len(whole))] = chance.choice([0, 1, 14, 127, 255])
        Path("x.mat").write_bytes(altered)
        with contextlib.suppress(dltensor.DltError):
            dltensor.convert("x.mat", "out.npz", force=True)
            if v5.packed:
                assert_holds("out.npz", tensors)
    for length in (5, 100, 128, 131, 150, len(whole) - 1):
        Path("x.mat").write_bytes(whole[:length])
        with pytest.raises(dltensor.TruncatedError):
            dltensor.open("x.mat", from_format="mat")


@pytest.mark.parametrize("shape", [(1, 1), (300, 200)])
def test_a_bad_checksum_spoils_only_its_variable(shape, dlt, refused):
    v5 = V5(packed=True)
    v5.save(v5.scalar(1, "a"), v5.matrix("b", DOUBLE, shape, v5.numbers("f8", np.ones(shape))))
    flip_byte("x.mat", -1)
    listed = dlt("inspect", "x.mat", "--json").json["tensors"]
    assert [(each["name"], tuple(each["shape"])) for each in listed] == [
        ("a", (1, 1)),
        ("b", shape),
    ]
    message = refused("damaged", "convert", "x.mat", "out.npz")
    assert '"b": damaged' in message
    assert "checksum does not match" in message
    dltensor.convert("x.mat", "out.npz", exclude="b")


def test_a_stream_with_no_end(refused):
    def flushed(data):
        return (deflater := zlib.compressobj()).compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)

    v5 = V5(packed=True)
    v5.save(v5.scalar(1, "a"), pack=flushed)
    assert_holds("x.mat", {"a": np.ones((1, 1))})
    v5.save(v5.scalar(1, "a"), pack=lambda data: zlib.compress(data)[:-4])
    assert "no checksum" in refused("damaged", "convert", "x.mat", "out.npz")


def test_contradictions(v5, refused):
    one, wide = v5.numbers("u1", [1]), v5.numbers("i8", [1])
    sparse = v5.numbers("i4", [2]), v5.numbers("i4", [0, 1]), one
    nested = v5.scalar(1)
    for _ in range(201):
        nested = v5.struct("s", (1, 1), ["s"], nested)
    for kind, words, variable in [
        ("damaged", "1 bytes for 4 uint8", v5.matrix("a", DOUBLE, (2, 2), one)),
        ("damaged", "300 is not uint8", v5.matrix("a", UINT8, (1, 1), v5.numbers("i2", [300]))),
        ("damaged", "imaginary part", v5.matrix("a", DOUBLE | COMPLEX, (1, 1), one)),
        ("damaged", "index 2 is outside 0 to 1", v5.matrix("a", SPARSE, (2, 1), *sparse)),
        ("damaged", "1,000,000 elements", v5.struct("a", (1000, 1000), ["b"], v5.scalar(1))),
        ("unsupported", "complex int64", v5.matrix("a", INT64 | COMPLEX, (1, 1), wide, wide)),
        ("limit", "nesting depth", nested),
    ]:
        v5.save(variable)
        assert words in refused(kind, "convert", "x.mat", "out.npz")


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], LocalFile.read_into

    def counting(self, offset, out):
        counts.append(len(out))
        read_into(self, offset, out)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    return counts


def test_listing_inflates_no_dense_values(bytes_read):
    dltensor.save("x.mat", {"z": random_bits("complex128", (300, 300))}, compress="gzip:0")
    dltensor.open("x.mat").close()
    assert sum(bytes_read) < 40_000


def test_fields_are_not_each_inflated_from_the_start(bytes_read):
    tensors = {f"s.f{at}": random_bits("uint8", (1, 300_000), at) for at in range(40)}
    dltensor.save("x.mat", tensors, compress="gzip:0")
    with dltensor.open("x.mat") as file:
        for name in reversed(tensors):
            assert_same_bits(file[name][...], tensors[name])
    assert sum(bytes_read) < 5 * Path("x.mat").stat().st_size


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_what_we_write(compress):
    tensors = {
        "s.z": random_bits("complex64", (9, 5, 3)),
        "one": np.array(2, "i1"),
        "s.t.v": random_bits("complex128", (33,)),
    }
    report = dltensor.save("a.mat", tensors, compress=compress, threads=1)
    assert kinds(report) == [("compatibility", "one"), ("compatibility", "s.t.v")]
    assert_holds("a.mat", {name: np.atleast_2d(values) for name, values in tensors.items()})
    dltensor.save("b.mat", tensors, compress=compress, threads=4)
    assert Path("a.mat").read_bytes() == Path("b.mat").read_bytes()


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_a_cast_to_complex_is_counted_once(compress):
    np.save("z.npy", np.full((2, 2), 1e-60j))
    report = dltensor.convert("z.npy", "z.mat", dtype="complex64", compress=compress)
    assert [change.count for change in report.changes if change.kind == "underflow"] == [4]


@pytest.mark.parametrize(
    "names",
    [
        ["layers.0.weight", "layers.1.weight"],
        ["arg:fc_weight", "0", "_x", "größe", "a..b.", "it's\n"],
        ["group/x", "end", "if.x"],
        ["w", "w.scale"],
        ["a-b", "a_b", "a b", "tensor1"],
        ["n" * 64, "n" * 125 + ".a"],
    ],
)
def test_the_rename_offered_for_bad_names_works(names, dlt, refused):
    dltensor.save("in.npz", {name: np.full((1, 1), at) for at, name in enumerate(names)})
    flags = shlex.split(refused("unsupported", "convert", "in.npz", "out.mat").split("; use ")[1])
    assert dlt("convert", "in.npz", "out.mat", *flags).code == 0
    assert sorted(value.item() for value in read_all("out.mat").values()) == [*range(len(names))]


def test_the_limit_on_a_variable():
    gib = np.broadcast_to(np.uint8(0), (1 << 15, 1 << 15))
    with pytest.raises(dltensor.LimitError, match='"s": .*limit of 2 GiB.*--rename'):
        dltensor.save("x.mat", {"s.a": gib, "s.b": gib})
    with pytest.raises(dltensor.LimitError, match='"a": an axis of 2,147,483,648'):
        dltensor.save("x.mat", {"a": np.zeros((0, 1 << 31))})


@contextlib.contextmanager
def v73():
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        yield file
    with open("x.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def put(group, name, word, values=None, **attributes):
    made = group.create_group(name) if values is None else group.create_dataset(name, data=values)
    made.attrs.update({f"MATLAB_{key}": value for key, value in attributes.items()})
    made.attrs["MATLAB_class"] = np.bytes_(word)
    return made


@pytest.mark.usefixtures("tiny_boxes")
def test_version_7_3():
    cube = np.arange(60, dtype="f4").reshape(3, 4, 5)
    with v73() as file:
        refs = file.create_group("#refs#")
        put(file, "cube", "single", cube.T)
        put(file, "empty", "int8", np.array([0, 3], "u8"), empty=1)
        put(file, "iq", "int16", np.array([[(1, -2)]], [("real", "i2"), ("imag", "i2")]))
        put(put(file, "net", "struct"), "mask", "logical", np.array([[1], [0]], "u1"))
        put(file, "text", "char", np.ones((2, 1), "u2"))
        put(file, "when", "datetime", np.ones((1, 6), "u4"), object_decode=3)
        fields = [[put(refs, name, "double", [[at + 0.5]]).ref] for at, name in enumerate("ab")]
        put(file, "list", "struct").create_dataset("x", data=fields, dtype=h5py.ref_dtype)
        put(file["net"], "bag", "cell", np.array(fields, h5py.ref_dtype))
        put(file, "zeros", "double", sparse=2)["jc"] = np.zeros(2, "u8")
        parts = {"jc": np.array([0, 1], "u8"), "ir": np.array([1, 0], "u8"), "data": [4.0, 0]}
        put(file, "s", "double", sparse=2).update(parts)
    expected = {
        "cube": cube,
        "empty": np.zeros((0, 3), "i1"),
        "iq": np.array([[1 - 2j]], "c8"),
        "net.mask": np.array([[True, False]]),
        "list.0.x": np.array([[0.5]]),
        "list.1.x": np.array([[1.5]]),
        "zeros": np.zeros((2, 1)),
        "s": np.array([[0.0], [4]]),
    }
    assert_holds("x.mat", expected)
    assert others("x.mat") == {"net.bag": "cell array", "text": "text", "when": "datetime object"}


def test_version_7_3_never_makes_up_values(refused):
    with v73() as file:
        put(file, "s", "double", sparse=2)["jc"] = np.array([0, 1], "u8")
    assert "no list data" in refused("damaged", "inspect", "x.mat")
    with v73() as file:
        put(file, "a", "double", np.array([2, 3], "u8"), empty=1)
    assert "marked as empty" in refused("damaged", "inspect", "x.mat")
    with v73() as file:
        put(file, "a", "struct")["again"] = h5py.SoftLink("/a")
    assert "nesting depth" in refused("limit", "inspect", "x.mat")
    Path("x.mat").write_bytes(Path("x.mat").read_bytes()[:-9])
    refused("truncated", "inspect", "x.mat")
