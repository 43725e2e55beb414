"""The method, on a clock that only the tests advance."""

from dataclasses import replace

import pytest

from dltensor.bench.compare import compare, ratio
from dltensor.bench.load import bottleneck
from dltensor.bench.records import Report, Result
from dltensor.bench.timing import Operation, Timer, Timing, spread
from dltensor.model.units import parse_size


class Clock:
    """Reading it takes 50 ns, as reading a real one does."""

    now = 0

    def __call__(self):
        self.now += 50
        return self.now

    def taking(self, *nanoseconds):
        """An operation whose calls take these times, the last of them for ever after."""
        costs = list(nanoseconds)

        def run(*_):
            self.now += costs.pop(0) if len(costs) > 1 else costs[0]

        return run


def test_a_short_operation_is_repeated_and_the_overhead_taken_out():
    clock = Clock()
    samples, repetitions, _ = Timer(clock).measure(Operation(clock.taking(100)))
    assert (set(samples), repetitions) == ({100}, 32768)


@pytest.mark.parametrize("first", [50_000_000, 5_000_000_000])
def test_a_slow_first_call_is_not_a_sample(first):
    clock = Clock()
    assert Timer(clock).measure(Operation(clock.taking(first, 10**9)))[:2] == ([10**9] * 5, 1)


def test_synchronizing_is_timed_and_preparing_is_not():
    clock, batches = Clock(), []

    def prepare(count):
        batches.append(count)
        clock.now += 7777

    operation = Operation(clock.taking(1000), clock.taking(400), prepare, most_at_once=4)
    assert (set(Timer(clock).measure(operation).samples_ns), max(batches)) == ({1100}, 4)


def result(samples, case="contiguous", **details):
    return Result("copy", case, 1000, 1, Timing(samples, 1), details)


def test_statistics():
    steady = result([100, 98, 102, 99, 5000])
    assert (steady.median_ns, steady.bytes_per_second, steady.is_noisy) == (100, 1e10, False)
    assert spread(steady.timing.samples_ns) == pytest.approx(0.029652)
    assert result([100, 80, 120, 70, 130]).is_noisy


def test_a_ratio_counts_only_beyond_its_noise():
    old = result([200] * 5)
    assert ratio(old, result([100] * 5), 0.05) == (2, 0.05, "faster")
    assert ratio(old, result([400] * 5), 0.05) == (0.5, 0.05, "slower")
    assert ratio(old, result([196] * 5), 0.05).verdict == "same"
    assert ratio(old, result([150, 100, 200, 110, 190]), 0.05).verdict == "same"


def test_the_noise_comes_from_the_rounds_of_all_cases():
    def report(*cases):
        results = [result([1], str(number)) for number in range(len(cases))]
        timings = (Timing(rounds, 1, rounds) for rounds in cases)
        return Report({}, [replace(r, timing=t) for r, t in zip(results, timings, strict=True)])

    for other, verdict in (((100, 101), "slower"), ((100, 220), "same")):
        compare(new := report((150, 151), other), report((100, 101), other))
        assert [found.verdict for found in new.ratios.values()] == [verdict, "same"]


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (
            {"cold": 2000, "disk": 1800},
            "the disk, which reads at 0.556 GB/s: a cold load runs at 0.5",
        ),
        ({"cold": 2000, "disk": 400}, "the load's waiting between reads"),
        ({"warm": 5000, "cold": 5000}, "work on the CPU"),
        ({}, "first touch of new memory, at 5 GB/s"),
        ({"read": 250}, "copying out of the file cache"),
    ],
)
def test_the_bottleneck_is_named(changed, words):
    times = {"read": 100, "touch": 200, "warm": 300, "cold": 310, "disk": 110} | changed
    results = [
        result([times["read"]], "read", cache="warm"),
        result([times["disk"]], "read", cache="cold"),
        result([times["touch"]], "first_touch", device="cpu"),
        *(result([times[cache]], "load", cache=cache, device="cpu") for cache in ("cold", "warm")),
    ]
    assert bottleneck(results).startswith(words)


def test_sizes():
    sizes = {"7": 7, "4KiB": 4096, "4 kb": 4000, "1.5GB": 1_500_000_000, "2M": 2 << 20, "9b": 9}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_a_machine_that_is_slower_all_over_is_noise():
    def report(nanoseconds, control):
        return Report({}, [result([nanoseconds] * 5)], control_ns=[control] * 3)

    for control, verdict in ((1000, "slower"), (1900, "same")):
        compare(new := report(200, control), report(100, 1000))
        assert [found.verdict for found in new.ratios.values()] == [verdict]
