"""Writes tensors that are in memory, through the same planner and writers as a conversion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from dltensor.files.atomic import FileSet
from dltensor.model.errors import UsageError
from dltensor.ops.convert.destination import Destination, PathLike
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.parts import Part, weights_destination
from dltensor.ops.convert.plan import Request, make_plan
from dltensor.ops.convert.publish import Publisher
from dltensor.ops.convert.run import ConvertReport, run_parts
from dltensor.ops.in_memory import NOT_NAMED, contents_of, files_behind, spooled
from dltensor.ops.open import TensorFile
from dltensor.tensor.pass_resource import PassResource
from dltensor.transforms.metadata import parse_metadata


def save(
    path: PathLike,
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]] | PassResource,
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

    Args:
        tensors: A mapping of names to tensors, or an iterable of such pairs. A tensor is a
            `LazyTensor`, or whatever `MXTensor` takes, on any device. A whole open file brings its
            metadata along. Of an iterable, one tensor is in memory at a time; the others wait in a
            temporary file beside the output.
        metadata: Keys to set. A key may end in a type, as in "count:uint32".
        compress: A codec and perhaps its level, as in "gzip:9".
        chunks: The shape of a chunk, for Zarr and HDF5. -1 is a whole axis.
        shard_size: Write shards of at most this size, as in "5GB", and their index.
        to_format: The format, whatever the suffix.
        side_files: Whether a model folder gets the config and tokenizer of the open file that the
            first lazy tensor comes from.
        force: Replace an existing output.
        sync: Wait until the output is safely on disk.
        threads: How many to use. By default the cores, up to 8.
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
    executor, attributes = Executor(threads), parse_metadata(metadata)
    with ExitStack() as resources:
        if isinstance(tensors, Mapping):
            contents = contents_of(tensors)
            lazy = () if isinstance(tensors, TensorFile) else tensors.values()
            origin = next(iter(files_behind(lazy)), None)
        elif isinstance(tensors, Iterable) and not hasattr(tensors, "shape"):
            contents, origin = spooled(tensors, _spool_folder(destination), threads, resources)
        else:
            raise UsageError(NOT_NAMED)
        origin = origin or contents
        request = Request(weights_destination(destination, origin), metadata=attributes)
        part = Part(request, make_plan(request, [contents]), origin)
        return run_parts(destination, [part], executor)


def _spool_folder(to: Destination) -> str | None:
    """Return where tensors can wait. Raise now if the output is taken, before any is made."""
    with ExitStack() as resources:
        is_set = to.is_model or to.form in ("shards", "tensors")
        fs, folder = Publisher(to, [FileSet([], to.name)] * is_set, resources).folder
        return fs.spill_folder((folder if fs.is_folder(folder) else fs.split(folder)[0]) or ".")
