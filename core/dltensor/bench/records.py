"""What a benchmark is asked, and what it finds. Tables, plots and JSON all come from these."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dltensor.bench.timing import METHOD, NOISY_SPREAD, Timer, Timing, spread
from dltensor.memory.backend import Backend
from dltensor.model.errors import DltError

# With `kind`, `case`, `nbytes` and `threads`, these say which measurement a result is.
DETAILS = ("device", "strategy", "source", "target", "stype", "source_stype", "kernels", "cache")


@dataclass(frozen=True)
class Result:
    """A latency has no rate: an allocation or a hand-over moves none of its `nbytes`."""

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


class Step(NamedTuple):
    """A piece of a suite. If its device cannot do it, it is skipped under this title."""

    kind: str
    title: str
    run: Callable[[], Iterator[Result | Skipped | Saving]]


class Settings(NamedTuple):
    """`sizes` is None where the suite should choose, up to at least `past_cache_nbytes`."""

    backends: list[Backend]
    sizes: list[int] | None
    past_cache_nbytes: int
    threads: list[int]
    density: float
    timer: Timer
    brief: bool = False

    def sizes_or(self, *usual: int) -> list[int]:
        return self.sizes or [*usual[:-1], max(usual[-1], self.past_cache_nbytes)]


class Ratio(NamedTuple):
    """Above 1, the new run is faster. `noise` is the spread of the ratio, as a share of it."""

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


def verified(is_right: bool, what: str) -> None:
    """A figure for an operation that gave wrong values must never be reported."""
    if not is_right:
        raise DltError(f"internal error: {what} gave wrong values")
