import io
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dltensor
from dltensor.files.source import LocalFile
from helpers import DTYPE_NAMES, assert_holds, assert_same_bits, flip_byte, kinds, random_bits


def test_numpy_reads_every_dtype_that_we_write():
    tensors = {name: random_bits(name, (3, 5)) for name in DTYPE_NAMES}
    for compress in (None, "gzip:9"):
        dltensor.save("all.npz", tensors, compress=compress, force=True)
        with np.load("all.npz") as archive:
            for name, values in tensors.items():
                assert_same_bits(archive[name], values)
        with zipfile.ZipFile("all.npz") as archive:
            assert archive.testzip() is None


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_types_that_np_save_disguises(dtype):
    np.save("x.npy", values := np.array([1, -2.5], dtype))
    assert_holds("x.npy", {"x": values})


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_header_versions(version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, np.array([1 + 2j], ">c8"), version)
    assert_holds("x.npy", {"x": np.array([1 + 2j], "c8")})


def test_a_python_2_header():
    text = b"{'descr': '<i2', 'fortran_order': False, 'shape': (1L, 2L), }\n"
    Path("x.npy").write_bytes(b"\x93NUMPY\x01\x00" + bytes([len(text), 0]) + text + b"\1\0\2\0")
    assert_holds("x.npy", {"x": np.array([[1, 2]], "i2")})


def test_several_arrays_saved_to_one_file():
    with open("x.npy", "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.eye(2))
    assert_holds("x.npy", {"0": np.ones(2), "1": np.eye(2)})


def test_members_that_are_not_tensors_are_listed_and_never_unpickled():
    others = {
        "config": np.array({"a": 1}),
        "labels": np.array(["a"]),
        "table": np.zeros(1, [("a", "i4")]),
        "unnamed8": np.ones(1, ml_dtypes.float8_e4m3fn),
        "void": np.zeros(1, "V2"),
    }
    np.savez("in.npz", w=np.ones(2), **others)
    with zipfile.ZipFile("in.npz", "a") as archive:
        archive.writestr("README", "hello")
    report = dltensor.convert("in.npz", "out.safetensors")
    assert sorted(kinds(report)) == [
        ("dropped_entry", name) for name in sorted([*others, "README"])
    ]
    assert_holds("out.safetensors", {"w": np.ones(2)})


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_fails_the_crc(save, order, refused):
    save("in.npz", w=np.asarray(random_bits("float32", (40, 50)), order=order))
    flip_byte("in.npz", 4000)
    assert '"w": damaged' in refused("damaged", "convert", "in.npz", "out.h5", "--threads", 4)
    assert "CRC" in refused("damaged", "inspect", "in.npz", "--hash")


def test_the_garbled_header_of_mxnet_2():
    garbled = b"{'descr': '|s10{'descr': '<i8', 'fortran_order': False, 'shape': (), }\n"
    np.savez("in.npz", **{"m/data": [[1.0, 2]], "m/indices": [1], "m/shape": [2, 2]})
    with zipfile.ZipFile("in.npz", "a") as archive:
        lead = b"\x93NUMPY\x01\x00" + bytes([len(garbled), 0])
        archive.writestr("m/format.npy", lead + garbled + b"row_sparse")
    assert_holds("in.npz", {"m": np.array([[0.0, 0], [1, 2]])})


def test_a_sparse_tensors_members_cannot_collide():
    dltensor.save("in.npz", {"m": np.eye(2), "m/data": np.ones(1)})
    with pytest.raises(dltensor.CollisionError, match="m/data.npy"):
        dltensor.convert("in.npz", "out.npz", stype="csr")


def test_more_members_than_a_plain_zip_holds():
    dltensor.save("many.npz", dict.fromkeys(map(str, range(66_000)), np.zeros(0)), threads=1)
    with np.load("many.npz") as archive:
        assert (len(archive.files), archive["65999"].shape) == (66_000, (0,))


@pytest.mark.parametrize(("at", "words"), [(33, "lists 1 of 2 members"), (50, 'is named "a.npy"')])
def test_a_damaged_directory_never_hides_a_tensor(at, words, refused):
    np.savez("in.npz", a=np.ones(3), b=np.zeros(3))
    flip_byte("in.npz", Path("in.npz").read_bytes().find(b"PK\x01\x02") + at)
    assert words in refused("damaged", "convert", "in.npz", "out.h5")


def test_names_that_readers_could_mistake():
    tensors = {"a": np.ones(1), "a.npy": np.ones(2), "__MACOSX/._a": np.ones(3)}
    assert kinds(dltensor.save("out.npz", tensors)) == [("compatibility", "a.npy")]
    with zipfile.ZipFile("out.npz", "a") as archive:
        archive.writestr("__MACOSX/._b.npy", b"\0\5\26\7")
    assert_holds("out.npz", tensors)
    with np.load("out.npz") as archive:
        assert len(archive["a.npy.npy"]) == 2


@pytest.mark.parametrize(
    ("descr", "shape"), [("(LONG,)", "(1,)"), ("'<f4'", "(LONG, -1)"), ("'<f4'", "(LONG + 1j,)")]
)
def test_a_number_too_long_to_print(descr, shape, refused):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"
    text = text.replace("LONG", "0x" + "f" * 5000).encode()
    Path("a.npy").write_bytes(b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text)
    assert "npy header" in refused("damaged", "inspect", "a.npy")


def test_a_cut_archive_of_many_streamed_members_is_not_read_again_for_each(monkeypatch, dlt):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    np.savez(pipe := Pipe(), *np.arange(1000))
    Path("a.npz").write_bytes(pipe.getvalue()[:-100])
    counts, read_into = [], LocalFile.read_into

    def counting(file, offset, out):
        counts.append(len(out))
        read_into(file, offset, out)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    assert len(dlt("check", "a.npz", "--json").json["whole"]) == 1000
    assert 0 < sum(counts) < 20 * len(pipe.getvalue())
