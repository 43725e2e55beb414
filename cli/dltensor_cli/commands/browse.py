"""`dlt browse`."""

import sys
from contextlib import ExitStack
from typing import Unpack

from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.model.errors import DltError, TruncatedError, UsageError
from dltensor.model.lazy import require
from dltensor_cli import options
from dltensor_cli.options import argument, reads_files


@reads_files
def command(
    path: str = argument("PATH", "A file, folder, store or URL."),
    other: str | None = argument("[OTHER]", "A second one, to compare it with.", default=None),
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Explore a file, or the differences between two, on the full screen.

    Example: dlt browse model.safetensors tuned.safetensors
    """
    from dltensor.ops.browse import Browser

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("browse needs a terminal; in a pipe, use dlt inspect, show or diff")
    require("textual", "dlt browse")
    with ExitStack() as resources:
        # Before any thread starts, since a file that could crash its parser is tried in a fork.
        paths = [path] if other is None else [path, other]
        try:
            browser = Browser.open(paths, ReadOptions(**reading), resources)
        except TruncatedError as error:
            error.detail += "; dlt check says which tensors are whole"
            raise
        from dltensor_cli.browser.app import BrowserApp

        app = BrowserApp(browser)
        app.run()
        if app.return_code:  # Textual prints an exception, and does not raise it
            raise DltError("the browser stopped on the error above")
