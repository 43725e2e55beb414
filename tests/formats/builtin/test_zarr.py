"""Stores laid out by hand, from the specification. Those of real libraries are in interop/."""

import gzip
import json
import os
import random
import shutil
import struct
import sys
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import assert_results_and_refusals
from dltensor.codecs.checksums import crc32c
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.formats.builtin.zarr import reader
from helpers import DTYPE_NAMES, assert_holds, flip_byte, kinds, random_bits, read_all, run_python

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
GROUP = {"zarr_format": 3, "node_type": "group"}
VALUES = np.arange(24, dtype="i4").reshape(4, 6)


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def put_array(path, shape, chunk, dtype="int32", codecs=(BYTES,), **fields):
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": 0,
        "codecs": codecs,
    }
    put(f"{path}/zarr.json", document | fields)


def put_v2(path, shape, chunk, dtype="<i4", **fields):
    document = {"zarr_format": 2, "shape": shape, "chunks": chunk, "dtype": dtype, "order": "C"}
    put(f"{path}/.zarray", document | {"compressor": None, "fill_value": 0} | fields)


def put_sharded(path):
    """VALUES in one shard of two chunks, the second stored first."""
    sums = [BYTES, {"name": "crc32c"}]
    settings = {"chunk_shape": [2, 6], "codecs": sums, "index_codecs": sums}
    put_array(
        path, [4, 6], [4, 6], codecs=[{"name": "sharding_indexed", "configuration": settings}]
    )
    parts = [VALUES[2:].tobytes(), VALUES[:2].tobytes(), struct.pack("<4Q", 52, 52, 0, 52)]
    put(f"{path}/c/0/0", b"".join(part + struct.pack("<I", crc32c(part)) for part in parts))


