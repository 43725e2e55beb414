"""Writes tensors that are in memory, through the same planner and writers as a conversion."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import MemoryArray
from dltensor.formats.base import Contents
from dltensor.model.errors import UsageError, located
from dltensor.model.lazy import np
from dltensor.ops.convert import ConvertReport, Destination, Job, PathLike, plain_metadata
from dltensor.ops.edits import Edits
from dltensor.ops.reading import LazyTensor
from dltensor.threads import thread_count


def save(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    meta: Mapping[str, Any] | None = None,
    compress: str | None = None,
    to_format: str | None = None,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
) -> ConvertReport:
    """Write named tensors to `path`, which appears whole or not at all."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise UsageError('tensors must map names to tensors, as in {"weight": array}')
    contents = Contents()
    for name, tensor in tensors.items():
        with located(name=name):
            contents.add(entry_of(name, tensor))
    destination = Destination.parse(path, to_format, compress, force, sync)
    job = Job(Edits(), plain_metadata(meta), thread_count(threads))
    return job.run(contents, destination, ExitStack())


def entry_of(name: str, tensor: Any) -> Entry:
    if isinstance(tensor, LazyTensor):
        return replace(tensor._entry, name=name)
    if isinstance(tensor, np.ma.MaskedArray):
        raise UsageError("a masked array would lose its mask; save array.filled(...) instead")
    try:
        values = np.asarray(tensor)
    except (TypeError, ValueError) as error:
        raise UsageError(f"not a tensor: {error}") from error
    return Entry.dense(name, MemoryArray(values))
