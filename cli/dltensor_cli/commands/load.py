"""`dlt load`."""

from typing import Annotated, Unpack

import typer

from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.memory.system import peak_resident_nbytes
from dltensor.model import urls
from dltensor.model.shared_names import SCHEME
from dltensor.ops.load import LoadRequest
from dltensor.transforms.edits import Edits
from dltensor_cli import options
from dltensor_cli.options import reads_files
from dltensor_cli.render.changes import warn_of_losses
from dltensor_cli.render.placement import draw_load_report
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import stdout


@reads_files
def command(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, shard index, model folder or shm://NAME.")
    ],
    device: options.OnDevice = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    dtype: options.CastFloats = None,
    cast: options.Casts = None,
    overflow: options.Overflow = "error",
    stype: options.Stype = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read the tensors back, and compare with the file.")
    ] = False,
    keep: Annotated[
        str | None,
        typer.Option("--keep", metavar="NAME", help="Leave them in shared memory, as shm://NAME."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace a kept model.")] = False,
    with_descriptors: options.Dlpack = False,
    show_all: options.Unfold = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Put a file's tensors on a device, and report the time and memory that it took.

    Example: dlt load model.safetensors --device cuda:0 --dtype float16 --verify
    """
    casts = options.pairs(cast, "--cast", "GLOB=TYPE", split_last=True)
    edits = Edits.parse(include or None, exclude or (), (), dtype, casts, overflow, stype)
    with byte_progress("loading") as progress:
        job = LoadRequest(
            path, device, edits, ReadOptions(**reading), threads, progress, verify, keep, force
        )
        report = job.run()
    warn_of_losses(report.changes)
    name = None if keep is None else keep.removeprefix(SCHEME)
    if as_json:
        more = {"path": urls.shown(path), "verified": verify, "kept": name and SCHEME + name}
        emit(report.to_json(with_descriptors) | more | {"peak_nbytes": peak_resident_nbytes()})
        return
    draw_load_report("loaded", report, show_all, with_descriptors)
    if verify:
        stdout().line("  verified: every bit on the device is as expected")
    if name:
        stdout().line("  kept as ", (SCHEME + name, "bold"), f"; `dlt free {name}` drops it")
