"""A sweep removes only what is dead and its own, even where locks do not reach other machines."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files import atomic, staging_names, syscalls
from helpers import assert_holds

fcntl = pytest.importorskip("fcntl")
VALUES = {"x": np.arange(1.0, 301)}
LONG = "a-model-with-a-name-that-runs-past-fifty-characters-step-{}.zarr"


def hidden():
    return sorted(name for name in os.listdir() if name.startswith("."))


def left_behind(name, *, pinned=False, silent=False):
    Path(name, "data").mkdir(parents=True)
    Path(name, "data", "0").write_text("values")
    if pinned:
        Path(name, ".in-use").touch()
    for path in [Path(name), *Path(name).rglob("*")] if silent else ():
        os.utime(path, (1, 1))
    return name


def convert_while(act, output="o.zarr"):
    """Convert in many chunks, and call `act` once, when some are written."""
    calls = []

    def progress(*_):
        if not calls and any(Path().glob(".*.part/*/x/c/*")):
            calls.append(None)
            act()

    np.savez("in.npz", **VALUES)
    dltensor.convert("in.npz", output, chunks="4", force=True, threads=1, progress=progress)
    assert calls


@pytest.fixture
def nfs(monkeypatch, tiny_boxes):
    """Folder locks exclude nobody."""
    flock = fcntl.flock
    monkeypatch.setattr(
        fcntl, "flock", lambda fd, how: stat.S_ISDIR(os.fstat(fd).st_mode) or flock(fd, how)
    )


def run_elsewhere(monkeypatch, output, *, sees_locks):
    with monkeypatch.context() as patch:
        patch.setattr(staging_names, "host_id", lambda: "0" * 8)
        if not sees_locks:
            patch.setattr(fcntl, "flock", lambda *_: None)
        dltensor.save(output, {"other": np.ones(2)}, force=True)


@pytest.mark.usefixtures("nfs")
@pytest.mark.parametrize("other", [1000, 2000])
@pytest.mark.parametrize(("sees_locks", "silent_after_s"), [(True, -9), (False, 3600)])
def test_a_live_folder_survives_another_machine(other, sees_locks, silent_after_s, monkeypatch):
    monkeypatch.setattr(staging_names, "SILENT_AFTER_S", silent_after_s)
    convert_while(
        lambda: run_elsewhere(monkeypatch, LONG.format(other), sees_locks=sees_locks),
        LONG.format(1000),
    )
    assert_holds(LONG.format(1000), VALUES)
    assert hidden() == []


@pytest.mark.usefixtures("nfs")
def test_a_writer_taken_for_dead_fails_though_the_sweep_is_slow(monkeypatch):
    def sweep_without_finishing():
        with monkeypatch.context() as patch:
            patch.setattr("shutil.rmtree", lambda *_, **__: None)
            run_elsewhere(monkeypatch, "o.zarr", sees_locks=False)

    monkeypatch.setattr(staging_names, "SILENT_AFTER_S", -9)
    with pytest.raises(dltensor.IoError, match="staging folder was removed"):
        convert_while(sweep_without_finishing)
    assert_holds("o.zarr", {"other": np.ones(2)})


@pytest.mark.usefixtures("tiny_boxes")
def test_a_folder_that_was_emptied_is_not_published():
    def empty():
        for path in filter(Path.is_file, list(Path(*hidden()).rglob("*"))):
            path.unlink()

    with pytest.raises(dltensor.IoError, match="staging folder was removed"):
        convert_while(empty)
    assert os.listdir() == ["in.npz"]


@pytest.mark.parametrize("host", ["00000000-", ""], ids=["another machine", "release 0.1.0"])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_strangers_folder_goes_only_once_it_is_silent(host, pinned):
    left_behind(f".o.zarr.{host}0000000a.part", pinned=pinned, silent=True)
    busy = left_behind(f".o.zarr.{host}0000000b.part", pinned=pinned, silent=True)
    Path(busy, "data", "0").write_text("more")
    dltensor.save("o.zarr", VALUES)
    assert hidden() == [busy]


def test_a_suspended_run_of_the_first_release_keeps_its_folder():
    with syscalls.locked(name := left_behind(".o.zarr.0000000a.part", silent=True)):
        dltensor.save("o.zarr", VALUES)
    assert hidden() == [name]


def test_a_pinned_folder_that_may_be_another_outputs_is_kept():
    names = staging_names.StagingNames
    kept = [names(LONG.format(1000)).new(), f".{LONG[:50]}.0000000a.part"]
    for name in (*kept, names(LONG.format(2000)).new()):
        left_behind(name, pinned=True, silent=True)
    left_behind(f".{LONG[:50]}.0000000b.part", silent=True)
    dltensor.save(LONG.format(2000), VALUES)
    assert hidden() == sorted(kept)


def test_one_file_leaves_the_pinned_folder_of_shards_with_its_name():
    name = left_behind(staging_names.StagingNames("m.pt").new(), pinned=True)
    dltensor.save("m.pt", VALUES)
    assert hidden() == [name]


@pytest.mark.usefixtures("nfs")
def test_nothing_is_published_while_another_run_publishes(monkeypatch):
    monkeypatch.setattr(atomic, "PATIENCE_S", 0.05)
    with syscalls.locked(".o.zarr.flock"), pytest.raises(dltensor.IoError, match="another run"):
        dltensor.save("o.zarr", VALUES)
    assert os.listdir() == [".o.zarr.flock"]
    dltensor.save("o.zarr", VALUES)
    assert os.listdir() == ["o.zarr"]
