"""Draws tensors that are on a device, for `load` and `alloc`."""

from dltensor.memory.system import peak_resident_nbytes
from dltensor.model.units import counted, size_text
from dltensor.ops.placement import Placed
from dltensor_cli.render.changes import draw_changes
from dltensor_cli.render.descriptors import draw_descriptors
from dltensor_cli.render.figures import pace
from dltensor_cli.render.tensor_table import draw_tensors
from dltensor_cli.terminal.screen import stdout


def draw_placed(verb: str, placed: Placed, show_all: bool, with_descriptors: bool) -> None:
    screen, ties = stdout(), placed.ties
    if with_descriptors:
        draw_descriptors(screen, {name: placed.descriptors(name) for name in placed.tensors})
    elif placed.infos:
        notes = {"note": lambda info: f"tied to {ties[info.name]}" if info.name in ties else ""}
        draw_tensors(screen, placed.infos, notes, unfolded=show_all)
    took = pace(placed.nbytes if placed.arena_nbytes else 0, placed.elapsed_ns)
    what = f"{counted(len(placed.infos), 'tensor')}, {size_text(placed.nbytes)}, on "
    screen.line()
    screen.line((f"{verb} ", "green"), what, (str(placed.device), "bold"), took)
    memory = [f"arena of {size_text(placed.arena_nbytes)}" if placed.arena_nbytes else "no copy"]
    if (peak := peak_resident_nbytes()) is not None:
        memory.append(f"this process peaked at {size_text(peak)}")
    screen.line("  memory: ", "; ".join(memory))
    draw_changes(stdout(), placed.changes)
