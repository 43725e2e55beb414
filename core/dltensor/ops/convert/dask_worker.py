"""A conversion on a Dask cluster: what a worker runs. Any task may be run twice, even at once."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import math
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from dltensor.arrays.base import Sink, Transfer
from dltensor.arrays.views import Sliced
from dltensor.files.atomic import LocalStaging
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.files.resolve import resolve
from dltensor.formats.open import open_inputs
from dltensor.model.box import Box, box_shape, slab, tile_counts, tiles, whole
from dltensor.model.errors import DltError, IoError, NotFoundError, from_foreign_error
from dltensor.model.lazy import NDArray, require
from dltensor.model.version import VERSION
from dltensor.ops.convert.execute import Written, mover_for, write_files
from dltensor.ops.convert.plan import Plan, Request, make_plan, open_adapters
from dltensor.ops.convert.verify import verify_output

Result = TypeVar("Result")

# Tests shrink this: how much of a store, or of a folder of tensors, one task takes.
PART_BYTES = 256 << 20
_MOST_PIECES = 1024


class TaskArgs(NamedTuple):
    """All that a worker is told. `token` names the job, and `staging` is the folder to write in.

    `batch` counts the job's batches of tasks: writing, then verifying.
    """

    token: str
    request: Request
    threads: int | None
    fingerprint: str = ""
    staging: str = ""
    prefix: str = ""
    sync: bool = False
    batch: int = 0


class Part(NamedTuple):
    """Whole files by name, or boxes of a store's transfers by number."""

    pieces: list[Any]
    nbytes: int


def fingerprint(plan: Plan) -> str:
    """Return a digest that is equal where one version planned one job from the same files."""
    versions = [source.version for source in plan.source.sources]
    digest = hashlib.sha256(repr((VERSION, versions, plan.layout.nbytes)).encode())
    for _, entry in plan.tensors:
        digest.update(ascii((entry.name, entry.dtype, entry.shape, entry.nbytes)).encode())
    return digest.hexdigest()


def parts_of(plan: Plan) -> list[Part]:
    """Divide a plan into tasks. A shard is a part by itself; smaller pieces are gathered."""
    parts: list[Part] = []
    for piece, nbytes in _pieces(plan):
        is_full = not parts or plan.output.form == "shards" or len(parts[-1].pieces) >= _MOST_PIECES
        if is_full or parts[-1].nbytes + nbytes > PART_BYTES:
            parts.append(Part([], 0))
        parts[-1].pieces.append(piece)
        parts[-1] = Part(parts[-1].pieces, parts[-1].nbytes + nbytes)
    return parts


