"""`dlt check`."""

import contextlib
import os
import sqlite3
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import dltensor
from helpers import flip_byte, write_sparse_npz

TENSORS = {name: np.full(5000, at + 0.5, "f4") for at, name in enumerate("abc")}


@pytest.fixture
def check(dlt):
    def run(*args, code):
        outcome = dlt("check", *args, "--json")
        assert (outcome.code, outcome.json["ok"]) == (code, not code), outcome
        assert dlt("check", *args).code == code
        return outcome.json

    return run


def problems(record):
    return [(problem["kind"], problem.get("name")) for problem in record["problems"]]


def statuses(record):
    return {name: found["status"] for name, found in record["checks"].items()}


def position_of(name, path):
    return Path(path).read_bytes().index(TENSORS[name].tobytes())


def test_not_checked_is_told_from_passed(check, dlt):
    for path, checksums in (("m.safetensors", "not_checked"), ("m.pt", "passed")):
        dltensor.save(path, TENSORS)
        passed = dict.fromkeys(("structure", "data", "finite", "code"), "passed")
        assert statuses(check(path, code=0)) == passed | {"checksums": checksums}
    assert "not checked  the file has none" in dlt("check", "m.safetensors").out


def test_nan_and_inf_are_counted_by_tensor(check):
    odd = np.array([1, np.nan, np.inf, -np.inf], "f2")
    dltensor.save("m.npz", TENSORS | {"odd": odd, "z": np.array([complex(1, np.inf)])})
    record = check("m.npz", code=1)
    assert problems(record) == [("nonfinite", "odd"), ("nonfinite", "z")]
    assert record["problems"][0]["message"] == "1 NaN and 2 inf in 4 values, the first NaN at [1]"
    assert statuses(check("m.npz", "--allow-nonfinite", code=0))["finite"] == "not_checked"
    check("m.npz", "-i", "a", code=0)


@pytest.mark.parametrize("path", ["m.pt", "m.npz"])
def test_damage_that_only_the_crc_shows(path, check, refused):
    dltensor.save(path, TENSORS)
    for name in "ac":
        flip_byte(path, position_of(name, path) + 9000)
    record = check(path, code=1)
    assert (problems(record), record["whole"]) == ([("damaged", "a"), ("damaged", "c")], ["b"])
    assert statuses(record)["checksums"] == "failed"
    for command in (
        ["convert", "-o", "out.h5"],
        ["inspect", "--stats"],
        ["load"],
        ["show", "-ia", "--hist"],
    ):
        assert "CRC" in refused("damaged", *command, path)


@pytest.mark.parametrize("options", [["--slice", "1:"], ["--slice", ":9", "--verify"]])
def test_a_slice_compares_the_crc_if_large_or_verified(options, refused):
    dltensor.save("m.pt", TENSORS)
    flip_byte("m.pt", position_of("a", "m.pt") + 8)
    assert "CRC" in refused("damaged", "convert", "m.pt", "out.h5", *options)


def test_members_that_hold_no_tensor_are_read_too(check):
    np.savez("m.npz", **TENSORS)
    with zipfile.ZipFile("m.npz", "a") as archive:
        archive.writestr("notes.txt", "some notes")
    assert check("m.npz", code=0)["not_checked"] == ["notes.txt"]
    flip_byte("m.npz", Path("m.npz").read_bytes().index(b"some notes"))
    assert "notes.txt" in check("m.npz", code=1)["problems"][0]["message"]


def test_fletcher32(check):
    with h5py.File("m.h5", "w") as file:
        for name, values in TENSORS.items():
            file.create_dataset(name, data=values, chunks=True, fletcher32=True)
    assert check("m.h5", code=0)["checks"]["checksums"]["detail"] == "fletcher32"
    flip_byte("m.h5", Path("m.h5").read_bytes().index(TENSORS["b"][:99].tobytes()))
    assert problems(check("m.h5", code=1)) == [("damaged", "b")]


@pytest.mark.parametrize(
    "suffix", ["safetensors", "gguf", "h5", "pt", "npz", "msgpack", "tvm", "mat"]
)
def test_a_cut_file_says_what_is_missing_and_what_is_whole(suffix, check, dlt):
    dltensor.save(path := f"m.{suffix}", TENSORS)
    size, cut = os.path.getsize(path), position_of("c", path) + 1000
    os.truncate(path, cut)
    record = check(path, code=1)
    assert problems(record)[-1] == ("truncated", "c")
    assert record["whole"] == ["a", "b"]
    assert 19000 <= record["missing_nbytes"] <= size - cut
    assert "still whole (2 tensors): a, b" in dlt("check", path).out


def test_a_cut_file_of_torchs_own(check):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(values) for name, values in TENSORS.items()}, "m.pt")
    os.truncate("m.pt", position_of("b", "m.pt") + 1000)
    record = check("m.pt", code=1)
    assert problems(record) == [("truncated", None), ("truncated", "b"), ("truncated", "c")]
    assert (record["whole"], record["missing_nbytes"]) == (["a"], 39000)


def test_a_cut_onnx_model(check):
    onnx = pytest.importorskip("onnx")
    weights = [onnx.numpy_helper.from_array(values, name) for name, values in TENSORS.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], weights)), "m.onnx")
    os.truncate("m.onnx", position_of("b", "m.onnx") + 1000)
    assert check("m.onnx", code=1)["whole"] == ["a"]


