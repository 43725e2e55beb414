"""Writes tensors that are in memory, through the same planner and writers as a conversion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import MemoryArray
from dltensor.formats.base import Contents
from dltensor.model.errors import UsageError, located
from dltensor.model.lazy import np
from dltensor.ops.convert.api import plain_metadata
from dltensor.ops.convert.destination import Destination, PathLike
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.parts import Part, weights_destination
from dltensor.ops.convert.plan import Request, make_plan
from dltensor.ops.convert.run import ConvertReport, run_parts
from dltensor.ops.open import LazyTensor, TensorFile
from dltensor.ops.placement import entry_of_tensor
from dltensor.tensor.mxtensor import MXTensor
from dltensor.tensor.pass_resource import PassResource


def save(
    path: PathLike,
    tensors: Mapping[str, Any] | PassResource,
    *,
    metadata: Mapping[str, Any] | None = None,
    compress: str | None = None,
    chunks: str | Iterable[int] | None = None,
    shard_size: str | int | None = None,
    to_format: str | None = None,
    side_files: bool = True,
    force: bool = False,
    sync: bool = False,
    threads: int | None = None,
) -> ConvertReport:
    """Write named tensors to `path`, which appears whole or not at all.

    A tensor is whatever `MXTensor` takes, on any device, or a tensor of an open file. A whole
    open file brings its metadata along. A model folder gets the side files of the open file that
    the first such tensor comes from.
    """
    destination = Destination.parse(
        path,
        to_format,
        compress=compress,
        chunks=chunks,
        shard_size=shard_size,
        force=force,
        sync=sync,
        side_files=side_files,
    )
    if isinstance(tensors, PassResource):
        tensors = tensors._named(marked=destination.format.marks_arguments)
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise UsageError('tensors must map names to tensors, as in {"weight": array}')
    contents = tensors._contents if isinstance(tensors, TensorFile) else _contents_of(tensors)
    opened = (t._file._contents for t in tensors.values() if isinstance(t, LazyTensor))
    origin = next(opened, contents)
    executor = Executor(threads)
    request = Request(weights_destination(destination, origin), metadata=plain_metadata(metadata))
    return run_parts(destination, [Part(request, make_plan(request, [contents]), origin)], executor)


def _contents_of(tensors: Mapping[str, Any]) -> Contents:
    contents = Contents()
    for name, tensor in tensors.items():
        with located(name=name):
            contents.add(_entry_of(name, tensor))
    files = {id(t._file): t._file for t in tensors.values() if isinstance(t, LazyTensor)}
    contents.sources = [source for file in files.values() for source in file._contents.sources]
    return contents


def _entry_of(name: str, tensor: Any) -> Entry:
    if isinstance(tensor, LazyTensor):
        return tensor._entry.renamed(name)
    if isinstance(tensor, Mapping) and not hasattr(tensor, "tocoo"):  # as SciPy's dok has
        raise UsageError('it is a mapping; flatten it into names such as "model.weight"')
    if type(tensor) in (np.ndarray, np.memmap):  # directly, so that no byte order needs a copy
        return Entry.dense(name, MemoryArray(tensor))
    return entry_of_tensor(name, MXTensor(tensor))
