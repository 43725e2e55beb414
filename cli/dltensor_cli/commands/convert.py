"""`dlt convert`."""

from collections.abc import Sequence
from typing import Annotated, Unpack

import typer

from dltensor.formats.base import ReadKeywords
from dltensor.formats.registry import format_named
from dltensor.model.errors import UsageError
from dltensor.model.info import TensorInfo, shape_text
from dltensor.model.units import abbreviate, pluralize, size_text
from dltensor.model.urls import STREAM
from dltensor.ops.convert.api import ConvertReport, convert
from dltensor_cli import options
from dltensor_cli.options import reads_files
from dltensor_cli.render.changes import draw_changes, warn_of_losses
from dltensor_cli.render.figures import pace
from dltensor_cli.render.tensor_table import draw_tensors
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Span, stderr, stdout


@reads_files
def command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="IN OUT", help="The input and the output; with -o, only inputs."),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Merge all the inputs into this."),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(
            "--rename",
            metavar="s/OLD/NEW/",
            help="Replace each match of a regex, as in sed -E. Repeatable.",
        ),
    ] = None,
    index: options.Slice = None,
    transpose: Annotated[
        str | None, typer.Option("--transpose", metavar="AXES", help="Reorder axes, as in 1,0.")
    ] = None,
    reshape: Annotated[
        str | None, typer.Option("--reshape", metavar="SHAPE", help="Reshape, as in 2x-1.")
    ] = None,
    dtype: options.CastFloats = None,
    cast: options.Casts = None,
    overflow: options.Overflow = "error",
    stype: options.Stype = None,
    compress: options.Compress = None,
    chunks: Annotated[
        str | None,
        typer.Option("--chunks", metavar="SHAPE", help="Chunks for Zarr and HDF5, as in 256x-1."),
    ] = None,
    shard_size: Annotated[
        str | None,
        typer.Option("--shard-size", metavar="SIZE", help="Write shards and an index, as in 5GB."),
    ] = None,
    meta: Annotated[
        list[str] | None,
        typer.Option("--meta", metavar="KEY=VALUE", help="Set metadata. Repeatable."),
    ] = None,
    to_format: options.ToFormat = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Show the plan, and write nothing.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the output back before it takes its name.")
    ] = False,
    force: options.Force = False,
    sync: Annotated[
        bool, typer.Option("--sync", help="Wait until the output is safely on disk.")
    ] = False,
    threads: options.Threads = None,
    scheduler: Annotated[
        str | None,
        typer.Option("--scheduler", metavar="ADDRESS", help="Run on a Dask cluster; or: local."),
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Change a file's format, dtypes, storage types, names, shapes or shards.

    Example: dlt convert model.safetensors model.h5 --dtype bfloat16
    """
    if output is None:
        if len(paths) != 2:
            hint = (
                "name the output too" if len(paths) < 2 else "to merge several inputs, use -o OUT"
            )
            raise UsageError(
                f"expected IN and OUT, and got {pluralize(len(paths), 'path')}; {hint}"
            )
        paths, output = paths[:1], paths[1]
    if output == STREAM and (as_json or stdout().width is not None) and not dry_run:
        _check_stdout(as_json, to_format)
    with byte_progress("converting") as progress:
        report = convert(
            paths,
            output,
            include=include or None,
            exclude=exclude or (),
            rename=rename or (),
            slice=index,
            transpose=transpose,
            reshape=reshape,
            dtype=dtype,
            shard_size=shard_size,
            verify=verify,
            scheduler=scheduler,
            cast=options.pairs(cast, "--cast", "GLOB=TYPE", split_last=True),
            overflow=overflow,
            stype=stype,
            compress=compress,
            metadata=options.pairs(meta, "--meta", "KEY=VALUE", split_last=False),
            chunks=chunks,
            to_format=to_format,
            force=force,
            sync=sync,
            dry_run=dry_run,
            threads=threads,
            progress=progress,
            **reading,
        )
    warn_of_losses(report.changes)
    if as_json:
        emit(report.to_json())
        return
    screen = stderr() if output == STREAM and not dry_run else stdout()
    if dry_run:
        _draw_plan(report, compressed=compress is not None)
    elif output != STREAM:
        _draw_result(report)
    if report.removed:
        verb = "would remove" if dry_run else "removed"
        screen.line(f"  {verb} what is left of the old set: {abbreviate(report.removed)}")
    draw_changes(screen, report.changes)


def _check_stdout(as_json: bool, to_format: str | None) -> None:
    if as_json:
        raise UsageError("--json and the output cannot both go to standard output")
    if to_format and not format_named(to_format).is_text:
        raise UsageError(f"{to_format} is binary, and standard output is a terminal; pipe it")


def _outputs(report: ConvertReport) -> tuple[Span, str]:
    """A set of files goes by its index, which comes last."""
    files = f" in {pluralize(len(report.outputs) - 1, 'file')}" if len(report.outputs) > 1 else ""
    facts = f": {report.format}, {pluralize(len(report.tensors), 'tensor')}{files}"
    return (report.outputs[-1], "bold"), facts


def _draw_result(report: ConvertReport) -> None:
    took = pace(report.nbytes, report.elapsed_ns)
    size, verified = f", {size_text(report.nbytes)}", ", verified" if report.verified else ""
    stdout().line(("wrote ", "green"), *_outputs(report), size, took, verified)


def _draw_plan(report: ConvertReport, compressed: bool) -> None:
    tensors = report.tensors
    before = {new.name: old for old, new in zip(report.sources, tensors, strict=True)}

    def was(new: TensorInfo) -> str:
        old = before[new.name]
        words = [old.name] if old.name != new.name else []
        words += [old.dtype.name] if old.dtype != new.dtype else []
        words += [shape_text(old.shape)] if old.shape != new.shape else []
        return ", ".join([*words, old.stype] if old.stype != new.stype else words)

    def earlier_size(group: Sequence[TensorInfo]) -> str:
        nbytes = sum(before[info.name].nbytes for info in group)
        return "" if nbytes == sum(info.nbytes for info in group) else size_text(nbytes)

    draw_tensors(stdout(), tensors, {"was": was}, False, {"old size": earlier_size})
    size = f"about {size_text(report.nbytes)}{' before compression' if compressed else ''}"
    stdout().line()
    stdout().line(("would write ", "yellow"), *_outputs(report), f", {size}")
