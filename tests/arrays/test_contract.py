"""What every `Array` must do. numpy is the oracle, and a new subclass fails until it has a case."""

import importlib
import pkgutil
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import dltensor
from dltensor.arrays import formulas
from dltensor.arrays.affine import Affine, Codes
from dltensor.arrays.base import Array, Grid, Scratch
from dltensor.arrays.condensed import condensed
from dltensor.arrays.derived import Checked, DeferredArray, Derived, Map, Mosaic, concatenate
from dltensor.arrays.entry import Items
from dltensor.arrays.fixed_width import FixedWidth
from dltensor.arrays.sparse import dense_array, sparse_entry
from dltensor.arrays.stored import MemoryArray, StoredArray, Unreadable, Zeros
from dltensor.arrays.sums import LowRankUpdate
from dltensor.arrays.views import Reshaped, Sliced, StridedView, Transposed, astype, stack
from dltensor.engine.spill import TiledFile
from dltensor.files.output import temporary_file
from dltensor.files.source import MemorySource
from dltensor.formats.base import ReadOptions
from dltensor.formats.open import open_contents
from dltensor.memory.resources import ResourceManager, ResourceRequest
from dltensor.model import shared_names
from dltensor.model.box import box_shape, whole
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.storage import COO, CSC, CSR, ROW_SPARSE
from dltensor.ops.alloc import filled
from dltensor.ops.placement import entry_of_tensor
from dltensor.transforms.decode import open_meant
from helpers import assert_same_bits, read_all
from quantizers import spread_over, stream

F32 = DTYPES["float32"]
CUBE = np.arange(4 * 5 * 6, dtype="f4").reshape(4, 5, 6) - 7
WORDS = np.array([["a", "bc"], ["", "d"]], "S2")
MATRIX = np.where(np.arange(48).reshape(6, 8) % 5, 0, np.arange(48.0).reshape(6, 8))


class Spy(MemorySource):
    """A remote source with a checksum, which notes what is asked of it."""

    sequential = True

    def __init__(self, data, checksum="crc32"):
        super().__init__(memoryview(data), "spy")
        self.prefetched, self.was_read, self.verified, self._sum = set(), set(), False, checksum

    @property
    def checksum(self):
        return self._sum

    def prefetch(self, offset, nbytes):
        self.prefetched.update(range(offset, offset + nbytes))
        return True

    def read_into(self, offset, out):
        self.was_read.update(range(offset, offset + len(out)))
        super().read_into(offset, out)

    def verify(self):
        self.verified = True


def stored(values, checksum="crc32"):
    values = np.asarray(values)
    return StoredArray(Spy(values.tobytes(), checksum), 0, DType.parse(values.dtype), values.shape)


class Case(NamedTuple):
    array: Array
    expected: np.ndarray
    prefetches: bool = True


