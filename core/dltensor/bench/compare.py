"""Compares a run with an earlier one's JSON, and says which changes exceed the noise."""

from __future__ import annotations

import json
import math
from typing import Any

from dltensor.bench.records import DETAILS, Ratio, Report, Result
from dltensor.bench.timing import Timing
from dltensor.files.source import LocalFile
from dltensor.model import limits
from dltensor.model.errors import DamagedError, located
from dltensor.model.lazy import np

# Even on a quiet machine, processes differ by this much in where their memory lies.
_LEAST_NOISE = 0.2
_SAME_MACHINE = ("cpu", "cores", "kernels")


def read_baseline(path: str) -> Report:
    """Read the machine and the results from the output of `dlt bench --json`."""
    with LocalFile(path) as file, located(path):
        limits.HEADER_BYTES.check(file.size)
        try:
            # From bytes, so that the UTF-16 of a PowerShell redirection is recognized.
            saved = json.loads(file.read(0, file.size))
            results = [_result(record) for record in saved["results"]]
            control = [float(ns) for ns in saved.get("control_ns", ()) if 0 < ns < math.inf]
            return Report(dict(saved.get("machine", {})), results, control_ns=control)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise DamagedError(f"not the output of `dlt bench --json`: {reason}") from error


def _result(record: dict[str, Any]) -> Result:
    samples = [float(sample) for sample in record["samples_ns"]]
    rounds = tuple(map(float, record.get("rounds_ns", ())))
    if not samples or not all(0 < sample < math.inf for sample in (*samples, *rounds)):
        raise ValueError("samples_ns must be positive numbers")
    details = {key: str(record[key]) for key in DETAILS if key in record}
    kind, case = str(record["kind"]), str(record["case"])
    return Result(
        kind,
        case,
        int(record["nbytes"]),
        int(record["threads"]),
        Timing(samples, 1, rounds),
        details,
    )


def _times(result: Result) -> list[float]:
    return list(result.timing.rounds_ns or result.timing.samples_ns)


def _swing(result: Result) -> float:
    """Return by what fraction the slowest round exceeds the fastest."""
    return max(_times(result)) / min(_times(result)) - 1


def ratio(old: Result, new: Result, noise: float) -> Ratio:
    """Count a change only beyond `noise`, and with half of that between the two runs' rounds."""
    speedup = old.median_ns / new.median_ns
    gap = max(min(_times(a)) / max(_times(b)) for a, b in ((old, new), (new, old)))
    if max(speedup, 1 / speedup) <= 1 + noise or gap <= math.sqrt(1 + noise):
        return Ratio(speedup, noise, "same")
    return Ratio(speedup, noise, "faster" if speedup > 1 else "slower")


def compare(report: Report, baseline: Report) -> None:
    """Set `report.ratios`, and warn if the two runs are not comparable."""
    olds = {result.key: result for result in baseline.results}
    pairs = [(olds[new.key], new) for new in report.results if new.key in olds]
    # A few rounds of one case can agree by luck, so all the cases together give the noise.
    swings = [max(map(_swing, pair)) for pair in pairs]
    noise = max(float(np.percentile(swings or [0], 90)), _LEAST_NOISE)
    # A busy neighbour can slow a whole run evenly, which only the control shows.
    if report.control_ns and baseline.control_ns:
        slow, quick = sorted(
            (np.median(run.control_ns) for run in (report, baseline)), reverse=True
        )
        noise = float((1 + noise) * slow / quick) - 1
    report.ratios = {new.key: ratio(old, new, noise) for old, new in pairs}
    if not pairs:
        report.warnings.append("the earlier run has none of these cases at these sizes and threads")
    elif not all(result.timing.rounds_ns for result in pairs[0]):
        report.warnings.append("a run of one round understates the noise; use --rounds 5 for both")
    if changed := [k for k in _SAME_MACHINE if baseline.machine.get(k) != report.machine.get(k)]:
        report.warnings.append(f"the earlier run's machine differs in: {', '.join(changed)}")
