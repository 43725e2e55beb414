"""The CUDA backend and the real cuda-bindings, over a stand-in for NVIDIA's driver.

This checks our calls against the driver's documentation. It is no substitute for a GPU.
"""

import os
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, run_python

pytest.importorskip("cuda.bindings")
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)

DEVICE_TESTS = ["memory", "tensor", "ops/test_alloc.py", "ops/test_load.py"]
LIST_DEVICES = "from dltensor_cli.main import run; run(['devices'])"


@pytest.fixture
def environment(tmp_path):
    source = ROOT / "tests/memory/stand_in_libcuda.c"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-pthread", "-ldl"]
    subprocess.run(["cc", source, "-o", tmp_path / "libcuda.so.1", *options], check=True)
    folders = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {"LD_LIBRARY_PATH": ":".join(folders), "DLT_TEST_DEVICES": "cuda:0,cuda:1"}


def test_the_device_tests_pass(environment, pytestconfig):
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", "--basetemp", "tmp"]
    command += [f"-W{rule}" for rule in pytestconfig.getoption("pythonwarnings") or []]
    command += ["-k", "cuda or (cpu_pinned and not opencl)", "--ignore", __file__]
    command += [ROOT / "tests" / path for path in DEVICE_TESTS]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]


def test_each_device_is_listed(environment):
    output = run_python(LIST_DEVICES, env=environment)
    assert all(text in output for text in ("Stand-in 0", "Stand-in 1", "locked by CUDA"))


@pytest.mark.parametrize(
    ("status", "words"), [(100, "sees no GPU"), (803, "DRIVER_MISMATCH"), (12345, "12345")]
)
def test_a_driver_that_does_not_start_is_explained(status, words, environment):
    output = run_python(LIST_DEVICES, env=environment | {"STAND_IN_INIT_STATUS": str(status)})
    assert words in output
    assert "locked with mlock" in output
