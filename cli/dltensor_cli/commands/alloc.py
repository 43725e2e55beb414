"""`dlt alloc`."""

from typing import Annotated

import typer

from dltensor.memory.system import peak_resident_nbytes
from dltensor.model.errors import UsageError
from dltensor.model.units import size_text
from dltensor.ops.alloc import WORDS, AllocRequest
from dltensor.ops.convert.destination import Destination
from dltensor_cli import options
from dltensor_cli.render.changes import warn_of_losses
from dltensor_cli.render.placement import draw_load_report
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import stdout


def command(
    specs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]SHAPE[:DTYPE]...", help="Such as w=1024x768:f16."),
    ] = None,
    like: Annotated[
        str | None,
        typer.Option("--like", metavar="PATH", help="Take this file's names, shapes and dtypes."),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    fill: Annotated[
        str | None,
        typer.Option(
            "--fill",
            metavar="FILL",
            autocompletion=lambda: list(WORDS),
            help=f"A number, or {', '.join(WORDS)}. By default zeros; if sparse, uniform.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="For random values.")] = 0,
    device: options.OnDevice = None,
    stype: options.Stype = None,
    density: Annotated[
        float | None,
        typer.Option("--density", metavar="X", help="The share that is stored. By default 0.01."),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="Save the tensors here.")
    ] = None,
    to_format: options.ToFormat = None,
    compress: options.Compress = None,
    force: options.Force = False,
    with_descriptors: options.Dlpack = False,
    show_all: options.Unfold = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Make dense or sparse tensors on a device, and perhaps save them.

    Example: dlt alloc w=1024x768:bf16 b=768 --fill normal --seed 7 -o layer.safetensors
    """
    if output is None and (to_format or compress):
        raise UsageError("--to and --compress describe the output; give one with -o")
    target = (
        None
        if output is None
        else Destination.parse(output, to_format, compress=compress, force=force)
    )
    with byte_progress("filling") as progress:
        report, saved = AllocRequest(
            specs=specs or (),
            like=like,
            include=include or (),
            exclude=exclude or (),
            device=device or "cpu",
            fill=fill,
            seed=seed,
            stype=stype,
            density=density,
            output=target,
            threads=threads,
            progress=progress,
        ).run()
    warn_of_losses(report.changes)
    if as_json:
        more = {"outputs": saved.outputs if saved else [], "peak_nbytes": peak_resident_nbytes()}
        emit(report.to_json(with_descriptors) | more)
        return
    draw_load_report("allocated", report, show_all, with_descriptors)
    if saved:
        facts = f": {saved.format}, {size_text(saved.nbytes)}"
        stdout().line(("wrote ", "green"), (saved.outputs[0], "bold"), facts)
