"""Checkpoints that were saved twice into one file, or unzipped."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from helpers import assert_holds

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

ZEROS, ONES = np.zeros(3, "f4"), np.ones(3, "f4")


def save_twice(*zipped):
    """Save zeros and then ones, and return the offset of the second."""
    with open("m.pt", "wb") as file:
        for values, is_zip in zip((ZEROS, ONES), zipped, strict=True):
            start = file.tell()
            torch.save({"w": torch.tensor(values)}, file, _use_new_zipfile_serialization=is_zip)
    return start


def test_two_zips_are_refused_with_the_place_to_part_them(refused, dlt):
    start = save_twice(True, True)
    assert f"`head -c {start}` and `tail -c +{start + 1}`" in refused("damaged", "inspect", "m.pt")
    assert dlt("check", "m.pt").code == 1
    Path("last.pt").write_bytes(Path("m.pt").read_bytes()[start:])
    assert_holds("last.pt", {"w": ONES})


@pytest.mark.parametrize(
    ("zipped", "tensors", "words"),
    [
        ((False, False), {"0.w": ZEROS, "1.w": ONES}, "holds 2 objects"),
        ((False, True), {"w": ZEROS}, "another checkpoint"),
        ((True, False), {"w": ZEROS}, "bytes after the zip"),
    ],
)
def test_two_saves_in_other_layouts_bring_a_warning(zipped, tensors, words, dlt):
    save_twice(*zipped)
    assert_holds("m.pt", tensors)
    assert words in dlt("inspect", "m.pt", "--json").json["warnings"][0]


def unzip():
    with zipfile.ZipFile("m.pt") as archive:
        archive.extractall()


def test_an_unzipped_checkpoint(refused):
    values = torch.arange(6.0).reshape(2, 3)
    torch.save({"w": values, "view": values.T[1], "b": torch.ones(3)}, "m.pt")
    unzip()
    for path in "m", "m/data.pkl":
        assert_holds(path, {"w": values.numpy(), "view": values.T[1].numpy(), "b": ONES})
    shutil.copy("m/data.pkl", "alone.pkl")
    assert "outside it" in refused("unsupported", "inspect", "alone.pkl")
    os.remove("m/data/1")
    assert '"data/1", is missing' in refused("not_found", "inspect", "m")


def test_unzipped_torchscript():
    layer = torch.nn.Linear(2, 3)
    torch.jit.script(layer).save("m.pt")
    unzip()
    assert_holds("m/data.pkl", {name: value.numpy() for name, value in layer.state_dict().items()})
