"""Draws tensors that are on a device, for `load` and `alloc`."""

from dltensor.memory.system import peak_resident_nbytes
from dltensor.model.units import counted, duration_text, rate_text, size_text
from dltensor.ops.placing import Placed
from dltensor_cli.changes import draw_changes
from dltensor_cli.descriptors import draw_descriptors
from dltensor_cli.screen import stdout
from dltensor_cli.tensor_table import draw_tensors

# Below this, a rate says more about start-up than about the device.
_RATE_FROM_BYTES = 1 << 22


def draw_placed(verb: str, placed: Placed, show_all: bool, with_descriptors: bool) -> None:
    screen, ties = stdout(), placed.ties
    if with_descriptors:
        draw_descriptors(screen, {name: placed.descriptors(name) for name in placed.tensors})
    elif placed.infos:
        notes = {"note": lambda info: f"tied to {ties[info.name]}" if info.name in ties else ""}
        draw_tensors(screen, placed.infos, notes, unfolded=show_all)
    pace = f" in {duration_text(placed.elapsed_ns)}"
    if placed.arena_nbytes >= _RATE_FROM_BYTES:
        pace += f" ({rate_text(placed.nbytes / placed.elapsed_ns * 1e9)})"
    what = f"{counted(len(placed.infos), 'tensor')}, {size_text(placed.nbytes)}, on "
    screen.line()
    screen.line((f"{verb} ", "green"), what, (str(placed.device), "bold"), pace)
    memory = [f"arena of {size_text(placed.arena_nbytes)}" if placed.arena_nbytes else "no copy"]
    if (peak := peak_resident_nbytes()) is not None:
        memory.append(f"this process peaked at {size_text(peak)}")
    screen.line("  memory: ", "; ".join(memory))
    draw_changes(stdout(), placed.changes)
