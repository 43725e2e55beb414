"""Each limit from both sides, in each format that can reach it. The two large ones are lowered."""

import io
import json
import struct
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.arrays import unwritten
from dltensor.model import limits
from formats.builtin import test_gguf as gguf
from formats.builtin import test_mat as mat
from formats.builtin import test_onnx as onnx
from formats.builtin import test_torch as torch
from helpers import f32_record, read_all, write_safetensors

ONE = np.ones(1, "f4")
VALUE = ONE.tobytes()


def put(path, *parts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"".join(parts))
    return path


def lower(monkeypatch, name, most):
    monkeypatch.setattr(limits, name, getattr(limits, name)._replace(most=most))


def nested(depth, inside):
    for _ in range(depth):
        inside = {"k": inside}
    return inside


def test_the_figures():
    found = limits.HEADER_BYTES, limits.TENSORS, limits.RANK, limits.NESTING
    assert [limit.most for limit in found] == [256 << 20, 2_000_000, 64, 200]


# Each of these lays out one stored value under any shape.


def as_safetensors(shape):
    write_safetensors("x.safetensors", {"x": f32_record(0, 1) | {"shape": shape}}, VALUE)
    return "x.safetensors"


def as_npy(shape):
    text = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    return put("x.npy", b"\x93NUMPY\1\0", struct.pack("<H", len(text)), text, VALUE)


def as_npz(shape):
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(as_npy(shape))
    return "x.npz"


def as_mxnet(shape):
    head = struct.pack(f"<3QI2i{len(shape)}q", 0x112, 0, 1, 0xF993FAC9, 0, len(shape), *shape)
    return put("x.params", head, struct.pack("<3i", 1, 0, 0), VALUE, bytes(8))


def as_tvm(shape):
    names = struct.pack("<4QcQ", 0xF7E58D4F05049CB7, 0, 1, 1, b"x", 1)
    head = struct.pack("<2Q3iBBH", 0xDD5E40F096B4A13F, 0, 1, 0, len(shape), 2, 32, 1)
    return put("x.tvm", names, head, struct.pack(f"<{len(shape)}qQ", *shape, 4), VALUE)


def as_gguf(shape):
    gguf.build("x.gguf", [("x", shape, gguf.F32, VALUE)])
    return "x.gguf"


def as_torch(shape):
    return torch.write_zip(torch.tensor(shape, (1,) * len(shape), count=1), {"0": VALUE})


def as_onnx(shape):
    onnx.write(onnx.graph(onnx.tensor("x", onnx.FLOAT, shape, onnx.field(9, VALUE))))
    return "m.onnx"


def flax_array(shape):
    dims = b"".join(struct.pack(">BQ", 0xCF, dim) for dim in shape)
    record = struct.pack(">BBH", 0x93, 0xDC, len(shape)) + dims + b"\xa7float32\xc4\4" + VALUE
    return struct.pack(">BHB", 0xC8, len(record), 1) + record


def as_flax(shape):
    return put("x.msgpack", b"\x81\xa1x", flax_array(shape))


def as_mat(shape):
    v5 = mat.V5(packed=True)
    v5.save(v5.matrix("x", mat.DOUBLE, shape, v5.numbers("f8", [1])))
    return "x.mat"


def zarr_array(path, shape, chunk, **more):
    fields = {"zarr_format": 2, "shape": shape, "chunks": chunk, "dtype": "<f4", "order": "C"}
    put(f"{path}/.zarray", json.dumps(fields | {"fill_value": 0} | more).encode())
    return path


def as_zarr(shape):
    put("x.zarr/" + ".".join("0" * len(shape)), VALUE)
    return zarr_array("x.zarr", shape, shape)


SHAPED = [as_safetensors, as_npy, as_npz, as_mxnet, as_tvm, as_gguf, as_torch, as_onnx, as_flax]
SHAPED += [as_mat, as_zarr]
MOST_AXES = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32  # numpy's own limit


