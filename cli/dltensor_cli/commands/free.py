"""`dlt free`."""

from dltensor.files.shm import free
from dltensor.model import shared_names
from dltensor.model.units import size_text
from dltensor_cli import options
from dltensor_cli.options import argument
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stdout


def command(
    name: str = argument("NAME", "As given to `load --keep`.", autocompletion=shared_names.names),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
) -> None:
    """Drop a model from shared memory. Processes that have it open keep it until they end.

    Example: dlt free bert
    """
    nbytes, url = free(name), shared_names.SCHEME + name.removeprefix(shared_names.SCHEME)
    if as_json:
        emit({"freed": url, "nbytes": nbytes})
    else:
        stdout().line(("freed ", "green"), (url, "bold"), f": {size_text(nbytes)}")
