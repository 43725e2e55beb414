"""Arrays of made-up values. Each value depends only on the seed, the name and its position."""

from __future__ import annotations

from collections.abc import Callable

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.stored import MemoryArray, Zeros
from dltensor.kernels.cast import Caster, Overflow
from dltensor.kernels.numbers import range_of
from dltensor.memory.resources import ParallelRandom
from dltensor.model.box import Box, runs
from dltensor.model.dtype import COMPLEX_HALVES, INT64, NUMERIC, DType
from dltensor.model.errors import CastOverflowError, UnsupportedError, UsageError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np

WORDS = ("zeros", "ones", "uniform", "normal", "arange")

# Values drawn from one random stream. Changing it changes what every seed gives.
_RUN = 1 << 16
# Random integers stay small, so that they can stand in for ids.
_HIGHEST_RANDOM_INTEGER = 127


def parse_fill(text: str) -> str | complex:
    word = text.strip().lower()
    if word in WORDS:
        return {"zeros": 0, "ones": 1}.get(word, word)
    for number_type in (int, float, complex):
        try:
            number: complex = number_type(word)
        except ValueError:
            continue
        return (
            float(word)
            if isinstance(number, int) and not -(1 << 63) <= number < 1 << 64
            else number
        )
    raise UsageError(f'--fill is "{text}"; give a number, or one of {", ".join(WORDS)}')


def filled(
    fill: str | complex, name: str, dtype: DType, shape: Shape, random: ParallelRandom, sparse: bool
) -> Array:
    """Refuses now what would not fit the dtype. For `sparse` data, random integers are not zero."""
    if dtype not in NUMERIC:
        raise UnsupportedError(f"{dtype} does not hold plain numbers, so it cannot be filled")
    if not isinstance(fill, str):
        value = _cast(np.array([fill]), dtype)
        is_zero = not value.view(np.uint8).any()
        return (
            Zeros(dtype, shape) if is_zero else MemoryArray(np.broadcast_to(value[0], shape), dtype)
        )
    if fill == "arange":
        array = _Generated(
            dtype, shape, lambda run, count: _cast(np.arange(count) + run * _RUN, dtype)
        )
        _cast(np.array([0, max(array.size - 1, 0)], INT64.carrier), dtype)
        return array

    def draw(run: int, count: int) -> NDArray:
        return _random(random.get_parallel_random(run, name), fill, dtype, count, sparse)

    return _Generated(dtype, shape, draw)


def _cast(values: NDArray, dtype: DType, overflow: Overflow = "error") -> NDArray:
    out = np.empty(len(values), dtype.carrier)
    try:
        Caster(DType.parse(values.dtype), dtype, overflow)(values, out)
    except CastOverflowError as error:  # without the advice, which is for `convert`
        raise CastOverflowError(f"--fill: {error.detail.partition(';')[0]}") from None
    return out


def _random(
    generator: np.random.Generator, fill: str, dtype: DType, count: int, nonzero: bool
) -> NDArray:
    if dtype.kind == "complex":
        return _random(generator, fill, COMPLEX_HALVES[dtype], 2 * count, nonzero).view(
            dtype.carrier
        )
    if dtype.kind != "float":
        high = (
            1 if dtype.kind == "bool" else min(int(range_of(dtype).high), _HIGHEST_RANDOM_INTEGER)
        )
        return _cast(generator.integers(min(nonzero, high), high + 1, count, np.int16), dtype)
    draw = generator.random if fill == "uniform" else generator.standard_normal
    values = draw(count, dtype=np.float64 if dtype.bits == 64 else np.float32)
    if dtype.bits >= 32:
        return values
    values = _cast(values, dtype, "saturate")
    if fill == "uniform":  # rounding can reach 1, and the pattern before it is the next value down
        patterns, one = (v.view(f"u{dtype.itemsize}") for v in (values, _cast(np.ones(1), dtype)))
        np.minimum(patterns, one - 1, out=patterns)
    return values


class _Generated(Array):
    """`make(run, count)` gives the values of one run; all but the last are of full length."""

    def __init__(self, dtype: DType, shape: Shape, make: Callable[[int, int], NDArray]) -> None:
        super().__init__(dtype, shape)
        self._make = make

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        _, length, starts = runs(box, self.shape)
        for row, start in zip(out.reshape(-1, length), starts, strict=True):
            for first in range(start - start % _RUN, start + length, _RUN):
                values = self._make(first // _RUN, min(_RUN, self.size - first))
                wanted = values[max(start - first, 0) : start + length - first]
                row[max(first - start, 0) :][: len(wanted)] = wanted
