"""A benchmark's settings and results."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dltensor.bench.timing import METHOD, NOISY_SPREAD, Timing, spread
from dltensor.memory.backend import Backend
from dltensor.model.errors import DltError

# With `kind`, `case`, `nbytes` and `threads`, these say which measurement a result is.
DETAILS: tuple[str, ...]
DETAILS = ("device", "strategy", "source", "target", "stype", "source_stype", "kernels", "cache")
DETAILS += ("format", "codec")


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
    file_nbytes: int | None = None  # of a conversion's output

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
            "rounds_ns": list(self.timing.rounds_ns),
            **({} if self.file_nbytes is None else {"file_nbytes": self.file_nbytes}),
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
    is_chosen: bool = False  # whether the user named the devices

    def sizes_or(self, *usual: int) -> list[int]:
        """Return the user's sizes, or else `usual` with the last raised to exceed the CPU cache."""
        return self.sizes or [*usual[:-1], max(usual[-1], self.past_cache_nbytes)]


class Ratio(NamedTuple):
    """The speedup of a result over an earlier one. `noise` is the fraction that rounds vary by."""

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
    headline: dict[str, str] = field(default_factory=dict)
    # Whether a result is slower than `--max-slowdown` allows. None without that option.
    too_slow: bool | None = None
    # Times of `control_ns`, taken between the cases. They show the machine's own speed.
    control_ns: list[float] = field(default_factory=list)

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
            "headline": self.headline,
            "too_slow": self.too_slow,
            "control_ns": self.control_ns,
        }


def verify(is_right: bool, what: str) -> None:
    """Raise unless `is_right`, so that an operation that gave wrong values gets no figure."""
    if not is_right:
        raise DltError(f"internal error: {what} gave wrong values")


def find(results: list[Result], case: str, kind: str = "", **details: str) -> Result | None:
    """Return the matching result of the largest size, on the most threads."""
    same = (r for r in results if r.case == case and details.items() <= r.details.items())
    same = (r for r in same if kind in ("", r.kind))
    return max(same, key=lambda result: (result.nbytes, result.threads), default=None)
