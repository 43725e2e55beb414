import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import dltensor
from dltensor.engine import mover
from dltensor.engine.tiling import Budget
from dltensor.files.remote import base, ranges
from dltensor_cli import main
from helpers import needs_device
from servers import serving

settings.register_profile(
    "dlt", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck), database=None
)
settings.load_profile("dlt")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def dlt(capsys):
    """Runs the command in this process."""

    def run(*args):
        capsys.readouterr()
        return Outcome(main.run([str(arg) for arg in args]), *capsys.readouterr())

    return run


@pytest.fixture
def refused(dlt):
    """Checks the form of a refusal, and returns its message."""

    def run(kind, *args):
        before = sorted(os.listdir())
        outcome = dlt(*args, "--json")
        assert outcome.code == 2
        assert outcome.json["error"]["kind"] == kind, outcome.err
        assert len(outcome.err.splitlines()) == 1
        assert sorted(os.listdir()) == before
        return outcome.err

    return run


@pytest.fixture
def tiny_boxes(monkeypatch):
    """Makes tensors of a few hundred values take the paths of tensors larger than memory."""
    monkeypatch.setattr(mover, "BUDGET", Budget(box=96, largest_box=512, run=32, total=4096))


@pytest.fixture(params=["cpu", "cpu_pinned", "cpu_shared", "opencl:0", "cuda:0"])
def device(request):
    return needs_device(request.param)


@pytest.fixture(params=["opencl:0", "cuda:0"])
def accelerator(request):
    return needs_device(request.param)


@pytest.fixture
def quick_network(monkeypatch):
    monkeypatch.setattr(base, "BACKOFF_S", (0.001, 0.001, 0.001))
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 64 << 10)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def model():
    """Also written as `model.safetensors`."""
    chance = np.random.default_rng(0)
    tensors = {f"layers.{n}.weight": chance.standard_normal((200, 300), "f4") for n in range(5)}
    tensors |= {f"layers.{n}.bias": chance.standard_normal(300, "f4") for n in range(5)}
    dltensor.save("model.safetensors", tensors)
    return tensors


@pytest.fixture
def web():
    pytest.importorskip("requests")
    with serving(Path.cwd()) as server:
        yield server
