"""Runs work in a forked process, so that a crash or an endless loop in C becomes an error.

The HDF5 library can do either on a damaged file. Forking is safe only in a process whose threads
are all ours, so the command turns it on, and the library alone never does.
"""

from __future__ import annotations

import contextlib
import os
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

from dltensor.files.output import DiskFile
from dltensor.files.source import LocalFile, Source, SourceView
from dltensor.model import urls
from dltensor.model.errors import DamagedError, DltError, LimitError, from_foreign_error
from dltensor.threads import in_background

if TYPE_CHECKING:
    from io import BufferedRWPair

Result = TypeVar("Result")

is_allowed = False
# Processor time for which C code may keep the interpreter from running. Tests shorten it.
STUCK_S = 8.0
_PROBE_S, _WATCHDOG_S = 2.0, 0.1
_MOST_RELAYED = 32 << 20
_REQUEST = struct.Struct("<QQ")  # an offset and a size


def _can_fork() -> bool:
    """Return whether no other thread is at work. Daemons only fetch, or wait on the network."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return is_allowed and hasattr(os, "fork") and all(thread.daemon for thread in others)


def isolated(work: Callable[[], Result], path: str) -> Result:
    """Return `work()`, run in a child process if forking is allowed. The result must pickle."""
    if not _can_fork() or (answer := _run_in_child(work, path, None)) is None:
        return work()
    import pickle

    outcome: Result | BaseException = pickle.loads(answer)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def probe(work: Callable[[], object], path: str, serve: Callable[[], None] | None = None) -> None:
    """Raise if `work` crashes or hangs in its first seconds. Discard its result or exception."""

    def quietly() -> None:
        with contextlib.suppress(Exception):
            work()

    if _can_fork():
        _run_in_child(quietly, path, _PROBE_S, serve)


def rehearsed(parse: Callable[[Source], Result], source: Source) -> Result:
    """Return `parse` of the source's bytes, once a child has tried it without a crash or a hang.

    The child asks this process for the bytes of a remote source. It then needs no connection of its
    own, and nothing is fetched twice.
    """
    if isinstance(source, LocalFile | DiskFile) or not _can_fork():
        probe(lambda: parse(source), source.name)
        return parse(source)
    import socket

    recorded, (ours, theirs) = _Recorded(source), socket.socketpair()

    def serve() -> None:
        theirs.close()
        with contextlib.suppress(ConnectionError):  # the child's exit status says why
            while request := ours.recv(_REQUEST.size, socket.MSG_WAITALL):
                ours.sendall(recorded.record(*_REQUEST.unpack(request)))

    with ours, theirs:
        probe(lambda: parse(_Relayed(source, theirs.makefile("rwb"))), source.name, serve)
    try:
        return parse(recorded)
    finally:
        recorded.reads.clear()


def rehearsed_together(works: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return the results of works on local files, which one child tries just ahead of us.

    A fork for each would cost more than a small file's parsing. From the first failure on, each
    is left to rehearse for itself, so that the error names its file.
    """
    results: list[Result] = []

    def lead() -> None:
        for work in works:
            with contextlib.suppress(Exception):
                work()
            theirs.send(b".")

    def follow() -> None:
        global is_allowed
        theirs.close()
        is_allowed = False
        try:
            while ours.recv(1):
                results.append(works[len(results)]())
        finally:
            is_allowed = True

    if _can_fork():
        import socket

        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(DltError):
            _run_in_child(lead, "", None, follow)
    return results + [work() for work in works[len(results) :]]


class _Recorded(SourceView):
    """A source that answers from memory when a read that it has recorded is made again."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.reads: dict[tuple[int, int], bytes] = {}

    def record(self, offset: int, nbytes: int) -> bytes:
        data = self.reads[offset, nbytes] = self.read(offset, nbytes)
        return data

    def read_into(self, offset: int, out: memoryview) -> None:
        if data := self.reads.get((offset, len(out))):
            out[:] = data
        else:
            super().read_into(offset, out)


class _Relayed(Source):
    """The parent's source, as a child sees it. The child exits once it has read enough."""

    def __init__(self, like: Source, parent: BufferedRWPair) -> None:
        self.name, self.size, self.sequential = like.name, like.size, like.sequential
        self._parent, self._left = parent, _MOST_RELAYED

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        self._left -= len(out)
        if self._left < 0:
            os._exit(0)
        self._parent.write(_REQUEST.pack(offset, len(out)))
        self._parent.flush()
        self._parent.readinto(out)


def _run_in_child(
    work: Callable[[], object],
    path: str,
    timeout_s: float | None,
    serve: Callable[[], None] | None = None,
) -> bytes | None:
    """Return the pickled result or exception of `work`, or None if forking fails.

    `timeout_s` is processor time. `serve` runs here meanwhile, and returns when the child ends.
    """
    if urls.is_url(path):
        from dltensor.files.remote import proxies

        proxies.prepare_for_fork(path)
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
            if serve:
                serve()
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
    global is_allowed
    is_allowed, parent, started = False, os.getppid(), time.process_time()

    def watchdog() -> None:
        """Keep resetting the timer, which kills the process if C code starves this thread."""
        while os.getppid() == parent and (
            not timeout_s or time.process_time() < started + timeout_s
        ):
            signal.setitimer(signal.ITIMER_PROF, STUCK_S)
            time.sleep(_WATCHDOG_S)
        os._exit(0)

    try:
        # Filter plugins print their complaints, which would spoil --json.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, STUCK_S)
        try:
            in_background(watchdog)
        except LimitError:  # with no thread to reset it, the timer would end sound work too
            signal.setitimer(signal.ITIMER_PROF, 0)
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
