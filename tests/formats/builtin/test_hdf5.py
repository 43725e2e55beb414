import os
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import dltensor
from dltensor.formats.shared.hdf5 import filters
from helpers import (
    assert_holds,
    assert_same_bits,
    flip_byte,
    kinds,
    peak_nbytes_of,
    random_bits,
    run_python,
)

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
    report = dltensor.save("out.h5", {"x": np.ones(1)}, metadata=meta)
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


@pytest.mark.parametrize(
    "options",
    [{"fletcher32": True}, {"compression": "gzip"}, {"compression": "lzf", "fletcher32": True}],
)
def test_a_damaged_chunk_is_named(options, refused):
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("x", data=np.eye(40), chunks=(10, 20), **options)
        offset = dataset.id.get_chunk_info_by_coord((30, 20)).byte_offset
    flip_byte("in.h5", offset + 20)
    message = refused("damaged", "convert", "in.h5", "out.npy")
    assert '"x": damaged: the chunk at [30, 20]' in message


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [None, (None, 23), (17, None), (None, None)])
def test_filters_in_any_order_under_any_index(maxshape, libver):
    expected = {}
    with h5py.File("in.h5", "w", libver=libver, userblock_size=512) as file:
        for order in ["", "s", "f", "sd", "sdf", "fsd", "dsf"]:
            for dtype in ["u1", ">i2", "<f8"]:
                settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
                settings.set_chunk((5, 7))
                filters = {"s": "shuffle", "d": "deflate", "f": "fletcher32"}
                for letter in order:
                    getattr(settings, f"set_{filters[letter]}")()
                options = {"dcpl": settings, "maxshape": maxshape, "chunks": (5, 7), "fillvalue": 9}
                dataset = file.create_dataset(order + dtype, (17, 23), dtype, **options)
                dataset[6:, 3:] = np.arange(220).reshape(11, 20)
                expected[order + dtype] = dataset[...].astype(dtype.strip("<>"))
    dltensor.convert("in.h5", "out.npz")
    assert_holds("out.npz", expected)


def test_one_huge_chunk_is_held_once():
    values = np.arange(1 << 22, dtype="f8")
    with h5py.File("in.h5", "w") as file:
        options = {"compression": 1, "shuffle": True, "fletcher32": True}
        file.create_dataset("x", data=values, chunks=values.shape, **options)
    assert peak_nbytes_of(dltensor.convert, "in.h5", "out.npy", threads=2) < 1.4 * values.nbytes
    assert_same_bits(np.load("out.npy"), values)


@pytest.mark.parametrize(
    ("number", "kind", "words"),
    [(32013, "missing_package", "pip install hdf5plugin"), (305, "unsupported", "PLUGIN_PATH")],
)
def test_a_missing_filter_matters_only_where_it_was_applied(
    number, kind, words, monkeypatch, refused
):
    with h5py.File("in.h5", "w") as file:
        for name, skipped in (("applied", 0), ("skipped", 1)):
            options = {"compression": 305, "allow_unknown_filter": True, "chunks": (4,)}
            dataset = file.create_dataset(name, (4,), "u1", **options)
            dataset.id.write_direct_chunk((0,), b"\1\2\3\4", filter_mask=skipped)
    dltensor.convert("in.h5", "skipped.npz", exclude="applied")
    assert_holds("skipped.npz", {"skipped": np.array([1, 2, 3, 4], "u1")})
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    monkeypatch.setattr(filters, "filters_of", lambda _: (filters.Filter(number, ()),))
    monkeypatch.setattr(filters, "is_available", lambda _: False)
    message = refused(kind, "convert", "in.h5", "out.npz", "--dry-run")
    assert f'"applied": HDF5 filter {number}' in message
    assert words in message


def test_plugin_filters():
    hdf5plugin = pytest.importorskip("hdf5plugin")
    values = np.arange(600.0).reshape(20, 30)
    plugins = {name: getattr(hdf5plugin, name)() for name in ("Zstd", "Blosc", "LZ4", "Bitshuffle")}
    with h5py.File("in.h5", "w") as file:
        for name, plugin in plugins.items():
            file.create_dataset(name, data=values, chunks=(8, 16), **plugin)
    run_python("import dltensor; dltensor.convert('in.h5', 'out.npz')")
    assert_holds("out.npz", dict.fromkeys(plugins, values))


