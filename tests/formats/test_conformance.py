"""What every row of the format table must do."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.table import FORMATS
from helpers import DTYPE_NAMES, assert_holds, kinds, random_bits, read_all

pytestmark = pytest.mark.parametrize("row", FORMATS.values(), ids=list(FORMATS))


def save(row, tensors, **options):
    dltensor.save("x.file", tensors, to_format=row.name, force=True, **options)


@pytest.mark.usefixtures("tiny_boxes")
def test_every_dtype_is_kept_or_refused(row):
    for name in DTYPE_NAMES:
        tensors = {"x": random_bits(name, (12, 50))}
        if name in row.dtypes:
            save(row, tensors)
            assert_holds("x.file", tensors)
        else:
            with pytest.raises(dltensor.UnsupportedError, match=f"cannot hold {name}.*--cast"):
                save(row, tensors)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1,), (1, 2, 1, 3, 1, 2)])
def test_odd_shapes(row, shape):
    for codec in (None, *row.codecs):
        save(row, tensors := {"x": random_bits("float32", shape)}, compress=codec)
        assert_holds("x.file", tensors)


def test_odd_names(row):
    names = [
        "größe 权重 🙂",
        "a/b:0",
        "file",
        "allow_pickle",
        "x.npy",
        '"\\\n\x1b[red]',
        "../up",
        "a@b",
    ]
    tensors = {name: np.full(2, at, "f4") for at, name in enumerate(names)}
    if row.one_tensor:
        with pytest.raises(dltensor.UnsupportedError, match="holds one tensor.*-i NAME"):
            save(row, tensors)
    else:
        save(row, tensors)
        assert list(read_all("x.file")) == names
        assert_holds("x.file", tensors)


def test_metadata_is_kept_or_its_loss_is_listed(row):
    dltensor.save("in.h5", {"x": np.ones(2)}, meta={"note": "größe", "epoch": 3})
    report = dltensor.convert("in.h5", "x.file", to_format=row.name)
    expected = {"none": {}, "text": {"note": "größe", "epoch": "3"}, "typed": {"epoch": 3}}
    with dltensor.open("x.file") as file:
        assert file.format == row.name
        assert expected[row.metadata].items() <= file.metadata.items()
    assert (("dropped_metadata", None) in kinds(report)) == (row.metadata == "none")


def test_a_cut_file_is_never_read_as_whole(row):
    save(row, {"x": np.arange(40.0)})
    whole = Path("x.file").read_bytes()
    for length in range(0, len(whole), 1 + len(whole) // 600):
        Path(cut := f"cut{row.suffixes[0]}").write_bytes(whole[:length])
        with pytest.raises(dltensor.DltError) as refusal:
            read_all(cut)
        assert refusal.value.kind == "truncated" or length < 100


def test_altered_files_end_in_a_result_or_our_error(row):
    if row.name == "hdf5":
        pytest.skip("the HDF5 library, which parses these, can itself crash on damage")
    tensors = {"x": np.eye(3)} if row.one_tensor else {"x": np.eye(3), "y": np.ones(2, "i4")}
    dltensor.save("in.npz", tensors)
    stype = "csr" if "csr" in row.stypes else None
    chance, outcomes = random.Random(0), set()
    for codec in (None, *row.codecs):
        dltensor.convert(
            "in.npz", "x.file", to_format=row.name, stype=stype, compress=codec, force=True
        )
        whole = Path("x.file").read_bytes()
        for _ in range(400):
            altered = bytearray(whole)
            altered[chance.randrange(len(whole))] = chance.choice([0, 1, 57, 127, 255])
            Path("x.file").write_bytes(altered)
            with contextlib.suppress(dltensor.DltError):
                dltensor.convert("x.file", "out.npz", force=True)
                outcomes.add("converted")
    assert "converted" in outcomes
