"""Draws each view of a tensor. These run in the background, since they read values."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dltensor.engine.mover import Progress
from dltensor.model.info import index_text, shape_text
from dltensor.model.units import size_text
from dltensor.ops.browse import GAP, Browser, Plane
from dltensor_cli.browser.canvas import Canvas
from dltensor_cli.render import pictures
from dltensor_cli.render.figures import number
from dltensor_cli.render.findings import draw_findings
from dltensor_cli.render.summary import draw_others, draw_summary, value_text
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.screen import Span

_CELL_WIDTH, _COMPLEX_CELL_WIDTH = 11, 20
_LEAST_BINS, _MOST_BINS = 8, 40


class Place(NamedTuple):
    """What the user is looking at. `corner` is the first row and column of the values shown."""

    name: str
    side: str
    plane: Plane
    corner: tuple[int, int] = (0, 0)


def draw_files(canvas: Canvas, browser: Browser) -> None:
    for report in browser.overviews():
        draw_summary(canvas, replace(report, foreign_globals=[]) if report.ranks else report, True)
        draw_others(canvas, report, show_all=False)
        if report.others and browser.is_comparing:
            canvas.line(("These are not compared here. `dlt diff` compares them.", "yellow"))
        for warning in report.warnings:
            canvas.warn(warning)
        canvas.line()


def draw_heading(canvas: Canvas, browser: Browser, place: Place) -> None:
    """Draw what needs no reading, and so can be shown at once."""
    facts = browser.facts(place.name)
    canvas.line((place.name or '""', "bold"))
    for side, info in facts.infos.items():
        storage = "" if info.stored is None else f", {info.stype}"
        units = facts.labels.units and f", in {facts.labels.units}"
        shape = shape_text(info.shape, facts.labels.dims if side == min(facts.infos) else None)
        described = f" {shape}{storage}{units}, {size_text(info.nbytes)}"
        canvas.line(f"{side}: " * browser.is_comparing, (info.dtype.name, "cyan"), described)
    if browser.is_comparing:
        canvas.line("showing ", (place.side, "bold"))
    if facts.scheme:
        canvas.line((f"encoded as {facts.scheme}; d decodes it", "yellow"))


def _summary(canvas: Canvas, browser: Browser, place: Place, progress: Progress) -> None:
    if len(browser.facts(place.name).infos) == 2:
        found = next(iter(browser.compare([place.name], progress)), None)
        if found is None or found.reason != "values":
            canvas.line((browser.verdicts[place.name], "yellow" if found else "green"))
        else:
            first = index_text(found.first_index or ())
            canvas.line((f"{found.count:,} of {found.a.size:,} differ", "red"), f", from {first}")
            canvas.line(f"max abs {number(found.max_abs)}, relative L2 {number(found.relative_l2)}")
    bins = min(max(canvas.rows_left - 5, _LEAST_BINS), _MOST_BINS)
    summary = browser.summary(place.name, place.side, bins, progress)
    findings = [f for f in summary.findings if place.side != GAP or f.kind != "constant"]
    draw_findings(canvas, findings, show_all=True, with_names=False)
    pictures.draw_histogram(canvas, summary.histogram)


def _draw_plane(canvas: Canvas, browser: Browser, place: Place) -> None:
    plane, dims = place.plane, browser.facts(place.name).labels.dims or ()
    spans: list[Span] = []
    for axis, at in enumerate(plane.at):
        name = f"{dims[axis]}=" if axis < len(dims) and dims[axis] else ""
        role = ("rows", "columns")[plane.axes.index(axis)] if axis in plane.axes else str(at)
        is_stepping = axis == plane.stepping and axis in plane.held
        spans += [(name + role, "reverse" if is_stepping else "dim"), (", ", "dim")]
    canvas.line(("[", "dim"), *spans[:-1], ("]", "dim"))


def _heat_map(canvas: Canvas, browser: Browser, place: Place, progress: Progress) -> None:
    _draw_plane(canvas, browser, place)
    room = pictures.heatmap_room(canvas, canvas.rows_left - pictures.LINES_BELOW)
    picture = browser.picture(place.name, place.side, place.plane, room, progress)
    pictures.draw_heatmap(canvas, picture, room)


def page_of(canvas: Canvas, browser: Browser, place: Place) -> tuple[int, int]:
    """Return how many rows and columns of values fit below the heading, which has been drawn."""
    is_complex = any(i.dtype.kind == "complex" for i in browser.facts(place.name).infos.values())
    room = canvas.width - len(str(place.plane.sides[0]))
    columns = room // (_COMPLEX_CELL_WIDTH if is_complex else _CELL_WIDTH)
    return max(canvas.rows_left - 2, 1), max(columns, 1)


def _values(canvas: Canvas, browser: Browser, place: Place, progress: Progress) -> None:
    page = page_of(canvas, browser, place)
    _draw_plane(canvas, browser, place)
    window = tuple(slice(at, at + count) for at, count in zip(place.corner, page, strict=True))
    values = browser.values(place.name, place.side, place.plane, window, progress).tolist()
    rows: list[Row] = [
        [(str(at), "bold"), *map(_cell, row)] for at, row in enumerate(values, place.corner[0])
    ]
    columns = [str(place.corner[1] + at) for at in range(len(values[0]) if values else 0)]
    Columns(["", *columns], rows, right=columns).draw(canvas)


def _cell(value: complex) -> Span:
    if isinstance(value, complex):
        return f"{value:.3g}"
    text = str(value) if isinstance(value, int) else number(value, 4)
    return text, "magenta" if text.lstrip("-") in ("nan", "inf") else "" if value else "dim"


def _attributes(canvas: Canvas, browser: Browser, place: Place, _: Progress) -> None:
    attributes = browser.facts(place.name).labels.attributes
    for key, value in attributes.items():
        canvas.line((key, "cyan"), " = ", value_text(value))
    if not attributes:
        canvas.line(("It has no attributes. The file's are on the first row of the tree.", "dim"))


VALUES = "Values"
WITH_AXES = ("Heat map", VALUES)
VIEWS: dict[str, Callable[[Canvas, Browser, Place, Progress], None]] = {
    "Summary": _summary,
    "Heat map": _heat_map,
    VALUES: _values,
    "Attributes": _attributes,
}
