"""`dlt show`."""

import os
from contextlib import ExitStack
from typing import Annotated, Any, Unpack

import numpy as np
import typer

from dltensor.analysis import preview
from dltensor.analysis.preview import Excerpt
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.model import urls
from dltensor.model.errors import located
from dltensor.model.info import TensorInfo, shape_text
from dltensor.model.storage import DENSE
from dltensor.transforms.metadata import packing_note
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
    screen, excerpt, histogram, picture = stdout(), None, None, None
    if plot is not None:
        from dltensor.analysis.plot import PlotFile, tensor_sheet

        plot_file = PlotFile(plot, force)
        if not (with_histogram or with_heatmap):
            with_histogram = with_heatmap = True
    with ExitStack() as resources, located(path), byte_progress("reading") as progress:
        contents = open_contents(path, ReadOptions(**reading), resources)
        stored = preview.pick(contents, name, include or (), exclude or ())
        entry = preview.part_of(stored, index)
        if with_histogram:
            histogram = preview.histogram_of(entry, _PLOTTED_BINS if plot else _BINS, progress)
        if with_heatmap:
            room = _PLOTTED_CELLS if plot else pictures.heatmap_room(screen)
            picture = preview.picture_of(entry, room, progress)
        if not (histogram or picture):
            excerpt = preview.excerpt(entry, in_full)
    title = _title(stored.info, index, entry.info)
    if plot is not None:
        heading = f"{os.path.basename(urls.shown(path))}: {title}"
        plot_file.save(tensor_sheet(heading, histogram, picture))
    if note := packing_note(contents.flat_metadata(), stored.name):
        stderr().warn(note)
    if as_json:
        record: dict[str, Any] = {"path": urls.shown(path), **stored.info.to_json()}
        record["shown_shape"] = entry.shape
        record |= excerpt.to_json() if excerpt else {}
        record |= {"histogram": histogram.to_json()} if histogram else {}
        record |= {"heatmap": picture.to_json()} if picture else {}
        emit(record | {"outputs": [plot] if plot else []})
    elif plot is not None:
        screen.line(("wrote ", "green"), (plot, "bold"))
    else:
        screen.line((title, "bold"))
        if excerpt:
            _draw_values(screen, excerpt, entry.shape)
        if picture:
            pictures.draw_heatmap(screen, picture)
        if histogram:
            pictures.draw_histogram(screen, histogram)


def _title(stored: TensorInfo, index: str | None, part: TensorInfo) -> str:
    storage = "" if stored.stype == DENSE else f", {stored.stype}"
    title = f"{stored.name}: {stored.dtype} {shape_text(stored.shape)}{storage}"
    return (
        title
        if index is None
        else f"{title}; [{index.strip('[]')}] has shape {shape_text(part.shape)}"
    )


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
