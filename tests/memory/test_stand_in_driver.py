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
    ("status", "words"),
    [(3, "spawn"), (100, "sees no GPU"), (803, "DRIVER_MISMATCH"), (12345, "12345")],
)
def test_a_driver_that_does_not_start_is_explained(status, words, environment):
    output = run_python(LIST_DEVICES, env=environment | {"STAND_IN_INIT_STATUS": str(status)})
    assert words in output
    assert "locked with mlock" in output


def test_one_gpu_is_used_without_starting_another(environment):
    code = """
import numpy as np, dltensor
from dltensor.memory import devices
from dltensor_cli.main import run
np.save("m.npy", values := np.arange(1 << 20, dtype="f4"))
[loaded] = dltensor.load("m.npy", "cuda:1").values()
assert np.array_equal(loaded, values)
assert not run(["alloc", "9", "--fill", "normal", "--device", "cuda:1", "-o", "out.npy"])
print(*sorted(map(str, devices._backends)))
"""
    output = run_python(code, env=environment | {"STAND_IN_BUSY_DEVICE": "0"})
    assert output.splitlines()[-1] == "cpu cuda:1"


def test_what_fits_is_allocated_though_less_is_reported_free(environment):
    code = """
import numpy as np, pytest, dltensor
from dltensor.ops.alloc import AllocRequest
np.save("m.npy", values := np.arange(1 << 20, dtype="f4"))
[loaded] = dltensor.load("m.npy", "cuda:0").values()
assert np.array_equal(loaded, values)
AllocRequest(like="m.npy", device="cuda:0").run()
with pytest.raises(dltensor.DeviceError, match="1 MiB free of 1 GiB, and 4 GiB is needed"):
    AllocRequest(["1024x1024x1024"], device="cuda:0").run()
"""
    run_python(code, env=environment | {"STAND_IN_FREE_BYTES": str(1 << 20)})


def test_memory_dropped_during_a_graph_capture_is_freed_afterwards(environment):
    code = """
import os
from dltensor.memory.devices import backend_for
gpu = backend_for("cuda:0")
for later in (gpu.synchronize, lambda: gpu.allocate(600 << 20), lambda: gpu.pinned.allocate(1)):
    held = [gpu.allocate(300 << 20), gpu.allocate(300 << 20)]
    os.environ["STAND_IN_SYNC_STATUS"] = "900"
    held.clear()
    del os.environ["STAND_IN_SYNC_STATUS"]
    assert gpu.capacity().free == 424 << 20
    later()
    assert gpu.capacity().free == 1 << 30
"""
    run_python(code, env=environment)