def scaled_by_blocks():
    def scale(box, blocks, out):
        rows = np.arange(box[0].start, box[0].stop) // 2 - box[0].start // 2
        out[...] = blocks[0] * blocks[1][rows, None, None]

    regions = [tuple, lambda box: (slice(box[0].start // 2, (box[0].stop + 1) // 2),)]
    inputs = stored(CUBE), stored(scales := np.array([2, -3], "f4"))
    array = Map(scale, inputs, F32, CUBE.shape, regions=regions)
    return Case(array, CUBE * scales.repeat(2)[:, None, None])


def staggered_tiles():
    boxes = np.s_[0:4, 0:2, 0:6], np.s_[0:1, 2:5, 0:6], np.s_[1:4, 2:5, 0:4], np.s_[1:4, 2:5, 4:6]
    return Case(Mosaic(CUBE.shape, [(box, stored(CUBE[box])) for box in boxes]), CUBE)


def quantized():
    values = np.random.default_rng(0).integers(-127, 128, (3, 3, 32)).astype("f4")
    values[..., 0] = 127  # every scale is then 1, and no value is rounded
    scales = np.ones((3, 3, 1), "f2").view("u1")
    blocks = np.concatenate([scales, values.astype("i1").view("u1")], -1)
    return values.reshape(3, 96), blocks.view(DTYPES["q8_0"].carrier).reshape(3, 3)


def dequantized():
    values, blocks = quantized()
    packed = StoredArray(Spy(blocks.tobytes()), 0, DTYPES["q8_0"], blocks.shape)
    return Case(formulas.dequantize(packed), values)


def densified(stype):
    if stype == ROW_SPARSE:
        parts = {"data": MATRIX[::-1], "indices": np.arange(6)[::-1]}
    elif stype == COO:
        parts = {"data": MATRIX[MATRIX != 0], "indices": np.array(MATRIX.nonzero())}
    else:
        matrix = scipy.sparse.coo_array(MATRIX).asformat(stype.value)
        parts = {role: getattr(matrix, role) for role in stype.parts}
    entry = sparse_entry("m", stype, MATRIX.shape, {r: stored(p) for r, p in parts.items()})
    return Case(dense_array(entry), MATRIX, prefetches=stype.is_compressed)


def opened(path, resources):
    (entry,) = open_contents(path, ReadOptions(), resources).entries.values()
    return entry


def hdf5(resources, **options):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=CUBE, chunks=(3, 2, 4), **options)
    return Case(opened("x.h5", resources).data, CUBE)


def complex_integers(resources):
    pairs = np.rec.fromarrays([CUBE.astype("i2"), -CUBE.astype("i2")], names="real,imag")
    with h5py.File("x.mat", "w", userblock_size=512) as file:
        file["x"] = pairs
        file["x"].attrs["MATLAB_class"] = "int16"
    with open("x.mat", "r+b") as file:
        file.write(b"MATLAB 7.3".ljust(124) + b"\0\2IM")
    expected = np.empty(CUBE.shape, "c8")
    expected.real, expected.imag = pairs["real"], pairs["imag"]
    return Case(opened("x.mat", resources).data, expected.T)


def zarr(resources):
    dltensor.save("x.zarr", {"x": CUBE}, chunks="3x2x4", compress="gzip")
    return Case(opened("x.zarr", resources).data, CUBE)


def zarr_shards(resources):
    library = pytest.importorskip("zarr")
    library.create_array("x.zarr", data=CUBE, chunks=(1, 2, 3), shards=(2, 4, 6))
    return Case(opened("x.zarr", resources).data, CUBE)


def from_scipy(resources, matrix):
    scipy.sparse.save_npz("x.npz", matrix)
    return Case(dense_array(opened("x.npz", resources)), MATRIX)


def symmetric(resources):
    Path("x.mtx").write_text("%%MatrixMarket matrix array real symmetric\n3 3\n1\n2\n3\n4\n5\n6\n")
    return Case(opened("x.mtx", resources).data, np.array([[1.0, 2, 3], [2, 4, 5], [3, 5, 6]]))


def kept(resources, release=Path(__file__).parents[1] / "released" / "0.1.0"):
    resources.enter_context(pytest.MonkeyPatch.context()).setattr(shared_names, "folder", Path)
    Path(shared_names.path_of("x")).write_bytes((release / "all.shm").read_bytes())
    entries = open_contents("shm://x", ReadOptions(), resources).entries
    return Case(entries["zarr.json"].data, np.array([[1, 2]], "i2"))


def generated(_):
    random = ResourceManager("cpu").request(ResourceRequest.PARALLEL_RANDOM)
    return Case(filled("arange", "x", F32, CUBE.shape, random, False), CUBE + 7)


def repeated(_):
    (array,) = condensed(StridedView(stored(CUBE.ravel()), (20, 9999, 6), (6, 0, 1)))
    return Case(array, CUBE.ravel(), prefetches=False)


def strided(_):
    expected = np.lib.stride_tricks.as_strided(CUBE, (3, 2, 9), (8, 0, 52))
    return Case(StridedView(stored(CUBE.ravel()), (3, 2, 9), (2, 0, 13)), expected)


def field(resources):
    np.save("x.npy", np.rec.fromarrays([CUBE, CUBE.astype("i1")]))
    return Case(open_meant("x.npy", ReadOptions(decode=True), resources).entries["x.f0"].data, CUBE)


def affine():
    codes, scales = (CUBE + 7).astype("u1") % 8, CUBE[:2, :, :2].copy()
    array = Affine(Codes(stored(stream(codes, 4, "u1")), 4, 6, offset=3), (2, 1, 4), stored(scales))
    return Case(array, (codes - np.float32(3)) * spread_over(scales, (2, 1, 4), CUBE.shape))


def netcdf_records(resources):
    with scipy.io.netcdf_file("x.nc", "w") as file:
        for name, length in zip("tyx", (None, 5, 6), strict=True):
            file.createDimension(name, length)
        for name in "ab":
            file.createVariable(name, "f", tuple("tyx"))[:] = CUBE
    return Case(open_contents("x.nc", ReadOptions(), resources).entries["b"].data, CUBE)


def through(library, path, resources):
    pytest.importorskip(library)
    dltensor.save(path, {"x": CUBE})
    return Case(opened(path, resources).data, CUBE)


def tiff_pages(resources):
    pytest.importorskip("tifffile").imwrite(
        "x.tif", CUBE, photometric="minisblack", compression="zlib"
    )
    return Case(opened("x.tif", resources).data, CUBE)


def dcp_chunks(
    resources, sample=Path(__file__).parents[1] / "formats/distributed/samples/dcp-mesh"
):
    name = "model.layers.0.down.weight"
    entries = open_contents(str(sample / "checkpoint"), ReadOptions(), resources).entries
    return Case(entries[name].data, read_all(sample / "want.safetensors")[name])


def tiled_file(resources):
    values = np.arange(7 * 9, dtype="i2").reshape(7, 9)
    tiled = TiledFile(resources.enter_context(temporary_file(".", 0)), MemoryArray(values), (3, 4))
    for rows in (slice(0, 4), slice(4, 7)):
        tiled.write((rows, slice(0, 9)), values[rows])
    return Case(tiled, values)


CASES = {
    "tiled_file": tiled_file,
    "stored": lambda _: Case(stored(CUBE), CUBE),
    "scalar": lambda _: Case(Sliced(stored(CUBE[:1, 0, 0]), 0), CUBE[0, 0, 0]),
    "memory": lambda _: Case(MemoryArray(CUBE.T), CUBE.T),
    "zeros": lambda _: Case(Zeros(F32, (2, 3)), np.zeros((2, 3), "f4")),
    "device": lambda _: Case(entry_of_tensor("x", dltensor.MXTensor(CUBE)).data, CUBE),
    "generated": generated,
    "transposed": lambda _: Case(Transposed(stored(CUBE), (2, 0, 1)), CUBE.transpose(2, 0, 1)),
    "reshaped": lambda _: Case(Reshaped(Transposed(stored(CUBE)), (8, 15)), CUBE.T.reshape(8, 15)),
    "sliced": lambda _: Case(Sliced(stored(CUBE), np.s_[1:, None]), CUBE[1:, None]),
    "stepped": lambda _: Case(Sliced(stored(CUBE), np.s_[::-1, 1::-1]), CUBE[::-1, 1::-1], False),
    "strided": strided,
    "repeated": repeated,
    "cast": lambda _: Case(astype(stored(CUBE), DTYPES["float64"]), CUBE.astype("f8")),
    "checked": lambda _: Case(Checked(stored(CUBE), lambda *_: None), CUBE),
    "deferred": lambda _: Case(
        DeferredArray(a := stored(CUBE), CUBE.shape, lambda: a), CUBE, False
    ),
    "map": lambda _: scaled_by_blocks(),
    "mosaic": lambda _: staggered_tiles(),
    "joined": lambda _: Case(
        concatenate([stored(CUBE[:, :n]) for n in (2, 0, 5)], 1), np.hstack([CUBE[:, :2], CUBE])
    ),
    "stacked": lambda _: Case(stack([stored(CUBE), stored(-CUBE)]), np.stack([CUBE, -CUBE])),
    "lossless": lambda _: Case(
        formulas.cast_lossless(stored(CUBE), DTYPES["int8"]), CUBE.astype("i1")
    ),
    "complex": lambda _: Case(
        formulas.join_complex(stored(CUBE), stored(CUBE + 8)), CUBE + 1j * (CUBE + 8)
    ),
    "negated": lambda _: Case(formulas.negate(stored(CUBE), real=True, imaginary=False), -CUBE),
    "dequantized": lambda _: dequantized(),
    "quantized": lambda _: Case(
        formulas.quantize(stored(quantized()[0]), DTYPES["q8_0"]), quantized()[1]
    ),
    **{stype.value: lambda _, s=stype: densified(s) for stype in (CSR, CSC, COO, ROW_SPARSE)},
    "hdf5 chunks": lambda resources: hdf5(resources, compression="gzip"),
    "hdf5 library": lambda resources: hdf5(resources, compression="lzf"),
    "mat complex": complex_integers,
    "zarr chunks": zarr,
    "zarr shards": zarr_shards,
    "bsr": lambda resources: from_scipy(
        resources, scipy.sparse.bsr_array(MATRIX, blocksize=(2, 4))
    ),
    "dia": lambda resources: from_scipy(resources, scipy.sparse.dia_array(MATRIX)),
    "mtx": symmetric,
    "kept": kept,
    "affine": lambda _: affine(),
    "low rank": lambda _: Case(
        LowRankUpdate(stored(CUBE[0]), stored(CUBE[1, :, :2].copy()), stored(CUBE[2, :2]), 2),
        CUBE[0] + 2 * CUBE[1, :, :2] @ CUBE[2, :2],
    ),
    "fixed width": lambda _: Case(
        FixedWidth(Items("strings", WORDS.dtype, WORDS.__getitem__), (2, 2)), WORDS.view("V2")
    ),
    "field": field,
    "netcdf records": netcdf_records,
    "arrow": lambda resources: through("pyarrow", "x.arrow", resources),
    "tiff pages": tiff_pages,
    "dcp": dcp_chunks,
}


@pytest.fixture(params=CASES)
def case(request):
    with ExitStack() as resources:
        yield CASES[request.param](resources)


def everything_in(array):
    yield array
    for inner in getattr(array, "inputs", ()):
        yield from everything_in(inner)


def spies_in(array):
    sources = (getattr(each, "source", None) for each in everything_in(array))
    return [source for source in sources if isinstance(source, Spy)]


def read(array, box):
    out = np.full(box_shape(box), 0x55, "u1").repeat(array.dtype.itemsize)
    out = out.view(array.dtype.carrier).reshape(box_shape(box))
    array.read(box, out, Scratch())
    return out


@settings(max_examples=30)
@given(data=st.data())
def test_any_box_is_what_numpy_gives(case, data):
    array, expected, _ = case
    ends = (st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in array.shape)
    box = tuple(slice(*sorted(data.draw(pair))) for pair in ends)
    array.prefetch(box)
    assert_same_bits(read(array, box), np.asarray(expected)[(*box, ...)])


def test_what_it_says_of_itself_is_true(case):
    array, expected, _ = case
    assert (array.shape, array.read_error) == (np.shape(expected), None)
    assert array.footprint >= array.dtype.itemsize
    assert sorted(array.grid.axes(len(array.shape))) == list(range(len(array.shape)))
    assert array.grid.chunk is None or (len(array.grid.chunk) == len(array.shape))
    assert len({array.identity, array.identity}) == 1
    assert_same_bits(array.flattened().read_all().ravel(), np.ravel(expected))
    unordered, axes = array.unordered()
    assert_same_bits(unordered.read_all().transpose(axes), expected)


def test_prefetch_and_verify_reach_every_input(case):
    array, _, prefetches = case
    spies = spies_in(array)
    is_fetching = array.prefetch(whole(array.shape))
    read(array, whole(array.shape))
    array.verify()
    if prefetches:
        assert is_fetching == bool(spies)
        assert [spy.prefetched for spy in spies] == [spy.was_read for spy in spies]
    is_most = not isinstance(array, Sliced) or 2 * array.size >= array.inner.size
    assert [spy.verified for spy in spies] == [is_most] * len(spies)
    assert not spies or array.checksum == "crc32"


def test_every_kind_of_array_has_a_case():
    for module in pkgutil.walk_packages(dltensor.__path__, "dltensor."):
        if module.name.split(".")[1] in (
            "arrays",
            "formats",
            "engine",
            "transforms",
            "analysis",
            "ops",
        ):
            importlib.import_module(module.name)

    def kinds_below(kind):
        return {kind}.union(*map(kinds_below, kind.__subclasses__()))

    covered = {Unreadable}  # which has no values
    for name, make in CASES.items():
        Path(name).mkdir()
        with ExitStack() as resources:
            resources.enter_context(pytest.MonkeyPatch.context()).chdir(name)
            covered.update(*(type(each).__mro__ for each in everything_in(make(resources).array)))
    assert {k for k in kinds_below(Array) if k.__module__.startswith("dltensor")} <= covered


def joined_and_added(a, b):
    def add(_, blocks, out):
        out[...] = blocks[0] + blocks[1]

    return concatenate([a, b]), Map(add, [a, b], F32, a.shape, key="add")


def test_a_checksum_is_claimed_only_if_every_input_has_one():
    for other, expected in (("crc32", "crc32"), ("adler32", "adler32, crc32"), (None, None)):
        arrays = joined_and_added(stored(CUBE), stored(CUBE, other))
        assert [array.checksum for array in arrays] == [expected] * 2


def test_any_input_that_cannot_be_read_shows_in_the_headers():
    lost = Unreadable(F32, CUBE.shape, dltensor.DamagedError("lost"))
    assert [array.read_error.detail for array in joined_and_added(stored(CUBE), lost)] == [
        "lost"
    ] * 2


class Gridded(Derived):
    def __init__(self, grid, shape=CUBE.shape):
        super().__init__((), F32, shape)
        self._grid = grid

    grid = property(lambda self: self._grid)
    read = None


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (Grid((2, 1, 0), (2, 2, 2)), Grid((2, 1, 0), (2, 2, 2))),
        (Grid((2, 1, 0), (1, 5, 6), sequential=True), Grid((2, 1, 0), None, sequential=True)),
        (Grid(None, (2, 2, 2)), Grid(None, (2, 2, 2))),
    ],
)
def test_the_grid_is_what_the_inputs_share(other, expected):
    arrays = joined_and_added(Gridded(Grid((2, 1, 0), (2, 2, 2))), Gridded(other))
    assert [array.grid for array in arrays] == [expected] * 2