@pytest.mark.parametrize("make", SHAPED)
def test_rank(make, dlt, refused):
    path = make((1,) * MOST_AXES)
    assert dlt("inspect", path, "--stats", "--hash").code == dlt("check", path).code == 0
    (values,) = read_all(path).values()
    assert (values.shape, values.item()) == ((1,) * MOST_AXES, 1)
    message = refused("limit", "inspect", make((1,) * (MOST_AXES + 1)))
    assert f"rank is {MOST_AXES + 1}, over the limit of {MOST_AXES}" in message


def test_rank_of_raw_bytes(dlt, refused):
    put("x.raw", VALUE)
    assert dlt("inspect", "x.raw", "--hash", "--raw", "f32:" + "x".join("1" * MOST_AXES)).code == 0
    assert "rank" in refused("limit", "inspect", "x.raw", "--raw", "f32:" + "x".join("1" * 65))


@pytest.mark.parametrize("make", SHAPED)
@pytest.mark.parametrize("count", [9, 1 << 28])
def test_values_beyond_the_files_size(make, count, dlt):
    outcome = dlt("inspect", make((1, count)), "--hash", "--json")
    assert outcome.json["error"]["kind"] in ("damaged", "truncated")


@pytest.mark.parametrize("make", SHAPED)
def test_values_beyond_any_offset(make, refused):
    assert "number of values" in refused("limit", "inspect", make((1 << 30, 1 << 29)))


def deep_safetensors(depth):
    header = {"x": f32_record(0, 1), "__metadata__": nested(depth, 0)}
    write_safetensors("x.safetensors", header, VALUE)
    return "x.safetensors"


def deep_index(depth):
    record = {"weight_map": {"x": as_safetensors([1])}, "metadata": nested(depth, 0)}
    return put("x.safetensors.index.json", json.dumps(record).encode())


def deep_gguf(depth):
    gguf.build("x.gguf", keys=[("k", gguf.ARRAY, gguf.deep(depth - 1))])
    return "x.gguf"


def deep_torch(depth):
    """The root is at depth 0."""
    return torch.write_zip(torch.dumps(torch.tensor())[:-1] + b"\x85" * (depth + 1) + b".")


def deep_onnx(depth):
    body = onnx.graph(onnx.floats("w", 1))
    for _ in range(depth):
        body = onnx.graph(nodes=[onnx.node("Loop", "y", body=onnx.field(6, body))])
    onnx.write(body)
    return "m.onnx"


def deep_flax(depth):
    return put("x.msgpack", b"\x81\xa1k" * depth, flax_array([1]))


def deep_mat(depth):
    inside = (v5 := mat.V5()).scalar(1)
    for _ in range(depth):
        inside = v5.struct("s", (1, 1), ["k"], inside)
    v5.save(inside)
    return "x.mat"


def deep_hdf5(depth):
    with h5py.File("x.h5", "w") as file:
        file["k/" * depth + "x"] = ONE
    return "x.h5"


def deep_zarr_groups(depth):
    put(f"{depth}.zarr/.zgroup", b'{"zarr_format": 2}')
    zarr_array(f"{depth}.zarr/" + "k/" * depth + "x", [1], [1])
    return f"{depth}.zarr"


def deep_zarr_attributes(depth):
    put("x.zarr/.zattrs", json.dumps(nested(depth, 0)).encode())
    return as_zarr([1])


DEEP = [deep_safetensors, deep_index, deep_gguf, deep_torch, deep_onnx, deep_flax, deep_mat]
DEEP += [deep_hdf5, deep_zarr_groups, deep_zarr_attributes]


@pytest.mark.parametrize("make", DEEP)
def test_nesting(make, dlt, refused):
    path = make(200)
    assert len(dlt("inspect", path, "--hash", "--json").json["tensors"]) == 1
    assert dlt("inspect", path).code == dlt("convert", path, "out.safetensors").code == 0
    assert "nesting depth is 201, over the limit of 200" in refused("limit", "inspect", make(201))


