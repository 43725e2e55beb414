"""`dlt formats`."""

from typing import Any

from dltensor.formats.registry import FORMATS, Format, format_named, load_plugins
from dltensor.model.dtype import DTYPES
from dltensor_cli import options
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stdout

_INDENT = 12


def command(
    name: str | None = options.argument(
        "[NAME]",
        "One format, by its name or suffix.",
        default=None,
        autocompletion=options.format_names,
    ),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
) -> None:
    """List the formats, or say what one can hold.

    Example: dlt formats gguf
    """
    load_plugins()
    rows = list(FORMATS.values()) if name is None else [_named(name)]
    if as_json:
        emit({"formats": list(map(_record, rows))})
    elif name is not None:
        _draw_one(rows[0])
    else:
        table: list[Row] = [
            [
                (row.name, "bold cyan"),
                "yes" if row.dtypes else "no",
                " ".join(row.suffixes[:1]),
                row.title,
            ]
            for row in sorted(rows, key=lambda row: row.name)
        ]
        Columns(("format", "written", "suffix", "what"), table).draw(stdout())
        stdout().line(("All are read. `dlt formats NAME` gives a format's dtypes and more.", "dim"))


def _suffixes(row: Format) -> tuple[str, ...]:
    return row.suffixes + row.read_suffixes


def _named(name: str) -> Format:
    suffix = "." + name.lower().lstrip(".")
    by_suffix = (row for row in FORMATS.values() if suffix in _suffixes(row))
    return FORMATS.get(name) or next(by_suffix, None) or format_named(name)


def _draw_one(row: Format) -> None:
    record = _record(row)
    holds = ["one tensor" if row.one_tensor else "named tensors"]
    holds += [f"{row.metadata} metadata"] * (row.metadata != "none")
    holds += ["shared weights"] * row.keeps_ties + [*row.carries]
    fields = {
        "suffixes": row.suffixes,
        "read only": row.read_suffixes,
        "holds": holds if row.dtypes else ["named tensors; it is read, and not written"],
        "storage": record["stypes"] if row.dtypes else [],
        "dtypes": record["dtypes"],
        "codecs": record["codecs"],
    }
    stdout().line((row.name, "bold cyan"), f": {row.title}", indent=_INDENT)
    for label, words in fields.items():
        if words:
            stdout().line((f"  {label}".ljust(_INDENT), "dim"), ", ".join(words), indent=_INDENT)


def _record(row: Format) -> dict[str, Any]:
    return {
        "name": row.name,
        "title": row.title,
        "suffixes": list(row.suffixes),
        "read": True,
        "write": bool(row.dtypes),
        "dtypes": [name for name, dtype in DTYPES.items() if dtype in row.dtypes],
        "stypes": list(row.stypes),
        "max_rank": row.max_rank,
        "one_tensor": row.one_tensor,
        "metadata": row.metadata,
        "keeps_ties": row.keeps_ties,
        "carries": list(row.carries),
        "codecs": list(row.codecs),
    }
