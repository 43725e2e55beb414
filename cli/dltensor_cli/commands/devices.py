"""`dlt devices`."""

from typing import Any

from dltensor.files.shm import kept_sizes
from dltensor.memory.devices import DeviceReport, list_devices
from dltensor.model.shared_names import SCHEME
from dltensor.model.units import size_text
from dltensor_cli import options
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stdout


def command(as_json: bool = options.JSON, debug: bool = options.DEBUG) -> None:
    """List the devices with their memory, or why one is missing; and the kept models.

    Example: dlt devices --json
    """
    devices, kept = list_devices(), kept_sizes()
    if as_json:
        models = [{"name": SCHEME + name, "nbytes": nbytes} for name, nbytes in kept.items()]
        emit({"devices": [_record(device) for device in devices], "kept": models})
        return
    rows = [_row(device) for device in devices]
    Columns(("device", "free", "total", "what"), rows, right=("free", "total")).draw(stdout())
    if missing := [device for device in devices if device.reason]:
        stdout().line()
    for device in missing:  # outside the table, so that a command stays whole and can be copied
        stdout().line((device.name, "bold cyan"), f": {device.reason}")
    if kept:
        stdout().line()
        rows = [[SCHEME + name, size_text(nbytes)] for name, nbytes in kept.items()]
        Columns(("kept", "size"), rows, right=("size",)).draw(stdout())


def _record(device: DeviceReport) -> dict[str, Any]:
    if device.reason is not None:
        return {"name": device.name, "available": False, "reason": device.reason}
    return {
        "name": device.name,
        "available": True,
        "description": device.description,
        "free_nbytes": device.capacity.free,
        "total_nbytes": device.capacity.total,
    }


def _row(device: DeviceReport) -> Row:
    sizes = ["-" if n is None else size_text(n) for n in device.capacity[:2]]
    what = ("missing", "yellow") if device.reason else device.description
    return [(device.name, "bold cyan"), *sizes, what]