def several(suffix):
    names = list("abcde")
    if suffix == "npy":
        with open("x.npy", "wb") as file:
            for _ in names:
                np.save(file, ONE)
    elif suffix == "onnx":
        onnx.write(onnx.graph(*(onnx.floats(name, 1) for name in names)), path="x.onnx")
    else:
        sharded = suffix == "index.json"
        path = "x.safetensors" if sharded else f"x.{suffix}"
        report = dltensor.save(
            path, {name: ONE.copy() for name in names}, shard_size=8 if sharded else None
        )
        return path if sharded else report.outputs[0]
    return f"x.{suffix}"


@pytest.mark.parametrize(
    "suffix",
    [
        "safetensors",
        "index.json",
        "npy",
        "npz",
        "params",
        "tvm",
        "gguf",
        "pt",
        "zarr",
        "mat",
        "h5",
        "onnx",
        "msgpack",
    ],
)
def test_tensor_count(suffix, monkeypatch, refused):
    path = several(suffix)
    lower(monkeypatch, "TENSORS", 5)
    assert len(read_all(path)) == 5
    lower(monkeypatch, "TENSORS", 4)
    assert "tensor count is 5, over the limit of 4" in refused("limit", "inspect", path)


def long_header(suffix):
    """Of 10,000 bytes and a little."""
    path, text = f"x.{suffix}", "n" * 10_000
    if suffix == "mat":
        v5 = mat.V5()
        v5.save(v5.struct("s" * 49, (1, 200), ["k"], *[v5.scalar(1)] * 200))
    elif suffix == "index.json":
        put(path, json.dumps({"weight_map": {"x": as_safetensors([1])}, "note": text}).encode())
    elif suffix == "gguf":
        gguf.build(path, keys=[("k", gguf.ARRAY, (gguf.U8, [0] * 10_000))])
    elif suffix == "zarr":
        dltensor.save(path, {"x": ONE}, metadata={"note": text})
    elif suffix == "pt":
        torch.write_zip(torch.tensor(), more={text: b""})
        return "m.pt"
    else:
        dltensor.save(path, {text: ONE})
    return path


@pytest.mark.parametrize(
    "suffix",
    [
        "safetensors",
        "index.json",
        "npz",
        "params",
        "tvm",
        "gguf",
        "pt",
        "zarr",
        "mat",
        "pb",
        "msgpack",
    ],
)
def test_header_size(suffix, monkeypatch, refused):
    path = long_header(suffix)
    lower(monkeypatch, "HEADER_BYTES", 25_000)
    assert read_all(path)
    lower(monkeypatch, "HEADER_BYTES", 9_999)
    assert "header size in bytes" in refused("limit", "inspect", path)


def test_header_size_to_the_byte(refused):
    """At the limit, it is the missing bytes that are refused."""
    for length, kind in ((256 << 20, "truncated"), ((256 << 20) + 1, "limit")):
        refused(kind, "inspect", put("x.safetensors", struct.pack("<Q", length), b'{"x":'))


@pytest.mark.parametrize("extra", [1, 5_000_000])
def test_data_that_inflates_past_its_stated_size(extra, dlt, refused):
    path = zarr_array("x.zarr", [1], [1], compressor={"id": "zlib"})
    put("x.zarr/0", zlib.compress(VALUE))
    assert read_all(path)["x"] == 1
    put("x.zarr/0", zlib.compress(VALUE + bytes(extra), 1))
    refused("damaged", "inspect", path, "--hash")

    with h5py.File("x.h5", "w") as file:
        dataset = file.create_dataset("x", (1,), "f4", chunks=(1,), compression="gzip")
        dataset.id.write_direct_chunk((0,), Path("x.zarr/0").read_bytes())
    refused("damaged", "inspect", "x.h5", "--hash")

    v5 = mat.V5(packed=True)
    v5.save(v5.scalar(1, "x"), pack=lambda data: zlib.compress(data + bytes(8 + extra), 1))
    refused("damaged", "inspect", "x.mat", "--hash")