def _pieces(plan: Plan) -> Iterator[tuple[Any, int]]:
    yield from ((name, writer.nbytes) for name, writer in plan.layout.files.items())
    nowhere = LocalStaging(Folder(LOCAL, ""), Folder(LOCAL, ""))
    transfers = plan.layout.store.transfers(nowhere) if plan.layout.store else ()
    for number, (_, array, sink) in enumerate(transfers):
        # A checksum over a whole member can be compared only by a task that reads all of it.
        if array.nbytes <= PART_BYTES or (array.checksum and not array.grid.chunk):
            yield (number, None), array.nbytes
            continue
        chunk = sink.grid.chunk or array.shape
        counts = tile_counts(array.shape, chunk)
        per_part = slab(counts, PART_BYTES // (math.prod(chunk) * array.dtype.itemsize) or 1)
        tile = tuple(count * side for count, side in zip(per_part, chunk, strict=True))
        for box in tiles(whole(array.shape), tile):
            yield (number, box), math.prod(box_shape(box)) * array.dtype.bits // 8


class _Shifted(Sink):
    """One box of another sink, as if it were the whole."""

    def __init__(self, sink: Sink, region: Box) -> None:
        self._sink, self._region = sink, region
        self.grid, self.is_ordered = sink.grid, sink.is_ordered

    def _moved(self, box: Box) -> Box:
        pairs = zip(box, self._region, strict=True)
        return tuple(slice(axis.start + at.start, axis.stop + at.start) for axis, at in pairs)

    def encode(self, box: Box, values: NDArray) -> Any:
        return self._sink.encode(self._moved(box), values)

    def write(self, box: Box, encoded: Any) -> None:
        self._sink.write(self._moved(box), encoded)


class _Job:
    """A worker's own plan, with the inputs open."""

    def __init__(self, args: TaskArgs, resources: ExitStack) -> None:
        request = args.request
        inputs = open_inputs(request.inputs, request.reading, resources)
        self.plan = make_plan(request, inputs, open_adapters(request, resources))
        if fingerprint(self.plan) != args.fingerprint:
            raise IoError(
                f"it sees other input files than the client, or runs another dlt ({VERSION})"
            )
        self.parts = parts_of(self.plan)
        self.threads = (
            args.threads or require("distributed", "--scheduler").get_worker().state.nthreads
        )
        fs, path = resolve(request.output.path, resources)
        fs.check_writable(final := fs.split(path)[0])
        self.staging = fs.join_staging(args.staging, final, args.prefix, args.sync)
        if not self.staging.folder.has(args.token):
            raise NotFoundError("the output's folder is not the client's", final)


class _WorkerState:
    """The worker's latest job. One task at a time uses it, with all the worker's threads."""

    lock = threading.Lock()
    resources = ExitStack()
    token = ""
    job: _Job | None = None
    # Dask cannot take back a task that is already on a thread, waiting for the lock.
    ended: ClassVar[deque[tuple[str, int]]] = deque(maxlen=64)


def _on_a_worker(
    work: Callable[[_Job, Any], Result], args: TaskArgs, part: Any
) -> Result | DltError:
    """Run a task. Our errors are returned, so that Dask neither logs nor retries them."""
    with _WorkerState.lock:
        if (args.token, args.batch) in _WorkerState.ended:
            return IoError("the job has ended")
        try:
            if _WorkerState.job is None or _WorkerState.token != args.token:
                _close_job()
                _WorkerState.job = _Job(args, _WorkerState.resources)
                _WorkerState.token = args.token
            return work(_WorkerState.job, part)
        except (DltError, MemoryError, OSError) as failure:
            error = from_foreign_error(failure)  # or it would pass for a fault of the connection
            is_unseen = isinstance(error, NotFoundError)
            advice = "; every worker must see the same paths as the client" if is_unseen else ""
            detail = f"on the worker at {socket.gethostname()}: {error.detail}{advice}"
            _close_job()
            kind = NotFoundError if is_unseen else type(error)  # the client's own file is there
            return kind(detail, error.path, error.name)


def _close_job() -> None:
    _WorkerState.job = None
    with suppress(DltError):  # the client asks whether a remote input has changed
        _WorkerState.resources.close()


def write_part(args: TaskArgs, number: int) -> Written | DltError:
    return _on_a_worker(_write, args, number)


def verify_part(args: TaskArgs, span: tuple[str, int, int]) -> DltError | None:
    return _on_a_worker(_verify, args, span)


async def settle(token: str, batch: int) -> None:
    """Stop the tasks that wait, see out the one at hand, and let go of the job's files.

    Dask runs this on the worker's event loop, which must stay free for heartbeats and other jobs.
    """

    def clear() -> None:
        with _WorkerState.lock:
            if _WorkerState.token == token:
                _close_job()

    _WorkerState.ended.append((token, batch))
    await asyncio.to_thread(clear)


def _write(job: _Job, number: int) -> Written:
    plan, staging, pieces = job.plan, replace(job.staging, sizes=[]), job.parts[number].pieces
    mover = mover_for(job.staging, job.threads, None, 0)
    if plan.layout.store:
        first, last = pieces[0][0], pieces[-1][0]
        every = plan.layout.store.transfers(staging.inside(plan.output.name))
        transfers = list(itertools.islice(every, first, last + 1))
        mover(_within(transfers[at - first], box) for at, box in pieces)
    else:
        write_files(plan, pieces, staging, mover)
    return Written(sum(staging.sizes), plan.context.take_cast_counts())


def _within(transfer: Transfer, box: Box | None) -> Transfer:
    name, array, sink = transfer
    return transfer if box is None else Transfer(name, Sliced(array, box), _Shifted(sink, box))


def _verify(job: _Job, span: tuple[str, int, int]) -> None:
    path, start, stop = span
    names = {step.result.name for step in job.plan.tensors[start:stop]}
    verify_output(job.plan, path, names, job.threads, None)
