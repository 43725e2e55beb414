"""Runs work in a forked process, so that a crash or an endless loop in C becomes an error.

The HDF5 library can do either on a damaged file. Forking is safe only in a process that is ours
and has no other threads, so the command turns it on, and the library alone never does.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from dltensor.model.errors import DamagedError, DltError, LimitError, from_foreign_error
from dltensor.threads import in_background

Result = TypeVar("Result")

is_allowed = False
# Processor time for which C code may keep the interpreter from running. Tests shorten it.
STUCK_S = 8.0
_PROBE_S, _WATCHDOG_S = 2.0, 0.1


def _can_fork() -> bool:
    return is_allowed and hasattr(os, "fork") and threading.active_count() == 1


def isolated(work: Callable[[], Result], path: str) -> Result:
    """Return `work()`, run in a child process if forking is allowed. The result must pickle."""
    if not _can_fork() or (answer := _run_in_child(work, path, None)) is None:
        return work()
    import pickle

    outcome: Result | BaseException = pickle.loads(answer)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def probe(work: Callable[[], object], path: str) -> None:
    """Raise if `work` crashes or hangs in its first seconds. Discard its result or exception."""

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    if _can_fork():
        _run_in_child(quietly, path, _PROBE_S)


def _run_in_child(work: Callable[[], object], path: str, timeout_s: float | None) -> bytes | None:
    """Return the pickled result or exception of `work`, or None if forking fails."""
    sys.stdout.flush()
    # Our parent may have left SIGCHLD ignored, and the system then keeps no child's exit status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reading, writing = os.pipe()
    try:
        child = os.fork()
    except OSError:
        os.close(reading)
        os.close(writing)
        return None
    if not child:
        _child_main(work, writing, timeout_s)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            answer = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == -signal.SIGKILL:
        raise LimitError("reading it was killed, most likely for lack of memory", path)
    if code:
        fate = "loops without end" if code == -signal.SIGPROF else "crashes"
        raise DamagedError(f"damaged: the library that parses it {fate} on this file", path)
    return answer


def _child_main(work: Callable[[], object], pipe: int, timeout_s: float | None) -> NoReturn:
    parent, started = os.getppid(), time.monotonic()

    def watchdog() -> None:
        """Keep resetting the timer, which kills the process if C code starves this thread."""
        while os.getppid() == parent and (not timeout_s or time.monotonic() < started + timeout_s):
            signal.setitimer(signal.ITIMER_PROF, STUCK_S)
            time.sleep(_WATCHDOG_S)
        os._exit(0)

    try:
        # Filter plugins print their complaints, which would spoil --json.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, STUCK_S)
        in_background(watchdog)
        try:
            outcome = work()
        except (DltError, KeyboardInterrupt, MemoryError, OSError) as error:
            outcome = error
        except Exception as error:
            outcome = from_foreign_error(error)
        import pickle

        with open(pipe, "wb") as file:
            pickle.dump(outcome, file)
        sys.stderr.flush()
    finally:
        os._exit(0)
