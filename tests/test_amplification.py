"""Small files that stand for far more work than they hold. A miss here shows as a hang."""

import io
import json
import pickle
import struct
import zipfile
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from dltensor.arrays.base import Grid
from dltensor.arrays.condensed import Condensed, condensed, sample_runs
from dltensor.arrays.stored import MemoryArray
from dltensor.arrays.views import StridedView, Transposed
from dltensor.engine.mover import Mover
from dltensor.formats.shared.pickles import naming
from dltensor.model import limits
from dltensor.model.box import whole
from formats.builtin import test_mat as mat
from formats.builtin import test_torch as torch
from helpers import f32_record, read_all, write_safetensors
from test_limits import VALUE, flax_array, put, zarr_array

GROUP = b'{"zarr_format": 2}'


def stats_of(dlt, path):
    (tensor,) = dlt("inspect", path, "--stats", "--json").json["tensors"]
    return tensor["stats"]


def assert_stats(found, values):
    finite = values[np.isfinite(values)].astype("f8")
    expected = {"min": finite.min(), "max": finite.max(), "mean": finite.mean()}
    expected |= {"std": finite.std(), "nan": np.isnan(values).sum(), "zeros": (values == 0).sum()}
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def patchy_zarr(fill, separator=".", path="x.zarr"):
    """With chunks at the first corner, inside and over both edges, and files that are no chunks."""
    values, chance = np.full((144, 135), float(fill), "f4"), np.random.default_rng(0)
    for row, column in ((0, 0), (0, 1), (3, 4), (17, 14)):
        chunk = chance.integers(0, 9, (8, 9)).astype("f4")
        values[8 * row :, 9 * column :][:8, :9] = chunk
        put(f"{path}/{row}{separator}{column}", chunk.tobytes())
    for stray in ("18/0", "02/2"):
        put(f"{path}/{stray.replace('/', separator)}", bytes(8 * 9 * 4))
    zarr_array(path, [141, 130], [8, 9], fill_value=fill, dimension_separator=separator)
    return values[:141, :130]