def test_a_small_input_has_no_say_in_the_order_or_the_chunk():
    weights, scales = Gridded(Grid((2, 1, 0), (2, 2, 2))), Gridded(Grid(sequential=True), (4, 1, 1))
    assert Map(print, [weights, scales], F32, CUBE.shape).grid == Grid((2, 1, 0), (2, 2, 2), True)
    assert stack([weights, weights]).grid == Grid((0, 3, 2, 1), (1, 2, 2, 2))


def test_tied_inputs_give_tied_results():
    a, b = stored(CUBE), stored(CUBE)
    first, again, swapped = (joined_and_added(*pair) for pair in ((a, b), (a, b), (b, a)))
    for one, same, other in zip(first, again, swapped, strict=True):
        assert None is not one.identity == same.identity != other.identity
    assert Map(print, [a], F32, a.shape).identity is None


def test_a_slice_prefetches_only_its_own_bytes():
    a, b = stored(CUBE), stored(CUBE)
    part = Sliced(concatenate([a, b]), np.s_[5:7])
    assert part.prefetch(whole(part.shape))
    assert (a.source.prefetched, b.source.prefetched) == (set(), set(range(120, 360)))


@given(
    st.lists(st.tuples(*[st.lists(st.integers(0, 3), min_size=2, max_size=2)] * 2), max_size=3),
    st.integers(0, 3),
)
def test_a_mosaic_names_its_first_gap_or_overlap(more, cut):
    boxes = [np.s_[0:cut, 0:3], np.s_[cut:3, 0:2], np.s_[cut:3, 2:3]][: 3 - len(more) % 2]
    boxes += [tuple(slice(*sorted(pair)) for pair in box) for box in more]
    cover = np.zeros((3, 3), int)
    for box in boxes:
        cover[box] += 1
    tiles = [(box, Zeros(F32, box_shape(box))) for box in boxes]
    if (cover == 1).all():
        assert Mosaic((3, 3), tiles).shape == (3, 3)
        return
    first = np.argwhere(cover != 1)[0].tolist()
    with pytest.raises(dltensor.DamagedError) as refusal:
        Mosaic((3, 3), tiles)
    assert f"{'overlap' if cover[tuple(first)] else 'gap'} at {first}" in str(refusal.value)


@pytest.mark.parametrize("other", [CUBE[:, :4], CUBE.astype("f8"), CUBE[0]])
def test_a_tile_that_does_not_fit_is_refused(other):
    with pytest.raises(dltensor.DamagedError, match="does not fit float32"):
        concatenate([stored(CUBE), stored(other)])
