import os

import h5py
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import dltensor
from helpers import assert_holds, assert_same_bits, flip_byte, kinds, random_bits

PLAIN = ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64", "complex128"]


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_h5py_reads_what_we_write(compress):
    tensors = {f"group/{name}": random_bits(name, (300, 701)) for name in PLAIN}
    dltensor.save("out.h5", tensors, compress=compress)
    with h5py.File("out.h5") as file:
        for name, values in tensors.items():
            assert file[name].compression == compress
            assert file[name].dtype == values.dtype
            assert file[name][...].tobytes() == values.tobytes()


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 2), "compression": "lzf"}])
@pytest.mark.parametrize("order", "<>")
def test_we_read_what_h5py_writes(order, options):
    tensors = {name: random_bits(name, (3, 5)) for name in PLAIN}
    with h5py.File("in.h5", "w", userblock_size=1024) as file:
        for name, values in tensors.items():
            stored = values if order == "<" else values.byteswap().view(values.dtype.newbyteorder())
            file.create_dataset(name, data=stored, **options)
        file.create_dataset("unwritten", (2, 2), "i4", fillvalue=7, **options)
    assert_holds("in.h5", tensors | {"unwritten": np.full((2, 2), 7, "i4")})


@pytest.mark.parametrize("compress", [None, "gzip"])
def test_small_floats_mean_the_same_to_h5py(compress):
    values = np.array([1, -2.5, 448], "f4")
    types = {"bf": ml_dtypes.bfloat16, "e5": ml_dtypes.float8_e5m2, "e4": ml_dtypes.float8_e4m3fn}
    dltensor.save(
        "out.h5", {name: values.astype(t) for name, t in types.items()}, compress=compress
    )
    with h5py.File("out.h5") as file:
        assert file["bf"][...].tolist() == file["e5"][...].tolist() == values.tolist()
        assert file["e4"].attrs["dtype"] == "float8_e4m3fn"
        assert file["e4"][...].view(types["e4"]).tolist() == values.tolist()
    dltensor.convert("out.h5", "wide.h5", dtype="float32")
    with h5py.File("wide.h5") as file:
        assert not file["e4"].attrs


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("chunks", [None, (2,)])
def test_unusual_element_types(chunks):
    rows = np.arange(600, dtype="f4").reshape(3, 200)
    twelve_bits = h5py.h5t.STD_I16BE.copy()
    twelve_bits.set_precision(12)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("rows", (3,), ("f4", (200,)), chunks=chunks)[...] = rows
        file.create_dataset("short", (2,), h5py.Datatype(twelve_bits), chunks=chunks)[...] = [-5, 9]
        file.create_dataset("enum", data=[1, 4], dtype=h5py.enum_dtype({"a": 1, "b": 4}, "u1"))
    dltensor.convert("in.h5", "out.npz")
    small = {"short": np.array([-5, 9], "i2"), "enum": np.array([1, 4], "u1")}
    assert_holds("out.npz", small | {"rows": rows})


def test_links_and_entries_that_are_not_tensors():
    with h5py.File("other.h5", "w") as file:
        file["secret"] = [1]
    with h5py.File("in.h5", "w") as file:
        file["a/x"] = [1.0]
        file["a/up"] = file["a"]
        file["a/near"] = h5py.SoftLink("x")
        file["gone"] = h5py.SoftLink("/a/x/y")
        file["loop"] = h5py.SoftLink("/loop")
        file["outside"] = h5py.ExternalLink("other.h5", "/")
        file["through"] = h5py.SoftLink("/outside/secret")
        file.create_dataset("raw", (1,), "u1", external=[("other.h5", 0, 1)])
        file["title"] = "words"
    with dltensor.open("in.h5") as file:
        assert sorted(file) == ["a/near", "a/x"]
        assert [name for name, _ in file.others] == [
            "gone",
            "loop",
            "outside",
            "raw",
            "through",
            "title",
        ]


