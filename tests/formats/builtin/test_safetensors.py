import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, f32_record, read_all, write_safetensors


def test_an_unpadded_header_with_null_metadata():
    header = {"b": f32_record(1, 1), "a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}
    write_safetensors("m.bin", header | {"__metadata__": None}, b"\x07" + struct.pack("<f", 2.5))
    assert_holds("m.bin", {"b": np.array([2.5], "f4"), "a": np.array(7, "u1")})


def test_float4_starts_in_the_low_nibble():
    write_safetensors("m", {"x": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"\x72")
    assert read_all("m")["x"].tolist() == [1, 6]


def test_output_is_aligned_and_marked_for_transformers():
    dltensor.save("m.safetensors", {"odd": np.ones(3, "u1"), "wide": np.ones(1, "f8")})
    raw = Path("m.safetensors").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8 : 8 + length])
    assert (length % 8, header["wide"]["data_offsets"]) == (0, [0, 8])
    assert header["__metadata__"] == {"format": "pt"}


@pytest.mark.parametrize(
    ("header", "nbytes", "kind", "words"),
    [
        ({"a": f32_record(0, 4)}, 10, "truncated", "6 missing"),
        ({"a": f32_record(0, 1)}, 10, "damaged", "6 bytes follow"),
        ({"a": f32_record(0, 2), "b": f32_record(4, 2)}, 12, "damaged", '"b"'),
        ({"a": f32_record(4, 1)}, 8, "damaged", "starts at 4"),
        ({"a": f32_record(0, 1) | {"shape": [2]}}, 4, "damaged", "needs 8 bytes"),
        ({"a": f32_record(0, 1) | {"shape": [-1]}}, 4, "damaged", "not a shape"),
        ({"a": f32_record(0, 1) | {"shape": [1] * 65}}, 4, "limit", "rank"),
        ({"a": f32_record(0, 0) | {"shape": [0, 1 << 62]}}, 0, "limit", "number of values"),
        ({"a": {"dtype": "F32"}}, 0, "damaged", "two offsets"),
        ({"__metadata__": {"k": json.loads("[" * 201 + "]" * 201)}}, 0, "limit", "nesting"),
    ],
)
def test_bad_headers(header, nbytes, kind, words, refused):
    write_safetensors("m.safetensors", header, bytes(nbytes))
    assert words in refused(kind, "inspect", "m.safetensors")


def test_a_huge_header_is_refused_before_it_is_read(refused):
    Path("m").write_bytes(struct.pack("<Q", (256 << 20) + 1) + b'{"a":')
    assert "header size" in refused("limit", "inspect", "m")


def test_an_unknown_dtype_does_not_hide_the_rest():
    write_safetensors(
        "m", {"new": f32_record(0, 1) | {"dtype": "F3"}, "a": f32_record(4, 1)}, bytes(8)
    )
    with dltensor.open("m") as file:
        assert (list(file), file.others) == (["a"], [("new", "tensor of unknown dtype F3")])


def test_the_reserved_name_is_refused():
    with pytest.raises(dltensor.UnsupportedError, match="--rename"):
        dltensor.save("m.safetensors", {"__metadata__": np.ones(1)})


@pytest.fixture
def shards():
    os.mkdir("model")
    homes = {name: f"model-0000{at + 1}-of-00002.safetensors" for at, name in enumerate("ab")}
    tensors = {"a": np.ones(2), "b": np.zeros(3)}
    for name, home in homes.items():
        dltensor.save(f"model/{home}", {name: tensors[name]})
    write_index(homes)
    return tensors


def write_index(homes):
    index = {"metadata": {"total_size": 40, "epoch": 2}, "weight_map": homes}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("path", ["model", "model/", "model/model.safetensors.index.json"])
def test_shards_read_as_one_file(shards, path):
    assert_holds(path, shards)
    with dltensor.open(path) as file:
        assert file.metadata == {"format": "pt", "epoch": 2}


def test_a_cache_of_symlinks(shards):
    os.rename("model", "blobs")
    os.mkdir("model")
    for name in os.listdir("blobs"):
        os.symlink(f"../blobs/{name}", f"model/{name}")
    assert_holds("model", shards)


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named(shards, with_index, refused):
    if not with_index:
        os.remove("model/model.safetensors.index.json")
        assert_holds("model", shards)
    os.remove("model/model-00002-of-00002.safetensors")
    assert "model-00002-of-00002" in refused("not_found", "convert", "model", "out.npz")


@pytest.mark.usefixtures("shards")
@pytest.mark.parametrize("home", ["../x.safetensors", "/x.safetensors", "a/../../x", "C:\\x", ""])
def test_an_index_cannot_leave_its_folder(home, refused):
    write_index({"a": home})
    assert "outside its own folder" in refused("damaged", "inspect", "model")


@pytest.mark.usefixtures("shards")
def test_a_tensor_that_its_shard_lacks(refused):
    write_index({"c": "model-00001-of-00002.safetensors"})
    assert '"c": missing from model-00001' in refused("damaged", "inspect", "model")
