"""The only module that starts threads, and the maker of locks that a fork cannot leave held."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dltensor.model.cgroups import core_limits
from dltensor.model.errors import LimitError, UsageError

if TYPE_CHECKING:
    from concurrent.futures import Future

State = TypeVar("State")
Result = TypeVar("Result")

# Past this, threads mostly wait for the file system's lock and for the interpreter's.
_MAX_DEFAULT_THREADS = 8
_POLL_S = 0.2
# `failures` are those of the worker pool that this thread is working in.
_thread_state = threading.local()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock(*, reentrant: bool = False) -> AbstractContextManager[object]:
    """Return a lock that is free in a forked child, where the thread that held it does not exist.

    Use it for whatever outlives one job. What it guards must be usable if the holder stops
    part-way, so build a value first and then store it.
    """
    lock: AbstractContextManager[object] = threading.RLock() if reentrant else threading.Lock()
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as `logging` does; `release` cannot undo a half-made acquisition


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


class cached_property(Generic[Result]):
    """Like that of `functools`, but with no lock: in Python 3.11 a fork can leave that one held."""

    def __init__(self, make: Callable[[Any], Result]) -> None:
        self._make, self.__doc__ = make, make.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._make.__name__] = self._make(instance)
        return value


def core_count() -> int:
    """Return the cores that this process may use, within its affinity and its CPU quotas."""
    if hasattr(os, "sched_getaffinity"):
        return min([len(os.sched_getaffinity(0)), *core_limits()])
    return os.cpu_count() or 1


def thread_count(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise UsageError(f"--threads is {asked}; it must be 1 or more")
    return asked or min(core_count(), _MAX_DEFAULT_THREADS)


class WorkerPool(Generic[State]):
    """Runs tasks on the calling thread, and on helpers that start only as tasks turn up.

    Tasks are drawn in order, one ahead of need. Each is given its thread's own `new_state()`.
    After a failure no task starts, and `on_failure` should wake any that are waiting.
    """

    def __init__(
        self, threads: int, new_state: Callable[[], State], on_failure: Callable[[], None]
    ) -> None:
        self._threads, self._new_state, self._on_failure = threads, new_state, on_failure
        self._dispatch = threading.Lock()
        self._failures: list[BaseException] = []
        self._helpers: list[threading.Event] = []  # not Thread.join, which Ctrl-C leaves broken

    def run(self, tasks: Iterable[Callable[[State], object]]) -> None:
        self._tasks = iter(tasks)
        self._upcoming = next(self._tasks, None)
        self._work(threading.Event())
        # The caller closes files next, so even Ctrl-C must wait until no helper is using them.
        while not all(done.is_set() for done in self._helpers):
            try:
                for done in self._helpers:
                    done.wait()
            except BaseException as failure:
                self._fail(failure)
        if self._failures:
            raise self._failures[0]

    def _take(self) -> Callable[[State], object] | None:
        with self._dispatch:
            if self._failures:
                return None
            task, self._upcoming = self._upcoming, next(self._tasks, None)
            if self._upcoming and len(self._helpers) < self._threads - 1:
                done = threading.Event()
                try:
                    threading.Thread(target=self._work, args=(done,), name="dlt").start()
                except RuntimeError:  # the system allows no more, so those that run do it all
                    self._threads = 1
                else:
                    self._helpers.append(done)
            return task

    def _work(self, done: threading.Event) -> None:
        outer, _thread_state.failures = getattr(_thread_state, "failures", None), self._failures
        try:
            state = self._new_state()
            while task := self._take():
                task(state)
        except BaseException as failure:
            self._fail(failure)
        _thread_state.failures = outer
        done.set()

    def _fail(self, failure: BaseException) -> None:
        self._failures.append(failure)
        self._on_failure()


class StoppedError(Exception):
    """Another thread has failed, so a turn that was awaited will never come."""


class Sequencer:
    """Lets numbered tasks through one at a time, in order."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._now = self._issued = 0
        self._stopped = False

    def ticket(self) -> int:
        self._issued += 1
        return self._issued - 1

    @contextmanager
    def take(self, ticket: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._now == ticket)
            if self._stopped:
                raise StoppedError
        yield
        with self._changed:
            self._now += 1
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Run `work`, such as a network request, on a thread that is not waited for at exit."""
    from concurrent.futures import Future

    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as failure:
            outcome.set_exception(failure)

    try:
        threading.Thread(target=run, name="dlt-fetch", daemon=True).start()
    except RuntimeError as error:
        advice = "raise the limit on memory or on processes (ulimit -v, ulimit -u)"
        raise LimitError(f"cannot start a thread; {advice}") from error
    return outcome


def awaited(outcome: Future[Result]) -> Result:
    """Wait for the result, but raise `TimeoutError` once this thread's worker pool has failed."""
    while not getattr(_thread_state, "failures", None):
        with suppress(TimeoutError):
            return outcome.result(_POLL_S)
        if outcome.done():
            break
    return outcome.result(0)


def run_together(jobs: Sequence[Callable[[], Result]], threads: int) -> list[Result]:
    """Run the jobs on up to `threads` threads, and return their results in order."""
    results: dict[int, Result] = {}

    def task(at: int) -> Callable[[None], object]:
        return lambda _: results.setdefault(at, jobs[at]())

    WorkerPool(threads, lambda: None, lambda: None).run(map(task, range(len(jobs))))
    return [results[at] for at in range(len(jobs))]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C, SIGTERM and SIGHUP until the block ends, so that it is not left half done."""
    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    caught: list[int] = []
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    for number in handlers:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in caught[:1]:
            signal.raise_signal(number)


@contextmanager
def ignoring_interrupts() -> Iterator[None]:
    """Ignore Ctrl-C during the block, so that processes started in it ignore it too."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN) if is_main else None
    try:
        yield
    finally:
        if handler is not None:
            signal.signal(signal.SIGINT, handler)


def share_out(total: int, least: int, threads: int, work: Callable[[int, int], object]) -> None:
    """Call `work(start, stop)` on equal shares of `range(total)`, each at least `least` long."""
    shares = min(threads, total // max(least, 1))
    if shares <= 1:
        work(0, total)
        return
    step = -(-total // shares)
    jobs = [partial(work, start, min(start + step, total)) for start in range(0, total, step)]
    run_together(jobs, shares)
