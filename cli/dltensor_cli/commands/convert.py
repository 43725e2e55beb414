"""`dlt convert`."""

import os
from collections.abc import Sequence
from typing import Unpack

from dltensor.formats.base import ReadKeywords
from dltensor.formats.registry import format_named
from dltensor.model.errors import UsageError
from dltensor.model.info import TensorInfo, shape_text
from dltensor.model.units import abbreviate, pluralize, size_text
from dltensor.model.urls import STREAM
from dltensor.ops.convert.api import convert
from dltensor.ops.convert.run import ConvertReport
from dltensor_cli import options
from dltensor_cli.options import argument, flag, option, reads_files
from dltensor_cli.render.changes import draw_changes, warn_of_losses
from dltensor_cli.render.figures import pace
from dltensor_cli.render.tensor_table import draw_tensors
from dltensor_cli.terminal import screen as terminal
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Span, stderr, stdout

_PATHS = argument("IN OUT", "The input and the output; with -o, only inputs.")
_RENAME = option("--rename s/OLD/NEW/", "Replace each match of a regex, as in sed -E. Repeatable.")
_SLICE = option("--slice [GLOB=]SLICE", "Take a part, as in numpy: '0:2,:,5'. Repeatable.")
_ISEL = option("--isel DIM=SLICE", "Cut a named dimension in all that has it. Repeatable.")
_TRANSPOSE = option("--transpose [GLOB=]AXES", "Reorder axes, as in 1,0. Repeatable.")
_RESHAPE = option("--reshape [GLOB=]SHAPE", "Reshape, as in 2x-1. Repeatable.")
_LORA = option("--lora ADAPTER[:SCALE]", "Add a LoRA adapter into the weights. Repeatable.")
_META = option("--meta KEY[:TYPE]=VALUE", "Set metadata, as in n:uint32=3. Repeatable.")
_DROP_META = option("--drop-meta GLOB", "Remove metadata. Repeatable.")


@reads_files
def command(
    paths: list[str] = _PATHS,
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    rename: list[str] | None = _RENAME,
    index: list[str] | None = _SLICE,
    isel: list[str] | None = _ISEL,
    transpose: list[str] | None = _TRANSPOSE,
    reshape: list[str] | None = _RESHAPE,
    dtype: str | None = options.DTYPE,
    cast: list[str] | None = options.CAST,
    overflow: str = options.OVERFLOW,
    stype: str | None = options.STYPE,
    drop_minus_zeros: bool = options.DROP_MINUS_ZEROS,
    output: str | None = option("--output -o OUT", "Merge all the inputs into this."),
    lora: list[str] | None = _LORA,
    average: bool = flag("--average", "Take the mean of the inputs' same-named floats."),
    weights: str | None = option("--weights A,B", "A factor for each input of an average."),
    concat: str | None = option("--concat AXIS", "Join the inputs along an axis or dimension."),
    stack: bool = flag("--stack", "Join the inputs along a new first axis."),
    to_format: str | None = options.TO_FORMAT,
    compress: str | None = options.COMPRESS,
    chunks: str | None = option("--chunks SHAPE", "Chunks for Zarr and HDF5, as in 256x-1."),
    shard_size: str | None = option("--shard-size SIZE", "Write shards and an index, as in 5GB."),
    meta: list[str] | None = _META,
    drop_meta: list[str] | None = _DROP_META,
    no_side_files: bool = flag("--no-side-files", "Into a folder, write the weights alone."),
    force: bool = options.FORCE,
    sync: bool = flag("--sync", "Wait until the output is safely on disk."),
    dry_run: bool = flag("--dry-run -n", "Show the plan, and write nothing."),
    verify: bool = flag("--verify", "Read the output back before it takes its name."),
    salvage: bool = flag("--salvage", "Write the tensors that are whole in a damaged input."),
    threads: int | None = options.THREADS,
    scheduler: str | None = option("--scheduler ADDRESS", "Run on a Dask cluster; or: local."),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Change a file's format, dtypes, storage types, names, shapes or shards, or combine files.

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
    writes_stdout = output == STREAM and not dry_run
    if writes_stdout:
        if as_json:
            raise UsageError("--json and the output cannot both go to standard output")
        if stdout().width is not None and to_format and not format_named(to_format).is_text:
            raise UsageError(f"{to_format} is binary, and standard output is a terminal; pipe it")
    with byte_progress("converting") as progress:
        report = convert(
            paths,
            output,
            include=include or None,
            exclude=exclude or (),
            rename=rename or (),
            slice=index or None,
            isel=isel or None,
            transpose=transpose or None,
            reshape=reshape or None,
            lora=lora or (),
            average=average,
            weights=weights,
            concat=concat,
            stack=stack,
            drop_metadata=drop_meta or (),
            dtype=dtype,
            shard_size=shard_size,
            verify=verify,
            scheduler=scheduler,
            cast=options.pairs(cast, "--cast", "GLOB=TYPE", split_last=True),
            overflow=overflow,
            stype=stype,
            drop_minus_zeros=drop_minus_zeros,
            salvage=salvage,
            compress=compress,
            metadata=options.pairs(meta, "--meta", "KEY=VALUE", split_last=False),
            chunks=chunks,
            to_format=to_format,
            side_files=not no_side_files,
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
    screen = stderr() if writes_stdout and not terminal.is_quiet else stdout()
    if dry_run:
        _draw_plan(report, compressed=compress is not None)
    elif output != STREAM:
        _draw_result(report)
    if side := [os.path.relpath(path, output) for path in report.side_files]:
        screen.line(f"  with {pluralize(len(side), 'side file')}: {abbreviate(side)}")
    if report.removed:
        verb = "would remove" if dry_run else "removed"
        screen.line(f"  {verb} what is left of the old set: {abbreviate(report.removed)}")
    draw_changes(screen, report.changes)


def _outputs(report: ConvertReport) -> tuple[Span, str]:
    """Return the output's name and a summary. Shards are named by their index, the last file."""
    name, folders = report.outputs[-1], sorted(set(map(os.path.dirname, report.outputs)))
    files = f" in {pluralize(len(report.outputs) - 1, 'file')}" if len(report.outputs) > 1 else ""
    if len(folders) > 1:  # a pipeline
        name, files = os.path.dirname(folders[0]), f" in {len(folders)} models"
    facts = f": {report.format}, {pluralize(len(report.tensors), 'tensor')}{files}"
    return (name, "bold"), facts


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
