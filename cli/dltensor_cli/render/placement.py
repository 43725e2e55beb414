"""Draws tensors that are on a device, and their DLPack descriptors."""

from collections.abc import Mapping

from dltensor.memory.system import peak_resident_nbytes
from dltensor.model.dlpack import DLTensor
from dltensor.model.units import pluralize, size_text
from dltensor.ops.placement import LoadReport
from dltensor_cli.render.changes import draw_changes
from dltensor_cli.render.figures import pace
from dltensor_cli.render.tensor_table import draw_tensors
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.screen import Screen, stdout

_HEADINGS = ("name", "device", "dtype", "shape", "strides", "offset", "data")
_LEGEND = "device is (type, id); dtype is (code, bits, lanes); strides count elements"


def draw_descriptors(screen: Screen, tensors: Mapping[str, Mapping[str, DLTensor]]) -> None:
    """Draw a row for each part of each tensor. `tensors` is keyed by name, then by role."""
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


def draw_load_report(verb: str, report: LoadReport, show_all: bool, with_descriptors: bool) -> None:
    screen, ties = stdout(), report.ties
    if with_descriptors:
        draw_descriptors(screen, {name: report.descriptors(name) for name in report.tensors})
    elif report.infos:
        notes = {"note": lambda info: f"tied to {ties[info.name]}" if info.name in ties else ""}
        draw_tensors(screen, report.infos, notes, unfolded=show_all)
    took = pace(report.nbytes if report.arena_nbytes else 0, report.elapsed_ns)
    what = f"{pluralize(len(report.infos), 'tensor')}, {size_text(report.nbytes)}, on "
    screen.line()
    screen.line((f"{verb} ", "green"), what, (str(report.device), "bold"), took)
    memory = [f"arena of {size_text(report.arena_nbytes)}" if report.arena_nbytes else "no copy"]
    if report.mapped_nbytes:
        memory.insert(0, f"{size_text(report.mapped_nbytes)} mapped")
    if (peak := peak_resident_nbytes()) is not None:
        memory.append(f"this process peaked at {size_text(peak)}")
    screen.line("  memory: ", "; ".join(memory))
    draw_changes(screen, report.changes)