def sharded_zarr(side, chunk, written):
    """One shard, whose first `written` chunks hold ones."""
    shard = {"chunk_shape": [chunk], "codecs": ["bytes"], "index_codecs": ["bytes"]}
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [side],
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [side]}},
        "chunk_key_encoding": "default",
        "fill_value": 3,
        "codecs": [{"name": "sharding_indexed", "configuration": shard}],
    }
    put("x.zarr/zarr.json", json.dumps(document).encode())
    index = struct.pack("<2Q", 0, chunk) * written + b"\xff" * 16 * (side // chunk - written)
    put("x.zarr/c/0", b"\1" * (chunk if written else 0), index)
    return "x.zarr"


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize(("fill", "separator"), [(0, "."), (2.5, "/"), ("NaN", ".")])
def test_statistics_count_the_fill_value_without_reading_it(fill, separator, dlt):
    values = patchy_zarr(fill, separator)
    with dltensor.open("x.zarr") as file:
        assert condensed(file["x"]._entry.data)[0].size == 4 * 72 + 5 * 4 + 1
    assert_stats(stats_of(dlt, "x.zarr"), values)


def test_statistics_of_a_vast_store(dlt):
    put("x.zarr/7.7", np.full((2, 2), -1, "f4").tobytes())
    found = stats_of(dlt, zarr_array("x.zarr", [1 << 29] * 2, [2, 2]))
    assert (found["min"], found["max"], found["zeros"]) == (-1, 0, (1 << 58) - 4)


def test_chunks_that_a_shard_leaves_out_are_unwritten(dlt, refused):
    assert_stats(stats_of(dlt, sharded_zarr(1 << 16, 256, 2)), np.repeat([1, 3], [512, 65024]))
    assert stats_of(dlt, path := sharded_zarr(1 << 40, 1 << 32, 0))["mean"] == 3
    assert "only 0 of its" in refused("limit", "inspect", path, "--hash")


def test_statistics_of_an_expanded_view(dlt):
    found = stats_of(dlt, torch.write_zip(torch.tensor((4, 1 << 29, 6), (1, 0, 4))))
    assert (found["zeros"], found["mean"], found["max"]) == (1 << 29, 11.5, 23)
    assert found["std"] == pytest.approx(torch.VALUES.std())


def test_views_are_sampled_alike():
    """Only the axis along which both repeat is skipped."""
    stored = MemoryArray(np.arange(40, dtype="i2"))
    a, b = StridedView(stored, (5, 999, 8), (8, 0, 1)), StridedView(stored, (8, 999, 5), (1, 0, 0))
    ours, theirs = condensed(a, Transposed(b))
    assert isinstance(ours, Condensed)
    assert theirs.grid == Grid()
    assert Mover().read("b", theirs).tolist() == list(range(8)) * 5
    (stretch,) = sample_runs(ours, whole(ours.shape), Mover().read("a", ours))
    assert stretch.values.tolist() == list(range(40))
    assert (stretch.sample.times, stretch.index_of(11)) == (999, (1, 0, 3))


def test_indices_that_were_never_written(refused):
    put("x.zarr/.zgroup", GROUP)
    put("x.zarr/.zattrs", b'{"encoding-type": "coo_array", "shape": [4, 4]}')
    zarr_array("x.zarr/data", [1 << 21], [1 << 21])
    zarr_array("x.zarr/indices", [2, 1 << 21], [2, 1 << 21], dtype="<i8")
    assert "only 0 of its" in refused("limit", "inspect", "x.zarr", "--stats")


def test_links_that_make_any_number_of_empty_folders(refused, monkeypatch):
    from dltensor.formats.builtin.zarr import chunks

    monkeypatch.setattr(chunks, "_STRAYS", chunks._STRAYS._replace(most=100))
    zarr_array("x.zarr", [4] * 20 + [1], [1] * 21, dimension_separator="/")
    for name in "123":
        Path(f"x.zarr/{name}").symlink_to(".")
    assert "hold no chunk" in refused("limit", "inspect", "x.zarr", "--stats")


def test_a_listed_path_of_any_depth():
    put("x.zarr/.zgroup", GROUP)
    put("x.zarr/.zattrs", json.dumps({"dltensor": {"arrays": ["a/" * 100_000]}}).encode())
    with dltensor.open("x.zarr") as file:
        assert [other.kind[-7:] for other in file.others] == ["is gone"]


def test_the_ledger_of_names():
    ledger = limits.NameLedger()
    ledger.charge((16 << 20) + 256 * 10, 10)
    ledger.charge(256)
    with pytest.raises(dltensor.DltError, match="length of 12 names"):
        ledger.charge(257)


def test_attributes_that_repeat_a_long_name(dlt):
    put("x.zarr/.zgroup", GROUP)
    put("x.zarr/.zattrs", json.dumps({"dltensor": {"names": {"a": "n" * 300_000}}}).encode())
    zarr_array("x.zarr/a", [1], [1])
    put("x.zarr/a/.zattrs", json.dumps(dict.fromkeys(range(20_000), 0)).encode())
    with pytest.raises(dltensor.DltError, match="names together"):
        read_all("x.zarr")


def test_the_number_of_codecs(refused):
    data = VALUE
    for _ in range(16):
        data = zlib.compress(data)
    put("x.zarr/0", data)
    assert read_all(zarr_array("x.zarr", [1], [1], filters=[{"id": "zlib"}] * 16))["x"] == 1
    zarr_array("x.zarr", [1], [1], filters=[{"id": "zlib"}] * 17)
    assert "codecs" in refused("limit", "inspect", "x.zarr", "--hash")


def test_json_that_a_zip_inflates(refused):
    members = {".zgroup": GROUP, ".zattrs": b"{%s}" % (b" " * (1 << 20))}
    assert not read_all(zipped("x.zarr.zip", members))
    members |= {f"{at}/.zattrs": members[".zattrs"] for at in range(16)}
    assert "JSON" in refused("limit", "inspect", zipped("x.zarr.zip", members))


@pytest.mark.parametrize("codec", ["zlib", "zstd"])
def test_a_chunk_of_empty_pieces(codec, refused):
    def write(count):
        blocks = bytes(3 * count) + b"\x21\0\0" + VALUE
        frame = struct.pack("<I2B", 0xFD2FB528, 0x20, 4) + blocks
        put(
            "x.zarr/0",
            frame if codec == "zstd" else zlib.compress(b"") * count + zlib.compress(VALUE),
        )
        return zarr_array("x.zarr", [1], [1], compressor={"id": codec})

    if codec == "zstd":
        pytest.importorskip("numcodecs")
    assert read_all(write(60))["x"] == 1
    assert "pieces" in refused("limit", "inspect", write(70), "--hash")


def test_a_struct_with_more_fields_than_the_file_has_bytes(dlt, refused):
    v5 = mat.V5(packed=True)
    unset = v5.struct("s", (1, 1_999_999), ["a"], v5.element(14, b"") * 1_999_999)
    named = v5.numbers("i4", [1]), v5.element(1, b"a" * 1_999_999)
    v5.save(
        unset,
        v5.matrix("t", mat.STRUCT, (0, 0), *named),
        v5.struct("u", (1, 1), ["k"], v5.scalar(7)),
    )
    tensors = dlt("inspect", "x.mat", "--json").json["tensors"]
    assert ["1,999,999 fields" in each.get("unreadable", "") for each in tensors] == [1, 1, 0]
    assert "-v6" in refused("limit", "convert", "x.mat", "out.npz")
    dltensor.convert("x.mat", "out.npz", exclude=["s", "t"])
    assert read_all("out.npz") == {"u.k": 7}


def test_fields_that_are_not_compressed_are_never_too_many(monkeypatch):
    monkeypatch.setattr(limits, "FREE_TENSORS", 0)
    v5 = mat.V5()
    v5.save(v5.struct("s", (1, 300), ["a"], v5.element(14, b"") * 300))
    assert len(read_all("x.mat")) == 300


def test_long_npy_headers_are_not_parsed(refused):
    np.save(data := io.BytesIO(), np.zeros(1, [(f"f{at}", "f4") for at in range(1000)]))
    with dltensor.open(zipped("x.npz", {"x.npy": data.getvalue()})) as file:
        assert dict(file.others) == {"x": "records"}

    def npy(more):
        text = b"{'descr': '<f4', 'fortran_order': False, 'shape': (), %s}" % more
        return put("x.npy", b"\x93NUMPY\2\0", struct.pack("<I", len(text)), text, VALUE)

    assert read_all(npy(b" " * 100_000))["x"] == 1
    refused("damaged", "inspect", npy(b"0: 0, " * 100_000))


def test_comments_among_matrix_market_entries():
    lines = b"%inf\n%\n1 1 5 % 2 2 2\n%\n\n % 1\n2 2 1e3\n" + b"%\n" * 1_000_000
    put("x.mtx", b"%%MatrixMarket matrix coordinate real general\n2 2 2\n", lines)
    assert read_all("x.mtx")["x"].tolist() == [[5, 0], [0, 1000]]


def deflated_list(items):
    """A tensor, and then these opcodes."""
    pickled = b"\x80\2](" + torch.dumps(torch.tensor())[2:-1] + items + b"e."
    return zipped("m.pt", {"m/data.pkl": pickled, "m/data/0": torch.VALUES.tobytes()})


def test_a_pickle_that_deflate_makes_long(monkeypatch, refused):
    monkeypatch.setattr(limits, "FREE_TENSORS", 0)
    monkeypatch.setattr(naming, "_ALLOWANCE", 0)
    assert len(read_all(deflated_list(pickle.DUP * 100))) == 101
    assert "of this size" in refused("limit", "inspect", deflated_list(pickle.DUP * 1000))
    assert "its size allows" in refused("limit", "inspect", deflated_list(pickle.NONE * 20_000))


@pytest.mark.parametrize("count", [4, 1 << 26])
def test_sparse_indices_that_are_an_expanded_view(count, dlt, refused):
    storage = torch.Id(("storage", torch.Named("torch.LongStorage"), "1", "cpu", 1))
    indices = torch.Made("torch._utils._rebuild_tensor", storage, 0, (2, count), (0, 0))
    parts = indices, torch.tensor((count,), (0,), 1), (1, 1)
    root = torch.Made("torch._utils._rebuild_sparse_tensor", torch.Named("torch.sparse_coo"), parts)
    path = torch.write_zip(root, {"0": torch.VALUES.tobytes(), "1": bytes(8)})
    if count == 4:
        assert stats_of(dlt, path)["max"] == 4
    else:
        assert "indices repeat" in refused("limit", "inspect", path, "--stats")


def patchy_hdf5(values, fill):
    """Writes only the chunks that differ from the fill value."""
    with h5py.File("x.h5", "w") as file:
        dataset = file.create_dataset("x", values.shape, "f4", chunks=(8, 9), fillvalue=fill)
        for box in dataset.iter_chunks():
            if (values[box] != fill).any():
                dataset[box] = values[box]
    return "x.h5"


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("fill", [2.5, 4])
def test_jobs_that_skip_the_fill_value_agree_with_those_that_do_not(fill, dlt):
    a = patchy_zarr(2.5)
    b = np.where(a == 2.5, np.float32(fill), a)
    b[100, 50], b[140, 129] = np.nan, 77
    dltensor.save("a.npy", {"x": a})
    dltensor.save("b.npy", {"x": b})
    assert_stats(stats_of(dlt, patchy_hdf5(b, fill)), b)
    (problem,) = dlt("check", "x.h5", "--json").json["problems"]
    assert problem["message"] == "1 NaN in 18,330 values, at [100, 50]"
    quick, plain = (dlt("show", path, "--hist", "--json").json for path in ("x.h5", "b.npy"))
    assert quick["histogram"] == plain["histogram"]
    (quick,), (plain,) = (
        dltensor.diff(*p).different for p in (("x.zarr", "x.h5"), ("a.npy", "b.npy"))
    )
    assert (quick.count, quick.first_index) == (plain.count, plain.first_index)
    assert (quick.relative_l2, quick.cosine) == pytest.approx((plain.relative_l2, plain.cosine))


def test_expanded_views_are_checked_and_compared(dlt):
    Path(torch.write_zip(torch.tensor((1 << 29, 2), (0, 1)))).rename("a.pt")
    assert dlt("check", "a.pt").code == 0
    (found,) = dltensor.diff("a.pt", torch.write_zip(torch.tensor((1 << 29, 2), (0, 3)))).different
    assert (found.count, found.first_index, found.max_abs) == (1 << 29, (0, 1), 2)


def test_names_that_share_a_long_prefix(refused):
    key, items = b"\xda" + struct.pack(">H", 60_000) + b"n" * 60_000, [flax_array([1])] * 400
    put("x.msgpack", b"\x81", key, b"\xdc", struct.pack(">H", 400), *items)
    with h5py.File("x.h5", "w") as file:
        file.create_group("n" * 60_000).update(dict.fromkeys(map(str, range(400)), 0))
    for path in ("x.msgpack", "x.h5"):
        assert "names together" in refused("limit", "inspect", path)


def test_a_long_name_widens_no_other_row(dlt):
    names = ["1." * 20_000 + "1", "1." * 20_000 + "2", *"abcdefgh"]
    write_safetensors("x.safetensors", {name: f32_record(0, 0) for name in names})
    assert 80_000 < len(dlt("inspect", "x.safetensors").out) < 90_000


def test_zip_members_that_overlap(refused):
    np.save(data := io.BytesIO(), np.ones(1000))
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", data.getvalue())
        archive.filelist *= 3
    assert "overlap" in refused("damaged", "inspect", "x.npz")


def test_keras_metadata_that_a_zip_inflates(refused):
    members = {"metadata.json": b"{%s}" % (b" " * (1 << 20)), "model.weights.h5": b""}
    assert "metadata.json" in refused("limit", "inspect", zipped("x.keras", members))


def test_complex_integers_that_were_never_written(refused):
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        dataset = file.create_dataset("x", (1, 1 << 40), [("real", "i2"), ("imag", "i2")])
        dataset.attrs["MATLAB_class"] = np.bytes_("int16")
    with open("x.mat", "r+b") as file:
        file.write(b"MATLAB 7.3".ljust(124) + b"\0\2IM")
    assert "only 0 of its" in refused("limit", "inspect", "x.mat", "--stats")