def test_shards(check):
    dltensor.save("m/", TENSORS, shard_size=1)
    os.truncate("m/model-00002-of-00003.safetensors", 500)
    record = check("m", code=1)
    assert (record["whole"], problems(record)[-1]) == (["a", "c"], ("truncated", "b"))
    assert "model-00002-of-00003" in record["problems"][0]["message"]
    os.remove("m/model-00002-of-00003.safetensors")
    assert problems(check("m", code=1)) == [("not_found", None)]


def test_sparse_indices(check):
    write_sparse_npz("m.npz", "csr", (1, 3), data=[1.0, 2], indices=[2, 0], indptr=[0, 2])
    assert statuses(check("m.npz", code=0))["sparse_indices"] == "passed"
    write_sparse_npz("m.npz", "csr", (1, 3), data=[1.0, 2], indices=[2, 3], indptr=[0, 2])
    assert problems(check("m.npz", code=1)) == [("damaged", "m")]


@pytest.mark.parametrize(
    ("content", "kind"),
    [(b"", "truncated"), (b"<html>", "unknown_format"), (bytes(99), "unknown_format")],
)
def test_a_file_that_is_not_one_is_a_finding(content, kind, check):
    Path("m").write_bytes(content)
    assert problems(check("m", code=1)) == [(kind, None)]


def test_a_tensor_that_we_cannot_read_is_not_a_pass(check, dlt):
    with h5py.File("m.h5", "w") as file:
        file["fine"] = np.ones(3)
        odd = file.create_dataset("odd", (4,), "f4", compression=60123, allow_unknown_filter=True)
        odd.id.write_direct_chunk((0,), bytes(9))
    record = check("m.h5", code=2)
    assert (record["whole"], record["not_checked"]) == (["fine"], ["odd"])
    assert "60123" in dlt("inspect", "m.h5", "--json").json["tensors"][1]["unreadable"]


def test_several_paths_give_the_worst_code(dlt):
    dltensor.save("m.pt", TENSORS)
    Path("bad.pt").write_bytes(b"")
    assert dlt("check", "bad.pt", "m.pt").code == 1
    outcome = dlt("check", "none.pt", "bad.pt", "m.pt", "--json")
    assert (outcome.code, len(outcome.out.splitlines())) == (2, 3)


def test_a_vast_array_that_would_have_to_be_filled_in_is_not_checked(check):
    with h5py.File("m.h5", "w") as file:
        file.create_dataset("vast", (1 << 40,), "f4", chunks=(1 << 16,), compression="lzf")[0] = 1
        file["fine"] = np.ones(3)
    record = check("m.h5", code=2)
    assert (record["whole"], record["not_checked"]) == (["fine"], ["vast"])


def test_a_download_that_was_padded_to_its_size_is_warned_of(check):
    dltensor.save("m.safetensors", {"x": np.ones(1 << 19, "f4")})
    assert check("m.safetensors", code=0)["warnings"] == []
    size = os.path.getsize("m.safetensors")
    os.truncate("m.safetensors", size // 3)
    os.truncate("m.safetensors", size)
    assert "unfinished" in check("m.safetensors", code=0)["warnings"][0]


def test_one_shard_is_not_taken_for_the_model(check, dlt):
    dltensor.save("m/", TENSORS, shard_size=1)
    shard = "m/model-00002-of-00003.safetensors"
    assert "one shard of 3" in check(shard, code=0)["warnings"][0]
    assert "one shard of 3" in dlt("convert", shard, "out.npz").err
    assert check("m", code=0)["warnings"] == []


def test_nothing_passes_where_tensors_may_have_been_lost(check):
    dltensor.save("m.mat", TENSORS)
    os.truncate("m.mat", position_of("c", "m.mat") - 20)
    assert "passed" not in [found["status"] for found in check("m.mat", code=1)["checks"].values()]


@pytest.mark.parametrize("path", ["m.npz", "m.h5"])
def test_a_file_that_holds_nothing_is_warned_of(path, check):
    np.savez(path) if path == "m.npz" else h5py.File(path, "w").close()
    assert check(path, code=0)["warnings"] == [f"{path} holds nothing"]
    assert problems(check(path, "--strict", code=1)) == [("warning", None)]


def test_records_are_read_and_dates_are_not_called_finite(check):
    np.savez("m.npz", **TENSORS, events=np.array([(1, np.nan)], "i4,f4"))
    assert problems(check("m.npz", code=1)) == [("nonfinite", "events")]
    np.savez("m.npz", **TENSORS, days=np.zeros(1, "M8[D]"))
    record = check("m.npz", code=0)
    assert (statuses(record)["finite"], record["not_checked"]) == ("not_checked", ["days"])
    assert "1 other entry not read" in record["checks"]["data"]["detail"]


@pytest.mark.parametrize(("indices", "kind"), [([0, 0], "overflow"), ([0, 3], "damaged")])
def test_a_sparse_tensor_that_makes_no_sense_has_sound_checksums(indices, kind, check):
    data = np.array([100, 100], "i1")
    write_sparse_npz("m.npz", "coo", (1, 3), data=data, indices=[[0, 0], indices])
    record = check("m.npz", code=1)
    assert (problems(record), statuses(record)["checksums"]) == ([(kind, "m")], "passed")
    flip_byte("m.npz", Path("m.npz").read_bytes().index(b"\n" + data.tobytes()) + 1)
    assert statuses(check("m.npz", code=1))["checksums"] == "failed"


def test_a_sound_file_of_another_format_is_no_finding(check):
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (loss real)")
    record = check("runs.db", "--strict", code=2)
    assert "SQLite" in record["problems"][0]["message"]
    assert set(statuses(record).values()) == {"not_checked"}
