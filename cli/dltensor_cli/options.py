"""Options that several commands share.

The options that say how to read an input, declared once for every command that has one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dltensor.formats.base import ReadOptions
from dltensor.model.errors import UsageError


def format_names() -> list[str]:
    from dltensor.formats.registry import FORMATS

    return list(FORMATS)


def _dtypes() -> list[str]:
    from dltensor.model.dtype import NUMERIC

    return sorted(dtype.name for dtype in NUMERIC)


def _stypes() -> list[str]:
    from dltensor.model.storage import StorageType

    return list(StorageType)


def device_names() -> list[str]:
    from dltensor.model.device import HOST_KINDS, NUMBERED_KINDS

    return [*HOST_KINDS, *(f"{kind}:0" for kind in NUMBERED_KINDS)]


Paths = Annotated[
    list[str], typer.Argument(metavar="PATH...", help="Files, model folders, stores or URLs.")
]
Include = Annotated[
    list[str] | None,
    typer.Option("--include", "-i", metavar="GLOB", help="Only these tensors. Repeatable."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option("--exclude", "-x", metavar="GLOB", help="Not these tensors. Repeatable."),
]
ToFormat = Annotated[
    str | None,
    typer.Option(
        "--to",
        metavar="FORMAT",
        autocompletion=format_names,
        help="Write this format, whatever the suffix.",
    ),
]
CastFloats = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="TYPE",
        autocompletion=_dtypes,
        help="Cast the float tensors, or a lone tensor; ids and masks stay.",
    ),
]
Overflow = Annotated[
    str,
    typer.Option(
        "--overflow",
        metavar="RULE",
        autocompletion=lambda: ["error", "saturate", "allow"],
        help="For values that do not fit: error, saturate or allow.",
    ),
]
Stype = Annotated[
    str | None,
    typer.Option(
        "--stype",
        metavar="TYPE",
        autocompletion=_stypes,
        help="Storage type: dense, csr, row_sparse, csc or coo.",
    ),
]
Casts = Annotated[
    list[str] | None,
    typer.Option("--cast", metavar="GLOB=TYPE", help="Cast whatever matches. Repeatable."),
]
Compress = Annotated[
    str | None,
    typer.Option("--compress", metavar="CODEC[:N]", help="Compress, as in gzip or gzip:9."),
]
OnDevice = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        autocompletion=device_names,
        help="cpu (the default), cpu_pinned, cpu_shared, opencl:N or cuda:N.",
    ),
]
Slice = Annotated[
    str | None,
    typer.Option("--slice", metavar="SLICE", help="Take a part, as in numpy: '0:2,:,5' or '::-1'."),
]
Dlpack = Annotated[bool, typer.Option("--dlpack", help="Show each tensor's DLPack descriptor.")]
Unfold = Annotated[bool, typer.Option("--all", "-a", help="Unfold repeated layers.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace an existing output.")]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="Threads to use. By default the cores, up to 8."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
# Read by `main`, which has to know even when parsing fails.
Debug = Annotated[bool, typer.Option("--debug", help="Show tracebacks.")]


def pairs(items: list[str] | None, flag: str, form: str, *, split_last: bool) -> dict[str, str]:
    """Parse repeated `LEFT=RIGHT` options. The order is that of each key's last mention."""
    found: dict[str, str] = {}
    for item in items or ():
        left, equals, right = item.rpartition("=") if split_last else item.partition("=")
        if not left or not equals:
            raise UsageError(f'{flag} "{item}" must look like {form}')
        found.pop(left, None)
        found[left] = right
    return found


def _option(kind: Any, flag: str, metavar: str | None, text: str, **more: Any) -> Any:
    panel = "Reading"
    return Annotated[
        kind, typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, **more)
    ]


_OPTIONS = {
    "from_format": _option(
        str | None, "--from", "FORMAT", "Read as this format.", autocompletion=format_names
    ),
    "delimiter": _option(
        str | None, "--delimiter", "CHAR", "Text: the separator; also tab or space."
    ),
    "decimal": _option(str | None, "--decimal", "CHAR", "Text: the decimal mark, . or ,"),
    "header": _option(
        bool | None, "--header/--no-header", None, "Text: whether the first row is headings."
    ),
    "encoding": _option(str | None, "--encoding", "NAME", "Text: the encoding, as in cp1251."),
    "raw": _option(str | None, "--raw", "DTYPE:SHAPE", "Read bare bytes, as in f32:-1x768."),
    "raw_offset": _option(int, "--raw-offset", "N", "Raw: bytes to skip.", show_default=False),
    "byte_order": _option(
        str,
        "--byte-order",
        "ORDER",
        "Raw: little or big.",
        autocompletion=lambda: ["little", "big"],
    ),
}


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Offer these options, and pass them on as the command's `**reading`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(ReadOptions(), name),
            annotation=kind,
        )
        for name, kind in _OPTIONS.items()
    ]

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        command(**arguments)

    with_options.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return with_options
