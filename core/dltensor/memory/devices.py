"""Finds the backend of a device, and lists the devices that this machine has."""

from __future__ import annotations

import functools
import importlib
from typing import NamedTuple

from dltensor.memory import host
from dltensor.memory.backend import Backend, Capacity
from dltensor.model.device import HOST_KINDS, NUMBERED_KINDS, Device
from dltensor.model.errors import DeviceError, DltError
from dltensor.threads import new_lock

_CLASS_OF_KIND = {"opencl": "OpenClBackend", "cuda": "CudaBackend"}

_backends: dict[Device, Backend] = {}
_lock = new_lock(reentrant=True)


def backend_for(spec: Device | str | Backend) -> Backend:
    """Return the device's one backend, starting it on first use. A backend stands for itself."""
    if isinstance(spec, Backend):
        return spec
    device = Device.parse(spec)
    if device not in _backends:
        with _lock:
            if device not in _backends:
                _backends[device] = _start(device)
    return _backends[device]


@functools.cache
def _count(kind: str) -> int:
    return int(importlib.import_module(f"dltensor.memory.{kind}").device_count())


def _start(device: Device) -> Backend:
    if device.kind == "cpu":
        return host.cpu_backend()
    if device.kind == "cpu_shared":
        return host.SharedBackend()
    if device.kind == "cpu_pinned":
        try:
            pinned = backend_for("cuda:0").pinned
        except DltError:
            pinned = None
        return pinned or host.LockedBackend()
    try:
        count = _count(device.kind)
    except DltError as error:
        raise DeviceError(f"{device} is not available: {error}") from error
    if device.index >= count:
        present = ", ".join(f"{device.kind}:{index}" for index in range(count))
        raise DeviceError(f"{device} is not available: this machine has only {present}")
    module = importlib.import_module(f"dltensor.memory.{device.kind}")
    backend: Backend = getattr(module, _CLASS_OF_KIND[device.kind])(device.index)
    return backend


class DeviceReport(NamedTuple):
    """A row of `dlt devices`. `reason` says why a device is missing, and what would cure that."""

    name: str
    reason: str | None = None
    description: str = ""
    capacity: Capacity = Capacity(None, None)


def list_devices() -> list[DeviceReport]:
    found = [Device(kind) for kind in HOST_KINDS]
    for kind in NUMBERED_KINDS:
        try:
            count = _count(kind)
        except DltError:
            count = 0
        found += [Device(kind, index) for index in range(max(count, 1))]
    return [_report(device) for device in found]


def _report(device: Device) -> DeviceReport:
    try:
        backend = backend_for(device)
        capacity = backend.capacity()
        backend.check_room(1)
    except DltError as error:
        return DeviceReport(str(device), str(error).removeprefix(f"{device} is not available: "))
    return DeviceReport(str(device), None, backend.description, capacity)


def devices() -> list[Device]:
    """Return the devices that tensors can be put on here."""
    return [Device.parse(found.name) for found in list_devices() if found.reason is None]
