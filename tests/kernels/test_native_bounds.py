"""Every C loop at odd lengths and addresses. `fuzz/sanitize` runs this under AddressSanitizer."""

import csv
import functools
import itertools
import random

import numpy as np
import pytest

from dltensor.model.dtype import BLOCKS

native = pytest.importorskip("dltensor.kernels._native")

WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}
COUNTS, SKEWS = [*range(70), 127, 129, 255, 257, 1023, 1025, 4099, 70_001], (0, 1, 2, 3, 7, 31)
FENCE = 0xA5


def placed(data, skew):
    """A copy that ends where its allocation does, so that a sanitizer sees one byte too many."""
    room = np.full(skew + len(data), FENCE, np.uint8)
    room[skew:] = np.frombuffer(data, np.uint8)
    return room[skew:]


def outcomes(loop, data, nbytes):
    """The distinct results of a loop that turns `data` into `nbytes` others."""
    found = set()
    for skew, use_simd in itertools.product(SKEWS, (False, True)):
        target = placed(bytes(nbytes), SKEWS[-1] - skew)
        result = loop(placed(data, skew), target, use_simd)
        assert (target.base[: SKEWS[-1] - skew] == FENCE).all()
        found.add((result, result is not False and target.tobytes()))
    return found


NARROWING = list(itertools.product(WIDTHS, ("float8_e4m3fn", "float8_e5m2")))


@pytest.mark.parametrize(
    ("source", "target"),
    [*itertools.permutations(WIDTHS, 2), *NARROWING, *(pair[::-1] for pair in NARROWING)],
)
def test_casts(source, target):
    for count in COUNTS:
        data = random.Random(count).randbytes(count * WIDTHS.get(source, 1))

        def measuring(*buffers):
            # The sums of squares are left out, since each loop adds in its own order.
            return native.cast(source, target, *buffers, True)[:2]

        assert len(outcomes(measuring, data, count * WIDTHS.get(target, 1))) == 1


@pytest.mark.parametrize("dtype", sorted(BLOCKS, key=str), ids=str)
def test_blocks(dtype):
    decode = functools.partial(native.dequantize, dtype.name)
    encode = functools.partial(native.quantize, dtype.name)
    for count in (0, 1, 2, 3, 7, 9, 33):
        size, nbytes = count * dtype.block_size, count * dtype.itemsize
        chance = np.random.default_rng(count)
        assert len(outcomes(decode, chance.bytes(nbytes), 4 * size)) == 1
        for scale in (0, 1e-44, 1e-38, 1, 1e37):
            values = (chance.normal(size=size) * scale).astype("f4")
            assert len(outcomes(encode, values.tobytes(), nbytes)) == 1
        assert len(outcomes(encode, chance.bytes(4 * size), nbytes)) == 1


@pytest.mark.parametrize("name", WIDTHS)
def test_sums(name):
    for count in COUNTS:
        data = random.Random(count).randbytes(count * WIDTHS[name])
        ways = itertools.product(SKEWS, (False, True))
        assert len({native.sums(name, placed(data, skew), way)[:5] for skew, way in ways}) == 1


def test_rows_of_text():
    chance = random.Random(0)
    for _ in range(20_000):
        text = "".join(chance.choices("0123456789.,,\n\n-e ", k=chance.randrange(12)))
        width, room = chance.randrange(4), chance.randrange(40)
        target = placed(bytes(room), chance.choice(SKEWS))
        if (rows := native.parse_rows(text, ",", width, target)) > 0:
            expected = [float(cell) for line in text.splitlines() for cell in line.split(",")]
            assert np.frombuffer(target, "f8", rows * width).tolist() == expected


def test_cells_of_text():
    chance = random.Random(0)
    for _ in range(20_000):
        text = "".join(chance.choices('0123.,,,\n\n-e ""xé\0', k=chance.randrange(12)))
        width, nbytes = chance.randrange(4), len(text.encode()) + chance.choice([0, 1, 1, 1])
        sizes = chance.randrange(60), chance.randrange(8), nbytes
        values, sorts, others = (placed(bytes(size), chance.choice(SKEWS)) for size in sizes)
        rows, copied = native.parse_cells(text, ",", ord("."), width, values, sorts, others)
        if rows > 0:
            expected = [cell for row in csv.reader(text.splitlines()) for cell in row or [""]]
            rest = iter(bytes(others)[:copied].decode().split("\0"))
            numbers = np.frombuffer(values, "f8", rows * width)
            for cell, number, sort in zip(expected, numbers, sorts[: len(numbers)], strict=True):
                assert cell == next(rest) if sort == 2 else float(cell) == number
                assert sort == 2 or sort == ("." in cell or "e" in cell)


def test_clear():
    for nbytes, skew in itertools.product([*range(300), *range(8190, 8330)], SKEWS):
        data = placed(random.Random(nbytes).randbytes(nbytes), skew)
        native.clear(data)
        assert data.base.tobytes() == bytes([FENCE] * skew) + bytes(nbytes)


