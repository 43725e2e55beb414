"""`dlt formats`."""

import textwrap
from typing import Any

from dltensor.formats.registry import FORMATS, Format, load_plugins
from dltensor.model.dtype import DTYPES, NUMERIC
from dltensor_cli import options
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stdout

_INDENT = 12


def command(as_json: bool = options.JSON, debug: bool = options.DEBUG) -> None:
    """List the formats, and what each can hold.

    Example: dlt formats --json
    """
    load_plugins()
    records = [_record(row) for row in FORMATS.values()]
    if as_json:
        emit({"formats": records})
        return
    for row, record in zip(FORMATS.values(), records, strict=True):
        stdout().line((row.name.ljust(_INDENT), "bold cyan"), row.title)
        if not row.dtypes:
            _field("holds", ["named tensors; it is read, and not written"])
            stdout().line()
            continue
        holds = ["one tensor" if row.one_tensor else "named tensors"]
        holds += [f"{row.metadata} metadata"] if row.metadata != "none" else []
        holds += ["ties"] if row.keeps_ties else []
        holds += row.carries
        _field("suffixes", record["suffixes"])
        _field("holds", holds)
        _field("storage", record["stypes"])
        _field("dtypes", ["all"] if row.dtypes == NUMERIC else record["dtypes"])
        _field("codecs", record["codecs"])
        stdout().line()
    _field("all dtypes", [name for name, dtype in DTYPES.items() if dtype in NUMERIC], margin="")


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


def _field(label: str, words: list[str], margin: str = "  ") -> None:
    room = (stdout().width or 10**6) - _INDENT
    for number, line in enumerate(textwrap.wrap(", ".join(words), max(room, 20))):
        stdout().line((("" if number else margin + label).ljust(_INDENT), "dim"), line)
