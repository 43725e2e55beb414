"""Plots as PNG or SVG files, through matplotlib."""

from __future__ import annotations

import io
import os
import warnings
from typing import TYPE_CHECKING, Any

from dltensor.files.atomic import check_file_path, whole_file
from dltensor.model.errors import UsageError
from dltensor.model.info import shape_text
from dltensor.model.lazy import np, require

if TYPE_CHECKING:
    from dltensor.analysis.preview import Histogram, Picture

_KINDS = ("png", "svg")
_PANEL_INCHES = (6.2, 5.0)
# Past this, matplotlib's own arithmetic overflows.
_LARGEST = 1e300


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
    low, high = np.clip(picture.span, -_LARGEST, _LARGEST)
    name = "Greys" if picture.pattern else "RdBu_r" if low < 0 < high else "viridis"
    colours = require("matplotlib", "--plot").colormaps[name].with_extremes(bad="magenta")
    cells = np.clip(picture.cells, -_LARGEST, _LARGEST)
    if picture.pattern:  # a single stored value must show
        cells, low = np.where(cells > 0, cells, np.nan), -high
        colours = colours.with_extremes(bad="white")
    rows, columns = np.multiply(cells.shape, picture.block, dtype=np.float64)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = axes.imshow(
        cells, colours, aspect="auto", interpolation="nearest", vmin=low, vmax=high, extent=extent
    )
    axes.set(xlim=(-0.5, picture.shape[1] - 0.5), ylim=(picture.shape[0] - 0.5, -0.5))
    axes.set_ylabel(_printable(picture.labels[0]) or "row", parse_math=False)
    axes.set_xlabel(_printable(picture.labels[1]) or "column", parse_math=False)
    axes.locator_params(integer=True, min_n_ticks=1)
    if picture.pattern:
        axes.set_title("stored values")
        return
    what = "values" if picture.block == (1, 1) else f"mean of each {shape_text(picture.block)}"
    axes.set_title(what + ("; magenta is missing, NaN or inf" if np.isnan(cells).any() else ""))
    axes.figure.colorbar(image, extend="both" if ((cells < low) | (cells > high)).any() else None)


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
