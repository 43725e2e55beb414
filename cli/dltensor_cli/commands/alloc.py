"""`dlt alloc`."""

from dltensor.memory.system import peak_resident_nbytes
from dltensor.model.errors import UsageError
from dltensor.model.units import size_text
from dltensor.ops.alloc import WORDS, AllocRequest
from dltensor.ops.convert.destination import Destination
from dltensor_cli import options
from dltensor_cli.options import argument, option
from dltensor_cli.render.changes import warn_of_losses
from dltensor_cli.render.placement import draw_load_report
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import stdout

_SPECS = argument("[NAME=]SHAPE[:DTYPE]...", "Such as w=1024x768:f16.", default=None)


def command(
    specs: list[str] | None = _SPECS,
    like: str | None = option("--like PATH", "Take this file's names, shapes and dtypes."),
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    fill: str | None = option(
        "--fill FILL",
        f"A number, or {', '.join(WORDS)}. By default zeros; if sparse, uniform.",
        completions=WORDS,
    ),
    seed: int = option("--seed N", "For random values.", default=0),
    device: str | None = options.DEVICE,
    stype: str | None = options.STYPE,
    density: float | None = option("--density X", "The share that is stored. By default 0.01."),
    output: str | None = option("--output -o OUT", "Save the tensors here."),
    to_format: str | None = options.TO_FORMAT,
    compress: str | None = options.COMPRESS,
    force: bool = options.FORCE,
    with_descriptors: bool = options.DLPACK,
    show_all: bool = options.UNFOLD,
    threads: int | None = options.THREADS,
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
) -> None:
    """Make dense or sparse tensors on a device, and perhaps save them.

    Example: dlt alloc w=1024x768:bf16 b=768 --fill normal --seed 7 -o layer.safetensors
    """
    target = None
    if output is not None:
        target = Destination.parse(output, to_format, compress=compress, force=force)
    elif to_format or compress:
        raise UsageError("--to and --compress describe the output; give one with -o")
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