def zip_up(folder, path, compression=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(Path(folder).rglob("*")):
            archive.write(file, prefix + str(file.relative_to(folder)))


def test_crc32c_matches_the_published_examples():
    assert crc32c(b"123456789") == 0xE3069283
    assert crc32c(bytes(32)) == 0x8A9136AA


@pytest.mark.parametrize(
    ("dtype", "fill", "bits"),
    [
        ("float32", "NaN", "0000c07f"),
        ("float32", "0x7fc00001", "0100c07f"),
        ("float16", "-Infinity", "00fc"),
        ("float64", -0.0, "0000000000000080"),
        ("bfloat16", 1.5, "c03f"),
        ("complex64", [1, "Infinity"], "0000803f0000807f"),
        ("uint64", (1 << 64) - 1, "ff" * 8),
        ("int16", -2.0, "feff"),
        ("int4", -1, "0f"),
        ("bool", True, "01"),
    ],
)
def test_an_absent_chunk_is_the_fill_value(dtype, fill, bits):
    put_array("a.zarr", [3], [2], dtype, fill_value=fill)
    assert read_all("a.zarr")["a"].tobytes().hex() == bits * 3


@pytest.mark.parametrize("fill", [256, -1, 0.5, "NaN", [1]])
def test_a_fill_value_that_does_not_fit(fill, refused):
    put_array("a.zarr", [3], [2], "uint8", fill_value=fill)
    assert "fill value" in refused("damaged", "convert", "a.zarr", "out.npy")


@pytest.mark.usefixtures("tiny_boxes")
def test_version_2_in_fortran_order_and_nested_folders():
    put_v2("a.zarr", [4, 6], [4, 3], ">i4", order="F", compressor={"id": "zlib"})
    for at in (0, 1):
        part = VALUES[:, 3 * at : 3 * at + 3].astype(">i4")
        put(f"a.zarr/0/{at}", zlib.compress(part.tobytes("F")))
    assert_holds("a.zarr", {"a": VALUES})


def test_a_shard_and_damage_in_it(refused):
    put_sharded("a.zarr")
    assert_holds("a.zarr", {"a": VALUES})
    flip_byte("a.zarr/c/0/0", 3)
    with dltensor.open("a.zarr") as file:
        assert file["a"][:2].tolist() == VALUES[:2].tolist()
    message = refused("damaged", "convert", "a.zarr", "out.npy")
    assert "chunk c/0/0: inner chunk [1, 0]: its crc32c" in message
    flip_byte("a.zarr/c/0/0", -9)
    assert "c/0/0: the shard's index" in refused("damaged", "convert", "a.zarr", "out.npy")


@pytest.mark.parametrize("compress", [None, "gzip", "zstd", "blosc"])
def test_a_lost_cut_or_swollen_chunk_is_named(compress, refused):
    if compress in ("zstd", "blosc"):
        pytest.importorskip("numcodecs")
    dltensor.save("a.zarr", {"x": VALUES}, compress=compress, chunks="2x6")
    dltensor.save("b.zarr", {"x": VALUES}, compress=compress, chunks="3x6")
    dltensor.save("c.zarr", {"x": VALUES}, compress=compress, chunks="1x6")
    chunk = Path("a.zarr/x/c/1/0")
    whole = chunk.read_bytes()
    for content, kind in [
        *((whole[:length], "truncated") for length in (0, 5, len(whole) - 1)),
        (Path("b.zarr/x/c/0/0").read_bytes(), "damaged"),
        (Path("c.zarr/x/c/0/0").read_bytes(), "damaged" if compress else "truncated"),
    ]:
        chunk.write_bytes(content)
        assert f'"x": {kind}: chunk c/1/0' in refused(kind, "convert", "a.zarr", "out.npy")
    chunk.unlink()
    assert "chunk c/1/0: it is missing" in refused("damaged", "convert", "a.zarr/x", "out.npy")


def test_a_bomb_is_not_inflated(refused):
    put_array("a.zarr", [4], [4], codecs=[BYTES, {"name": "gzip"}])
    put("a.zarr/c/0", gzip.compress(bytes(1 << 25), 1))
    tracemalloc.start()
    try:
        assert "more than the 16 bytes" in refused("damaged", "convert", "a.zarr", "out.npy")
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


def test_unreadable_entries_hide_nothing_and_block_a_conversion(refused):
    put("a.zarr/zarr.json", GROUP)
    put_array("a.zarr/implied/good", [2], [2], fill_value=7)
    put_array("a.zarr/words", [2], [2], "string")
    put_array("a.zarr/none", [], [], "bool", attributes={"encoding-type": "null"})
    put_v2("a.zarr/objects", [2], [2], "|O", filters=[{"id": "pickle"}])
    put_v2("a.zarr/pickled", [2], [2], compressor={"id": "pickle"})
    put_v2("a.zarr/retyped", [2], [2], filters=[{"id": "delta", "dtype": "<i4", "astype": "|O"}])
    put_array("a.zarr/newer", [2], [2], novelty={})
    put_array("a.zarr/vast", [2], [1 << 40], codecs=[BYTES, "gzip"])
    put("a.zarr/cut/zarr.json", b'{"zarr_format": 3, "no')
    put("a.zarr/lost/c/0/0", bytes(4))
    put("a.zarr/m/zarr.json", GROUP | {"attributes": {"encoding-type": "csr", "shape": [1, 1]}})
    bad = {"pickled": "unsupported", "retyped": "damaged", "newer": "unsupported", "vast": "limit"}
    bad |= {"cut": "truncated", "lost": "damaged", "m": "damaged"}
    with dltensor.open("a.zarr") as file:
        assert set(file) == {"implied/good", *bad}
        assert [name for name, _ in file.others] == ["none", "objects", "words"]
    for name, kind in bad.items():
        assert f'"{name}"' in refused(kind, "convert", "a.zarr", "out.npz", "-i", name)
    dltensor.convert("a.zarr", "out.npz", exclude=list(bad))
    assert_holds("out.npz", {"implied/good": np.full(2, 7, "i4")})


def test_links():
    put("a.zarr/zarr.json", GROUP)
    put("a.zarr/g/zarr.json", GROUP)
    put_array("a.zarr/g/x", [1], [1])
    os.mkdir("elsewhere")
    links = {"g/up": "..", "again": "g", "self": "self", "gone": "nowhere", "out": "../elsewhere"}
    for name, target in links.items():
        os.symlink(target, f"a.zarr/{name}")
    with dltensor.open("a.zarr") as file:
        assert list(file) == ["again/x", "g/x"]
        assert [name for name, _ in file.others] == ["gone", "out", "self"]
    os.mkdir("a.zarr/g/x/c")
    os.symlink("nowhere", "a.zarr/g/x/c/0")
    with pytest.raises(dltensor.NotFoundError):
        read_all("a.zarr")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("prefix", ["", "wrapper/a.zarr/"])
def test_a_zipped_store(compression, prefix):
    dltensor.save("a.zarr", {"g/x": VALUES}, chunks="3x4")
    put_sharded("a.zarr/s")
    zip_up("a.zarr", "a.zip", compression, prefix)
    assert_holds("a.zip", {"g/x": VALUES, "s": VALUES})
    zip_up("a.zarr/s", "a.zarr.zip", compression, prefix)
    assert_holds("a.zarr.zip", {"a": VALUES})


def test_a_zip_members_checksum_is_compared(refused):
    dltensor.save("a.zarr", {"x": VALUES})
    zip_up("a.zarr", "a.zip")
    flip_byte("a.zip", Path("a.zip").read_bytes().index(VALUES.tobytes()))
    assert "chunk c/0/0: the data's CRC" in refused("damaged", "convert", "a.zip", "out.npy")


class Unlistable(type(LOCAL)):
    def names(self, folder):
        raise dltensor.UnsupportedError("cannot list")


def test_a_place_that_cannot_be_listed():
    def read(path):
        contents = reader.read_store(Folder(Unlistable(), path))
        return {name: e.data.read_all().tolist() for name, e in contents.entries.items()}

    dltensor.save("ours.zarr", {"z": np.ones(1), "g/../x": np.zeros(1)})
    assert list(read("ours.zarr").items()) == [("z", [1]), ("g/../x", [0])]

    put("two.zarr/.zgroup", {"zarr_format": 2})
    put_v2("two.zarr/g/x", [1], [1], fill_value=3)
    with pytest.raises(dltensor.UnsupportedError, match="consolidate"):
        read("two.zarr")
    copy = json.loads(Path("two.zarr/g/x/.zarray").read_bytes())
    put("two.zarr/.zmetadata", {"metadata": {"g/x/.zarray": copy}})
    assert read("two.zarr") == {"g/x": [3]}

    copy = json.loads(Path("ours.zarr/z/zarr.json").read_bytes())
    put("ours.zarr/zarr.json", GROUP | {"consolidated_metadata": {"metadata": {"z": copy}}})
    assert read("ours.zarr") == {"z": [1]}
    put("ours.zarr/zarr.json", GROUP | {"consolidated_metadata": {"metadata": {"../z": copy}}})
    with pytest.raises(dltensor.DamagedError, match="outside"):
        read("ours.zarr")


def test_listing_needs_neither_numpy_nor_numcodecs():
    put_array("a.zarr", [4], [2], "float32", [BYTES, "zstd"], fill_value="NaN")
    code = "import sys, dltensor; print(list(dltensor.open('a.zarr')), *sys.modules)"
    assert {"['a']", "numpy", "numcodecs"} & set(run_python(code).split()) == {"['a']"}


def test_without_numcodecs(monkeypatch, refused):
    monkeypatch.setitem(sys.modules, "numcodecs", None)
    put_array("a.zarr", [4], [2], codecs=[BYTES, "zstd"])
    dltensor.save("b.zarr", {"x": VALUES}, compress="gzip")
    assert_holds("b.zarr", {"x": VALUES})
    for args in (["a.zarr", "out.npy"], ["b.zarr", "out.zarr", "--compress", "zstd"]):
        assert "pip install numcodecs" in refused("missing_package", "convert", *args)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_every_dtype_and_odd_shapes(compress):
    tensors = {name: random_bits(name, (5, 9)) for name in DTYPE_NAMES}
    tensors |= {str(s): random_bits("float32", s) for s in [(), (0,), (3, 0), (2, 1, 7, 30)]}
    dltensor.save("a.zarr", tensors, compress=compress, chunks="3x7")
    dltensor.convert("a.zarr", "b.zarr", compress=compress, chunks="-1x5")
    dltensor.convert("b.zarr", "out.npz")
    assert_holds("out.npz", tensors)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [(None, [1, 550, 1000]), ("64x-1", [3, 64, 1000]), ("9x9x9x5000", [3, 9, 1000])],
)
def test_chunk_shapes(chunks, expected):
    dltensor.save("a.zarr", {"x": np.zeros((3, 1100, 1000), "f4")}, chunks=chunks)
    document = json.loads(Path("a.zarr/x/zarr.json").read_bytes())
    assert document["chunk_grid"]["configuration"]["chunk_shape"] == expected


