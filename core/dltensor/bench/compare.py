"""Sets a run beside an earlier one's JSON."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from dltensor.bench.records import DETAILS, Ratio, Report, Result
from dltensor.bench.timing import Timing
from dltensor.files.source import LocalFile
from dltensor.model import limits
from dltensor.model.errors import DamagedError, located

# A change counts when it passes twice the noise. Runs differ by more than their own samples do,
# so a smaller change than this never counts.
_LEAST_CHANGE = 0.05
_SAME_MACHINE = ("cpu", "cores", "kernels")


class Baseline(NamedTuple):
    machine: dict[str, Any]
    results: dict[tuple[Any, ...], Result]


def read_baseline(path: str) -> Baseline:
    file = LocalFile(path)
    try:
        with located(path):
            limits.HEADER_BYTES.check(file.size)
        # From bytes, so that the UTF-16 of a PowerShell redirection is recognized.
        saved = json.loads(file.read(0, file.size))
        results = [_result(record) for record in saved["results"]]
        return Baseline(dict(saved.get("machine", {})), {r.key: r for r in results})
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedError(f"not the output of `dlt bench --json`: {reason}", path) from error
    finally:
        file.close()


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


def compare(report: Report, baseline: Baseline) -> None:
    olds = baseline.results
    report.ratios = {r.key: ratio(olds[r.key], r) for r in report.results if r.key in olds}
    if not report.ratios:
        report.warnings.append("the earlier run has none of these cases at these sizes and threads")
    if changed := [k for k in _SAME_MACHINE if baseline.machine.get(k) != report.machine.get(k)]:
        report.warnings.append(f"the earlier run's machine differs in: {', '.join(changed)}")
