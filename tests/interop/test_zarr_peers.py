import warnings

import numpy as np
import pytest
import scipy.sparse

import dltensor
from helpers import assert_holds, assert_same_bits, numpy_dtype, random_bits

zarr = pytest.importorskip("zarr", minversion="3.1")
numcodecs = pytest.importorskip("numcodecs")

PLAIN = ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64", "complex128"]
VALUES = np.arange(7 * 10 * 5, dtype="i4").reshape(7, 10, 5) * 3
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


@pytest.fixture(autouse=True)
def _despite_remarks_on_the_specification():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


@pytest.fixture
def tensorstore():
    module = pytest.importorskip("tensorstore")

    def open_array(path, driver="zarr3", **metadata):
        spec = {"driver": driver, "kvstore": {"driver": "file", "path": path}}
        made = {"metadata": metadata, "create": True} if metadata else {}
        return module.open(spec | made).result()

    return open_array


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def shards(chunk, *codecs, **more):
    index = [BYTES, codec("crc32c")]
    return codec("sharding_indexed", chunk_shape=chunk, codecs=codecs, index_codecs=index, **more)


@pytest.mark.parametrize("compress", [None, "gzip", "zstd", "blosc:9"])
def test_zarr_python_reads_what_we_write(compress):
    tensors = {f"g/arg:{name}": random_bits(name, (130, 171)) for name in PLAIN}
    tensors |= {"scalar": np.array(2.5), "empty": np.ones((0, 3))}
    dltensor.save("a.zarr", tensors, compress=compress, chunks="100x-1", metadata={"epoch": 3})
    group = zarr.open_group("a.zarr", mode="r")
    assert {name for name, _ in group.members(max_depth=None)} == {"g", *tensors}
    assert group.attrs["epoch"] == 3
    for name, values in tensors.items():
        assert_same_bits(group[name][...], values)


def test_our_sparse_groups_follow_anndata():
    np.save("X.npy", values := VALUES[0] % 2)
    dltensor.convert("X.npy", "a.zarr", stype="csc")
    group = zarr.open_group("a.zarr", mode="r")["X"]
    assert group.attrs["encoding-type"] == "csc_matrix"
    parts = tuple(group[role][...] for role in ("data", "indices", "indptr"))
    assert np.array_equal(scipy.sparse.csc_array(parts, group.attrs["shape"]).toarray(), values)


@pytest.mark.parametrize("compress", [None, "gzip", "zstd", "blosc"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int4"])
def test_tensorstore_reads_what_numpy_lacks(tensorstore, name, compress):
    dltensor.save("a.zarr", {"x": (values := random_bits(name, (9, 40)))}, compress=compress)
    found = tensorstore("a.zarr/x").read().result()
    assert found.dtype == values.dtype
    np.testing.assert_array_equal(found.astype("f4"), values.astype("f4"))


@pytest.mark.parametrize("version", [2, 3])
def test_we_read_zarr_pythons_groups(version):
    tensors = {f"g/{name}": random_bits(name, (7, 5)) for name in PLAIN} | {"s": np.array(4)}
    for store in ("a.zarr", zipped := zarr.storage.ZipStore("a.zip", mode="w")):
        group = zarr.open_group(store, mode="w", zarr_format=version, attributes={"n": 1})
        for name, values in tensors.items():
            group.create_array(name, data=values, chunks=(4, 3)[: values.ndim])
        group.create_array("words", shape=(2,), dtype=str)
        group.create_array("days", shape=(2,), dtype="M8[D]")
    zipped.close()
    zarr.consolidate_metadata("a.zarr")
    for path in ("a.zarr", "a.zip"):
        assert_holds(path, tensors)
        with dltensor.open(path) as file:
            assert file.metadata == {"n": 1}
            assert [name for name, _ in file.others] == ["days", "words"]


CONFIGS = [
    {"id": "zlib"},
    {"id": "gzip"},
    {"id": "bz2"},
    {"id": "lzma"},
    {"id": "lzma", "format": 3, "filters": [{"id": 3, "dist": 4}, {"id": 33, "preset": 1}]},
    {"id": "lz4"},
    {"id": "zstd", "checksum": True},
    {"id": "blosc", "cname": "zstd", "shuffle": 2},
    {"id": "shuffle", "elementsize": 4},
    {"id": "crc32"},
    {"id": "crc32", "location": "end"},
    {"id": "crc32c"},
    {"id": "adler32"},
    {"id": "fletcher32"},
    {"id": "jenkins_lookup3"},
]
FILTERS = [
    ("i4", {"id": "delta", "dtype": "<i4", "astype": "<i2"}),
    ("f8", {"id": "fixedscaleoffset", "offset": 9, "scale": 7, "dtype": "<f8", "astype": "<i2"}),
    ("f8", {"id": "quantize", "digits": 1, "dtype": "<f8"}),
    ("f4", {"id": "bitround", "keepbits": 3}),
    ("i8", {"id": "astype", "encode_dtype": "<i2", "decode_dtype": "<i8"}),
    ("?", {"id": "packbits"}),
]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "config"), [*(("i4", c) for c in CONFIGS), *FILTERS], ids=str)
def test_version_2_codecs(dtype, config, order):
    options = {"filters": [numcodecs.get_codec(config)], "order": order, "zarr_format": 2}
    array = zarr.create_array("a.zarr", data=VALUES.astype(dtype), chunks=(4, 7, 5), **options)
    assert_holds("a.zarr", {"a": array[...]})


