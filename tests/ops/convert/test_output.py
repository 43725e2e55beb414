"""Output appears whole or not at all."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files import syscalls
from helpers import assert_holds

VALUES = np.arange(5000, dtype="f4")
TARGETS = [("npy", None), ("safetensors", None), ("params", None), ("npz", "gzip"), ("h5", None)]
TARGETS += [("h5", "gzip")]


@pytest.fixture(autouse=True)
def _input():
    np.save("x.npy", VALUES)


def test_an_existing_output_needs_force(dlt, refused):
    Path("out.npz").write_text("old")
    os.chmod("out.npz", 0o600)
    assert "--force" in refused("exists", "convert", "x.npy", "out.npz")
    assert Path("out.npz").read_text() == "old"
    assert dlt("convert", "x.npy", "out.npz", "-f").code == 0
    assert_holds("out.npz", {"x": VALUES})
    assert os.stat("out.npz").st_mode & 0o777 == 0o600


def test_the_input_may_be_the_output():
    dltensor.convert("x.npy", "x.npy", dtype="float64", force=True)
    assert_holds("x.npy", {"x": VALUES.astype("f8")})


def test_a_symlink_is_replaced_and_its_target_is_not():
    os.symlink("x.npy", "link.npy")
    dltensor.convert("link.npy", "link.npy", dtype="float64", force=True)
    assert (np.load("x.npy").dtype, np.load("link.npy").dtype) == ("f4", "f8")


@pytest.mark.parametrize("calls", [syscalls.SUPPORTED, set()])
def test_an_output_that_appears_meanwhile_is_kept(calls, monkeypatch):
    monkeypatch.setattr(syscalls, "SUPPORTED", calls)
    with pytest.raises(dltensor.ExistsError):
        dltensor.convert("x.npy", "out.npz", progress=lambda *_: Path("out.npz").write_text("new"))
    assert (sorted(os.listdir()), Path("out.npz").read_text()) == (["out.npz", "x.npy"], "new")


@pytest.mark.parametrize(("exists", "sync", "synced"), [(0, 0, False), (0, 1, True), (1, 0, True)])
def test_data_is_synced_before_it_replaces_anything(exists, sync, synced, monkeypatch):
    if exists:
        Path("out.npz").write_text("old")
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append("sync"))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    dltensor.convert("x.npy", "out.npz", force=True, sync=sync)
    assert events == (["sync", "rename", "sync"] if synced else ["rename"])


def test_free_space_is_checked_first(monkeypatch, refused):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "needs 19.7 KiB and the disk has 0.977 KiB" in refused("io", "convert", "x.npy", "o.npy")


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("room", [0, 1500])
@pytest.mark.parametrize(("suffix", "compress"), TARGETS)
def test_a_disk_that_fills_up(suffix, compress, room, monkeypatch, refused):
    def write_at(fd, offset, data, write=syscalls.write_at):
        if offset + len(data) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(fd, offset, data)

    monkeypatch.setattr(syscalls, "write_at", write_at)
    Path(out := f"out.{suffix}").write_text("old")
    options = ["--dtype", "f64", "--threads", 3, *(["--compress", compress] if compress else [])]
    assert "no space left" in refused("io", "convert", "x.npy", out, "-f", *options)
    assert Path(out).read_text() == "old"


@pytest.mark.parametrize(
    ("target", "words"),
    [("no/out.npz", "no folder no"), ("x.npy/out.npz", "no folder")],
)
def test_unwritable_targets(target, words, refused):
    assert words in refused("io", "convert", "x.npy", target, "-f")


def test_a_pipe_is_never_replaced(refused):
    os.mkfifo("pipe.npy")
    assert "device or pipe" in refused("io", "convert", "x.npy", "pipe.npy", "-f")


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_an_input_that_shrinks(dtype):
    with pytest.raises(dltensor.TruncatedError, match="shrank"):
        dltensor.convert(
            "x.npy", "o.npy", dtype=dtype, progress=lambda *_: os.truncate("x.npy", 999)
        )
    assert os.listdir() == ["x.npy"]


def test_an_input_that_is_rewritten():
    with pytest.raises(dltensor.IoError, match="changed"):
        dltensor.convert("x.npy", "o.npy", progress=lambda *_: os.utime("x.npy", (1, 1)))
    assert os.listdir() == ["x.npy"]


@pytest.mark.parametrize("job", [dltensor.load, partial(dltensor.diff, "x.npy")])
def test_no_answer_is_given_about_a_file_that_changed_meanwhile(job):
    with pytest.raises(dltensor.IoError, match="changed"):
        job("x.npy", progress=lambda *_: os.utime("x.npy", (1, 1)))


SIGNALLED = """
import os, sys
from dltensor.engine import mover
from dltensor_cli.main import main
mover.BUDGET = mover.Budget(box=96)
advance, sent = mover.Mover._advance, []
def signal_once(*args):
    with args[0]._lock:
        if not sent:
            sent.append(os.kill(os.getpid(), int(os.environ["SIGNAL"])))
    advance(*args)
mover.Mover._advance = signal_once
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_an_interruption_leaves_nothing_behind(suffix, number):
    command = [sys.executable, "-c", SIGNALLED, "convert", "x.npy", f"o.{suffix}", "--dtype", "f64"]
    done = subprocess.run(
        command,
        env=os.environ | {"SIGNAL": str(int(number))},
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr, os.listdir()) == (130, b"interrupted\n", ["x.npy"])