@pytest.mark.parametrize("stype", ["csr", "csc", "coo", "row_sparse"])
def test_sparse_groups(stype):
    np.save("m.npy", values := VALUES % 3 * (VALUES < 12))
    dltensor.convert("m.npy", "a.zarr", stype=stype, chunks="3")
    for path in ("a.zarr", "a.zarr/m"):
        with dltensor.open(path) as file:
            assert (file["m"].stype, file.metadata, file.others) == (stype, {}, [])
        assert_holds(path, {"m": values})


def test_names_are_kept_and_stay_inside_the_store():
    names = ["../up", "/abs", "a//b", "zarr.json", "g/.zattrs", "__x", "C:", "a\\b", "n\0"]
    tensors = {name: np.full(1, at) for at, name in enumerate([*names, "arg:w"])}
    report = dltensor.save("a.zarr", tensors)
    assert kinds(report) == [("compatibility", name) for name in names]
    assert os.listdir() == ["a.zarr"]
    assert list(read_all("a.zarr")) == list(tensors)
    assert_holds("a.zarr", tensors)


@pytest.mark.parametrize("names", [["p", "p/q"], ["", "%"], ["é" * 128]])
def test_names_that_are_refused(names):
    with pytest.raises(dltensor.DltError, match="--rename"):
        dltensor.save("a.zarr", {name: np.ones(1) for name in names})
    assert not os.listdir()