@pytest.mark.parametrize(("dtype", "config"), FILTERS, ids=str)
def test_filters_in_version_3(dtype, config):
    settings = {key: value for key, value in config.items() if key != "id"}
    filters = [codec(f"numcodecs.{config['id']}", **settings)]
    array = zarr.create_array(
        "a.zarr", data=VALUES.astype(dtype), chunks=(4, 7, 5), filters=filters
    )
    assert_holds("a.zarr", {"a": array[...]})


@pytest.mark.usefixtures("tiny_boxes")
def test_zarr_pythons_shards():
    options = {"chunks": (2, 3, 5), "shards": (4, 6, 5), "fill_value": -1}
    array = zarr.create_array("a.zarr", shape=VALUES.shape, dtype="i4", **options)
    array[1:4, 2:] = VALUES[1:4, 2:]
    dltensor.convert("a.zarr", "out.npz")
    assert_holds("out.npz", {"a": array[...]})


def test_chunks_of_several_zstd_frames():
    zarr.create_array("a.zarr", data=VALUES, chunks=VALUES.shape)
    frames = [numcodecs.Zstd().encode(part) for part in (VALUES[:2], VALUES[2:])]
    with open("a.zarr/c/0/0/0", "wb") as file:
        file.write(frames[0] + b"\x50\x2a\x4d\x18\1\0\0\0!" + frames[1])
    assert_holds("a.zarr", {"a": VALUES})


ROTATED, SWAPPED = codec("transpose", order=[1, 2, 0]), codec("transpose", order=[0, 2, 1])


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize(
    "codecs",
    [
        [ROTATED, codec("bytes", endian="big"), codec("zstd", level=1), codec("crc32c")],
        [BYTES, codec("gzip", level=1), codec("blosc")],
        [shards([2, 3, 2], BYTES, index_location="start")],
        [ROTATED, shards([3, 1, 2], SWAPPED, BYTES, codec("zstd", level=1))],
        [shards([4, 3, 2], ROTATED, shards([1, 2, 2], BYTES, codec("gzip", level=1)))],
    ],
)
def test_tensorstores_layouts(tensorstore, codecs):
    array = tensorstore(
        "a.zarr",
        shape=VALUES.shape,
        data_type="int32",
        fill_value=-1,
        chunk_grid=codec("regular", chunk_shape=[4, 6, 4]),
        chunk_key_encoding=codec("default", separator="."),
        codecs=codecs,
    )
    array[2:, :9] = VALUES[2:, :9]
    dltensor.convert("a.zarr", "out.npz")
    assert_holds("out.npz", {"a": (expected := array.read().result())})
    with dltensor.open("a.zarr") as file:
        assert_same_bits(file["a"][1:6, ::4, 3], expected[1:6, ::4, 3])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
def test_tensorstores_types_in_both_versions(tensorstore, name):
    expected = np.array([-3, 1, -2, -2], "f4").astype(numpy_dtype(name))
    grid = codec("regular", chunk_shape=[2])
    two = tensorstore("2/a.zarr", "zarr", shape=[4], chunks=[2], dtype=name, fill_value=-2)
    three = tensorstore("3/a.zarr", shape=[4], chunk_grid=grid, data_type=name, fill_value=-2)
    two[:2] = three[:2] = expected[:2]
    assert_holds("2/a.zarr", {"a": expected})
    assert_holds("3/a.zarr", {"a": expected})
