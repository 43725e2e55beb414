"""Converts files: open, plan, move, verify, publish."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents, open_inputs
from dltensor.formats.salvage import Salvage, blank_ends
from dltensor.model.errors import DltError, UsageError, located
from dltensor.model.info import Metadata
from dltensor.model.storage import StorageType
from dltensor.ops.convert.destination import Destination, PathLike
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.parts import Part, inputs_by_part, weights_destination
from dltensor.ops.convert.plan import Request, make_plan
from dltensor.ops.convert.run import ConvertReport, run_parts
from dltensor.transforms.edits import Edits
from dltensor.transforms.geometry import Geometry
from dltensor.transforms.select import Patterns


def convert(
    source: PathLike | Iterable[PathLike],
    target: PathLike,
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Patterns = (),
    slice: Any = None,
    transpose: str | Iterable[int] | None = None,
    reshape: str | Iterable[int] | None = None,
    dtype: Any = None,
    cast: Mapping[str, Any] | None = None,
    overflow: str = "error",
    stype: StorageType | str | None = None,
    drop_minus_zeros: bool = False,
    salvage: bool = False,
    to_format: str | None = None,
    compress: str | None = None,
    chunks: str | Iterable[int] | None = None,
    shard_size: str | int | None = None,
    metadata: Mapping[str, Any] | None = None,
    side_files: bool = True,
    force: bool = False,
    sync: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> ConvertReport:
    """Convert one file, or merge several, into `target`, which appears whole or not at all.

    The keywords mean what the flags of `dlt convert` mean. `progress` is called with the bytes
    done and the bytes in all.
    """
    started_ns = time.perf_counter_ns()
    edits = Edits.parse(include, exclude, rename, dtype, cast, overflow, stype, drop_minus_zeros)
    edits = replace(edits, geometry=Geometry.parse(slice, transpose, reshape), salvage=salvage)
    if salvage and scheduler is not None:
        raise UsageError("--salvage runs in one process; drop --scheduler")
    sources = [source] if isinstance(source, str | os.PathLike) else source
    paths, options = tuple(os.fspath(path) for path in sources), ReadOptions.of(reading)
    with ExitStack() as cluster, ExitStack() as opened:
        output = Destination.parse(
            target,
            to_format,
            compress=compress,
            chunks=chunks,
            shard_size=shard_size,
            force=force,
            sync=sync,
            side_files=side_files,
        )
        request = Request(output, paths, options, edits, plain_metadata(metadata))
        with located(paths[0] if len(paths) == 1 else None):
            if scheduler is None:
                executor = Executor(threads)
            else:
                from dltensor.ops.convert.dask_client import DaskExecutor

                executor = cluster.enter_context(DaskExecutor(scheduler, request, threads))
        parts = [
            _planned(request._replace(inputs=inputs), subfolder, opened, scheduler is not None)
            for subfolder, inputs in inputs_by_part(paths, output, opened).items()
        ]
        with located(paths[0] if len(paths) == 1 else None):
            report = run_parts(output, parts, executor, progress, dry_run, verify, opened.close)
    return replace(report, elapsed_ns=time.perf_counter_ns() - started_ns)


def _planned(request: Request, subfolder: str, opened: ExitStack, for_workers: bool) -> Part:
    """Open the inputs of one part, and plan it."""
    paths = request.inputs
    opener = _open_damaged if request.edits.salvage else open_inputs
    inputs = opener(paths, request.reading, opened)
    origin = inputs[0] if inputs else Contents()
    request = request._replace(output=weights_destination(request.output, origin, subfolder))
    with located(paths[0] if len(paths) == 1 else None):
        if for_workers:
            from dltensor.files.remote import pinned

            request = request._replace(inputs=tuple(pinned(path, opened) for path in paths))
        try:
            return Part(request, make_plan(request, inputs), origin, subfolder)
        except DltError as error:
            if sum(len(contents.entries) for contents in inputs) == 1:  # none would be left
                error.detail = error.detail.removesuffix(", or leave it out with -x")
            raise


def _open_damaged(paths: Iterable[str], options: ReadOptions, opened: ExitStack) -> list[Contents]:
    """Open inputs as far as they can be read. What is wrong with them becomes a warning."""
    inputs = [open_contents(path, options, opened, Salvage().read) for path in paths]
    for contents in inputs:
        if contents.faults and not contents.entries:
            raise contents.faults[0]
        contents.warnings += (f"{fault}; the output may lack tensors" for fault in contents.faults)
        contents.warnings += blank_ends(contents)
    return inputs


def plain_metadata(meta: Mapping[str, Any] | None) -> Metadata:
    """Return a caller's metadata as JSON would hold it. numpy scalars and arrays are welcome."""
    try:
        plain: Metadata = json.loads(json.dumps(dict(meta or {}), default=lambda v: v.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"metadata must be text, numbers, lists or dicts ({error})") from error
    return plain
