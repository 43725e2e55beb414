"""Exit codes, and the one form in which a failure is shown."""

from dltensor.model import urls
from dltensor.model.errors import DltError
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stderr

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
