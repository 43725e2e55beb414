"""Loads of a user's file from disk to a device, beside the highest rate of each stage."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from dltensor.arrays.entry import Entry
from dltensor.bench import copy
from dltensor.bench.alloc import AllocationTimer
from dltensor.bench.machine import evict
from dltensor.bench.records import BenchCase, Result, Settings, Skipped, find
from dltensor.bench.timing import Operation, Timer
from dltensor.files.source import LocalFile
from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.memory.backend import Backend
from dltensor.memory.devices import backend_for
from dltensor.model.errors import UsageError
from dltensor.model.units import rate_text, size_text
from dltensor.ops.load import LoadRequest
from dltensor.ops.placement import LoadReport, memory_nbytes
from dltensor.threads import share_out
from dltensor.transforms.edits import Edits

# Each case reads its bytes at least six times, so only the start of a larger file is measured.
_MOST_BYTES = 2 << 30
_READ_BYTES, _CEILING_BYTES = 1 << 20, 256 << 20
# Rates that differ by less than this factor are not told apart.
_BOTTLENECK_FACTOR = 1.5


def leading_entries(contents: Contents, most_nbytes: int) -> list[Entry]:
    """Return the first tensor that has values, and those after it that still fit."""
    entries, nbytes = [], 0
    for entry in contents.entries.values():
        if (needed := memory_nbytes(entry)) and (not nbytes or nbytes + needed <= most_nbytes):
            entries.append(entry)
            nbytes += needed
    if not entries or not contents.files:
        raise UsageError(
            "there is nothing on disk to load: give a file with tensors", contents.path
        )
    return entries


class LoadSuite:
    def __init__(self, path: str, settings: Settings, resources: ExitStack) -> None:
        self._path, self._backends = path, settings.backends
        self._threads = settings.threads[-1]
        self._ceiling_nbytes = max(_CEILING_BYTES, settings.past_cache_nbytes)
        contents = open_contents(path, ReadOptions(), resources)
        most = settings.sizes[-1] if settings.sizes else _MOST_BYTES
        entries = leading_entries(contents, most)
        self._names = [entry.name for entry in entries]
        self.nbytes = sum(map(memory_nbytes, entries))
        self._files = [resources.enter_context(LocalFile(name)) for name in contents.files]
        self._spans: list[tuple[LocalFile, int]] = []
        for file in self._files:
            if nbytes := min(file.size, most - sum(taken for _, taken in self._spans)):
                self._spans.append((file, nbytes))
        self.warnings = []
        if len(self._names) < len(contents.entries):
            self.warnings.append(
                f"measured {size_text(self.nbytes)} of the {size_text(contents.file_nbytes)} in "
                "the file; --sizes sets how much"
            )

    def cases(self) -> Iterator[BenchCase]:
        cpu, nbytes = backend_for("cpu"), sum(taken for _, taken in self._spans)
        for case, work in (("read", _read), ("mmap", _touch_mapped)):
            operation = Operation(partial(self._over_spans, work))
            yield BenchCase("load", case, partial(self._cold_and_warm, case, nbytes, operation, {}))
        for backend in self._backends:
            yield BenchCase("load", f"load to {backend.device}", partial(self._load, backend))
        yield BenchCase("load", "first touch", partial(self._first_touch, cpu))
        for backend in [cpu, *(b for b in self._backends if not b.device.is_host)]:
            yield BenchCase("load", f"copy to {backend.device}", partial(self._ceiling, backend))

    def _cold_and_warm(
        self, case: str, nbytes: int, operation: Operation, details: dict[str, str]
    ) -> Iterator[Result | Skipped]:
        failures = [evict(self._files)]

        def prepare_cold(count: int) -> None:
            operation.prepare(count)
            failures.append(evict(self._files))

        if not any(failures):
            timing = Timer().measure(operation._replace(prepare=prepare_cold, most_at_once=1))
        if reason := next(filter(None, failures), None):
            yield Skipped("load", f"cold {case}", reason)
        else:
            yield Result("load", case, nbytes, self._threads, timing, details | {"cache": "cold"})
        timing = Timer().measure(operation)
        yield Result("load", case, nbytes, self._threads, timing, details | {"cache": "warm"})

    def _over_spans(self, work: Callable[[LocalFile, int, int], None]) -> None:
        for file, nbytes in self._spans:
            share_out(nbytes, 4 * _READ_BYTES, self._threads, partial(work, file))

    def _load(self, backend: Backend) -> Iterator[Result | Skipped]:
        edits = Edits(include=self._names)
        job = LoadRequest(self._path, backend.device, edits, ReadOptions(), self._threads)
        nbytes = job._replace(verify=True).run().nbytes
        held: list[LoadReport] = []  # so that freeing is not timed
        operation = Operation(
            lambda: held.append(job.run()), backend.synchronize, lambda _: held.clear(), 1
        )
        yield from self._cold_and_warm("load", nbytes, operation, {"device": str(backend.device)})

    def _first_touch(self, cpu: Backend) -> Iterator[Result]:
        nbytes = min(self._ceiling_nbytes, self.nbytes)
        timing = AllocationTimer("unpooled", cpu, nbytes).measure("first_touch")
        yield Result("load", "first_touch", nbytes, 1, timing, {"device": "cpu"})

    def _ceiling(self, target: Backend) -> Iterator[Result]:
        source = target.pinned or backend_for("cpu")
        for found in copy.between(source, target, [self._ceiling_nbytes], [self._threads]):
            yield replace(found, kind="load", case="copy")


def _read(file: LocalFile, start: int, stop: int) -> None:
    """Read into one small buffer again and again, so that only the reading is timed."""
    buffer = np.empty(min(_READ_BYTES, stop - start), np.uint8).data
    for offset in range(start, stop, _READ_BYTES):
        file.read_cached(offset, buffer[: stop - offset])


def _touch_mapped(file: LocalFile, start: int, stop: int) -> None:
    with mmap.mmap(file.fd, 0, access=mmap.ACCESS_READ) as pages:
        np.frombuffer(pages, np.uint8)[start : stop : mmap.PAGESIZE].max()


def bottleneck(results: list[Result]) -> str | None:
    """Describe what limits the last load in `results`, or return None if there is no load."""
    loads = [result for result in results if result.case == "load"]
    if not loads:
        return None
    doubt = "; but noisy figures (!) make this uncertain" if any(r.is_noisy for r in loads) else ""
    device = loads[-1].details["device"]
    return (_cold_limit(results, device) or _warm_limit(results, device)) + doubt


def _rate(result: Result | None) -> float:
    return (result and result.bytes_per_second) or float("inf")


def _cold_limit(results: list[Result], device: str) -> str | None:
    cold, warm = (_rate(find(results, "load", cache=c, device=device)) for c in ("cold", "warm"))
    if warm <= _BOTTLENECK_FACTOR * cold:
        return None
    disk = _rate(find(results, "read", cache="cold"))
    rates = f"a cold load runs at {rate_text(cold)}, and a cached one at {rate_text(warm)}"
    if disk <= _BOTTLENECK_FACTOR * cold:
        return f"the disk, which reads at {rate_text(disk)}: {rates}"
    able = f", though the disk can read at {rate_text(disk)}" if disk < float("inf") else ""
    return f"the load's waiting between reads: {rates}{able}"


def _warm_limit(results: list[Result], device: str) -> str:
    warm = find(results, "load", cache="warm", device=device)
    assert warm
    stages = {"copying out of the file cache": _rate(find(results, "read", cache="warm"))}
    if copied := find(results, "copy", target=device if device != "cpu" else ""):
        stages[f"the copy to {device}"] = _rate(copied)
    else:
        stages["first touch of new memory"] = _rate(find(results, "first_touch")) * warm.threads
    slowest, pace = min(stages, key=lambda stage: stages[stage]), rate_text(_rate(warm))
    together = 1 / (sum(1 / stage for stage in stages.values()) or float("inf"))
    when = "" if find(results, "load", cache="cold") else " once the file is cached"
    if together > 2 * _rate(warm):
        return (
            f"work on the CPU{when} (decoding, checksums, or a cost for each tensor): "
            f"the load runs at {pace}, where its bytes could move at {rate_text(together)}"
        )
    return f"{slowest}{when}, at {rate_text(stages[slowest])}; the whole load runs at {pace}"
