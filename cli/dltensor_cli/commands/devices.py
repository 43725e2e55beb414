"""`dlt devices`."""

from typing import Any

from dltensor.files.shm import kept_sizes
from dltensor.kernels import native
from dltensor.memory import system
from dltensor.memory.devices import DeviceReport, list_devices
from dltensor.model import dlpack
from dltensor.model.device import Device
from dltensor.model.shared_names import SCHEME
from dltensor.model.units import pluralize, size_text
from dltensor.threads import core_count
from dltensor_cli import options
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.screen import stdout


def command(as_json: bool = options.JSON, debug: bool = options.DEBUG) -> None:
    """Describe the processor, the devices and their memory, and the kept models.

    Example: dlt devices --json
    """
    devices, kept = list_devices(), kept_sizes()
    processor = {
        "name": system.processor_name(),
        "cores": core_count(),
        "cache_nbytes": system.cache_sizes(),
        "simd": system.simd_extensions(),
        "kernels": native.chosen(),
    }
    if as_json:
        models = [{"name": SCHEME + name, "nbytes": nbytes} for name, nbytes in kept.items()]
        emit({"devices": [_record(device) for device in devices], "kept": models, "cpu": processor})
        return
    _draw_processor(processor)
    rows = [_row(device) for device in devices]
    Columns(("device", "DLPack id", "free", "total", "what"), rows, right=("free", "total")).draw(
        stdout()
    )
    if missing := [device for device in devices if device.reason]:
        stdout().line()
    for device in missing:  # outside the table, so that a command stays whole and can be copied
        stdout().line((device.name, "bold cyan"), f": {device.reason}")
    if kept:
        stdout().line()
        rows = [[SCHEME + name, size_text(nbytes)] for name, nbytes in kept.items()]
        Columns(("kept", "size"), rows, right=("size",)).draw(stdout())


def _draw_processor(processor: dict[str, Any]) -> None:
    screen = stdout()
    screen.line((processor["name"], "bold"), ": ", pluralize(processor["cores"], "core"))
    if caches := processor["cache_nbytes"]:
        screen.line("  caches: ", ", ".join(f"{at} {size_text(n)}" for at, n in caches.items()))
    simd = " ".join(processor["simd"]) or "not known"
    screen.line(f"  SIMD: {simd}; dlt's kernels: {processor['kernels']}")
    screen.line()


def _dlpack_id(device: DeviceReport) -> tuple[int, int]:
    return dlpack.device_pair(Device.parse(device.name))


def _record(device: DeviceReport) -> dict[str, Any]:
    if device.reason is not None:
        return {"name": device.name, "available": False, "reason": device.reason}
    return {
        "name": device.name,
        "available": True,
        "dlpack": dict(zip(("device_type", "device_id"), _dlpack_id(device), strict=True)),
        "description": device.description,
        "free_nbytes": device.capacity.free,
        "total_nbytes": device.capacity.total,
    }


def _row(device: DeviceReport) -> Row:
    sizes = ["-" if n is None else size_text(n) for n in device.capacity[:2]]
    what = ("missing", "yellow") if device.reason else device.description
    code, number = _dlpack_id(device)
    return [
        (device.name, "bold cyan"),
        f"kDL{dlpack.DEVICE_NAMES[code]} {code},{number}",
        *sizes,
        what,
    ]
