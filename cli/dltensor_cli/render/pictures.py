"""Draws a tensor's histogram and heat map in the terminal."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from dltensor.analysis.heatmap import Picture, Scale
from dltensor.analysis.preview import Histogram
from dltensor_cli.render.figures import bar, number
from dltensor_cli.terminal.columns import Columns
from dltensor_cli.terminal.screen import Screen, Span

_PIPED_WIDTH, _MOST_LINES, _WIDEST_CELL = 80, 24, 4
# The room that the numbers of the rows take, and the lines that follow the picture at most.
_MARGIN, LINES_BELOW = 9, 4
_TICK_LINES, _TICK_COLUMNS, _KEY_CELLS = 4, 12, 16
_SHADES = " .:-=+*#%@"
_DIVERGING = ((33, 102, 172), (247, 247, 247), (178, 24, 43))
_SEQUENTIAL = ((40, 11, 84), (33, 145, 140), (253, 231, 37))
_AXES = ("rows", "columns")
_NOT_FINITE = "#ff00ff"


def draw_histogram(screen: Screen, found: Histogram) -> None:
    moments, digits = found.moments, _digits_to_tell_apart(found.edges)
    if found.counts:
        labels = [number(edge, digits) for edge in found.edges]
        room = (screen.width or _PIPED_WIDTH) - 2 * max(4, *map(len, labels))
        room -= max(len(f"{max(found.counts):,}"), 6) + 7
        length: Callable[[int], float] = math.log1p if found.is_lopsided else float
        scale = max(room, 10) / length(max(found.counts))
        rows: list[list[Span]] = [
            [start, stop, f"{count:,}", (bar(screen, length(count) * scale), "cyan")]
            for start, stop, count in zip(labels, labels[1:], found.counts, strict=False)
        ]
        Columns(
            ("from", "to", "values", "log scale" * found.is_lopsided),
            rows,
            right=("from", "to", "values"),
        ).draw(screen)
        figures = zip(("min", "max", "mean", "std"), moments[-4:], strict=True)
        screen.line(", ".join(f"{word} {number(value, digits + 1)}" for word, value in figures))
    if found.not_drawn or not found.counts:
        screen.line((f"not drawn: {found.not_drawn or 'there are no values'}", "yellow"))


def _digits_to_tell_apart(edges: list[float]) -> int:
    return next((n for n in range(3, 17) if len({number(e, n) for e in edges}) == len(edges)), 3)


def heatmap_room(screen: Screen, lines: int = _MOST_LINES) -> tuple[int, int]:
    """Return the rows and columns that fit. In colour, each character shows two rows."""
    columns = screen.width - _MARGIN if screen.width else _PIPED_WIDTH
    return max(lines, 1) * (2 if _in_colour(screen) else 1), max(columns - 2, 1)


def _in_colour(screen: Screen) -> bool:
    return screen.coloured and screen.can_show("▀")


def draw_heatmap(screen: Screen, picture: Picture, room: tuple[int, int]) -> None:
    cells, scale, in_colour = picture.shown, picture.scale, _in_colour(screen)
    levels, colours = scale(cells), _DIVERGING if scale.is_diverging else _SEQUENTIAL
    if picture.pattern:  # a single stored value must show
        levels = np.where(cells > 0, 0.35 + 0.65 * levels, 0)
    zoom = max(1, min(room[0] // cells.shape[0], room[1] // cells.shape[1], _WIDEST_CELL))
    lines: list[list[Span]]
    if in_colour:
        rows = levels.repeat(zoom, 0).repeat(zoom, 1).tolist()
        painted = [[_colour(level, colours) for level in row] for row in rows]
        halves = (zip(*painted[at : at + 2], strict=True) for at in range(0, len(rows), 2))
        lines = [[("▀", " on ".join(pair)) for pair in pairs] for pairs in halves]
    else:
        lines = [["|", "".join(map(_shade, row)), "|"] for row in levels.repeat(zoom, 1).tolist()]
    for at, line in enumerate(lines):
        row = (2 * at // zoom if in_colour else at) * picture.block[0]
        screen.line(*line, (f" {number(row)}" if at % _TICK_LINES == 0 else "", "dim"))
    columns = range(0, max(cells.shape[1] * zoom - 3, 1), _TICK_COLUMNS)
    ticks = (f"^{number(at // zoom * picture.block[1])}".ljust(_TICK_COLUMNS) for at in columns)
    screen.line(" " * (not in_colour), ("".join(ticks).rstrip(), "dim"))
    named = [f"{word}: {name}" for word, name in zip(_AXES, picture.labels, strict=True) if name]
    screen.line(*_key(scale, colours if in_colour else None))
    screen.line(("; ".join([picture.caption, *named]), "dim"))
    if np.isnan(cells).any():
        screen.line(("█", _NOT_FINITE) if in_colour else "!", " holds NaN or inf, or is missing")


def _key(scale: Scale, colours: tuple[tuple[int, ...], ...] | None) -> list[Span]:
    """Return the scale's values, with the colours or the shades that lie between them."""
    spans: list[Span] = [number(scale.values[0])]
    for (start, stop), value in zip(
        itertools.pairwise(scale.levels), scale.values[1:], strict=True
    ):
        levels = np.linspace(start, stop, max(round((stop - start) * _KEY_CELLS), 2)).tolist()
        swatch = (("█", _colour(level, colours)) if colours else _shade(level) for level in levels)
        spans += [" " if colours else " [", *swatch, " " if colours else "] ", number(value)]
    return spans


def _shade(level: float) -> str:
    return "!" if math.isnan(level) else _SHADES[round(level * (len(_SHADES) - 1))]


def _colour(level: float, scale: tuple[tuple[int, ...], ...]) -> str:
    if math.isnan(level):
        return _NOT_FINITE
    at = min(int(level * 2), 1)
    share = level * 2 - at
    mixed = (a + (b - a) * share for a, b in zip(scale[at], scale[at + 1], strict=True))
    return "#" + "".join(f"{round(channel):02x}" for channel in mixed)
