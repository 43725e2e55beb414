"""`dlt load`."""

from typing import Unpack

from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.memory.system import peak_resident_nbytes
from dltensor.model import urls
from dltensor.model.shared_names import SCHEME
from dltensor.ops.load import LoadRequest
from dltensor.transforms.edits import Edits
from dltensor_cli import options
from dltensor_cli.options import argument, flag, option, reads_files
from dltensor_cli.render.changes import warn_of_losses
from dltensor_cli.render.placement import draw_load_report
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import stdout


@reads_files
def command(
    path: str = argument("PATH", "A file, shard index, model folder or shm://NAME."),
    device: str | None = options.DEVICE,
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    dtype: str | None = options.DTYPE,
    cast: list[str] | None = options.CAST,
    overflow: str = options.OVERFLOW,
    stype: str | None = options.STYPE,
    drop_minus_zeros: bool = options.DROP_MINUS_ZEROS,
    mmap: bool = flag("--mmap", "Map the file, copy-on-write, where it is stored plainly."),
    verify: bool = flag("--verify", "Read the tensors back, and compare with the file."),
    keep: str | None = option("--keep NAME", "Leave them in shared memory, as shm://NAME."),
    force: bool = flag("--force -f", "Replace a kept model."),
    with_descriptors: bool = options.DLPACK,
    show_all: bool = options.UNFOLD,
    threads: int | None = options.THREADS,
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Put a file's tensors on a device, and report the time and memory that it took.

    Example: dlt load model.safetensors --device cuda:0 --dtype float16 --verify
    """
    casts = options.pairs(cast, "--cast", "GLOB=TYPE", split_last=True)
    edits = Edits.parse(
        include or None, exclude or (), (), dtype, casts, overflow, stype, drop_minus_zeros
    )
    with byte_progress("loading") as progress:
        report = LoadRequest(
            path,
            device,
            edits,
            ReadOptions(**reading),
            threads,
            progress,
            verify,
            keep,
            force,
            mmap,
        ).run()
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