def test_names_that_some_disks_confuse(monkeypatch):
    tensors = {"W/a": np.ones(1), "w/b": np.ones(1)}
    monkeypatch.setattr(sys, "platform", "linux")
    assert kinds(dltensor.save("a.zarr", tensors)) == [("compatibility", "w/b")]
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(dltensor.CollisionError, match="--rename"):
        dltensor.save("b.zarr", tensors)


def test_a_lost_array_is_noticed(refused):
    dltensor.save("a.zarr", {"x": VALUES, "y": VALUES, "z": np.ones(0)})
    shutil.rmtree("a.zarr/y")
    os.unlink("a.zarr/z/zarr.json")
    assert '"z": damaged' in refused("damaged", "convert", "a.zarr", "out.npz")
    assert kinds(dltensor.convert("a.zarr", "out.npz", exclude="z")) == [("dropped_entry", "y")]


def test_attributes_follow_their_owner():
    put("a.zarr/zarr.json", GROUP | {"attributes": {"nested": {"a": [1, None]}}})
    put("a.zarr/empty/zarr.json", GROUP | {"attributes": {"most": float("inf")}})
    put_array("a.zarr/x", [1], [1], attributes={"units": "m"}, dimension_names=["time"])
    report = dltensor.convert("a.zarr", "b.zarr", rename="s/x/g\\/y/")
    assert kinds(report).count(("compatibility", None)) == 1
    assert json.loads(Path("b.zarr/g/y/zarr.json").read_bytes())["dimension_names"] == ["time"]
    dltensor.convert("b.zarr", "out.h5")
    with dltensor.open("out.h5") as file:
        assert file.metadata == {
            "nested": '{"a": [1, null]}',
            "empty@most": float("inf"),
            "g/y@units": "m",
            "g/y@_ARRAY_DIMENSIONS": ["time"],
        }


def test_altered_documents_end_in_a_result_or_our_error():
    put("a.zarr/zarr.json", GROUP | {"attributes": {"dltensor": {"arrays": ["s"], "names": {}}}})
    put_sharded("a.zarr/s")
    put_v2("a.zarr/v", [3], [2], filters=[{"id": "crc32"}], compressor={"id": "zlib"})
    oddities = [None, True, -1, 0, 3, 1.5, 1 << 70, "", "..", "bytes", [], [0], [[]], {}]
    chance = random.Random(0)

    def attempts(path):
        whole = path.read_bytes()
        for _ in range(300):
            holder, key = [document := json.loads(whole)], 0
            while isinstance(inner := holder[key], dict | list) and inner and chance.random() < 0.9:
                holder = inner
                key = chance.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            holder[key] = chance.choice(oddities)
            put(path, document)
            yield lambda: read_all("a.zarr")
        put(path, whole)

    for path in map(Path, ["a.zarr/zarr.json", "a.zarr/s/zarr.json", "a.zarr/v/.zarray"]):
        assert_results_and_refusals(attempts(path))


def test_the_fill_value_of_version_2_is_kept_as_metadata():
    Path("old.zarr").mkdir()
    document = {"zarr_format": 2, "shape": [2], "chunks": [2], "dtype": "<i2", "order": "C"}
    document |= {"compressor": None, "filters": None, "fill_value": -9999}
    Path("old.zarr/.zarray").write_text(json.dumps(document))
    dltensor.convert("old.zarr", "new.h5")
    with dltensor.open("new.h5") as file:
        assert list(file.metadata.values()) == [-9999]


@pytest.mark.parametrize("fill", [1, -9999])
@pytest.mark.parametrize("has_dims", [False, True])
def test_the_fill_value_of_version_2_marks_missing_values_only_beside_dimensions(fill, has_dims):
    put_v2("a.zarr", [3], [3], dtype="<i2", fill_value=fill)
    put("a.zarr/0", np.array([fill, 5, fill], "<i2").tobytes())
    if has_dims:
        put("a.zarr/.zattrs", {"_ARRAY_DIMENSIONS": ["x"]})
    with dltensor.open("a.zarr", decode=True) as file:
        gap = np.nan if has_dims else fill
        np.testing.assert_array_equal(file["a"][:], [gap, 5, gap])
    with dltensor.open("a.zarr") as file:
        assert ("_FillValue" in file["a"].attributes) == (has_dims or fill != 1)
