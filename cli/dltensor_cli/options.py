"""Declares options and arguments for typer, and holds those that several commands share."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import typer

from dltensor.model.device import HOST_KINDS, NUMBERED_KINDS
from dltensor.model.dtype import NUMERIC
from dltensor.model.errors import UsageError
from dltensor.model.storage import StorageType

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


def _format_names() -> list[str]:
    from dltensor.formats.registry import FORMATS

    return list(FORMATS)


PATHS = argument("PATH...", "Files, model folders, stores or URLs.")
INCLUDE = option("--include -i GLOB", "Only these tensors. Repeatable.")
EXCLUDE = option("--exclude -x GLOB", "Not these tensors. Repeatable.")
TO_FORMAT = option(
    "--to FORMAT", "Write this format, whatever the suffix.", autocompletion=_format_names
)
DTYPE = option(
    "--dtype TYPE",
    "Cast the float tensors, or a lone tensor; ids and masks stay.",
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
        "--from FORMAT", "Read as this format.", autocompletion=_format_names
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


def in_panels(panels: dict[str, str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Group a command's options in its help. `panels` has their parameters under each heading."""
    headings = {name: heading for heading, names in panels.items() for name in names.split()}

    def regrouped(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.name not in headings:
            return parameter
        declared = copy.copy(parameter.default)  # other commands may share the option
        declared.rich_help_panel = headings[parameter.name]
        return parameter.replace(default=declared)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = map(regrouped, inspect.signature(command).parameters.values())
        command.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
        return command

    return decorate
