"""The options that say how to read an input, declared once for every command that has one."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dltensor.formats.options import ReadOptions
from dltensor_cli.options import format_names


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
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=_OPTIONS[name]
        )
        for name, default in ReadOptions._field_defaults.items()
    ]

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        command(**arguments)

    with_options.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return with_options
