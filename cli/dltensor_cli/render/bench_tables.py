"""Draws a benchmark's report: tables with bars, then what was skipped, and the method."""

import itertools
import textwrap
from collections.abc import Iterator

from dltensor.bench.labels import Series, device_label, grouped
from dltensor.bench.records import Report, Result
from dltensor.bench.timing import METHOD
from dltensor.model.units import duration_text, figure, pluralize, size_text
from dltensor_cli.render.figures import bar
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.screen import Screen, Span

_LONGEST_BAR = 24
_VERDICT_STYLES = {"faster": "green", "slower": "red", "same": "dim"}
_FIGURES = ("size", "time", "GB/s", "allocate", "free", "touch GB/s")


def draw_report(screen: Screen, report: Report) -> None:
    machine = report.machine
    cache = machine["last_level_cache_nbytes"]
    facts = [
        pluralize(machine["cores"], "core"),
        *([f"{size_text(cache)} of cache"] if cache else []),
    ]
    screen.line((machine["cpu"], "bold"), f": {', '.join(facts)}, {machine['kernels']} kernels")
    for device in machine["devices"]:
        if ":" in device["name"]:
            screen.line((device["name"], "bold"), ": ", screen.fit(device["description"], 10))
    for title, series in grouped(report).items():
        results = [result for results in series.values() for result in results]
        if report.ratios is None and results[0].kind == "alloc":
            _draw_allocations(screen, title, series)
        elif report.ratios is not None or not _only_in_matrix(series):
            _draw_series(screen, report, title, series)
    _draw_matrices(screen, report)
    screen.line()
    for paragraph in _notes(report):
        _wrapped(screen, paragraph, "")
    _wrapped(screen, f"Method: {METHOD}", "dim")


def _only_in_matrix(series: Series) -> bool:
    """Return whether these are copies between devices at one size, which the matrix shows."""
    return all(name.startswith("to ") and len(results) == 1 for name, results in series.items())


def _spread(result: Result) -> Span:
    text = f"±{result.spread:.0%}"
    return (f"{text}!", "yellow") if result.is_noisy else (text, "dim")


def _rate(result: Result) -> str:
    return "" if result.bytes_per_second is None else figure(result.bytes_per_second / 1e9)


def _draw_series(screen: Screen, report: Report, title: str, series: Series) -> None:
    rows, rates = [], []
    for name, results in series.items():
        for number, result in enumerate(results):
            label = f"{name}, {result.case}" if result.kind == "alloc" else "" if number else name
            row: list[Span] = [label, size_text(result.nbytes), duration_text(result.median_ns)]
            row += [(_rate(result), "green"), _spread(result)]
            if ratio := (report.ratios or {}).get(result.key):
                text = f"{ratio.speedup:.2f}x ±{ratio.noise:.0%} {ratio.verdict}"
                row[-1:] = ["", (text, _VERDICT_STYLES[ratio.verdict])]
            rows.append(row if ratio else [*row, ""])
            rates.append(result.bytes_per_second or 0)
    headings = ("", "size", "time", "GB/s", "", "against the old")
    _draw_with_bars(screen, title, headings, rows, rates)


def _draw_allocations(screen: Screen, title: str, series: Series) -> None:
    cells = {(r.nbytes, name, r.case): r for name, results in series.items() for r in results}
    rows, rates = [], []
    for nbytes, name in itertools.product(sorted({key[0] for key in cells}), series):
        if (nbytes, name, "free") not in cells:
            continue
        allocate, free, touch = (
            cells[nbytes, name, c] for c in ("allocate", "free", "first_touch")
        )
        row: list[Span] = [name, size_text(nbytes)]
        for latency in (allocate, free):
            row += [duration_text(latency.median_ns), _spread(latency)]
        rows.append([*row, (_rate(touch), "green"), _spread(touch)])
        # Sizes differ a thousandfold, so each is drawn against the best strategy at its size.
        best = min(r.median_ns for key, r in cells.items() if key[::2] == (nbytes, "first_touch"))
        rates.append(best / touch.median_ns)
    headings = ("", "size", "allocate", "", "free", "", "touch GB/s", "")
    _draw_with_bars(screen, title, headings, rows, rates)


def _draw_with_bars(
    screen: Screen,
    title: str,
    headings: tuple[str, ...],
    rows: list[list[Span]],
    rates: list[float],
) -> None:
    room = min(_LONGEST_BAR, (screen.width or 200) - Columns(headings, rows).width - 2)
    if room >= 3 and max(rates):
        for row, rate in zip(rows, rates, strict=True):
            row.append((bar(screen, rate / max(rates) * room), "cyan"))
    screen.line()
    screen.line((title, "bold blue"))
    Columns((*headings, ""), rows, right=_FIGURES).draw(screen)


def _draw_matrices(screen: Screen, report: Report) -> None:
    copies = [result for result in report.results if result.case == "contiguous"]
    largest = max((result.nbytes for result in copies), default=0)
    names = [device["name"] for device in report.machine["devices"]]
    labels = [device_label(report, name) for name in names]
    for threads in sorted({result.threads for result in copies}):
        same = (r for r in copies if (r.nbytes, r.threads) == (largest, threads))
        cells = {(r.details["source"], r.details["target"]): r for r in same}
        if len(cells) < 2:
            continue
        rows: list[Row] = [
            [label, *(_matrix_cell(cells.get((source, target))) for target in names)]
            for source, label in zip(names, labels, strict=True)
        ]
        title = (
            f"Copies between devices: GB/s at {size_text(largest)}, {pluralize(threads, 'thread')}"
        )
        screen.line()
        screen.line((title, "bold blue"))
        Columns(("from \\ to", *labels), rows, right=labels).draw(screen)


def _matrix_cell(result: Result | None) -> Span:
    if result is None:
        return "-"
    return f"{_rate(result)} {_spread(result)[0]:<5}", "yellow" if result.is_noisy else "green"


def _notes(report: Report) -> Iterator[str]:
    for peaks, savings in itertools.groupby(report.savings, lambda saving: saving[1:]):
        tensors, separate, grouped_nbytes = peaks
        yield (
            f"A memory group holds a chain of {tensors} short-lived tensors in "
            f"{size_text(grouped_nbytes)} instead of {size_text(separate)}, saving "
            f"{1 - grouped_nbytes / separate:.0%} ({', '.join(s.device for s in savings)})."
        )
    if any(result.case == "convert" for result in report.results):
        yield "A conversion's rate counts the dense size; a sparse copy's, the stored bytes."
    cases: dict[str, list[str]] = {}
    for skipped in report.skipped:
        cases.setdefault(skipped.reason, []).append(skipped.case)
    for reason, names in cases.items():
        yield f"Skipped {', '.join(names)}: {reason}."


def _wrapped(screen: Screen, text: str, style: str) -> None:
    for line in textwrap.wrap(text, screen.width or len(text), subsequent_indent="  "):
        screen.line((line, style))
