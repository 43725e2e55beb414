"""Draws DLPack descriptors: what another library would be told about each tensor."""

from collections.abc import Mapping

from dltensor.model.dlpack import DLTensor
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.screen import Screen

_HEADINGS = ("name", "device", "dtype", "shape", "strides", "offset", "data")
_LEGEND = "device is (type, id); dtype is (code, bits, lanes); strides count elements"


def draw_descriptors(screen: Screen, tensors: Mapping[str, Mapping[str, DLTensor]]) -> None:
    """`tensors` gives the parts of each, by role. A sparse tensor gets a row for each part."""
    rows = [
        _row(name if len(parts) == 1 else f"{name} ({role})", part)
        for name, parts in tensors.items()
        for role, part in parts.items()
    ]
    Columns(_HEADINGS, rows).draw(screen)
    screen.line((_LEGEND, "dim"))


def _row(label: str, tensor: DLTensor) -> Row:
    device, dtype = tensor.device, tensor.dtype
    return [
        label,
        f"{device.device_type},{device.device_id}",
        (f"{dtype.code},{dtype.bits},{dtype.lanes}", "cyan"),
        str(tensor.shape[: tensor.ndim]).replace(" ", ""),
        str(tensor.strides[: tensor.ndim]).replace(" ", ""),
        str(tensor.byte_offset) if tensor.byte_offset else "",
        (f"{tensor.data:#x}" if tensor.data else "", "dim"),
    ]
