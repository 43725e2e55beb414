"""`dlt show`."""

import os
from typing import Annotated, Unpack

import numpy as np
import typer

from dltensor.analysis.preview import Excerpt
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.model.info import shape_text
from dltensor.model.storage import DENSE
from dltensor.ops.show import Preview, show
from dltensor_cli import options
from dltensor_cli.options import reads_files
from dltensor_cli.render import pictures
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Screen, stderr, stdout

_BINS, _PLOTTED_BINS, _PLOTTED_CELLS = 20, 100, (600, 600)


@reads_files
def command(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, folder, store or URL.")],
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The tensor, if there are several.")
    ] = None,
    index: options.Slice = None,
    with_histogram: Annotated[bool, typer.Option("--hist", help="Draw a histogram.")] = False,
    with_heatmap: Annotated[
        bool, typer.Option("--heatmap", help="Draw it as a picture; if sparse, its pattern.")
    ] = False,
    plot: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Draw in this .png or .svg instead."),
    ] = None,
    force: options.Force = False,
    in_full: Annotated[bool, typer.Option("--all", "-a", help="Print every value.")] = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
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
        plot_file.save(tensor_sheet(heading, found.histogram, found.picture))
    if found.warning:
        stderr().warn(found.warning)
    if as_json:
        emit(found.to_json() | {"outputs": [plot] if plot else []})
    elif plot is not None:
        screen.line(("wrote ", "green"), (plot, "bold"))
    else:
        screen.line((title, "bold"))
        if found.excerpt:
            _draw_values(screen, found.excerpt, found.shape)
        if found.picture:
            pictures.draw_heatmap(screen, found.picture)
        if found.histogram:
            pictures.draw_histogram(screen, found.histogram)


def _title(found: Preview, index: str | None) -> str:
    stored = found.stored
    storage = "" if stored.stype == DENSE else f", {stored.stype}"
    part = "" if index is None else f"; [{index.strip('[]')}] has shape {shape_text(found.shape)}"
    return f"{stored.name}: {stored.dtype} {shape_text(stored.shape)}{storage}{part}"


def _draw_values(screen: Screen, excerpt: Excerpt, shape: tuple[int, ...]) -> None:
    """numpy does the eliding, given a stand-in with one spare value in each gap."""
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
