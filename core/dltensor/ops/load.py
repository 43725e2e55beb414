"""Loads a file onto a device, or into shared memory under a name."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple, Unpack

from dltensor.arrays.entry import Entry, find_ties
from dltensor.engine.mover import Progress
from dltensor.files.output import DiskFile
from dltensor.files.shm import new_segment
from dltensor.formats import shm
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.memory.backend import Buffer
from dltensor.memory.devices import backend_for
from dltensor.memory.host import SegmentBackend, address_of
from dltensor.memory.strided import StridedBuffer
from dltensor.model import shared_names
from dltensor.model.device import CPU, Device
from dltensor.model.dtype import NUMERIC, DTypeLike
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Metadata
from dltensor.model.storage import StorageType
from dltensor.ops.placement import LoadReport, Placement, memory_nbytes
from dltensor.tensor.mxtensor import MXTensor
from dltensor.transforms.decode import decoded
from dltensor.transforms.edits import Edits, PlanContext
from dltensor.transforms.select import Patterns
from dltensor.transforms.stages import plan_tensors

_SHARED = Device("cpu_shared")


def load(
    path: str | os.PathLike[str],
    device: Device | str | None = None,
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    dtype: DTypeLike | None = None,
    cast: Mapping[str, DTypeLike] | None = None,
    overflow: str = "error",
    stype: StorageType | str | None = None,
    drop_minus_zeros: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> dict[str, MXTensor]:
    """Read tensors into one arena on `device`, which is freed when the last of them goes.

    The default is `cpu`. `shm://NAME` is mapped rather than read: by default as `cpu_shared`,
    where every process sees a write, or with `device="cpu"` privately.

    Args:
        device: "cpu", "cpu_pinned", "cpu_shared", "opencl:N" or "cuda:N".
        include: Globs of the only tensors to load.
        exclude: Globs of tensors to leave out.
        dtype: The dtype for the float tensors, or for a lone tensor.
        cast: A mapping of globs to dtypes, for tensors of any kind.
        overflow: For values that do not fit: "error", "saturate" or "allow".
        stype: The storage type: "dense", "csr", "row_sparse", "csc" or "coo".
        drop_minus_zeros: Make -0.0 zero, so that sparse types omit it.
        threads: How many to use. By default the cores, up to 8.
        progress: Called with the bytes done and the bytes in all.
        reading: The keywords of `ReadKeywords`, such as `decode=True`.
    """
    edits = Edits.parse(include, exclude, (), dtype, cast, overflow, stype, drop_minus_zeros)
    job = LoadRequest(os.fspath(path), device, edits, ReadOptions.of(reading), threads, progress)
    return job.run().tensors


class LoadRequest(NamedTuple):
    path: str
    device: Device | str | None
    edits: Edits
    reading: ReadOptions
    threads: int | None = None
    progress: Progress | None = None
    verify: bool = False
    keep: str | None = None
    force: bool = False

    def run(self) -> LoadReport:
        backend = backend_for(self._target())
        started = time.perf_counter_ns()
        with ExitStack() as resources, located(self.path):
            segment = None
            if self.keep is not None:
                segment = resources.enter_context(new_segment(self.keep, self.force))
                backend = SegmentBackend(segment.fd)
            stored = open_contents(self.path, self.reading, resources)
            contents = decoded(stored, self.reading, self.edits.changed)
            context = PlanContext(self.edits, NUMERIC, contents)
            entries = [plan.result for plan in plan_tensors(context)]

            placement = None
            if segment or not (report := _map_resident(entries, backend.device)):
                placement = Placement(entries, backend)
                placement.fill(self.threads, self.progress)
                report = placement.report
            report.elapsed_ns = time.perf_counter_ns() - started
            report.changes = [*context.changes, *context.cast_losses(context.take_cast_counts())]
            report.changes += contents.caveats(self.edits.selected)
            if self.verify and placement:
                placement.verify(self.threads, self.progress)
            contents.check_unchanged()
            if segment:
                _write_directory(segment, entries, report, contents.flat_metadata())
        return report

    def _target(self) -> Device:
        is_shared = self.keep is not None or self.path.startswith(shared_names.SCHEME)
        device = Device.parse(self.device or (_SHARED if is_shared else CPU))
        if self.keep is not None and device != _SHARED:
            raise UsageError(
                f"--keep leaves the model on cpu_shared, so --device cannot be {device}"
            )
        return device


def _write_directory(
    file: DiskFile, entries: list[Entry], report: LoadReport, meta: Metadata
) -> None:
    offsets = {
        name: {
            role: p.buffer.address - p.buffer.root.address for role, p in tensor._parts().items()
        }
        for name, tensor in report.tensors.items()
    }
    file.write_at(report.arena_nbytes, shm.directory_for(entries, offsets, meta))


def _map_resident(entries: list[Entry], device: Device) -> LoadReport | None:
    """Map the entries without copying if all lie unedited in shared memory; else return None."""
    arrays = [part for entry in entries for part in entry.parts.values()]
    ranges = [shared for array in arrays if (shared := array.resident())]
    if device not in (CPU, _SHARED) or not ranges or len(ranges) < len(arrays):
        return None
    pages = ranges[0].segment.mapped(private=device == CPU)
    arena = Buffer(backend_for(device), address_of(pages), len(pages), pages)
    views = (
        StridedBuffer.compact(arena.part(offset, nbytes), array.dtype, array.shape)
        for array, (_, offset, nbytes) in zip(arrays, ranges, strict=True)
    )
    tensors = {}
    for entry in entries:
        parts = {role: next(views) for role in entry.parts}
        tensors[entry.name] = MXTensor._of_parts(entry.stype, entry.shape, parts, device)
    ties = find_ties(entries)
    nbytes = sum(memory_nbytes(entry) for entry in entries if entry.name not in ties)
    return LoadReport(device, [entry.info for entry in entries], tensors, ties, nbytes, 0)
