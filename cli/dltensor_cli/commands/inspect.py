"""`dlt inspect`."""

from functools import partial
from typing import Unpack

import typer

from dltensor.formats.base import ReadKeywords
from dltensor.model.errors import UsageError
from dltensor.model.info import TensorInfo
from dltensor.ops.inspect import FIGURES, NOT_HASHED, ORDERS, Inspection, inspect
from dltensor_cli import options
from dltensor_cli.options import flag, option, reads_files
from dltensor_cli.render.summary import ROLES, draw_others, draw_summary
from dltensor_cli.render.tensor_table import draw_tensors
from dltensor_cli.terminal import output
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Screen, stdout

# Any number of tensors can be tied to one name, so a long name is cut in their notes.
_LONGEST_NOTED_NAME = 200


@reads_files
def command(
    paths: list[str] = options.PATHS,
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    show_all: bool = flag("--all -a", "Unfold layers, and show all the metadata."),
    with_stats: bool = flag("--stats", "Read the values, and give their statistics."),
    with_hashes: bool = flag("--hash", "Read the values, and give each tensor's SHA-256."),
    with_descriptors: bool = options.DLPACK,
    order: str | None = option(
        "--sort KEY",
        f"name or size, or with --stats implied: {', '.join(FIGURES)}.",
        completions=[*ORDERS, *FIGURES],
    ),
    plot: str | None = option("--plot FILE", "Draw a figure across layers, in a .png or .svg."),
    force: bool = options.FORCE,
    as_tree: bool = flag("--tree", "Show the names as a tree, with sizes rolled up."),
    depth: int | None = option("--depth N", "Levels of the tree to show."),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Say what is in a file. Reads only the headers, unless values are asked for.

    Example: dlt inspect model.safetensors -i '*.mlp.*' --hash
    """
    if depth is not None and depth < 1:
        raise UsageError(f"--depth is {depth}; it must be 1 or more")
    as_tree = as_tree or depth is not None
    with_stats = with_stats or order in FIGURES or plot is not None
    if plot is not None:
        from dltensor.analysis.plot import PlotFile, layers_sheet

        if len(paths) > 1:
            raise UsageError("--plot draws one file, and several were given")
        plot_file = PlotFile(plot, force)
    if as_tree and (with_stats or with_hashes) and not as_json:
        raise UsageError("--tree shows sizes only; drop it to see --stats or --hash")

    def job(path: str) -> Inspection:
        with byte_progress("reading") as progress:
            report = inspect(
                path,
                include=include or None,
                exclude=exclude or (),
                hash=with_hashes,
                stats=with_stats,
                sort=order,
                dlpack=with_descriptors,
                progress=progress,
                **reading,
            )
        if plot is not None:
            keys = [order] if order and order in FIGURES else ["std", "absmax"]
            plot_file.save(layers_sheet(report.path, {key: report.figure(key) for key in keys}))
        return report

    draw = partial(_draw, show_all=show_all, order=order, as_tree=as_tree, depth=depth)
    code = output.report_each(paths, job, draw, as_json, debug)
    if plot is not None and not (code or as_json):
        stdout().line(("wrote ", "green"), (plot, "bold"))
    raise typer.Exit(code)


def _draw(
    report: Inspection, show_all: bool, order: str | None, as_tree: bool, depth: int | None
) -> None:
    screen, unfolded = stdout(), show_all or report.hashes is not None
    draw_summary(screen, report, show_all)
    if report.tensors:
        screen.line()
        if as_tree:
            from dltensor_cli.render.tree import draw_tree

            draw_tree(screen, report.tensors, report.ties, depth, unfolded, order == "size")
        else:
            _draw_table(screen, report, unfolded, order)
    if report.descriptors:
        from dltensor_cli.render.placement import draw_descriptors

        screen.line()
        draw_descriptors(screen, report.descriptors)
    draw_others(screen, report, show_all)
    if report.findings is not None:
        from dltensor_cli.render.findings import draw_findings

        screen.line()
        nothing = "Nothing stands out: no NaN, inf, outlier or tensor of one value."
        screen.line(("What stands out:", "bold") if report.findings else (nothing, "green"))
        draw_findings(screen, report.findings, show_all)


def _draw_table(screen: Screen, report: Inspection, unfolded: bool, order: str | None) -> None:
    dims = {name: labels.dims for name, labels in report.labels.items()}
    units = {name: labels.units for name, labels in report.labels.items()}
    extras = {"units": lambda info: units.get(info.name, "")} if any(units.values()) else {}
    extras["note"] = lambda info: _note(report, info)
    if (hashes := report.hashes) is not None:
        digits = 64 if screen.width is None or screen.width >= 140 else 12
        extras["sha256"] = lambda info: (hashes[info.name] or "")[:digits]
    if report.stats is None:
        draw_tensors(screen, report.tensors, extras, unfolded, order=order, dims=dims)
    else:
        from dltensor_cli.render.stats_table import draw_stats

        draw_stats(screen, report.tensors, report.stats, extras, unfolded, order, dims)


def _note(report: Inspection, info: TensorInfo) -> str:
    notes = [ROLES.get(info.name[:4])]
    if info.name in report.ties:
        notes.append(f"tied to {report.ties[info.name][:_LONGEST_NOTED_NAME]}")
    if info.name in report.unreadable:
        notes.append(f"unreadable: {report.unreadable[info.name]}")
    if report.hashes is not None and report.hashes[info.name] is None:
        notes.append(NOT_HASHED)
    return ", ".join(filter(None, notes))