def test_buffers_that_do_not_match_are_refused():
    for call in (
        lambda: native.cast("float32", "float16", bytes(8), bytearray(2), True),
        lambda: native.cast("float32", "float16", bytes(7), bytearray(2), True),
        lambda: native.dequantize("q8_0", bytes(34), bytearray(124), True),
        lambda: native.quantize("q8_0", bytes(256), bytearray(34), True),
        lambda: native.sums("float32", bytes(7), True),
    ):
        with pytest.raises(ValueError, match="buffers hold|cannot sum"):
            call()


@pytest.mark.parametrize("per_byte", [1, 2, 4, 8])
def test_affine(per_byte):
    chance = np.random.default_rng(0)
    levels, rows = chance.random((256, per_byte), "f4"), np.array([1, 0], "i4")
    for width, lead, block in itertools.product((1, 7, 2047, 2049, 5000), (0, 3), (1, 9, 10**6)):
        scale = chance.random((2, (block - 1 + width - 1) // block + 1), "f4")
        data = chance.bytes(2 * -(-(lead + width) // per_byte))

        def decode(codes, out, use_simd, s=scale, sizes=(lead, block, block - 1, width)):
            operands = (codes, levels, rows, s, s, b"", b"", out, *sizes, s.shape[1])
            return native.affine(*operands, "bfloat16", use_simd, False)

        assert len(outcomes(decode, data, 4 * width)) == 1
        for fault in ({"s": scale[:1]}, {"sizes": (lead + per_byte, block, block - 1, width)}):
            with pytest.raises(ValueError, match="do not fit"):
                decode(data, bytearray(4 * width), False, **fault)


def test_add_product():
    chance = np.random.default_rng(0)
    for rows, rank, width, use_simd in itertools.product((1, 3), (1, 5), (1, 63, 65, 200), (0, 1)):
        left, right = (
            chance.integers(-9, 9, s).astype("f4") for s in ((rows, rank), (rank, width))
        )
        native.add_product(left, right, out := np.ones((rows, width), "f4"), rank, use_simd)
        assert (out == 1 + left @ right).all()
    with pytest.raises(ValueError, match="do not fit"):
        native.add_product(left, right, out[1:], rank, False)


@pytest.mark.parametrize("seed", range(3))
def test_printed_floats_are_those_of_repr(seed):
    chance = np.random.default_rng(seed)
    powers = np.concatenate([2.0 ** np.arange(-1074, 1024), 10.0 ** np.arange(-30, 30)])
    scaled = chance.standard_normal(50_000) * 10.0 ** chance.integers(-18, 19, 50_000)
    short = chance.integers(0, 10**6, 50_000) / 10.0 ** chance.integers(-9, 18, 50_000)
    halves = chance.integers(0, 2**53, 50_000) / 2.0 ** chance.integers(0, 12, 50_000)
    near = [np.nextafter(powers, way) for way in (0, np.inf)]
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan]
    any_bits = np.frombuffer(chance.bytes(80_000), "f8")
    values = np.concatenate(
        [powers, *near, scaled, scaled.astype("f4"), short, halves, odd, any_bits]
    )
    text = native.print_rows(placed(values.tobytes(), 3), "f", ",", 0, 1)
    assert text.splitlines() == list(map(repr, values.tolist()))


def test_printed_integers_and_rows():
    values = np.array([0, 9, 10, -100, 2**63 - 1, -(2**63)])
    assert native.print_rows(values, "i", ";", 2, 3) == (
        "0\n9;10;-100\n9223372036854775807;-9223372036854775808;"
    )
    assert native.print_rows(values[3:4], "u", ";", 0, 1) == f"{2**64 - 100}\n"


def test_varints():
    chance = random.Random(0)
    for count in COUNTS[:72]:
        numbers = [chance.getrandbits(chance.randint(1, 64)) for _ in range(count)]
        data = bytes(
            n >> shift & 127 | (n >> shift > 127) << 7
            for n in numbers
            for shift in range(0, max(n.bit_length(), 1), 7)
        )
        assert native.varints(placed(data, 1), out := placed(bytes(8 * count), 3)) == count
        assert np.frombuffer(out, "u8").tolist() == numbers
    for data, room in ((b"\x80", 8), (b"\x80" * 10 + b"\x01", 8), (b"\x01\x02", 15)):
        assert native.varints(placed(data, 0), bytearray(room)) == -1


def test_take_places():
    native.take_places(keys := np.array([2, 0, 2, 1]), following := np.array([0, 1, 2]))
    assert (keys.tolist(), following.tolist()) == ([2, 0, 3, 1], [1, 2, 4])
    for key in (-1, 3):
        with pytest.raises(ValueError, match="no place"):
            native.take_places(np.array([key]), following)
