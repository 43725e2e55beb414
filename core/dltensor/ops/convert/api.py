"""Converts files: open, plan, move, verify, publish."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from dltensor.engine.mover import Progress
from dltensor.formats.base import Contents, ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents, open_inputs
from dltensor.formats.salvage import Salvage, blank_ends
from dltensor.model.dtype import DTypeLike
from dltensor.model.errors import DltError, UsageError, located
from dltensor.model.storage import StorageType
from dltensor.ops.convert.destination import Destination, PathLike
from dltensor.ops.convert.execute import Executor
from dltensor.ops.convert.parts import Part, inputs_by_part, weights_destination
from dltensor.ops.convert.plan import Request, make_plan, open_adapters
from dltensor.ops.convert.run import ConvertReport, run_parts
from dltensor.ops.narrow import open_included
from dltensor.transforms.adapters import AdapterPath
from dltensor.transforms.combine import Combination, Weights
from dltensor.transforms.edits import Edits
from dltensor.transforms.geometry import Dims, Geometry, IndexLike
from dltensor.transforms.metadata import parse_metadata
from dltensor.transforms.select import Patterns, as_list


def convert(
    source: PathLike | Iterable[PathLike],
    target: PathLike,
    *,
    include: Patterns | None = None,
    exclude: Patterns = (),
    rename: Patterns = (),
    slice: IndexLike | Mapping[str, IndexLike] | list[str] | None = None,
    isel: Mapping[str, IndexLike] | str | list[str] | None = None,
    transpose: Dims | Mapping[str, Dims] | list[str] | None = None,
    reshape: Dims | Mapping[str, Dims] | list[str] | None = None,
    lora: PathLike | tuple[PathLike, float] | Iterable[PathLike | tuple[PathLike, float]] = (),
    average: bool = False,
    weights: Weights | None = None,
    concat: int | str | None = None,
    stack: bool = False,
    dtype: DTypeLike | None = None,
    cast: Mapping[str, DTypeLike] | None = None,
    overflow: str = "error",
    stype: StorageType | str | None = None,
    drop_minus_zeros: bool = False,
    salvage: bool = False,
    to_format: str | None = None,
    compress: str | None = None,
    chunks: str | Iterable[int] | None = None,
    shard_size: str | int | None = None,
    metadata: Mapping[str, Any] | None = None,
    drop_metadata: Patterns = (),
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
    """Convert one file, or combine several, into `target`, which appears whole or not at all.

    Args:
        source: A path or URL, or several.
        target: A path or URL. With a trailing slash, a model folder.
        include: Globs of the only tensors to take.
        exclude: Globs of tensors to leave out.
        rename: Rules such as "s/OLD/NEW/".
        slice: An index as text or from `np.s_`, or a mapping of globs to such.
        isel: A mapping of dimension names to an integer or a slice, or text such as "time=0:12".
        transpose: An order of axes, or a mapping of globs to such.
        reshape: A shape, of which one side may be -1, or a mapping of globs to such.
        lora: Adapters to add into the weights: paths, or pairs of a path and a scale.
        average: Take the mean of the sources' same-named float tensors.
        weights: A factor for each source of an average, used as it is.
        concat: Join same-named tensors along this axis, a number or a dimension's name.
        stack: Join same-named tensors along a new first axis.
        dtype: The dtype for the float tensors, or for a lone tensor.
        cast: A mapping of globs to dtypes, for tensors of any kind.
        overflow: For values that do not fit: "error", "saturate" or "allow".
        stype: The storage type: "dense", "csr", "row_sparse", "csc" or "coo".
        drop_minus_zeros: Make -0.0 zero, so that sparse types omit it.
        salvage: Write the tensors that are whole in a damaged source.
        to_format: The format to write, whatever the suffix.
        compress: A codec and perhaps its level, as in "gzip:9".
        chunks: The shape of a chunk, for Zarr and HDF5. -1 is a whole axis.
        shard_size: Write shards of at most this size, as in "5GB", and their index.
        metadata: Keys to set. A key may end in a type, as in "count:uint32".
        drop_metadata: Globs of keys to remove.
        side_files: Whether a model folder gets the source's config, tokenizer and the like.
        force: Replace an existing output.
        sync: Wait until the output is safely on disk.
        verify: Read the output back before it takes its name.
        dry_run: Plan, and write nothing.
        threads: How many to use. By default the cores, up to 8.
        scheduler: The address of a Dask scheduler, or "local".
        progress: Called with the bytes done and the bytes in all.
        reading: The keywords of `ReadKeywords`, such as `decode=True`.
    """
    started_ns = time.perf_counter_ns()
    edits = Edits.parse(include, exclude, rename, dtype, cast, overflow, stype, drop_minus_zeros)
    geometry = Geometry.parse(slice, transpose, reshape, isel)
    edits = replace(edits, geometry=geometry, salvage=salvage)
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
        request = Request(
            output,
            paths,
            options,
            edits,
            parse_metadata(metadata),
            tuple(as_list(drop_metadata)),
            Combination.parse(len(paths), average, weights, concat, stack),
            AdapterPath.parse_all(lora),
        )
        with located(paths[0] if len(paths) == 1 else None):
            if scheduler is None:
                executor = Executor(threads)
            else:
                from dltensor.ops.convert.dask_client import DaskExecutor

                executor = cluster.enter_context(DaskExecutor(scheduler, request, threads))
        parts, by_part = [], inputs_by_part(paths, output, opened)
        for subfolder, inputs in by_part.items():
            others = tuple(each.rstrip("/") for each in by_part if each != subfolder)
            own = request._replace(inputs=inputs, other_parts=others)
            parts.append(_planned(own, subfolder, opened, scheduler is not None))
        with located(paths[0] if len(paths) == 1 else None):
            report = run_parts(output, parts, executor, progress, dry_run, verify, opened.close)
    return replace(report, elapsed_ns=time.perf_counter_ns() - started_ns)


def _planned(request: Request, subfolder: str, opened: ExitStack, for_workers: bool) -> Part:
    """Open the inputs of one part, and plan it."""
    paths = request.inputs
    edits, is_alone = request.edits, len(paths) == 1 and not (request.adapters or for_workers)
    if edits.salvage:
        inputs = _open_damaged(paths, request.reading, opened)
    else:
        include = edits.include if is_alone else ()
        open_one = partial(open_included, include=include, exclude=edits.exclude)
        inputs = open_inputs(paths, request.reading, opened, open_one)
    adapters = open_adapters(request, opened)
    origin = inputs[0] if inputs else Contents()
    request = request._replace(output=weights_destination(request.output, origin, subfolder))
    with located(paths[0] if len(paths) == 1 else None):
        if for_workers:
            from dltensor.files.remote import pinned

            request = request.with_paths(lambda path: pinned(path, opened))
        try:
            return Part(request, make_plan(request, inputs, adapters), origin, subfolder)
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