def test_ties_are_kept_as_hard_links_or_listed():
    with h5py.File("in.h5", "w") as file:
        file["head"] = file.create_dataset("embed", data=np.eye(3), compression="gzip")
    assert kinds(dltensor.convert("in.h5", "out.npz")) == [("untied", "head")]
    assert_holds("out.npz", {"embed": np.eye(3), "head": np.eye(3)})
    dltensor.convert("in.h5", "out.h5", dtype="float32")
    with h5py.File("out.h5") as file:
        assert file["head"] == file["embed"]
    assert ("untied", "head") in kinds(dltensor.convert("in.h5", "one.h5", cast={"head": "f16"}))


def test_attributes_keep_their_type_and_their_owner(dlt):
    with h5py.File("in.h5", "w", track_order=True) as file:
        file["g/x"], file["g/y"] = [1.0], [2.0]
        file.attrs.update(title="größe", long=np.arange(20_000), old=np.bytes_(b"caf\xe9"))
        file.create_group("empty").attrs["names"] = ["a", "b"]
        file["g/x"].attrs.update(fill=np.float32("nan"), ref=file["g"].ref)
        file["g/y"].attrs["units"] = "m"
    report = dlt("inspect", "in.h5", "--json").json
    assert (report["metadata"]["g/x@fill"], report["metadata"]["old"]) == ("nan", "café")
    assert [other["name"] for other in report["others"]] == ["g/x@ref"]

    dltensor.convert("in.h5", "out.h5", exclude="g/y", rename="s/x/z/")
    with h5py.File("out.h5") as file:
        assert list(file.attrs) == ["title", "long", "old"]
        assert_same_bits(file.attrs["long"], np.arange(20_000))
        assert file["empty"].attrs["names"].tolist() == ["a", "b"]
        assert_same_bits(file["g/z"].attrs["fill"], np.float32("nan"))


def test_metadata_that_has_no_hdf5_type():
    meta = {"nested": {"a": [1]}, "ragged": [[1], [2, 3]], "big": 1 << 70, "nul": "a\0b"}
    report = dltensor.save("out.h5", {"x": np.ones(1)}, meta=meta)
    assert kinds(report) == [("dropped_metadata", None)]
    with h5py.File("out.h5") as file:
        assert list(file.attrs.values()) == ['{"a": [1]}', "[[1], [2, 3]]", str(1 << 70)]


def test_sparse_groups_follow_anndata():
    np.save("X.npy", values := np.array([[0, 2.0], [3, 0], [0, 0]]))
    dltensor.convert("X.npy", "out.h5", stype="csr")
    with h5py.File("out.h5") as file:
        group = file["X"]
        assert group.attrs["encoding-type"] == "csr_matrix"
        parts = tuple(group[role][...] for role in ("data", "indices", "indptr"))
        assert np.array_equal(scipy.sparse.csr_array(parts, group.attrs["shape"]).toarray(), values)


@pytest.mark.parametrize("names", [["/a"], ["a//b"], ["a/"], ["."], [""], ["a\0b"], ["p", "p/q"]])
def test_names_that_hdf5_would_change(names):
    with pytest.raises(dltensor.DltError, match="--rename"):
        dltensor.save("out.h5", {name: np.ones(1) for name in names})
    assert not os.listdir()


def test_a_damaged_chunk(refused):
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("x", data=np.arange(99.0), fletcher32=True)
        offset = dataset.id.get_chunk_info(0).byte_offset
    flip_byte("in.h5", offset + 20)
    assert '"x": damaged' in refused("damaged", "convert", "in.h5", "out.npy")


def test_a_file_that_is_open_for_writing():
    with h5py.File("in.h5", "w") as file:
        file["x"] = [1.0]
        file.flush()
        assert_holds("in.h5", {"x": np.ones(1)})


def test_enum_labels_and_clashing_attributes_are_not_lost_in_silence():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("a", data=[1], dtype=h5py.enum_dtype({"cat": 0, "dog": 1}))
        file.attrs["a@n"], file["a"].attrs["n"] = 1, 2
    report = dltensor.convert("in.h5", "out.h5")
    assert kinds(report) == [("dropped_entry", "a@n"), ("dropped_entry", "a@labels")]
