"""Draws a tensor's histogram and heat map in the terminal."""

import math

import numpy as np

from dltensor.analysis.preview import Histogram, Picture
from dltensor.model.info import shape_text
from dltensor_cli.render.figures import bar, number
from dltensor_cli.terminal.columns import Columns
from dltensor_cli.terminal.screen import Screen, Span

_PIPED_WIDTH, _MOST_LINES, _WIDEST_CELL = 80, 24, 4
_SHADES = " .:-=+*#%@"
_DIVERGING = ((33, 102, 172), (247, 247, 247), (178, 24, 43))
_SEQUENTIAL = ((40, 11, 84), (33, 145, 140), (253, 231, 37))
_AXES = ("rows", "columns")
_NOT_FINITE = "#ff00ff"


def draw_histogram(screen: Screen, found: Histogram) -> None:
    moments, digits = found.moments, _digits_to_tell_apart(found.edges)
    if found.counts:
        labels = [number(edge, digits) for edge in found.edges]
        room = (screen.width or _PIPED_WIDTH) - 2 * max(map(len, labels)) - 22
        scale = max(room, 10) / max(found.counts)
        rows: list[list[Span]] = [
            [start, stop, f"{count:,}", (bar(screen, count * scale), "cyan")]
            for start, stop, count in zip(labels, labels[1:], found.counts, strict=False)
        ]
        Columns(("from", "to", "values", ""), rows, right=("from", "to", "values")).draw(screen)
        figures = zip(("min", "max", "mean", "std"), moments[-4:], strict=True)
        screen.line(", ".join(f"{word} {number(value, digits + 1)}" for word, value in figures))
    if found.not_drawn or not found.counts:
        screen.line((f"not drawn: {found.not_drawn or 'there are no values'}", "yellow"))


def _digits_to_tell_apart(edges: list[float]) -> int:
    return next((n for n in range(3, 17) if len({number(e, n) for e in edges}) == len(edges)), 3)


def heatmap_room(screen: Screen) -> tuple[int, int]:
    """Return the rows and columns that fit. In colour, each character shows two rows."""
    return _MOST_LINES * (2 if _in_colour(screen) else 1), (screen.width or _PIPED_WIDTH) - 2


def _in_colour(screen: Screen) -> bool:
    return screen.coloured and screen.can_show("▀")


def draw_heatmap(screen: Screen, picture: Picture) -> None:
    cells, (low, high) = picture.cells, picture.span
    with np.errstate(all="ignore"):
        levels = (cells / 2 - low / 2) / (high / 2 - low / 2) if high > low else cells * 0 + 0.5
    levels = np.clip(levels, 0, 1)
    if picture.pattern:  # a single stored value must show
        levels = np.where(cells > 0, 0.35 + 0.65 * levels, 0)
    rows, columns = heatmap_room(screen)
    zoom = max(1, min(rows // cells.shape[0], columns // cells.shape[1], _WIDEST_CELL))
    if _in_colour(screen):
        scale = _DIVERGING if low < 0 < high else _SEQUENTIAL
        _draw_in_colour(screen, levels.repeat(zoom, 0).repeat(zoom, 1), scale)
        key: list[Span] = [("█", _colour(step / 15, scale)) for step in range(16)]
    else:
        for row in levels.repeat(zoom, 1).tolist():
            screen.line("|", "".join(map(_shade, row)), "|")
        key = [f"[{_SHADES}]"]
    block = shape_text(picture.block)
    what = f"share stored in each {block}" if picture.pattern else f"mean of each {block}"
    what = "values" if picture.block == (1, 1) and not picture.pattern else what
    screen.line(number(low), " ", *key, " ", number(high), (f"  {what}", "dim"))
    if named := [f"{w}: {name}" for w, name in zip(_AXES, picture.labels, strict=True) if name]:
        screen.line(("; ".join(named), "dim"))
    if np.isnan(cells).any():
        screen.line(
            ("█", _NOT_FINITE) if _in_colour(screen) else "!", " holds NaN or inf, or is missing"
        )


def _draw_in_colour(screen: Screen, levels: np.ndarray, scale: tuple[tuple[int, ...], ...]) -> None:
    colours = [[_colour(level, scale) for level in row] for row in levels.tolist()]
    for at in range(0, len(colours), 2):
        pairs = zip(*colours[at : at + 2], strict=True)
        screen.line(*(("▀", " on ".join(pair)) for pair in pairs))


def _shade(level: float) -> str:
    return "!" if math.isnan(level) else _SHADES[round(level * (len(_SHADES) - 1))]


def _colour(level: float, scale: tuple[tuple[int, ...], ...]) -> str:
    if math.isnan(level):
        return _NOT_FINITE
    at = min(int(level * 2), 1)
    share = level * 2 - at
    mixed = (a + (b - a) * share for a, b in zip(scale[at], scale[at + 1], strict=True))
    return "#" + "".join(f"{round(channel):02x}" for channel in mixed)
