import json
import os
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from dltensor.arrays.tiling import Budget
from dltensor.ops import mover
from dltensor_cli import main
from helpers import needs_device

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
