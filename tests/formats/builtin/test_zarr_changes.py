"""Stores that change after they are opened, have lost a part, or lie on a server that denies."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files import watch
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.formats.builtin.zarr import chunks, reader
from helpers import kinds

zarr = pytest.importorskip("zarr", minversion="3.1")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VALUES = np.arange(1, 25, dtype="f4").reshape(6, 4)
LAYOUTS = {
    "v3": {"compressors": None},
    "v2": {"zarr_format": 2},
    "sharded": {"shards": (2, 4)},
}


def write(path="a.zarr", values=VALUES, names="x", zarr_format=3, **options):
    group = zarr.create_group(path, zarr_format=zarr_format)
    for name in names:
        group.create_array(name, data=values, chunks=(1, 4), **options)
    return group


def next_tick():
    """Wait for the clock that stamps files, which may lag the system's by some milliseconds."""
    now, probe = time.time_ns(), Path("tick")
    probe.touch()
    while probe.stat().st_mtime_ns <= now:
        probe.touch()
    probe.unlink()


def fill(value):
    zarr.open_array("a.zarr/x")[...] = value


def swap(path):
    os.rename(f"a.zarr/{path}".rstrip("/"), "old")
    os.rename(f"b.zarr/{path}".rstrip("/"), f"a.zarr/{path}".rstrip("/"))


def swap_chunks():
    for name in os.listdir("b.zarr/x"):
        if name == "c" or name[0].isdigit():
            os.rename(f"a.zarr/x/{name}", f"old-{name}")
            os.rename(f"b.zarr/x/{name}", f"a.zarr/x/{name}")


