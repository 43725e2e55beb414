"""Finds the tensors of a cut or damaged file that are whole, for `convert --salvage`."""

from __future__ import annotations

from dltensor.arrays.base import Sink, Transfer
from dltensor.arrays.entry import Entry
from dltensor.engine.mover import Mover
from dltensor.model.box import Box
from dltensor.model.errors import DamagedError, DltError, TruncatedError
from dltensor.model.lazy import NDArray


class _Probe(Sink):
    """Drops what it is given, and notes damage. Any other error stops the job."""

    fault: DltError | None = None

    def write(self, box: Box, encoded: NDArray) -> None:
        pass

    def on_error(self, fault: DltError) -> None:
        if not isinstance(fault, DamagedError | TruncatedError):
            raise fault
        self.fault, self.is_done = self.fault or fault, True


def damage_in(entries: list[Entry]) -> dict[str, DltError]:
    """Read the entries to their ends, and return what is wrong with each that is not whole."""
    transfers, probes = [], []
    for entry in entries:
        for part in entry.parts.values():
            probes.append((entry.name, probe := _Probe()))
            if part.read_error:
                probe.on_error(part.read_error.locate(name=entry.name))
            else:
                transfers.append(Transfer(entry.name, part, probe))
    Mover()(transfers)
    return {name: probe.fault for name, probe in probes if probe.fault}
