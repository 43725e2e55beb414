"""Exit codes, and the one form in which a failure is shown."""

from dltensor.model.errors import DltError
from dltensor_cli.json_output import emit
from dltensor_cli.screen import stderr

FINDING, FAILED, INTERRUPTED = 1, 2, 130


def report(error: DltError, as_json: bool, path: str | None = None) -> None:
    stderr().line(("error: ", "bold red"), str(error))
    if as_json:
        where = {} if path is None else {"path": path}
        emit({**where, "error": {"kind": error.kind, "message": str(error)}})


def report_interruption(as_json: bool) -> None:
    stderr().line("interrupted")
    if as_json:
        emit({"error": {"kind": "interrupted", "message": "interrupted"}})
