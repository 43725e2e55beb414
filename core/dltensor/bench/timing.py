"""Times an operation. The clock is passed in, so that tests of the method are exact."""

from __future__ import annotations

import gc
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

METHOD = (
    "After a warm-up, each sample repeats the operation until it dwarfs the clock, less the cost "
    "of an empty loop. Figures are medians of at least 5 samples; the spread is the scaled median "
    "absolute deviation. The device is synchronized before the clock stops, and each destination "
    "is verified once. Bytes are counted once, and GB is 10^9 bytes."
)
NOISY_SPREAD = 0.1

_LEAST_SAMPLES, _MOST_SAMPLES = 5, 15
_SAMPLE_NS = 2_000_000
# Untimed preparation can take far longer than the operation; past this a sample is long enough.
_SAMPLE_WALL_NS = 10_000_000
_CASE_WALL_NS = 60_000_000
# Makes the median absolute deviation estimate a standard deviation.
_MAD_SCALE = 1.4826


def _nothing(*_: object) -> None:
    pass


class Operation(NamedTuple):
    """What to time: batches of up to `most_at_once` calls of `run`, each ended by `synchronize`.

    `prepare(n)` is called before each batch of `n`, and is not timed.
    """

    run: Callable[[], object]
    synchronize: Callable[[], object] = _nothing
    prepare: Callable[[int], object] = _nothing
    most_at_once: int = 1 << 30


class Timing(NamedTuple):
    """`rounds_ns` has the median of each round, if the samples come from several."""

    samples_ns: list[float]
    repetitions: int
    rounds_ns: tuple[float, ...] = ()

    def plus(self, later: Timing) -> Timing:
        rounds = self.rounds_ns or (statistics.median(self.samples_ns),)
        rounds += (statistics.median(later.samples_ns),)
        return Timing(self.samples_ns + later.samples_ns, self.repetitions, rounds)


class Timer(NamedTuple):
    clock: Callable[[], int] = time.perf_counter_ns

    def measure(self, operation: Operation) -> Timing:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return self._measure(operation)
        finally:
            if was_collecting:
                gc.enable()

    def _measure(self, operation: Operation) -> Timing:
        repetitions = self._warm_up(operation)
        empty = Operation(lambda: None, most_at_once=operation.most_at_once)
        overhead = min(self._elapsed(empty, repetitions) for _ in range(3))
        samples: list[float] = []
        deadline = self.clock() + _CASE_WALL_NS
        while len(samples) < _LEAST_SAMPLES or (
            len(samples) < _MOST_SAMPLES and self.clock() < deadline
        ):
            samples.append(max(self._elapsed(operation, repetitions) - overhead, 1) / repetitions)
        return Timing(samples, repetitions)

    def _warm_up(self, operation: Operation) -> int:
        """Run the operation more and more times, until that is enough for a sample."""
        repetitions = 1
        if self._elapsed(operation, 1) >= 10 * _SAMPLE_WALL_NS:
            return 1  # too long to be only the cost of a first call
        while True:
            started = self.clock()
            elapsed = self._elapsed(operation, repetitions)
            if elapsed >= _SAMPLE_NS or self.clock() - started >= _SAMPLE_WALL_NS:
                return repetitions
            repetitions *= 2

    def _elapsed(self, operation: Operation, repetitions: int) -> int:
        run, synchronize, prepare, most_at_once = operation
        total = 0
        for done in range(0, repetitions, most_at_once):
            batch = range(min(most_at_once, repetitions - done))
            prepare(len(batch))
            started = self.clock()
            for _ in batch:
                run()
            synchronize()
            total += self.clock() - started
        return total


def measure(run: Callable[[], object], synchronize: Callable[[], object] = _nothing) -> Timing:
    """Time an operation that needs no preparation, by the real clock."""
    return Timer().measure(Operation(run, synchronize))


def spread(samples: Sequence[float]) -> float:
    """Return the scaled median absolute deviation, as a fraction of the median."""
    middle = statistics.median(samples)
    return _MAD_SCALE * statistics.median(abs(sample - middle) for sample in samples) / middle


def control_ns() -> float:
    """Time a fixed loop that uses none of our code, and so changes only if the machine does."""
    return 1e9 * min(timeit.repeat("dict(enumerate(map(str, range(50))))", number=100, repeat=3))
