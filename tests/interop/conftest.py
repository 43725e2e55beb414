"""Tests against other projects' libraries. Each skips where its peer is absent."""

import os
import subprocess

import pytest


@pytest.fixture
def mxnet():
    """Runs code under real MXNet, which needs an old numpy and so an environment of its own."""
    python = os.environ.get("DLT_MXNET_PYTHON")
    if not python:
        pytest.skip("set DLT_MXNET_PYTHON to a Python that has mxnet 1.9.1 and this package")

    def run(code):
        preamble = "import mxnet as mx, numpy as np\n"
        done = subprocess.run([python, "-c", preamble + code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
