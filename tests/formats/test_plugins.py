"""The manual's plug-in, installed as a package would be, adds a format."""

import os
import re
from pathlib import Path

import numpy as np

from helpers import ROOT, run_python

USE = """
import dltensor, numpy as np
from dltensor_cli.main import run
dltensor.convert("train-images-idx3-ubyte", "digits.npy")
dltensor.save("out.idx", {"x": np.load("digits.npy")})
run(["formats"])
"""


def test_the_example_reads_and_writes():
    page = (ROOT / "docs" / "plugins.md").read_text("utf-8")
    (code,), (setting,) = (
        re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("py", "toml")
    )
    assert len(code.splitlines()) < 60
    Path("site/dlt_idx-1.dist-info").mkdir(parents=True)
    Path("site/dlt_idx.py").write_text(code)
    Path("site/dlt_idx-1.dist-info/METADATA").write_text("Name: dlt-idx\nVersion: 1\n")
    points = setting.replace("project.entry-points.", "").replace('"', "")
    Path("site/dlt_idx-1.dist-info/entry_points.txt").write_text(points)
    values = np.arange(6, dtype="i2").reshape(2, 3)
    data = b"\0\0\x0b\2" + np.array([2, 3], ">u4").tobytes() + values.astype(">i2").tobytes()
    Path("train-images-idx3-ubyte").write_bytes(data)
    listed = run_python(USE, env=os.environ | {"PYTHONPATH": "site"})
    assert np.load("digits.npy").tolist() == values.tolist()
    assert Path("out.idx").read_bytes() == data
    assert "IDX, as of MNIST" in listed
