"""A crash or an endless loop inside the HDF5 library ends in a message."""

import json
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# Stands in for the library's faults, which come and go with its versions.
MISBEHAVING = """
import ctypes, sys, h5py
from dltensor.files import isolation
from dltensor_cli.main import main
isolation.STUCK_S, fault, opening = 0.5, sys.argv.pop(1), h5py.File
def faulty(file, *args, **options):
    if "bad" in file.source.name:
        ctypes.string_at(0) if fault == "crash" else sum(range(10**15))
    return opening(file, *args, **options)
h5py.File = faulty
main()
"""


@pytest.mark.parametrize(("fault", "words"), [("crash", "crashes"), ("loop", "loops without end")])
def test_a_fault_in_the_library(fault, words):
    for path in ("bad.h5", "good.h5"):
        with h5py.File(path, "w") as file:
            file["x"] = np.ones(3)

    def run(*args):
        command = [sys.executable, "-c", MISBEHAVING, fault, *args, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    code, (bad, good) = run("check", "bad.h5", "good.h5")
    assert (code, bad["problems"][0]["kind"], good["ok"]) == (1, "damaged", True)
    assert words in bad["problems"][0]["message"]
    code, (failure,) = run("convert", "bad.h5", "out.npz")
    assert (code, sorted(os.listdir())) == (2, ["bad.h5", "good.h5"])
    assert words in failure["error"]["message"]
    code, (failure,) = run("convert", "good.h5", "good.h5", "bad.h5", "--stack", "-o", "out.npz")
    assert code == 2
    assert "bad.h5: damaged: the library that parses it " + words in failure["error"]["message"]
    assert run("convert", *["good.h5"] * 3, "--stack", "-o", "out.npz")[0] == 0
    assert np.load("out.npz")["x"].tolist() == [[1] * 3] * 3


@pytest.mark.parametrize(("fault", "words"), [("crash", "crashes"), ("loop", "loops without end")])
def test_a_fault_in_the_library_by_url(fault, words, web, quick_network):
    with h5py.File("good.h5", "w") as file:
        for number in range(20):
            file[f"{number}/x"] = np.full(20_000, number)
    shutil.copy("good.h5", "bad.h5")

    def run(*args):
        web.requests.clear()
        command = [sys.executable, "-c", MISBEHAVING, fault, *args]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr, len(web.requests)

    code, text, _ = run("diff", f"{web.url}/good.h5", f"{web.url}/bad.h5")
    assert (code, words in text, "bad.h5" in text) == (2, True, True)
    rehearsed = run("inspect", f"{web.url}/good.h5", "--hash")
    assert rehearsed == run("inspect", f"{web.url}/good.h5", "--hash", "--debug")
    assert rehearsed[0] == 0


@pytest.mark.parametrize(
    "setting",
    [
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "os.fork = unittest.mock.Mock(side_effect=BlockingIOError(11, 'no processes'))",
        "import threading; threading.Thread.start = unittest.mock.Mock(side_effect=RuntimeError)",
    ],
)
def test_a_system_that_keeps_no_children(setting):
    np.save("x.npy", np.ones(3))
    code = f"import os, signal, unittest.mock, dltensor_cli.main as m; {setting}; m.main()"
    done = subprocess.run([sys.executable, "-c", code, "check", "x.npy"], capture_output=True)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, b"x.npy: ok")