CHANGES = {
    "moved": lambda: os.rename("a.zarr", "moved"),
    "deleted": lambda: shutil.rmtree("a.zarr"),
    "array_deleted": lambda: shutil.rmtree("a.zarr/x"),
    "rewritten": lambda: fill(7),
    "chunks_deleted": lambda: fill(0),
    "older_store_moved_in": lambda: swap(""),
    "older_array_moved_in": lambda: swap("x"),
    "older_chunks_moved_in": swap_chunks,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_indexing_a_changed_store_is_an_error(layout, change):
    write("b.zarr", -VALUES, **LAYOUTS[layout])
    write(**LAYOUTS[layout])
    with dltensor.open("a.zarr") as file:
        assert file["x"][0].tolist() == VALUES[0].tolist()
        next_tick()
        CHANGES[change]()
        with pytest.raises(dltensor.IoError, match="changed while it was being read"):
            file["x"][4]


@pytest.mark.parametrize("change", CHANGES)
def test_a_job_stops_when_its_store_changes(change, monkeypatch):
    write("b.zarr", -VALUES)
    write()
    os.mkdir("out")
    read, changes = chunks.Chunks._read_file, [CHANGES[change], next_tick]

    def read_and_change(*args):
        found = read(*args)
        while changes:
            changes.pop()()
        return found

    monkeypatch.setattr(chunks.Chunks, "_read_file", read_and_change)
    with pytest.raises(dltensor.IoError, match="changed while it was being read"):
        dltensor.convert("a.zarr", "out/a.npz", threads=1)
    assert os.listdir("out") == []


def test_a_chunk_that_is_cut_in_place_is_a_change_and_not_damage():
    write(compressors=None)
    with dltensor.open("a.zarr") as file:
        next_tick()
        Path("a.zarr/x/c/3/0").write_bytes(b"")
        with pytest.raises(dltensor.IoError, match="changed"):
            file["x"][3]


@pytest.mark.parametrize("change", ["moved", "chunks_deleted"])
def test_a_changed_store_is_not_listed_as_unwritten(change):
    write()
    array = reader.read_store(Folder(LOCAL, "a.zarr")).entries["x"].data
    next_tick()
    CHANGES[change]()
    assert array.written_positions(100) is None


def test_a_store_is_the_same_in_another_working_directory(monkeypatch):
    write("one/a.zarr")
    write("two/a.zarr", -VALUES)
    monkeypatch.chdir("one")
    with dltensor.open("a.zarr") as file:
        for folder in ("../two", ".."):
            monkeypatch.chdir(folder)
            assert file["x"][...].tolist() == VALUES.tolist()


@pytest.mark.parametrize("path", ["a.zarr", "a.zarr/x", "a.zarr/zarr.json"])
def test_a_store_that_we_replace_is_noticed(path):
    dltensor.save("a.zarr", {"x": np.ones(3)})
    with dltensor.open(path) as file:
        dltensor.save("a.zarr", {"x": np.arange(3)}, force=True)
        with pytest.raises(dltensor.IoError, match="changed"):
            file["x"][...]


def test_other_arrays_may_be_written_meanwhile():
    group = write(values=VALUES * (VALUES < 9), names="xy")
    contents = reader.read_store(Folder(LOCAL, "a.zarr"))
    next_tick()
    group["y"][...] = 7
    group.create_array("z", data=VALUES)
    assert contents.entries["x"].data.read_all().tolist() == (VALUES * (VALUES < 9)).tolist()
    contents.check_unchanged()
    os.rename("a.zarr", "moved")
    with pytest.raises(dltensor.IoError, match="moved"):
        contents.check_unchanged()


def test_a_file_server_whose_clock_is_ahead(monkeypatch):
    group = write()
    next_tick()
    group["x"][...] = 7
    monkeypatch.setattr(watch, "_changed_ns", lambda status: status.st_ctime_ns + 10**12)
    with dltensor.open("a.zarr") as file:
        assert (file["x"][...] == 7).all()


@pytest.mark.parametrize("writer", [2, 3, "dlt"])
def test_a_lost_array_is_a_finding_and_the_rest_converts(writer, dlt):
    if writer == "dlt":
        dltensor.save("a.zarr", {"x": VALUES, "g/u": VALUES})
    else:
        write(names=["x", "g/u"], zarr_format=writer)
        zarr.consolidate_metadata("a.zarr")
    assert dlt("check", "a.zarr").code == 0
    shutil.rmtree("a.zarr/g")
    outcome = dlt("check", "a.zarr", "--json")
    assert (outcome.code, outcome.json["whole"]) == (1, ["x"])
    assert [(p["kind"], p["name"]) for p in outcome.json["problems"]] == [("not_found", "g/u")]
    assert "is gone" in dlt("inspect", "a.zarr").out
    assert kinds(dltensor.convert("a.zarr", "out.npz")) == [("dropped_entry", "g/u")]


def test_damaged_consolidated_metadata_does_not_hide_the_folders():
    write(zarr_format=2)
    Path("a.zarr/.zmetadata").write_text(json.dumps({"metadata": 3}))
    with dltensor.open("a.zarr") as file:
        assert list(file) == ["x"]


@pytest.mark.parametrize("version", [2, 3])
def test_an_array_lost_from_a_server_is_not_the_fill_value(version, web):
    write(values=VALUES * (VALUES < 9), names="xu", zarr_format=version)
    zarr.consolidate_metadata("a.zarr")
    shutil.rmtree("a.zarr/u")
    with dltensor.open(f"{web.url}/a.zarr") as file:
        assert file["x"][...].tolist() == (VALUES * (VALUES < 9)).tolist()
        with pytest.raises(dltensor.DamagedError, match="is missing"):
            file["u"][...]


@pytest.fixture
def denying(web):
    """A server that answers 403 for an absent file, as S3 does where it may not be listed."""
    web.fault = lambda number: None if os.path.isfile(web.requests[number][0][1:]) else 403
    return web


@pytest.mark.parametrize("path", ["a.zarr", "a.zarr/x/"])
def test_a_denied_probe_goes_on_to_the_next_name(path, denying):
    write(zarr_format=2)
    zarr.consolidate_metadata("a.zarr")
    for attributes in Path("a.zarr").rglob(".zattrs"):
        attributes.unlink()
    with dltensor.open(f"{denying.url}/{path}") as file:
        assert file["x"][...].tolist() == VALUES.tolist()
    os.unlink("a.zarr/x/3.0")
    with pytest.raises(dltensor.IoError, match=r"3\.0.*403"):
        dltensor.convert(f"{denying.url}/{path}", "out.npz")


def test_a_denial_is_reported_where_it_may_hide_a_file(denying):
    with pytest.raises(dltensor.IoError, match="403"):
        dltensor.open(f"{denying.url}/none.zarr")
    write(zarr_format=2)
    denying.fault = lambda number: 403 if denying.requests[number][0].endswith("attrs") else None
    with pytest.raises(dltensor.IoError, match=r"zattrs.*403"):
        dltensor.open(f"{denying.url}/a.zarr/x/")


def test_a_bucket_that_may_not_be_listed():
    from dltensor.files.remote.stores import fault_of

    class Denying(type(LOCAL)):
        def names(self, folder):
            raise fault_of(PermissionError(), "Access Denied", "read", folder)

        def open(self, path):
            return super().open(path) if os.path.exists(path) else self.names(path)

    write(zarr_format=2)
    with pytest.raises(dltensor.IoError, match="access denied"):
        reader.read_store(Folder(Denying(), "a.zarr"))
    zarr.consolidate_metadata("a.zarr")
    assert list(reader.read_store(Folder(Denying(), "a.zarr")).entries) == ["x"]


def test_a_lost_chunk_is_named_by_every_job(dlt, refused):
    dltensor.save("a.zarr", {"x": VALUES, "s": np.float32(1), "e": np.ones((0, 3))}, chunks="1x4")
    assert dlt("inspect", "a.zarr", "--json").json["warnings"] == []
    shutil.rmtree("a.zarr/x/c/1")
    assert dlt("inspect", "a.zarr", "--json").json["warnings"] == [
        '"x": 1 of its 6 chunk files missing'
    ]
    assert "chunk c/1/0" in refused("damaged", "inspect", "a.zarr", "--stats")
    assert "chunk c/1/0" in refused("damaged", "convert", "a.zarr", "out.npz")
    assert dlt("check", "a.zarr").code == 1


def test_editing_a_groups_attributes_does_not_disturb_its_arrays():
    dltensor.save("edited.zarr", {"a": np.arange(3)})
    with dltensor.open("edited.zarr") as file:
        pytest.importorskip("zarr").open_group("edited.zarr").attrs["note"] = "seen"
        assert file["a"][...].tolist() == [0, 1, 2]
