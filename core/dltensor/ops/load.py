"""Loads a file onto a device, or into shared memory under a name."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple, Unpack

from dltensor.arrays.base import Array, DiskLayout
from dltensor.arrays.entry import Entry
from dltensor.engine.mover import Progress
from dltensor.files.output import DiskFile
from dltensor.files.shm import Segment, new_segment
from dltensor.files.source import LocalFile
from dltensor.formats import shm
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.memory.backend import Backend, Buffer
from dltensor.memory.devices import backend_for
from dltensor.memory.host import SegmentBackend
from dltensor.memory.sharing import SharedPages
from dltensor.memory.strided import StridedBuffer, item_span
from dltensor.model import shared_names
from dltensor.model.device import CPU, Device
from dltensor.model.dtype import NUMERIC, DTypeLike
from dltensor.model.errors import UsageError, located
from dltensor.model.info import Metadata
from dltensor.model.storage import StorageType
from dltensor.ops.narrow import open_included
from dltensor.ops.placement import LoadReport, Placement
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
    mmap: bool = False,
    keep: str | None = None,
    force: bool = False,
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
        mmap: Map the tensors that a local file stores plainly, copy-on-write, and read only the
            others. The process is killed if the file is cut short while it is mapped.
        keep: Leave the tensors in shared memory as `shm://NAME`, until `free(NAME)`.
        force: Replace a model that is kept under that name.
        threads: How many to use. By default the cores, up to 8.
        progress: Called with the bytes done and the bytes in all.
        reading: The keywords of `ReadKeywords`, such as `decode=True`.
    """
    edits = Edits.parse(include, exclude, (), dtype, cast, overflow, stype, drop_minus_zeros)
    job = LoadRequest(os.fspath(path), device, edits, ReadOptions.of(reading), threads, progress)
    return job._replace(keep=keep, force=force, mmap=mmap).run().tensors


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
    mmap: bool = False

    def run(self) -> LoadReport:
        backend = backend_for(self._target())
        started = time.perf_counter_ns()
        with ExitStack() as resources, located(self.path):
            segment = None
            if self.keep is not None:
                segment = resources.enter_context(new_segment(self.keep, self.force))
                backend = SegmentBackend(segment.fd)
            stored = open_included(
                self.path, self.reading, resources, self.edits.include, self.edits.exclude
            )
            contents = decoded(stored, self.reading, self.edits.changed)
            context = PlanContext(self.edits, NUMERIC, contents)
            entries = [plan.result for plan in plan_tensors(context)]

            mapped = {} if segment else _mapped(entries, backend, self.mmap)
            placement = Placement(entries, backend, mapped)
            placement.fill(self.threads, self.progress)
            report = placement.report
            report.elapsed_ns = time.perf_counter_ns() - started
            report.changes = [*context.changes, *context.cast_losses(context.take_cast_counts())]
            report.changes += contents.caveats(self.edits.selected)
            if self.verify:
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
        if self.mmap and device != CPU and not self.path.startswith(shared_names.SCHEME):
            raise UsageError(f"--mmap gives the file's own pages, which are on cpu, not {device}")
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


def _mapped(entries: list[Entry], backend: Backend, from_files: bool) -> dict[str, MXTensor]:
    """Map each entry that needs no copy: those of a kept model, and `from_files` any plain one."""
    arenas: dict[LocalFile, Buffer] = {}

    def is_mappable(array: Array, found: DiskLayout | None) -> bool:
        if found and isinstance(found.file, Segment):
            return backend.device in (CPU, _SHARED)
        # Compiled code may fault on a value that is not aligned.
        return bool(found and from_files and found.offset % array.dtype.itemsize == 0)

    def view(array: Array, found: DiskLayout) -> StridedBuffer:
        file, offset, strides = found
        if file not in arenas:
            arenas[file] = backend.over(
                SharedPages(file.open_writable(), file.size)
                if isinstance(file, Segment) and backend.device == _SHARED
                else file.mapped(0, file.size)
            )
        nbytes = item_span(array.shape, strides)[1] * array.dtype.itemsize
        return StridedBuffer(arenas[file].part(offset, nbytes), array.dtype, array.shape, strides)

    tensors = {}
    for entry in entries:
        found = {role: part.on_disk() for role, part in entry.parts.items()}
        if all(is_mappable(part, found[role]) for role, part in entry.parts.items()):
            parts = {role: view(entry.parts[role], at) for role, at in found.items() if at}
            tensors[entry.name] = MXTensor._of_parts(
                entry.stype, entry.shape, parts, backend.device
            )
    return tensors
