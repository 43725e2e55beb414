"""What every row of the format table must do."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import assert_results_and_refusals
from dltensor.formats.registry import FORMATS
from dltensor.ops.check import check
from helpers import (
    DTYPE_NAMES,
    assert_holds,
    assert_same_bits,
    kinds,
    needs_library_of,
    random_bits,
    read_all,
)

WRITTEN = {name: row for name, row in FORMATS.items() if row.dtypes}
CODECS = [(row, codec) for row in WRITTEN.values() for codec in (None, *row.codecs)]
NEEDS_NUMCODECS = ("zstd", "blosc")
# The shapes below that a format must refuse, and the formats that make every tensor a matrix.
SHAPES = [(), (0,), (3, 0), (0, 3), (1,), (1, 2, 1, 3, 1, 2)]
EMPTY = [(0,), (3, 0), (0, 3)]
REFUSED_SHAPES = {"gguf": [(0, 3)], "scipy": [()], "csv": EMPTY, "raw": EMPTY}
REFUSED_SHAPES |= {"vecs": SHAPES, "tiff": [(), (1,), *EMPTY]}
REFUSED_SHAPES |= {"parquet": [(), (3, 0)], "arrow": [(), (3, 0)]}
PADS_SHAPES = ("mat", "csv", "mtx")


@pytest.fixture(params=WRITTEN.values(), ids=list(WRITTEN))
def row(request):
    needs_library_of(request.param)
    return request.param


def path_for(row):
    return "x" + (*row.suffixes, ".npz")[0]


def save(row, tensors, **options):
    """`verify` has the format's reader go over what its writer says that it wrote."""
    dltensor.save("source/", tensors, to_format="npy", force=True)
    return dltensor.convert(
        "source", path_for(row), to_format=row.name, force=True, verify=True, **options
    )


def assert_came_back(row, values):
    raw = {"raw": f"{values.dtype}:{'x'.join(map(str, values.shape)) or 'scalar'}"}
    with dltensor.open(path_for(row), **(raw if row.name == "raw" else {})) as file:
        assert file.format == (row.written_as or row.name)
        found = file["x"][...]
    if row.name in PADS_SHAPES and values.ndim < 2:
        found = found.reshape(values.shape)
    if row.name == "netcdf" and values.dtype == bool:
        found = found.astype(bool)
    if row.is_text:
        with np.errstate(invalid="ignore"):
            exact = values.astype(found.dtype)
        assert found.shape == values.shape
        assert np.array_equal(found, exact, equal_nan=True)
    else:
        assert_same_bits(found, values)


@pytest.mark.usefixtures("tiny_boxes")
def test_every_dtype_is_kept_or_refused(row):
    for name in DTYPE_NAMES:
        values = random_bits(name, (12, 50))
        if name == "uint64" and row.is_text:
            values >>= 1  # text is read as int64
        if name in (["float32"] if row.name == "vecs" else row.dtypes):  # of an .fvecs file
            save(row, {"x": values})
            assert_came_back(row, values)
        else:
            with pytest.raises(dltensor.UnsupportedError, match=f"cannot hold {name}.*--cast"):
                save(row, {"x": values})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("row", "codec"), CODECS, ids=lambda each: getattr(each, "name", each))
def test_odd_shapes(row, codec, shape):
    needs_library_of(row)
    if codec in NEEDS_NUMCODECS:
        pytest.importorskip("numcodecs")
    values = random_bits("float32", shape)
    if len(shape) > row.max_rank or shape in REFUSED_SHAPES.get(row.name, ()):
        with pytest.raises(dltensor.UnsupportedError, match="--reshape|-x|write .npy"):
            save(row, {"x": values}, compress=codec)
    else:
        save(row, {"x": values}, compress=codec)
        assert_came_back(row, values)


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
    tensors = {name: np.full((1, 2), at, "f4") for at, name in enumerate(names)}
    if row.one_tensor or row.name == "mat":
        words = "holds one tensor.*-i NAME" if row.one_tensor else "--rename"
        with pytest.raises(dltensor.UnsupportedError, match=words):
            save(row, tensors)
    else:
        save(row, tensors)
        assert list(read_all(path_for(row))) == names
        assert_holds(path_for(row), tensors)


def test_metadata_is_kept_or_its_loss_is_listed(row):
    dltensor.save("in.h5", {"x": np.ones((2, 1), "f4")}, metadata={"note": "größe", "epoch": 3})
    report = dltensor.convert("in.h5", path_for(row), to_format=row.name)
    expected = {"text": {"note": "größe", "epoch": "3"}, "typed": {"epoch": 3}}
    if row.metadata != "none":
        with dltensor.open(path_for(row)) as file:
            assert expected[row.metadata].items() <= file.metadata.items()
    assert (("dropped_metadata", None) in kinds(report)) == (row.metadata == "none")


def test_a_cut_file_is_never_read_as_whole(row):
    if row.name in ("csv", "raw", "vecs") or row.store_marks:
        pytest.skip("it is not one file that records its own length")
    save(row, {"x": np.arange(1.0, 41, dtype="f4").reshape(4, 10)})
    whole = Path(path_for(row)).read_bytes()
    # Text that is cut within its last number looks like text with no final line break.
    end = whole.rindex(b"\n", 0, -1) + 2 if row.is_text else len(whole)
    for length in range(0, end, 1 + len(whole) // 600):
        Path(path_for(row)).write_bytes(whole[:length])
        with pytest.raises(dltensor.DltError) as refusal:
            read_all(path_for(row))
        assert (
            refusal.value.kind == "truncated" or "cut short" in str(refusal.value) or length < 130
        )


def test_altered_files_end_in_a_result_or_our_error(row):
    if row.name in ("hdf5", "netcdf", "raw"):
        pytest.skip("we do not parse it")
    tensors = {"x": np.eye(3, dtype="f4")} | ({} if row.one_tensor else {"y": np.ones(3, "i4")})
    stype = next((stype for stype in ("csr", "csc", "coo") if stype in row.stypes), None)
    chance, path = random.Random(0), Path(path_for(row))

    def attempts():
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        for _ in range(250):
            whole = (file := chance.choice(files)).read_bytes()
            altered = bytearray(whole)
            altered[chance.randrange(len(whole))] = chance.choice([0, 1, 57, 127, 255])
            file.write_bytes(altered[: chance.choice([None, None, chance.randrange(len(whole))])])
            with contextlib.suppress(dltensor.DltError):
                check(path)
            Path("out.npz").unlink(missing_ok=True)
            yield lambda: dltensor.convert(path, "out.npz")
            file.write_bytes(whole)

    for codec in (None, *row.codecs.keys() & {"gzip"}):
        save(row, tensors, stype=stype, compress=codec)
        assert_results_and_refusals(attempts())
