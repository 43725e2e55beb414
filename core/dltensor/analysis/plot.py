"""Plots as PNG or SVG files, through matplotlib."""

from __future__ import annotations

import io
import os
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dltensor.files.atomic import check_file_path, whole_file
from dltensor.model.errors import UsageError
from dltensor.model.lazy import np, require

if TYPE_CHECKING:
    from dltensor.analysis.heatmap import Picture
    from dltensor.analysis.preview import Histogram

_KINDS = ("png", "svg")
_PANEL_INCHES = (6.2, 5.0)
# Past this, matplotlib's own arithmetic overflows.
_LARGEST = 1e300
_MOST_DRAWN, _LONGEST_LABEL = 20, 60
# The first number in a name that is not the end of a word, as that of `fc1` is.
_LAYER = re.compile(r"(?<![^\W_])[0-9]{1,9}(?![^\W_])")


class PlotFile:
    """Where a plot will go. Refuses at once, so that no long job ends with nowhere to put it."""

    def __init__(self, path: str, force: bool) -> None:
        self._path, self._force = path, force
        self._kind = os.path.splitext(path)[1].lower().lstrip(".")
        if self._kind not in _KINDS:
            raise UsageError("a plot's name must end in .png or .svg", path)
        check_file_path(path, force)
        require("matplotlib", "--plot")

    def save(self, sheet: Any) -> None:
        picture = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            sheet.savefig(picture, format=self._kind, dpi=110)
        with whole_file(self._path, self._force) as file:
            file.write_at(0, picture.getvalue())


def new_sheet(inches: tuple[float, float], title: str) -> Any:
    figures = require("matplotlib.figure", "--plot")
    sheet = figures.Figure(inches, layout="constrained")
    sheet.suptitle(_printable(title), parse_math=False)  # a name may hold dollar signs
    return sheet


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


def tensor_sheet(
    title: str, histogram: Histogram | None, picture: Picture | None, units: str = ""
) -> Any:
    panels = bool(histogram) + bool(picture)
    sheet = new_sheet((_PANEL_INCHES[0] * panels, _PANEL_INCHES[1]), title)
    if picture:
        _heatmap(sheet.add_subplot(1, panels, 1), picture)
    if histogram:
        _histogram(sheet.add_subplot(1, panels, panels), histogram, units)
    return sheet


def _heatmap(axes: Any, picture: Picture) -> None:
    scale = picture.scale
    name = "Greys" if picture.pattern else "RdBu_r" if scale.is_diverging else "viridis"
    colours = require("matplotlib", "--plot").colormaps[name].with_extremes(bad="magenta")
    cells = scale(picture.shown)
    if picture.pattern:  # a single stored value must show
        cells = np.where(picture.shown > 0, (cells + 1) / 2, 0)
    rows, columns = np.multiply(cells.shape, picture.block, dtype=np.float64)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = axes.imshow(
        cells, colours, aspect="auto", interpolation="nearest", vmin=0, vmax=1, extent=extent
    )
    axes.set(xlim=(-0.5, picture.shape[1] - 0.5), ylim=(picture.shape[0] - 0.5, -0.5))
    axes.set_ylabel(_printable(picture.labels[0]) or "row", parse_math=False)
    axes.set_xlabel(_printable(picture.labels[1]) or "column", parse_math=False)
    axes.locator_params(integer=True, min_n_ticks=1)
    if picture.pattern:
        axes.set_title("stored values")
        return
    gaps = "; magenta is missing, NaN or inf" if np.isnan(cells).any() else ""
    axes.set_title(picture.caption + gaps)
    levels = np.linspace(0, 1, 6) if len(scale.levels) == 2 else scale.levels
    values = np.interp(levels, scale.levels, np.clip(scale.values, -_LARGEST, _LARGEST))
    axes.figure.colorbar(image).set_ticks(levels, labels=[f"{value:.3g}" for value in values])


def _histogram(axes: Any, found: Histogram, units: str) -> None:
    moments = found.moments
    title = (
        f"mean {moments.mean:.4g}, std {moments.std:.4g}" if found.counts else "no finite values"
    )
    title += f"; not drawn: {found.not_drawn}" if found.not_drawn else ""
    axes.set(title=title, ylabel="count")
    axes.set_xlabel(_printable(units) or "value", parse_math=False)
    if found.counts:
        edges = np.clip(found.edges, -_LARGEST, _LARGEST)
        axes.stairs(
            found.counts, edges if edges[0] < edges[-1] else np.add(edges, [-0.5, 0.5]), fill=True
        )
        # Outliers are what people look for, and on a linear scale they would be invisible.
        if max(found.counts) > 1000 * min(filter(None, found.counts)):
            axes.set(yscale="log", ylim=(0.5, None))


def layers_sheet(title: str, figures: Mapping[str, Mapping[str, float]]) -> Any:
    """Draw each figure, given by tensor, along the layers. With no layers, draw bars."""
    sheet = new_sheet((2 * _PANEL_INCHES[0], _PANEL_INCHES[1] * len(figures)), title)
    for place, (label, by_name) in enumerate(figures.items(), 1):
        axes = sheet.add_subplot(len(figures), 1, place)
        values = {name: value for name, value in by_name.items() if abs(value) < _LARGEST}
        lines: dict[str, dict[int, float]] = {}
        for name, value in values.items():
            if layer := _LAYER.search(name):
                lines.setdefault(_LAYER.sub("*", name, 1), {})[int(layer[0])] = value
        if lines := {name: line for name, line in lines.items() if len(line) > 1}:
            _lines(axes, label, lines)
        else:
            names = sorted(values, key=lambda name: abs(values[name]))[-_MOST_DRAWN:]
            axes.barh(range(len(names)), [values[name] for name in names])
            axes.set_yticks(range(len(names)), map(_label, names), parse_math=False)
            axes.set(xlabel=label, title=_share(len(names), len(values), "tensors"))
    return sheet


def _lines(axes: Any, label: str, lines: dict[str, dict[int, float]]) -> None:
    names = sorted(lines, key=lambda name: -max(map(abs, lines[name].values())))[:_MOST_DRAWN]
    drawn = [
        axes.plot(*zip(*sorted(lines[name].items()), strict=True), ("o-", "s--")[at // 10])[0]
        for at, name in enumerate(names)
    ]
    every = [value for name in names for value in lines[name].values()]
    axes.set(xlabel="layer", ylabel=label, title=_share(len(names), len(lines), "kinds of tensor"))
    axes.locator_params("x", integer=True)
    if 0 < 30 * min(every) < max(every):
        axes.set_yscale("log")
    legend = axes.legend(
        drawn, map(_label, names), loc="upper left", bbox_to_anchor=(1, 1), fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _label(name: str) -> str:
    return _printable(name if len(name) <= _LONGEST_LABEL else f"...{name[-_LONGEST_LABEL:]}")


def _share(drawn: int, count: int, what: str) -> str:
    return f"the {drawn} largest of {count:,} {what}" if drawn < count else ""
