"""`dlt free`."""

from typing import Annotated

import typer

from dltensor.files.shm import free
from dltensor.model import shared_names
from dltensor.model.units import size_text
from dltensor_cli import options
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stdout


def command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", autocompletion=shared_names.names, help="As given to `load --keep`."
        ),
    ],
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Drop a model from shared memory. Processes that have it open keep it until they end.

    Example: dlt free bert
    """
    nbytes, url = free(name), shared_names.SCHEME + name.removeprefix(shared_names.SCHEME)
    if as_json:
        emit({"freed": url, "nbytes": nbytes})
    else:
        stdout().line(("freed ", "green"), (url, "bold"), f": {size_text(nbytes)}")
