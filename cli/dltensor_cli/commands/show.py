"""`dlt show`."""

import os
from typing import Unpack

import numpy as np

from dltensor.analysis.preview import Excerpt, StoredValues
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.model.info import index_text, shape_text
from dltensor.model.storage import DENSE
from dltensor.ops.show import Preview, show
from dltensor_cli import options
from dltensor_cli.options import argument, flag, option, reads_files
from dltensor_cli.render import pictures
from dltensor_cli.terminal.columns import Columns
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import AND_MORE, Screen, stderr, stdout

_BINS, _PLOTTED_BINS, _PLOTTED_CELLS = 20, 100, (600, 600)


@reads_files
def command(
    path: str = argument("PATH", "A file, folder, store or URL."),
    name: str | None = argument(
        "[NAME]",
        "The tensor, or a part of its name.",
        default=None,
        autocompletion=options.tensor_names,
    ),
    index: str | None = options.SLICE,
    with_histogram: bool = flag("--hist", "Draw a histogram."),
    with_heatmap: bool = flag("--heatmap", "Draw it as a picture; if sparse, its pattern."),
    plot: str | None = option("--plot FILE", "Draw in this .png or .svg instead."),
    force: bool = options.FORCE,
    in_full: bool = flag("--all -a", "Print every value."),
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Show a tensor's values, as numbers or a picture. Numbers are read only if printed.

    Example: dlt show model.safetensors embed.weight --slice '0:2,:8'
    """
    screen = stdout()
    if plot is not None:
        from dltensor.analysis.plot import PlotFile, tensor_sheet

        plot_file = PlotFile(plot, force)
        if not (with_histogram or with_heatmap):
            with_histogram = with_heatmap = True
    bins, cells = (
        (_PLOTTED_BINS, _PLOTTED_CELLS) if plot else (_BINS, pictures.heatmap_room(screen))
    )
    with byte_progress("reading") as progress:
        found = show(
            path,
            ReadOptions(**reading),
            name,
            include=include or (),
            exclude=exclude or (),
            index=index,
            bins=bins if with_histogram else None,
            cells=cells if with_heatmap else None,
            in_full=in_full,
            progress=progress,
        )
    title = _title(found, index)
    if plot is not None:
        heading = f"{os.path.basename(found.path)}: {title}"
        plot_file.save(tensor_sheet(heading, found.histogram, found.picture, found.labels.units))
    if found.warning:
        stderr().warn(found.warning)
    if as_json:
        emit(found.to_json() | {"outputs": [plot] if plot else []})
    elif plot is not None:
        screen.line(("wrote ", "green"), (plot, "bold"))
    else:
        screen.line((title, "bold"))
        if found.stored_values:
            _draw_stored(screen, found.stored_values)
        elif found.excerpt:
            _draw_values(screen, found.excerpt, found.shape)
        if found.picture:
            pictures.draw_heatmap(screen, found.picture, cells)
        if found.histogram:
            pictures.draw_histogram(screen, found.histogram)
        if index is not None and (found.picture or found.stored_values):
            screen.line(("indexes count from the start of the slice", "dim"))
        if found.stored.dtype.kind == "complex" and (found.picture or found.histogram):
            screen.line(("complex values are drawn as their magnitudes", "dim"))


def _title(found: Preview, index: str | None) -> str:
    stored = found.stored
    storage = "" if stored.stype == DENSE else f", {stored.stype}"
    units = found.labels.units and f", in {found.labels.units}"
    whole, shown = shape_text(stored.shape, found.labels.dims), shape_text(found.shape, found.dims)
    part = "" if index is None else f"; [{index.strip('[]')}] has shape {shown}"
    return f"{stored.name}: {stored.dtype} {whole}{storage}{units}{part}"


def _draw_stored(screen: Screen, stored: StoredValues) -> None:
    rows = [[index_text(at), str(value)] for at, value in zip(*stored[:2], strict=True)]
    Columns(("index", "stored value"), rows, right=("stored value",)).draw(screen)
    if hidden := stored.total - len(rows):
        screen.line((AND_MORE.format(hidden), "dim"))


def _draw_values(screen: Screen, excerpt: Excerpt, shape: tuple[int, ...]) -> None:
    """Print an excerpt. One dummy value in each gap makes numpy write its `...` there."""
    values, edge = excerpt.values, None
    for axis, dim in enumerate(shape if values.size else ()):
        if values.shape[axis] < dim:
            edge = values.shape[axis] // 2
            values = np.insert(values, edge, 0, axis)
    text = np.array2string(
        values,
        max_line_width=screen.width or 10**9,
        threshold=0 if edge else values.size,
        edgeitems=edge or 0,
    )
    for line in text.split("\n"):
        screen.line(line)
