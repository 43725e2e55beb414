"""Draws throughput against size, one panel for each group of results."""

from __future__ import annotations

import math
from typing import Any

from dltensor.analysis.plot import new_sheet
from dltensor.bench.labels import Series, grouped
from dltensor.bench.records import Report, Result
from dltensor.model.units import figure, size_text

_PANEL_INCHES = (5.6, 3.8)
_MARKERS = "osD^v"


def report_sheet(report: Report) -> Any:
    panels = {}
    for title, group in grouped(report).items():
        rates = {name: [r for r in results if not r.is_latency] for name, results in group.items()}
        panels[title.replace("Allocation", "First touch")] = {n: r for n, r in rates.items() if r}
    columns = max(1, min(3, math.ceil(math.sqrt(len(panels)))))
    rows = max(1, math.ceil(len(panels) / columns))
    inches = (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows + 0.4)
    machine = f"{report.machine['cpu']}, {report.machine['cores']} cores"
    sheet = new_sheet(inches, f"{machine}: medians and ranges")
    for number, (title, series) in enumerate(panels.items()):
        axes = sheet.add_subplot(rows, columns, number + 1, title=title)
        axes.set_axisbelow(True)
        (_lines if any(len(results) > 1 for results in series.values()) else _bars)(axes, series)
    return sheet


def _rates(results: list[Result]) -> tuple[list[float], list[list[float]]]:
    """Return the medians in GB/s, and error bars that reach the slowest and fastest samples."""
    medians = [r.nbytes / r.median_ns for r in results]
    pairs = list(zip(results, medians, strict=True))
    below = [max(median - r.nbytes / max(r.timing.samples_ns), 0) for r, median in pairs]
    above = [max(r.nbytes / min(r.timing.samples_ns) - median, 0) for r, median in pairs]
    return medians, [below, above]


def _lines(axes: Any, series: Series) -> None:
    every_median = []
    for number, (name, results) in enumerate(series.items()):
        medians, errors = _rates(results)
        every_median += medians
        marker = _MARKERS[number % len(_MARKERS)]
        sizes = [result.nbytes for result in results]
        axes.errorbar(sizes, medians, errors, label=name, marker=marker, markersize=4, capsize=2)
    sizes = sorted({result.nbytes for results in series.values() for result in results})
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [size_text(size) for size in sizes])
    if max(every_median) > 30 * min(every_median):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(lambda value, _: figure(value))
    else:
        axes.set_ylim(bottom=0)
    axes.set(xlabel="size", ylabel="GB/s")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _bars(axes: Any, series: Series) -> None:
    medians, errors = _rates([results[0] for results in series.values()])
    names = [f"{name}\n{size_text(results[0].nbytes)}" for name, results in series.items()]
    bars = axes.barh(names, medians, xerr=errors, capsize=2)
    axes.bar_label(bars, [figure(median) for median in medians], padding=3, fontsize="small")
    axes.tick_params(axis="y", labelsize="x-small")
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(xlabel="GB/s")
    axes.grid(axis="x", alpha=0.3)
