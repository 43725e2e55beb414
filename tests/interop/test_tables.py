"""Parquet and Arrow against pyarrow, TIFF against tifffile, and vecs against its bytes."""

from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import refusals_of_cuts
from helpers import assert_holds, assert_same_bits, flip_byte, read_all

VECTORS = np.arange(50 * 6, dtype="f4").reshape(50, 6)


@pytest.fixture
def pa():
    pytest.importorskip("pyarrow.parquet")
    return pytest.importorskip("pyarrow")


def write_table(pa, kind, table):
    if kind == "parquet":
        pa.parquet.write_table(table, "in", row_group_size=16, write_page_checksum=True)
        return
    with (pa.ipc.new_file if kind == "file" else pa.ipc.new_stream)("in", table.schema) as writer:
        writer.write_table(table, 16)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_columns_are_tensors(kind, pa):
    cubes, text = VECTORS.reshape(50, 2, 3), [f"é{n}" for n in range(50)]
    columns = {
        "id": np.arange(50, dtype="u8"),
        "list": pa.array(VECTORS.tolist(), pa.list_(pa.float32())),
        "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "text": pa.array(text).dictionary_encode(),
        "day": np.arange(50).astype("M8[D]"),
    }
    write_table(pa, kind, pa.table(columns))
    assert_holds("in", {"id": columns["id"], "list": VECTORS, "cube": cubes})
    with dltensor.open("in") as file:
        assert_same_bits(file["list"][47:3:-5, 2:], VECTORS[47:3:-5, 2:])
    for suffix, read in (
        ("parquet", pa.parquet.read_table),
        ("arrow", lambda p: pa.ipc.open_file(p).read_all()),
    ):
        dltensor.convert("in", f"out.{suffix}", slice="10:40", compress="zstd", verify=True)
        found = read(f"out.{suffix}").to_pydict()
        assert (found["cube"], found["text"]) == (cubes[10:40].tolist(), text[10:40])


@pytest.mark.parametrize("kind", ["parquet", "file"])
@pytest.mark.parametrize(
    ("last", "words"), [(None, "nulls"), ([1, None], "nulls"), ([1], "unequal")]
)
def test_nulls_and_ragged_lists_are_never_numbers(kind, last, words, pa, refused):
    write_table(pa, kind, pa.table({"x": [[1, 2]] * 99 + [last], "id": range(100)}))
    assert words in refused("unsupported", "convert", "in", "out.npz")


def test_a_changed_page_of_parquet_is_noticed(pa, refused):
    dltensor.save("in.parquet", {"x": VECTORS})
    flip_byte("in.parquet", 600)
    refused("damaged", "convert", "in.parquet", "out.npy")


def test_columns_of_unequal_length_are_refused(pa):
    with pytest.raises(dltensor.UnsupportedError, match='2 rows, and "a" has 3'):
        dltensor.save("out.parquet", {"a": np.ones(3), "b": np.ones(2)})


STACK = np.arange(4 * 32 * 48, dtype="u2").reshape(4, 32, 48)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize(
    "options", [{}, {"byteorder": ">"}, {"compression": "zlib", "tile": (16, 16)}, None]
)
def test_a_stack_is_one_tensor_and_a_cut_one_is_refused(options):
    tifffile = pytest.importorskip("tifffile")
    for part in STACK if options is None else [STACK]:
        tifffile.imwrite("in.tif", part, photometric="minisblack", **options or {"append": True})
    with dltensor.open("in.tif") as file:
        assert_same_bits(file["in"][1::2, 3:20], STACK[1::2, 3:20])
    size = Path("in.tif").stat().st_size
    assert "internal" not in refusals_of_cuts("in.tif", range(8, size - 200, 97)).values()


def test_colours_stay_colours_and_planes_stay_planes():
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite("rgb.tif", STACK[:3].T, photometric="rgb")
    np.save("planes.npy", STACK[:3])
    for name, want, page in (
        ("rgb.tif", STACK[:3].T, (48, 32, 3)),
        ("planes.npy", STACK[:3], (32, 48)),
    ):
        dltensor.convert(name, "out.tif", force=True, verify=True)
        with tifffile.TiffFile("out.tif") as file:
            assert_same_bits(file.asarray(), want)
            assert file.pages[0].shape == page


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [("fvecs", "f4"), ("ivecs", "i4"), ("bvecs", "u1"), ("fbin", "f4"), ("i8bin", "i1")],
)
def test_vectors_have_their_layout(suffix, dtype):
    values = (VECTORS % 100).astype(dtype)
    want = np.array(values.shape, "u4").tobytes() + values.tobytes()
    if suffix.endswith("vecs"):
        want = b"".join(np.int32(6).tobytes() + row.tobytes() for row in values)
    dltensor.save(path := f"x.{suffix}", {"x": values})
    assert Path(path).read_bytes() == want
    assert_holds(path, {"x": values})
    assert set(refusals_of_cuts(path, [3, 9, len(want) - 1]).values()) == {"truncated"}


def test_vectors_that_contradict_their_file(refused):
    dltensor.save("x.fvecs", {"x": VECTORS})
    flip_byte("x.fvecs", 28 * 40)
    assert "row 40 has the length 70" in refused("damaged", "convert", "x.fvecs", "out.npy")
    dltensor.save("x.fbin", {"x": VECTORS})
    assert "wrong dtype" in refused("damaged", "inspect", "x.fbin", "--from", "u8bin")
    ids = np.ones((50, 6), "i4")
    Path("t.ibin").write_bytes(Path("x.fbin").read_bytes()[:8] + ids.tobytes() + VECTORS.tobytes())
    assert_same_bits(read_all("t.ibin")["distances"], VECTORS)


@pytest.mark.parametrize(
    ("edit", "axes", "warns"),
    [
        ([], "ZYX", False),
        (["--slice", "1,2:6"], "YX", False),
        (["--slice", ":,3"], "YX", True),
        (
            ["--slice", "::2", "--drop-meta", "spacing", "--meta", "resolution:json=[2,4]"],
            "ZYX",
            False,
        ),
        (["--slice", "::2"], "ZYX", True),
        (["--transpose", "0,2,1"], "QYX", True),
    ],
)
def test_the_size_of_a_voxel_is_kept_or_said_to_be_stale(edit, axes, warns, dlt):
    tifffile = pytest.importorskip("tifffile")
    about = {"axes": "ZYX", "spacing": 3}
    stack = np.zeros((5, 8, 9), "u2")
    tifffile.imwrite("in.tif", stack, imagej=True, resolution=(2, 4), metadata=about)
    changes = dlt("convert", "in.tif", "out.tif", *edit, "--json").json["changes"]
    assert ("the spacing in the metadata" in str(changes)) == warns
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.series[0].axes, tiff.pages[0].resolution) == (axes, (2, 4))
