"""`dlt convert`."""

from typing import Annotated, Unpack

import typer

from dltensor.formats.options import ReadKeywords
from dltensor.model.errors import UsageError
from dltensor.model.info import TensorInfo
from dltensor.model.units import counted, duration_text, rate_text, size_text
from dltensor.ops.convert import ConvertReport, convert
from dltensor_cli import options
from dltensor_cli.changes import draw_changes, warn_of_losses
from dltensor_cli.json_output import emit
from dltensor_cli.progress import byte_progress
from dltensor_cli.reading_options import reads_files
from dltensor_cli.screen import stdout
from dltensor_cli.tensor_table import draw_tensors

# Below this, a rate says more about start-up than about the disk.
_RATE_FROM_BYTES = 1 << 24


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
        typer.Option("--rename", metavar="s/OLD/NEW/", help="Rename by regex. Repeatable."),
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
    meta: Annotated[
        list[str] | None,
        typer.Option("--meta", metavar="KEY=VALUE", help="Set metadata. Repeatable."),
    ] = None,
    to_format: options.ToFormat = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Show the plan, and write nothing.")
    ] = False,
    force: options.Force = False,
    sync: Annotated[
        bool, typer.Option("--sync", help="Wait until the output is safely on disk.")
    ] = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Change a file's format, dtypes, storage types or names. Nothing is lost in silence.

    Example: dlt convert model.safetensors model.h5 --dtype bfloat16
    """
    if output is None:
        if len(paths) != 2:
            hint = (
                "name the output too" if len(paths) < 2 else "to merge several inputs, use -o OUT"
            )
            raise UsageError(f"expected IN and OUT, and got {counted(len(paths), 'path')}; {hint}")
        paths, output = paths[:1], paths[1]
    with byte_progress("converting") as progress:
        report = convert(
            paths,
            output,
            include=include or (),
            exclude=exclude or (),
            rename=rename or (),
            dtype=dtype,
            cast=options.pairs(cast, "--cast", "GLOB=TYPE", split_last=True),
            overflow=overflow,
            stype=stype,
            compress=compress,
            meta=options.pairs(meta, "--meta", "KEY=VALUE", split_last=False),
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
    if dry_run:
        _draw_plan(report, compressed=compress is not None)
    else:
        _draw_result(report)
    draw_changes(report.changes)


def _draw_result(report: ConvertReport) -> None:
    pace = f" in {duration_text(report.elapsed_ns)}"
    if report.nbytes >= _RATE_FROM_BYTES:
        pace += f" ({rate_text(report.nbytes / report.elapsed_ns * 1e9)})"
    facts = f": {report.format}, {counted(len(report.tensors), 'tensor')}"
    size = f", {size_text(report.nbytes)}"
    stdout().line(("wrote ", "green"), (report.outputs[0], "bold"), facts, size, pace)


def _draw_plan(report: ConvertReport, compressed: bool) -> None:
    tensors = report.tensors
    before = {new.name: old for old, new in zip(report.sources, tensors, strict=True)}

    def was(new: TensorInfo) -> str:
        old = before[new.name]
        pairs = (old.name, new.name), (old.dtype, new.dtype), (old.stype, new.stype)
        return ", ".join(str(earlier) for earlier, later in pairs if earlier != later)

    draw_tensors(stdout(), tensors, {"was": was}, unfolded=False)
    size = f"about {size_text(report.nbytes)}{' before compression' if compressed else ''}"
    facts = f": {report.format}, {counted(len(tensors), 'tensor')}, {size}"
    stdout().line()
    stdout().line(("would write ", "yellow"), (report.outputs[0], "bold"), facts)