def test_a_zip_member_that_claims_more_than_deflate_can_give(refused):
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        np.save(data := io.BytesIO(), np.zeros(1 << 23, "u1"))
        archive.writestr("x.npy", data.getvalue())
    assert not read_all("x.npz")["x"].any()
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.infolist()[0].file_size *= 2
        archive.comment = b"so that the directory is written again"
    assert "claims" in refused("damaged", "inspect", "x.npz")


def unwritten_zarr(side, chunk):
    put("x.zarr/0.0", np.ones((chunk, chunk), "f4").tobytes())
    return zarr_array("x.zarr", [side, side], [chunk, chunk])


def unwritten_nested_zarr(side, chunk):
    put("x.zarr/0/0", np.ones((chunk, chunk), "f4").tobytes())
    return zarr_array("x.zarr", [side, side], [chunk, chunk], dimension_separator="/")


def unwritten_hdf5(side, chunk, **filters):
    with h5py.File("x.h5", "w") as file:
        dataset = file.create_dataset("x", (side, side), "f4", chunks=(chunk, chunk), **filters)
        dataset[:chunk, :chunk] = 1
    return "x.h5"


def unwritten_lzf(side, chunk):
    return unwritten_hdf5(side, chunk, compression="lzf")


UNWRITTEN = [unwritten_zarr, unwritten_nested_zarr, unwritten_hdf5, unwritten_lzf]


@pytest.mark.parametrize("make", UNWRITTEN)
@pytest.mark.parametrize(("side", "chunk"), [(1 << 18, 256), (513, 1), (1 << 29, 2)])
def test_a_vast_array_of_fill_value_is_not_filled_in(make, side, chunk, dlt, refused):
    path = make(side, chunk)
    assert dlt("inspect", path).code == 0
    with dltensor.open(path) as file:
        assert file["x"][0, chunk - 1 : chunk + 1].tolist() == [1, 0]
    assert "only 1 of its" in refused("limit", "inspect", path, "--hash")
    assert "--slice" in refused("limit", "convert", path, "out.npz", "--compress", "gzip")
    is_skipped = make is not unwritten_lzf  # whose chunks only the library can find
    assert dlt("check", path).code == dlt("diff", path, path).code == (0 if is_skipped else 2)


@pytest.mark.parametrize("make", UNWRITTEN)
def test_an_array_with_enough_written_is_read_at_any_size(make, monkeypatch, dlt, refused):
    path = make(33, 1)
    assert dlt("check", path).code == 0
    monkeypatch.setattr(unwritten, "MOST_BYTES", 100)
    refused("limit", "inspect", path, "--hash")
    assert dlt("check", make(32, 1)).code == 0


def test_vast_parts_that_were_never_written(dlt, refused):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", (1 << 40,), "f4")
    assert "only 0 of its" in refused("limit", "inspect", "x.h5", "--hash")

    with h5py.File("x.h5", "w") as file:
        group = file.create_group("m")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": [1 << 40, 2]})
        group["data"], group["indices"] = ONE[:0], np.zeros(0, "i8")
        group.create_dataset("indptr", ((1 << 40) + 1,), "i8", chunks=(1024,))
    assert "only 0 of its" in refused("limit", "inspect", "x.h5", "--stats")


def test_rows_of_a_csr_array_that_mxnet_never_filled(dlt, refused):
    def save(rows):
        head = struct.pack("<3QIi", 0x112, 0, 1, 0xF993FAC9, 2) + struct.pack("<iq", 1, 0)
        body = struct.pack("<i2q3i", 2, rows, 2, 1, 0, 0) + 2 * struct.pack("<2iq", 6, 1, 0)
        return put("x.params", head, body, bytes(8))

    assert dlt("inspect", save(1 << 28)).code == 0
    assert "store no indptr" in refused("limit", "inspect", save((1 << 28) + 1))


def test_views_that_repeat_one_value_share_an_allowance(dlt):
    views = {name: torch.tensor((1 << 33,), (0,)) for name in "abc"}
    tensors = dlt("inspect", torch.write_zip(views), "--json").json["tensors"]
    assert ["unreadable" in tensor for tensor in tensors] == [False, False, True]
