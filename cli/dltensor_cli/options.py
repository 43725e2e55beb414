"""Options that several commands share."""

from typing import Annotated

import typer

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
