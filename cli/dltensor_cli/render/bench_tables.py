"""Draws a benchmark's report for a terminal or as Markdown: headline, tables, notes and method."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from dltensor.bench.cast import PEER
from dltensor.bench.labels import Series, device_label, grouped
from dltensor.bench.records import Ratio, Report, Result
from dltensor.bench.timing import METHOD
from dltensor.model.units import duration_text, figure, pluralize, size_text
from dltensor_cli.render.figures import bar
from dltensor_cli.terminal.columns import Columns
from dltensor_cli.terminal.screen import Screen, Span, text_of

_LONGEST_BAR = 24
_VERDICT_STYLES = {"faster": "green", "slower": "red", "same": "dim"}


class Table(NamedTuple):
    """Columns after the first hold figures. `bars` has a length for each row, or is empty."""

    title: str
    headings: tuple[str, ...]
    rows: list[list[Span]]
    bars: list[float]


def draw_report(screen: Screen, report: Report) -> None:
    screen.line((report.machine["cpu"], "bold"), f": {_machine_facts(report)}")
    for device in report.machine["devices"]:
        if ":" in device["name"]:
            screen.line((device["name"], "bold"), ": ", screen.fit(device["description"], 10))
    if report.headline:
        screen.line()
    for heading, line in report.headline.items():
        screen.line((f"{heading:<13}", "bold green"), line)
    for title, headings, rows, bars in _tables(report):
        room = min(_LONGEST_BAR, (screen.width or 200) - Columns(headings, rows).width - 2)
        if room >= 3 and any(bars):
            for row, length in zip(rows, bars, strict=True):
                row.append((bar(screen, length / max(bars) * room), "cyan"))
            headings += ("",)
        screen.line()
        screen.line((title, "bold blue"))
        Columns(headings, rows, right=set(headings[1:]) - {"", "against the old"}).draw(screen)
    screen.line()
    for paragraph in _notes(report):
        screen.line(paragraph)
    screen.line((f"Method: {METHOD}", "dim"))


def draw_markdown(screen: Screen, report: Report) -> None:
    lines = [f"**{report.machine['cpu']}**: {_machine_facts(report)}", ""]
    lines += [f"- **{heading}**: {line}" for heading, line in report.headline.items()]
    for title, headings, rows, _ in _tables(report):
        cells = [headings, ["---"] * len(headings), *([*map(text_of, row)] for row in rows)]
        filled = [at for at in range(len(headings)) if any(row[at] for row in cells[2:])]
        lines += ["", f"### {title}", ""]
        lines += ["| " + " | ".join(row[at].strip() for at in filled) + " |" for row in cells]
    for paragraph in (*_notes(report), f"Method: {METHOD}"):
        lines += ["", paragraph]
    screen.write("\n".join(lines) + "\n\n")


def _machine_facts(report: Report) -> str:
    machine = report.machine
    cache = machine["last_level_cache_nbytes"]
    facts = [pluralize(machine["cores"], "core"), cache and f"{size_text(cache)} of cache"]
    return f"{', '.join(filter(None, facts))}, {machine['kernels']} kernels"


def _tables(report: Report) -> Iterator[Table]:
    """Give a row for each result where there are ratios to show, and denser tables otherwise."""
    for title, series in grouped(report).items():
        kind = next(iter(series.values()))[0].kind
        if report.ratios is not None:
            yield _series(report, title, series)
        elif kind == "alloc":
            yield _allocations(title, series)
        elif kind not in ("cast", "convert") and not _only_in_matrix(series):
            yield _series(report, title, series)
    if report.ratios is None:
        yield from (table for table in (_casts(report), _conversions(report)) if table.rows)
    yield from _matrices(report)


def _only_in_matrix(series: Series) -> bool:
    """Return whether these are copies between devices at one size, which the matrix shows."""
    return all(name.startswith("to ") and len(results) == 1 for name, results in series.items())


def _spread(result: Result) -> Span:
    text = f"±{result.spread:.0%}"
    return (f"{text}!", "yellow") if result.is_noisy else (text, "dim")


def _rate(result: Result) -> str:
    return "" if result.bytes_per_second is None else figure(result.bytes_per_second / 1e9)


def _rate_cells(result: Result) -> list[Span]:
    return [(_rate(result), "green"), _spread(result)]


def _verdict(ratio: Ratio) -> Span:
    factor = max(ratio.speedup, 1 / ratio.speedup)
    text = (
        f"same ±{ratio.noise:.0%}" if ratio.verdict == "same" else f"{factor:.2f}x {ratio.verdict}"
    )
    return text, _VERDICT_STYLES[ratio.verdict]


def _series(report: Report, title: str, series: Series) -> Table:
    rows, rates = [], []
    for name, results in series.items():
        for number, result in enumerate(results):
            label = f"{name}, {result.case}" if result.kind == "alloc" else "" if number else name
            row: list[Span] = [label, size_text(result.nbytes), duration_text(result.median_ns)]
            rate, spread = _rate_cells(result)
            ratio = (report.ratios or {}).get(result.key)
            rows.append([*row, rate, *(["", _verdict(ratio)] if ratio else [spread, ""])])
            rates.append(result.bytes_per_second or 0)
    return Table(title, ("", "size", "time", "GB/s", "", "against the old"), rows, rates)


def _allocations(title: str, series: Series) -> Table:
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
        rows.append([*row, *_rate_cells(touch)])
        # Sizes differ a thousandfold, so each is drawn against the best strategy at its size.
        best = min(r.median_ns for key, r in cells.items() if key[::2] == (nbytes, "first_touch"))
        rates.append(best / touch.median_ns)
    return Table(title, ("", "size", "allocate", "", "free", "", "touch GB/s", ""), rows, rates)


def _casts(report: Report) -> Table:
    casts = [result for result in report.results if result.kind == "cast"]
    peers = {(r.case, r.nbytes): r for r in casts if r.details["kernels"] == PEER}
    rows: list[list[Span]] = [
        [
            f"{r.details['source']} to {r.details['target']}",
            size_text(r.nbytes),
            *_rate_cells(r),
            _rate(peer),
            f"{figure(peer.median_ns / r.median_ns)}x",
        ]
        for r in casts
        if (peer := peers[r.case, r.nbytes]) is not r
    ]
    return Table("Casts on one thread", ("", "size", "GB/s", "", "numpy's", "gain"), rows, [])


def _conversions(report: Report) -> Table:
    groups = grouped(report)
    writes, reads = (groups.get(title, {}) for title in ("Writing", "Reading back"))
    names = sorted(writes, key=lambda name: writes[name][0].file_nbytes or 0)
    sizes = [float(writes[name][0].file_nbytes or 0) for name in names]
    rows: list[list[Span]] = [
        [name, size_text(size), *_rate_cells(*writes[name]), *_rate_cells(*reads[name])]
        for name, size in zip(names, sizes, strict=True)
    ]
    headings = ("", "file size", "write GB/s", "", "read GB/s", "")
    return Table("Formats and codecs, smallest first", headings, rows, sizes)


def _matrices(report: Report) -> Iterator[Table]:
    copies = [result for result in report.results if result.case == "contiguous"]
    largest = max((result.nbytes for result in copies), default=0)
    names = list(dict.fromkeys(result.details["source"] for result in copies))
    labels = [device_label(report, name) for name in names]
    for threads in sorted({result.threads for result in copies}):
        same = (r for r in copies if (r.nbytes, r.threads) == (largest, threads))
        cells = {(r.details["source"], r.details["target"]): r for r in same}
        rows: list[list[Span]] = [
            [label, *(_matrix_cell(cells.get((source, target))) for target in names)]
            for source, label in zip(names, labels, strict=True)
        ]
        title = f"Copies between devices: GB/s at {size_text(largest)}"
        if len(cells) > 1:
            yield Table(
                f"{title}, {pluralize(threads, 'thread')}", ("from \\ to", *labels), rows, []
            )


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
    if any(result.kind == "convert" for result in report.results):
        yield "Rates count the tensors' bytes, to and from the file cache of the temporary folder."
    cases: dict[str, list[str]] = {}
    for skipped in report.skipped:
        is_unfit = skipped.kind == "convert"
        reason = "they cannot hold these tensors; --json says why" if is_unfit else skipped.reason
        cases.setdefault(reason, []).append(skipped.case)
    for reason, names in cases.items():
        yield f"Skipped {', '.join(names)}: {reason}."
