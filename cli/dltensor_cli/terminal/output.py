"""`--json`: one strict JSON object on one line.

Exit codes, and the one form in which a failure is shown.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from dltensor.model import urls
from dltensor.model.errors import DltError
from dltensor_cli.terminal.screen import stderr, stdout

SCHEMA = 1

_encode = json.JSONEncoder(allow_nan=False).encode


def emit(record: Mapping[str, Any]) -> None:
    """A value that is an iterator becomes a list, without ever being whole in memory."""
    screen = stdout()
    screen.write(f'{{"schema": {SCHEMA}')
    for key, value in record.items():
        screen.write(f', "{key}": ')
        if isinstance(value, Iterator):
            screen.write("[")
            for number, item in enumerate(value):
                screen.write(", " + dumps(item) if number else dumps(item))
            screen.write("]")
        else:
            screen.write(dumps(value))
    screen.write("}\n")


def dumps(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value


FINDING, FAILED, INTERRUPTED = 1, 2, 130


def report(error: DltError, as_json: bool, path: str | None = None) -> None:
    message = urls.scrubbed(str(error))
    stderr().line(("error: ", "bold red"), message)
    if as_json:
        where = {} if path is None else {"path": urls.shown(path)}
        emit({**where, "error": {"kind": error.kind, "message": message}})


def report_interruption(as_json: bool) -> None:
    stderr().line("interrupted")
    if as_json:
        emit({"error": {"kind": "interrupted", "message": "interrupted"}})
