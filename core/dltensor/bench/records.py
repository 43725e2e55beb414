"""A benchmark's settings and results, and their comparison with an earlier run's JSON."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dltensor.bench.timing import METHOD, NOISY_SPREAD, Timing, spread
from dltensor.files.source import LocalFile
from dltensor.memory.backend import Backend
from dltensor.model import limits
from dltensor.model.errors import DamagedError, DltError, located

# With `kind`, `case`, `nbytes` and `threads`, these say which measurement a result is.
DETAILS = ("device", "strategy", "source", "target", "stype", "source_stype", "kernels", "cache")
# A change counts when it passes twice the noise. Runs differ by more than their own samples do,
# so a smaller change than this never counts.
_LEAST_CHANGE = 0.05
_SAME_MACHINE = ("cpu", "cores", "kernels")


@dataclass(frozen=True)
class Result:
    """One measurement. A latency, such as an allocation's, moves no bytes and has no rate."""

    kind: str
    case: str
    nbytes: int
    threads: int
    timing: Timing
    details: Mapping[str, str]
    is_latency: bool = False

    @property
    def median_ns(self) -> float:
        return statistics.median(self.timing.samples_ns)

    @property
    def spread(self) -> float:
        return spread(self.timing.samples_ns)

    @property
    def is_noisy(self) -> bool:
        return self.spread > NOISY_SPREAD

    @property
    def bytes_per_second(self) -> float | None:
        return None if self.is_latency else self.nbytes * 1e9 / self.median_ns

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.kind, self.case, self.nbytes, self.threads, *map(self.details.get, DETAILS))

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "case": self.case,
            **self.details,
            "nbytes": self.nbytes,
            "threads": self.threads,
            "repetitions": self.timing.repetitions,
            "samples_ns": self.timing.samples_ns,
            "median_ns": self.median_ns,
            "spread": self.spread,
            "noisy": self.is_noisy,
            "bytes_per_second": self.bytes_per_second,
        }


class Skipped(NamedTuple):
    kind: str
    case: str
    reason: str


class Saving(NamedTuple):
    """The peak memory of a chain of short-lived tensors, allocated apart and in a group."""

    device: str
    tensors: int
    separate_nbytes: int
    group_nbytes: int


class BenchCase(NamedTuple):
    """One part of a suite. If it raises `DeviceError`, it is reported as skipped under `title`."""

    kind: str
    title: str
    run: Callable[[], Iterator[Result | Skipped | Saving]]


class Settings(NamedTuple):
    """What every suite is given. `sizes` is None if the user chose none."""

    backends: list[Backend]
    sizes: list[int] | None
    past_cache_nbytes: int
    threads: list[int]
    density: float
    brief: bool = False

    def sizes_or(self, *usual: int) -> list[int]:
        """Return the user's sizes, or else `usual` with the last raised to exceed the CPU cache."""
        return self.sizes or [*usual[:-1], max(usual[-1], self.past_cache_nbytes)]


class Ratio(NamedTuple):
    """The speedup of a result over an earlier one. `noise` is its spread, as a fraction of it."""

    speedup: float
    noise: float
    verdict: str


@dataclass
class Report:
    machine: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    savings: list[Saving] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    ratios: dict[tuple[Any, ...], Ratio] | None = None
    bottleneck: str | None = None

    def to_json(self) -> dict[str, Any]:
        def record(result: Result) -> dict[str, Any]:
            if self.ratios is None:
                return result.to_json()
            ratio = self.ratios.get(result.key)
            return result.to_json() | {"compared": ratio and ratio._asdict()}

        return {
            "machine": self.machine,
            "method": METHOD,
            "results": [record(result) for result in self.results],
            "skipped": [skipped._asdict() for skipped in self.skipped],
            "memory_groups": [saving._asdict() for saving in self.savings],
            "warnings": self.warnings,
            "bottleneck": self.bottleneck,
        }


def verify(is_right: bool, what: str) -> None:
    """Raise unless `is_right`, so that an operation that gave wrong values gets no figure."""
    if not is_right:
        raise DltError(f"internal error: {what} gave wrong values")


def read_baseline(path: str) -> Report:
    """Read the machine and the results from the output of `dlt bench --json`."""
    with LocalFile(path) as file, located(path):
        limits.HEADER_BYTES.check(file.size)
        try:
            # From bytes, so that the UTF-16 of a PowerShell redirection is recognized.
            saved = json.loads(file.read(0, file.size))
            results = [_result(record) for record in saved["results"]]
            return Report(dict(saved.get("machine", {})), results)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise DamagedError(f"not the output of `dlt bench --json`: {reason}") from error


def _result(record: dict[str, Any]) -> Result:
    samples = [float(sample) for sample in record["samples_ns"]]
    if not samples or not all(0 < sample < math.inf for sample in samples):
        raise ValueError("samples_ns must be positive numbers")
    details = {key: str(record[key]) for key in DETAILS if key in record}
    kind, case = str(record["kind"]), str(record["case"])
    return Result(
        kind, case, int(record["nbytes"]), int(record["threads"]), Timing(samples, 1), details
    )


def ratio(old: Result, new: Result) -> Ratio:
    speedup, noise = old.median_ns / new.median_ns, math.hypot(old.spread, new.spread)
    if abs(math.log(speedup)) <= math.log1p(max(2 * noise, _LEAST_CHANGE)):
        return Ratio(speedup, noise, "same")
    return Ratio(speedup, noise, "faster" if speedup > 1 else "slower")


def compare(report: Report, baseline: Report) -> None:
    """Set `report.ratios`, and warn if the two runs are not comparable."""
    olds = {result.key: result for result in baseline.results}
    report.ratios = {r.key: ratio(olds[r.key], r) for r in report.results if r.key in olds}
    if not report.ratios:
        report.warnings.append("the earlier run has none of these cases at these sizes and threads")
    if changed := [k for k in _SAME_MACHINE if baseline.machine.get(k) != report.machine.get(k)]:
        report.warnings.append(f"the earlier run's machine differs in: {', '.join(changed)}")
