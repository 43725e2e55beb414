"""A conversion on a Dask cluster: the client's half. `dask_worker.py` is the workers'.

The client plans from headers, makes the staging folder and publishes it. A task is only the request
and the number of a part; each worker makes the same plan for itself, and moves the values.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from dltensor.engine.mover import Progress
from dltensor.files.atomic import Staging
from dltensor.files.pipes import is_pipe
from dltensor.formats.registry import formats_with
from dltensor.kernels.cast import CastCounts
from dltensor.model import shared_names, urls
from dltensor.model.errors import DltError, IoError, UsageError
from dltensor.model.lazy import require
from dltensor.model.storage import DENSE
from dltensor.ops.convert import dask_worker
from dltensor.ops.convert.dask_worker import TaskArgs, fingerprint, parts_of
from dltensor.ops.convert.execute import Executor, Written
from dltensor.ops.convert.plan import Plan, Request
from dltensor.threads import core_count, ignoring_interrupts, in_background

Result = TypeVar("Result")

# Tests shorten this: how long to wait for a scheduler, and for a cluster that has no worker.
PATIENCE_S = 15.0
_POLL_S, _ROLL_CALL_S, _FAREWELL_S = 0.25, 1.0, 3.0
_MOST_LOCAL_WORKERS = 8
_NAMES_IN_A_TASK = 256


class DaskExecutor(Executor):
    """Connects only once there is something to write, so a dry run needs no cluster."""

    def __init__(self, address: str, request: Request, threads: int | None) -> None:
        _check_divisible(request)
        self._address, self._shown = address, urls.shown(address)
        self._resources = contextlib.ExitStack()
        self._client: Any = None
        self._args = TaskArgs("", request, threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def take_up(self, request: Request) -> None:
        output = request.output._replace(path=_from_anywhere(request.output.path))
        request = request.with_paths(_from_anywhere)._replace(output=output)
        self._args = self._args._replace(token=os.urandom(8).hex(), request=request)

    def write(self, plan: Plan, staging: Staging, progress: Progress | None) -> Written:
        self._args = self._args._replace(
            fingerprint=fingerprint(plan),
            staging=_from_anywhere(staging.folder.path),
            prefix=staging.prefix,
            sync=staging.sync,
        )
        replace(staging, prefix="").put(self._args.token, b"dlt")  # for workers to look for
        sizes = [part.nbytes for part in parts_of(plan)]
        nbytes, cast_counts = 0, dict[str, CastCounts]()
        for written in self._run(dask_worker.write_part, range(len(sizes)), sizes, progress):
            nbytes += written.nbytes
            for name, counts in written.cast_counts.items():
                cast_counts[name] = counts.plus(cast_counts.get(name, CastCounts()))
        return Written(nbytes, cast_counts)

    def verify(self, plan: Plan, path: str, progress: Progress | None) -> None:
        count = len(plan.tensors) or 1  # the output may be strings alone
        starts = range(0, count, min(_NAMES_IN_A_TASK, -(-count // 32)))
        spans = [(_from_anywhere(path), start, start + starts.step) for start in starts]
        sizes = [sum(s.result.nbytes for s in plan.tensors[start:stop]) for _, start, stop in spans]
        for _ in self._run(dask_worker.verify_part, spans, sizes, progress):
            pass

    def _connect(self) -> Any:
        distributed = require("distributed", "--scheduler")
        self._resources.enter_context(_quiet("distributed", "tornado", "asyncio"))
        where: Any = self._address
        if where == "local":
            where = self._resources.enter_context(_local_cluster(distributed))
        try:
            client = distributed.Client(where, timeout=PATIENCE_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            why = "it is not an address" if isinstance(error, ValueError) else "there is no answer"
            if isinstance(error, TypeError | RuntimeError):
                why = "Dask's TLS settings and the address do not agree"
            raise IoError(f"cannot reach the Dask scheduler: {why}", self._shown) from None
        self._resources.callback(_ignoring_faults, lambda: client.close(timeout=2))
        return client

    def _run(
        self,
        task: Callable[[TaskArgs, Any], Result | DltError],
        parts: Sequence[Any],
        sizes: list[int],
        progress: Progress | None,
    ) -> Iterator[Result]:
        client = self._client = self._client or self._connect()
        self._args = self._args._replace(batch=self._args.batch + 1)
        args, done, total = self._args, 0, sum(sizes)
        keys = [f"dlt-{task.__name__}-{args.token}-{at}" for at in range(len(parts))]
        size_of = dict(zip(keys, sizes, strict=True))
        dealer = _Dealer(client, partial(task, args), deque(zip(keys, parts, strict=True)))
        try:
            for _ in keys:
                dealer.deal()
                future = self._next(client, dealer.finished, dealer.deal)
                fetching = in_background(future.result)
                fetching.add_done_callback((fetched := queue.SimpleQueue[Any]()).put)
                # If its worker has died meanwhile, the task is run again first.
                if isinstance(outcome := self._next(client, fetched).result(), DltError):
                    raise outcome
                dealer.release(future)
                done += size_of[future.key]
                if progress:
                    progress(done, total)
                yield outcome
        except DltError:
            raise
        except Exception as error:
            raise self._failure(error, client) from error
        finally:
            # No task may still be writing when the output is published or removed.
            if client.status == "running":
                _ignoring_faults(lambda: client.cancel(list(dealer.in_flight)))
                _ignoring_faults(
                    lambda: client.run(
                        dask_worker.settle, args.token, args.batch, on_error="ignore"
                    )
                )

    def _next(
        self, client: Any, arrivals: queue.SimpleQueue[Any], idle: Callable[[], None] = lambda: None
    ) -> Any:
        """Wait for a result. Dask alone would wait for ever without a scheduler or workers."""
        last_sign = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return arrivals.get(timeout=_POLL_S)
            if client.status != "running":
                raise ConnectionError
            idle()
            if time.monotonic() - last_sign > PATIENCE_S:
                if not in_background(client.nthreads).result(PATIENCE_S):
                    raise IoError("the Dask cluster has no workers", self._shown)
                last_sign = time.monotonic()

    def _failure(self, error: Exception, client: Any) -> DltError:
        kind = type(error).__name__
        if kind == "KilledWorker":
            return IoError("one task killed every Dask worker that tried it", self._shown)
        if client.status != "running" or isinstance(error, OSError) or "Cancelled" in kind:
            return IoError(
                "the Dask scheduler went away or fell silent during the job", self._shown
            )
        if isinstance(error, ImportError) or "deserializ" in str(error):
            return IoError("the Dask scheduler and workers need this dlt installed", self._shown)
        return DltError(f"internal error: on a Dask worker: {kind}: {error}")


class _Dealer:
    """Gives each worker one part at a time.

    Dask would start a part on each of a worker's threads, where all but one would wait, and it
    never moves a task that has started. A worker that joined later would get none.
    """

    def __init__(
        self, client: Any, task: Callable[[Any], object], waiting: deque[tuple[str, Any]]
    ) -> None:
        self._client, self._task, self._waiting = client, task, waiting
        self._workers: list[str | None] = []
        self._next_roll_call = time.monotonic()
        self.in_flight: dict[Any, str | None] = {}
        self.finished = queue.SimpleQueue[Any]()

    def deal(self) -> None:
        """Submit a part for each free worker. With no workers, submit one, so that some start."""
        if self._waiting and time.monotonic() >= self._next_roll_call:
            self._workers = list(in_background(self._client.nthreads).result(PATIENCE_S)) or [None]
            self._next_roll_call = time.monotonic() + _ROLL_CALL_S
        busy = set(self.in_flight.values())
        for worker in self._workers:
            if self._waiting and worker not in busy:
                key, part = self._waiting.popleft()
                where = {"workers": [worker], "allow_other_workers": True} if worker else {}
                future = self._client.submit(self._task, part, key=key, **where)
                self.in_flight[future] = worker
                future.add_done_callback(self.finished.put)

    def release(self, future: Any) -> None:
        del self.in_flight[future]
        future.release()  # or Dask would run it again whenever its worker died


def _local_cluster(distributed: Any) -> Any:
    try:
        with ignoring_interrupts():  # the workers inherit that, and are stopped by us instead
            return distributed.LocalCluster(
                n_workers=max(2, min(core_count(), _MOST_LOCAL_WORKERS)),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
            )
    except RuntimeError as error:
        raise UsageError(
            'the local workers did not start; a script needs `if __name__ == "__main__":`'
        ) from error


def _check_divisible(request: Request) -> None:
    if (to := request.output).form == "file":
        store, sharded = formats_with("store_marks")[0], formats_with("shard_name")[0]
        advice = f"write {store.usual_suffix}, or {sharded.name} with --shard-size"
        advice = "add --shard-size" if to.format.shard_name else advice
        raise UsageError(f"workers cannot share one {to.format_name} file; {advice}", to.path)
    if request.edits.stype not in (None, DENSE):
        raise UsageError(
            "--scheduler plans from headers, and a sparse size is in none; drop --stype"
        )
    for path in request.inputs:
        if is_pipe(path) or path.startswith(shared_names.SCHEME):
            raise UsageError("workers cannot read this; --scheduler needs shared storage", path)


def _from_anywhere(path: str) -> str:
    """Make a path absolute. Do not normalize it, since `..` may follow a symlink."""
    return path if urls.is_url(path) else os.path.join(os.getcwd(), path)


def _ignoring_faults(work: Callable[[], object]) -> None:
    """Run a clean-up step, ignoring errors. Stop waiting soon, since it may be stuck."""
    with contextlib.suppress(Exception):
        in_background(work).result(_FAREWELL_S)


@contextlib.contextmanager
def _quiet(*names: str) -> Iterator[None]:
    """Silence loggers, since Dask logs tracebacks for faults that we report in a line."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
