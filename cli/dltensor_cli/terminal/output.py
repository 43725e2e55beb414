"""Exit codes, and how results and errors are reported, as text or as JSON."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dltensor.model import urls
from dltensor.model.errors import DltError
from dltensor_cli.terminal.screen import stderr, stdout

SCHEMA = 1
FINDING, FAILED, INTERRUPTED = 1, 2, 130

_encode = json.JSONEncoder(allow_nan=False).encode


def emit(record: Mapping[str, Any]) -> None:
    """Write `record` as one line of strict JSON. An iterator value is streamed as a list."""
    screen = stdout()
    screen.write(f'{{"schema": {SCHEMA}')
    for key, value in record.items():
        screen.write(f', "{key}": ')
        if isinstance(value, Iterator):
            screen.write("[")
            for number, item in enumerate(value):
                screen.write(", " + _dumps(item) if number else _dumps(item))
            screen.write("]")
        else:
            screen.write(_dumps(value))
    screen.write("}\n")


def _dumps(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:
        return _encode(_finite(value))


def _finite(value: Any) -> Any:
    """Replace each NaN and infinity, which JSON lacks, with its name."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value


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


def report_each(
    paths: list[str],
    job: Callable[[str], Any],
    draw: Callable[[Any], None],
    as_json: bool,
    debug: bool,
    exit_code: Callable[[Any], int] = lambda _: 0,
) -> int:
    """Show the result of `job` for each path, going on after errors. Return the worst exit code."""
    code = 0
    for number, path in enumerate(paths):
        try:
            result = job(path)
        except DltError as error:
            if debug:
                raise
            report(error, as_json, path)
            code = FAILED
            continue
        code = max(code, exit_code(result))
        for warning in result.warnings:
            stderr().warn(warning)
        if as_json:
            emit(result.to_json())
        else:
            if number:
                stdout().line()
            draw(result)
    return code
