"""Shared memory that can be sent to another process.

It is a file with no name, so the system frees it when the last process unmaps it or dies. A
sender offers the descriptor on a socket of its own, and the message says where. multiprocessing's
`DupFd` does the same, but fails once the sender has returned, as a worker does after its last put.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import tempfile
import time
import warnings
import weakref
from typing import TYPE_CHECKING, Any

from dltensor.model.errors import DeviceError
from dltensor.model.lazy import np
from dltensor.model.pages import Pages
from dltensor.threads import in_background, new_lock

if TYPE_CHECKING:
    import socket
    from concurrent.futures import Future

# How long a child process that has finished waits for its offers to be taken.
GRACE_S = 10.0
# A message up to this size fits in a pipe, so a parent may join the sender before reading it.
_PIPE_BYTES = 64 << 10
_TOKEN_BYTES = 16

_mapped: weakref.WeakValueDictionary[bytes, SharedPages] = weakref.WeakValueDictionary()


class SharedPages(Pages):
    """The start of the file `fd`, which this object then owns. `key` names it in every process."""

    def __init__(self, fd: int, nbytes: int, key: bytes | None = None) -> None:
        weakref.finalize(self, os.close, fd).atexit = False  # an offer may outlast the exit hooks
        super().__init__(fd, 0, nbytes, private=False)
        self.fd, self.key, self.was_sent = fd, key or os.urandom(_TOKEN_BYTES), False
        _mapped[self.key] = self
        _finish_offers_at_exit()

    def __reduce__(self) -> tuple[Any, ...]:
        self.was_sent = True
        spare = np.asarray(self).tobytes() if self.nbytes <= _PIPE_BYTES else None
        return _received, (*_offers.add(self), self.key, self.nbytes, spare)


def new_pages(nbytes: int) -> SharedPages | None:
    """Return new shared memory, or None if it would take a descriptor that the program may need."""
    if sys.platform == "win32":
        return None
    import resource

    if hasattr(os, "memfd_create"):
        fd = os.memfd_create("dlt")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd)
        if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * fd:
            return None
        os.ftruncate(fd, max(nbytes, 1))
        stack.pop_all()
    return SharedPages(fd, nbytes)


class _Offers:
    """The memory that has been sent but not yet received, and the thread that hands it over."""

    def __init__(self) -> None:
        self._lock, self._waiting = new_lock(), dict[bytes, SharedPages]()
        self._address: str | None = None
        self.listener: socket.socket | None = None
        self._serving: Future[None] | None = None
        self._deadline = math.inf

    def add(self, pages: SharedPages) -> tuple[str, bytes]:
        """Return the address and the token with which a receiver gets the descriptor."""
        import socket

        with self._lock:
            if self._address is None:
                listener = self.listener = socket.socket(socket.AF_UNIX)
                # Only this user can enter the folder. A socket's path has room for about 100 bytes.
                parent = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > 80 else None
                listener.bind(
                    address := os.path.join(tempfile.mkdtemp("", "dlt-", parent), "offers")
                )
                listener.listen()
                self._serving = in_background(lambda: self._serve(listener, address))
                self._address = address
            self._waiting[token := os.urandom(_TOKEN_BYTES)] = pages
            return self._address, token

    def finish(self) -> None:
        """Wait for the offers to be taken, if this is a child process, and stop serving."""
        import multiprocessing

        self._deadline = time.monotonic() + (GRACE_S if multiprocessing.parent_process() else 0)
        if self._serving:
            self._serving.result()

    def _serve(self, listener: socket.socket, address: str) -> None:
        listener.settimeout(0.05)
        with listener:
            while True:
                with contextlib.suppress(OSError, KeyError), listener.accept()[0] as peer:
                    self._hand_over(peer)
                with self._lock:
                    if not self._waiting or time.monotonic() > self._deadline:
                        self._address = None
                        break
        os.unlink(address)
        os.rmdir(os.path.dirname(address))

    def _hand_over(self, peer: socket.socket) -> None:
        import socket

        peer.settimeout(GRACE_S)
        pages = self._waiting.pop(peer.recv(_TOKEN_BYTES))
        socket.send_fds(peer, [b"."], [pages.fd])


_offers = _Offers()


@functools.cache
def _finish_offers_at_exit() -> None:
    """Call this before any offer, since a queue may pickle its last message during the exit."""
    from multiprocessing import util

    def arrange(_: object) -> None:
        # The priority puts it after the children are joined and the queues are flushed.
        util.Finalize(None, lambda: _offers.finish(), exitpriority=-10)

    arrange(None)
    util.register_after_fork(SharedPages, arrange)


def _forget_offers() -> None:
    """In a forked child, offers would hold memory for ever, and leave a receiver waiting."""
    global _offers
    if _offers.listener:
        _offers.listener.close()
    _offers = _Offers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_offers)


def _received(address: str, token: bytes, key: bytes, nbytes: int, spare: bytes | None) -> Any:
    import socket

    fds: list[int] = []
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as sender:
        sender.connect(address)
        sender.sendall(token)
        fds = socket.recv_fds(sender, 1, 1)[1]
    if pages := _mapped.get(key):
        for fd in fds:
            os.close(fd)
    elif fds:
        os.set_inheritable(fds[0], False)
        pages = SharedPages(fds[0], nbytes, key)
    elif spare is not None and (pages := new_pages(nbytes)):
        warnings.warn("the sender has ended, so a shared tensor came as a copy", stacklevel=1)
        np.asarray(pages)[:] = np.frombuffer(spare, np.uint8)
    else:
        raise DeviceError(
            "cannot receive a shared tensor: its sender has ended, the message was read before, "
            "or this process has too many open files"
        )
    return pages