def test_a_damaged_object_hides_nothing_and_blocks_a_conversion(refused):
    with h5py.File("in.h5", "w", libver="latest") as file:
        file["bad"], file["good"] = [1.0], [2.0]
        address = h5py.h5o.get_info(file["bad"].id).addr
    flip_byte("in.h5", address + 12)
    assert '"bad": damaged' in refused("damaged", "convert", "in.h5", "out.npz")
    dltensor.convert("in.h5", "out.npz", exclude="bad")
    assert_holds("out.npz", {"good": np.array([2.0])})


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_keras_archive(compression, refused):
    with h5py.File("weights.h5", "w") as file:
        file["layers/dense/vars/0"] = values = random_bits("float32", (100, 30))
    with zipfile.ZipFile("m.keras", "w", compression) as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.9.0"}')
        archive.writestr("config.json", "{}")
        archive.writestr("assets/vocabulary.txt", "a")
        archive.write("weights.h5", "model.weights.h5")
    assert_holds("m.keras", {"layers/dense/vars/0": values})
    with dltensor.open("m.keras") as file:
        assert file.metadata == {"keras_version": "3.9.0", "config": "{}"}
        assert file.others == [("assets/vocabulary.txt", "file")]
    flip_byte("m.keras", -1000)
    refused("damaged", "convert", "m.keras", "out.npz")


def test_netcdf_dimensions_are_not_tensors():
    with h5py.File("in.nc", "w") as file:
        bare = file.create_dataset("x", (2,), ">f4")
        bare.make_scale("This is a netCDF dimension but not a netCDF variable.         2")
        unused = file.create_dataset("y", (3,), ">f4")
        unused.make_scale("This is a netCDF dimension but not a netCDF variable.         3")
        file["t"], file["v"] = [0.5], [[1, 2]]
        file["t"].make_scale("t")
        file["v"].dims[0].attach_scale(file["t"])
        file["v"].dims[1].attach_scale(bare)
    with dltensor.open("in.nc") as file:
        assert {name: t.dims for name, t in file.items()} == {"t": ("t",), "v": ("t", "x")}
        assert file.others == [("y", "NetCDF dimension of 3, with no values")]


def test_the_sparse_groups_of_early_anndata():
    with h5py.File("in.h5ad", "w") as file:
        file["X/data"], file["X/indices"], file["X/indptr"] = [5.0], [1], [0, 1]
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=[1, 2])
    assert_holds("in.h5ad", {"X": np.array([[0, 5.0]])})


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("compress", [None, "gzip"])
def test_chunks_are_as_asked(compress):
    tensors = {"m": random_bits("int16", (11, 30)), "v": np.ones(3), "s": np.array(1.0)}
    dltensor.save("out.h5", tensors, compress=compress, chunks="4x7")
    with h5py.File("out.h5") as file:
        assert [file[name].chunks for name in tensors] == [(4, 7), (3,), None]
        for name, values in tensors.items():
            assert_same_bits(file[name][...], values)


def test_gzip_is_as_small_as_the_librarys_whatever_the_thread_count():
    chance = np.random.default_rng(0)
    noise = chance.standard_normal((256, 1024), "f4")
    tensors = {
        "noise": noise,
        "repeats": np.tile(noise[:8], (32, 1)),
        "partly zero": np.where(np.arange(256)[:, None] % 128 < 100, np.float32(0), noise),
        "counts": chance.poisson(3, noise.shape),
    }
    for threads in (1, 3):
        dltensor.save(f"{threads}.h5", tensors, compress="gzip", threads=threads)
    assert Path("1.h5").read_bytes() == Path("3.h5").read_bytes()
    with h5py.File("1.h5") as ours, h5py.File("theirs.h5", "w") as theirs:
        for name, values in tensors.items():
            assert_same_bits(ours[name][...], values)
            options = {"chunks": ours[name].chunks, "shuffle": True, "compression": 4}
            size = theirs.create_dataset(name, data=values, **options).id.get_storage_size()
            assert ours[name].id.get_storage_size() < 1.03 * size, name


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
    assert kinds(report) == [("dropped_entry", "a@labels")]
    with h5py.File("out.h5") as file:
        assert (dict(file.attrs), dict(file["a"].attrs)) == ({"a@n": 1}, {"n": 2})
    with dltensor.open("in.h5") as file:
        assert file.metadata == {"a@n": 1, "a@n#2": 2}
