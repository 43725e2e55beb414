"""Checks the options of `dlt bench`, then runs its suites case by case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from dltensor.analysis.plot import PlotFile
from dltensor.bench import alloc, cast, compare, copy
from dltensor.bench.convert import ConvertSuite
from dltensor.bench.headline import headline
from dltensor.bench.load import LoadSuite, bottleneck
from dltensor.bench.machine import describe_machine
from dltensor.bench.plot import report_sheet
from dltensor.bench.records import BenchCase, Report, Result, Saving, Settings, Skipped
from dltensor.bench.timing import NOISY_SPREAD, control_ns
from dltensor.memory.backend import Backend
from dltensor.memory.devices import backend_for, list_devices
from dltensor.memory.system import last_level_cache_nbytes
from dltensor.model.errors import DeviceError, UsageError
from dltensor.model.units import parse_size, size_text
from dltensor.threads import core_count, thread_count

KINDS = ("alloc", "copy", "cast", "load", "convert")

# Each suite, and how many buffers of its largest size it holds at once: on the host, on a device.
_SUITES = {"alloc": (alloc, 1, 1), "copy": (copy, 3, 2), "cast": (cast, 6, 0)}
_FILE_SUITES: dict[str | None, type[LoadSuite | ConvertSuite]]
_FILE_SUITES = {"load": LoadSuite, "convert": ConvertSuite}
_ROUNDS_TO_COMPARE = 5
_UNKNOWN_CACHE_BYTES = 32 << 20


class Benchmark(NamedTuple):
    """The options of `dlt bench`. With no `kind`, a brief set of allocations, copies and casts."""

    kind: str | None = None
    path: str | None = None
    sizes: str | None = None
    devices: Sequence[str] = ()
    threads: int | None = None
    density: float = 0.01
    compare: str | None = None
    plot: str | None = None
    force: bool = False
    max_slowdown: float | None = None
    rounds: int | None = None
    is_saved: bool = False  # whether a later run may be compared with this one

    def run(self, progress: Callable[[str, int, int], None] | None = None) -> Report:
        """Run the benchmark. `progress` gets each case's title, its index, and their number."""
        self._check_options()
        sizes = self._sizes()
        baseline = None if self.compare is None else compare.read_baseline(self.compare)
        plot = None if self.plot is None else PlotFile(self.plot, self.force)
        backends, absent = self._backends()
        report = Report(describe_machine(backends), skipped=absent)
        cache_nbytes = last_level_cache_nbytes() or _UNKNOWN_CACHE_BYTES
        threads = (
            sorted({1, core_count()}) if self.threads is None else [thread_count(self.threads)]
        )
        past_cache = 1 << (4 * cache_nbytes - 1).bit_length()
        settings = Settings(
            backends, sizes, past_cache, threads, self.density, not self.kind, bool(self.devices)
        )
        if sizes and sizes[-1] < 4 * cache_nbytes and self.path is None:
            report.warnings.append(
                f"the largest size is under 4 times the {size_text(cache_nbytes)} cache, "
                "so these are not the figures of main memory"
            )

        with ExitStack() as resources:
            cases = self._cases(settings, report, resources)
            # A machine's speed drifts, so each round takes all the cases before the next begins.
            cases *= self.rounds or (_ROUNDS_TO_COMPARE if self.is_saved or baseline else 1)
            for number, case in enumerate(cases):
                if progress:
                    progress(f"{case.kind}: {case.title}", number, len(cases))
                _run_case(case, report)
        report.headline = headline(report)
        if self.kind == "load":
            report.bottleneck = bottleneck(report.results)
        if noisy := sum(result.is_noisy for result in report.results):
            report.warnings.append(
                f"{noisy} of {len(report.results)} figures are noisy, with a spread over "
                f"{NOISY_SPREAD:.0%}; other work may be sharing this machine"
            )
        if baseline:
            compare.compare(report, baseline)
        if self.max_slowdown:
            if not report.ratios:
                raise UsageError(
                    "it has none of these cases at these sizes and threads", self.compare
                )
            slower = (found for found in report.ratios.values() if found.verdict == "slower")
            report.too_slow = any(found.speedup * self.max_slowdown < 1 for found in slower)
        if plot:
            plot.save(report_sheet(report))
        return report

    def _check_options(self) -> None:
        if self.kind not in (None, *KINDS):
            raise UsageError(f'unknown benchmark "{self.kind}"; choose from {", ".join(KINDS)}')
        if (self.kind in _FILE_SUITES) != (self.path is not None):
            raise UsageError("a PATH goes with `dlt bench load` and `convert`, and only with those")
        if self.max_slowdown is not None and not (self.compare and self.max_slowdown >= 1):
            raise UsageError("--max-slowdown needs --compare, and a factor of 1 or more, as in 1.2")
        if self.rounds is not None and self.rounds < 1:
            raise UsageError(f"--rounds is {self.rounds}; it must be 1 or more")
        if self.kind == "convert" and set(self.devices) - {"cpu"}:
            raise UsageError("conversions use no device; drop --device")
        if not 0 < self.density <= 1:
            raise UsageError(f"--density is {self.density}; it must be above 0 and at most 1")
        if self.kind == "cast" and (set(self.devices) - {"cpu"} or (self.threads or 1) > 1):
            raise UsageError(
                "casts are measured on one thread of the CPU; drop --device and --threads"
            )

    def _sizes(self) -> list[int] | None:
        if self.sizes is None:
            return None
        sizes = sorted({parse_size(text) for text in self.sizes.split(",")})
        if not sizes[0]:
            raise UsageError("--sizes must be at least 1 byte each")
        return sizes

    def _backends(self) -> tuple[list[Backend], list[Skipped]]:
        """Return the backends to measure, and the missing devices. Copies always include `cpu`."""
        if self.devices:
            names = [*(["cpu"] if self.kind in (None, "copy") else []), *self.devices]
            return list(dict.fromkeys(map(backend_for, names))), []
        if self.kind in ("cast", *_FILE_SUITES):
            return [backend_for("cpu")], []
        found = list_devices()
        absent = [Skipped(self.kind or "copy", d.name, d.reason) for d in found if d.reason]
        return [backend_for(device.name) for device in found if not device.reason], absent

    def _cases(self, settings: Settings, report: Report, resources: ExitStack) -> list[BenchCase]:
        """List the cases. Raise `DeviceError` if one will not fit on `cpu` or a chosen device."""
        asked = settings.backends if self.devices else []
        if self.path is not None:
            suite = _FILE_SUITES[self.kind](self.path, settings, resources)
            report.warnings += suite.warnings
            for backend in settings.backends:
                _check_room(backend, suite.nbytes, 1)
            return list(suite.cases())
        cases: list[BenchCase] = []
        for kind in [self.kind] if self.kind else list(_SUITES):
            module, on_host, on_device = _SUITES[kind]
            largest = module.sizes(settings)[-1]
            _check_room(backend_for("cpu"), largest, on_host)
            for backend in asked:
                _check_room(backend, largest, on_device)
            cases += module.cases(settings)
        return cases


def _check_room(backend: Backend, nbytes: int, count: int) -> None:
    try:
        backend.check_room(nbytes * count)
        if nbytes > (largest := backend.capacity().largest or nbytes):
            raise DeviceError(f"{backend.device} allows {size_text(largest)} in one buffer")
    except DeviceError as error:
        raise DeviceError(f"{size_text(nbytes)} will not fit: {error}; lower --sizes") from None


def _run_case(case: BenchCase, report: Report) -> None:
    try:
        for found in case.run():
            _record(found, report)
            report.control_ns.append(control_ns())
    except DeviceError as error:
        _record(Skipped(case.kind, case.title, str(error)), report)


def _record(found: Result | Saving | Skipped, report: Report) -> None:
    """Add a finding, or merge it with the same one of an earlier round."""
    if isinstance(found, Result):
        for at, earlier in enumerate(report.results):
            if earlier.key == found.key:
                report.results[at] = replace(earlier, timing=earlier.timing.plus(found.timing))
                return
        report.results.append(found)
    elif isinstance(found, Saving):
        report.savings += [found] * (found not in report.savings)
    elif all(found[:2] != earlier[:2] for earlier in report.skipped):
        report.skipped.append(found)
