"""Declares options and arguments for typer, and holds those that several commands share."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import Callable, Collection
from typing import Any

import typer

from dltensor.model.device import HOST_KINDS, NUMBERED_KINDS
from dltensor.model.dtype import NUMERIC
from dltensor.model.errors import DltError, UsageError
from dltensor.model.storage import StorageType
from dltensor_cli.terminal import screen

DEVICE_NAMES = [*HOST_KINDS, *(f"{kind}:0" for kind in NUMBERED_KINDS)]


def option(
    usage: str, text: str, default: object = None, completions: Collection[str] = (), **more: Any
) -> Any:
    """Declare an option. `usage` is its flags and then any metavar, as in "--output -o OUT"."""
    flags = usage.split()
    metavar = None if flags[-1].startswith("-") else flags.pop()
    if completions:
        more["autocompletion"] = lambda: list(completions)
    return typer.Option(default, *flags, metavar=metavar, help=text, **more)


def flag(usage: str, text: str, **more: Any) -> Any:
    return option(usage, text, default=False, **more)


def argument(metavar: str, text: str, default: object = ..., **more: Any) -> Any:
    return typer.Argument(default, metavar=metavar, help=text, **more)


def format_names() -> list[str]:
    from dltensor.formats.registry import FORMATS

    return list(FORMATS)


def tensor_names(ctx: typer.Context) -> list[str]:
    """Complete the names in the first local file on the command line."""
    import dltensor

    given = [ctx.params.get(key) for key in ("path", "paths", "a", "like")] + ctx.args
    words = (word for each in given if each for word in ([each] if isinstance(each, str) else each))
    for path in filter(os.path.exists, words):
        with contextlib.suppress(DltError), dltensor.open(path) as file:
            return [name for name in file if name.isprintable()]
    return []


PATHS = argument("PATH...", "Files, model folders, stores or URLs.")
INCLUDE = option(
    "--include -i GLOB", "Only these tensors. Repeatable.", autocompletion=tensor_names
)
EXCLUDE = option("--exclude -x GLOB", "Not these tensors. Repeatable.", autocompletion=tensor_names)
TO_FORMAT = option(
    "--to FORMAT", "Write this format, whatever the suffix.", autocompletion=format_names
)
DTYPE = option(
    "--dtype TYPE",
    "Cast the float tensors, or the only tensor; ids and masks stay.",
    completions=sorted(dtype.name for dtype in NUMERIC),
)
OVERFLOW = option(
    "--overflow RULE",
    "For values that do not fit: error, saturate or allow.",
    default="error",
    completions=("error", "saturate", "allow"),
)
DROP_MINUS_ZEROS = flag("--drop-minus-zeros", "Make -0.0 zero, so that sparse types omit it.")
STYPE = option(
    "--stype TYPE",
    "Storage type: dense, csr, row_sparse, csc or coo.",
    completions=list(StorageType),
)
CAST = option("--cast GLOB=TYPE", "Cast whatever matches. Repeatable.")
COMPRESS = option("--compress CODEC[:N]", "Compress, as in gzip or gzip:9.")
DEVICE = option(
    "--device DEVICE",
    "cpu (the default), cpu_pinned, cpu_shared, opencl:N or cuda:N.",
    completions=DEVICE_NAMES,
)
SLICE = option("--slice SLICE", "Take a part, as in numpy: '0:2,:,5' or '::-1'.")
DLPACK = flag("--dlpack", "Show each tensor's DLPack descriptor.")
UNFOLD = flag("--all -a", "Unfold repeated layers.")
FORCE = flag("--force -f", "Replace an existing output.")
THREADS = option("--threads N", "Threads to use. By default the cores, up to 8.")
JSON = flag("--json", "Print JSON, for programs.")
# `main` looks for this flag itself, because it has to know even when parsing fails.
DEBUG = flag("--debug", "Show tracebacks.")


def pairs(items: list[str] | None, name: str, form: str, *, split_last: bool) -> dict[str, str]:
    """Parse repeated `LEFT=RIGHT` options. The order is that of each key's last mention."""
    found: dict[str, str] = {}
    for item in items or ():
        left, equals, right = item.rpartition("=") if split_last else item.partition("=")
        if not left or not equals:
            raise UsageError(f'{name} "{item}" must look like {form}')
        found.pop(left, None)
        found[left] = right
    return found


_read_option = functools.partial(option, rich_help_panel="Reading")


def _read_options(
    *,
    decode: bool = _read_option(
        "--decode", "Give the tensors meant: apply scales and unpack codes.", default=False
    ),
    stored: bool = _read_option(
        "--stored", "Ignore encodings: take every tensor as it is stored.", default=False
    ),
    from_format: str | None = _read_option(
        "--from FORMAT", "Read as this format.", autocompletion=format_names
    ),
    delimiter: str | None = _read_option(
        "--delimiter CHAR", "Text: the separator; also tab or space."
    ),
    decimal: str | None = _read_option("--decimal CHAR", "Text: the decimal mark, . or ,"),
    header: bool | None = _read_option(
        "--header/--no-header", "Text: whether the first row is headings."
    ),
    encoding: str | None = _read_option("--encoding NAME", "Text: the encoding, as in cp1251."),
    raw: str | None = _read_option("--raw DTYPE:SHAPE", "Read bare bytes, as in f32:-1x768."),
    raw_offset: int = _read_option(
        "--raw-offset N", "Raw: bytes to skip.", default=0, show_default=False
    ),
    byte_order: str = _read_option(
        "--byte-order ORDER", "Raw: little or big.", default="little", completions=("little", "big")
    ),
) -> None:
    """Declare an option for each field of `ReadOptions`. Only the signature is used."""


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the read options, which it receives as `**reading`."""
    *own, _ = inspect.signature(command).parameters.values()
    added = inspect.signature(_read_options).parameters.values()
    command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    return command


QUIET = flag("--quiet -q", "Print only warnings and errors.")
# The heading that each option is under in the help, by its parameter's name.
_PANELS = {
    "Tensors and their names": "include exclude rename",
    "Values": "with_stats with_hashes",
    "Tolerance": "atol rtol ignore_dtype",
    "Shapes": "index isel transpose reshape",
    "Types": "dtype cast overflow stype drop_minus_zeros density",
    "Combining": "lora average weights concat stack",
    "Pictures": "with_histogram with_heatmap plot",
    "Output": "output to_format compress chunks shard_size meta drop_meta no_side_files force sync",
    "Running": "dry_run verify salvage threads scheduler as_json quiet debug",
}
_PANEL_OF = {name: heading for heading, names in _PANELS.items() for name in names.split()}


def finished(command: Callable[..., object]) -> Callable[..., object]:
    """Give a command `--quiet`, and group its options in its help."""

    def grouped(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.name not in _PANEL_OF:
            return parameter
        declared = copy.copy(parameter.default)  # other commands may share the option
        declared.rich_help_panel = _PANEL_OF[parameter.name]
        return parameter.replace(default=declared)

    def run(quiet: bool, **given: object) -> object:
        screen.is_quiet = quiet
        try:
            return command(**given)
        finally:
            screen.is_quiet = False

    quiet = inspect.Parameter(
        "quiet", inspect.Parameter.KEYWORD_ONLY, default=QUIET, annotation=bool
    )
    parameters = map(grouped, [*inspect.signature(command).parameters.values(), quiet])
    run.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
    run.__doc__, run.__annotations__ = command.__doc__, {}
    return run
