"""Keeps a bounded number of files open for reading, since a model may have thousands.

Past the bound, the file that was opened first is closed, and is opened again when next read.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import sys
import weakref
from collections.abc import Callable

from dltensor.files.syscalls import OPEN_FLAGS
from dltensor.model.errors import IoError, UsageError

# No system's limit is so low that the first few files need to be counted against it.
_FEW, _MOST = 8, 4096
# The files that may be closed to make room, oldest first. Each change is one atomic call.
_closable: collections.OrderedDict[weakref.ref[ReopenableFile], None] = collections.OrderedDict()


def changed(path: str) -> IoError:
    return IoError("the file changed while it was being read; try again", path)


def anchored(path: str) -> str:
    """Return `path` made absolute. Unlike `abspath`, keep each `..`, which may follow a link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


class Descriptor:
    """A file descriptor that stays open, and so keeps its number, while anything refers to it."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # at exit, `os` is gone
        close(self.fd)


class ReopenableFile:
    """One version of a file, which is open whenever it is needed. Methods may raise `OSError`."""

    def __init__(self, path: str) -> None:
        self._name, self._path, self.is_closed = path, anchored(path), False
        descriptor = _open(path)
        self.status = os.fstat(descriptor.fd)
        self._key = weakref.ref(self, _forget)
        self._pinned: Descriptor | None = None
        self._descriptor: Descriptor | None = descriptor
        _closable[self._key] = None

    def descriptor(self) -> Descriptor:
        """Return the descriptor, to be held while in use. Raise if the file is not the same."""
        if self.is_closed:
            raise UsageError("the file has been closed", self._name)
        if (descriptor := self._pinned or self._descriptor) is None:
            self.check_unchanged()  # first, since opening a pipe in its place would wait
            descriptor = _open(self._path)
            self._compare(os.fstat(descriptor.fd))
            self._descriptor, _closable[self._key] = descriptor, None
        return descriptor

    def pin(self) -> int:
        """Keep the file open until `close`, whatever the bound, and return its descriptor."""
        self._pinned = descriptor = self.descriptor()
        return descriptor.fd

    def check_unchanged(self) -> None:
        """Raise if the file was written to, or if it was replaced or removed while not open."""
        descriptor = self._pinned or self._descriptor
        try:
            self._compare(os.fstat(descriptor.fd) if descriptor else os.stat(self._path))
        except (FileNotFoundError, NotADirectoryError):
            raise changed(self._name) from None

    def _compare(self, now: os.stat_result) -> None:
        then = self.status
        is_unwritten = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        if not (is_unwritten and os.path.samestat(now, then)):
            raise changed(self._name)

    def close(self) -> None:
        self.is_closed, self._pinned, self._descriptor = True, None, None
        _closable.pop(self._key, None)


def _forget(key: weakref.ref[ReopenableFile], pop: Callable[..., None] = _closable.pop) -> None:
    pop(key, None)


def _open(path: str) -> Descriptor:
    if len(_closable) >= _FEW:
        _close_oldest(keep=_allowance(len(_closable) + 1) - 1)
    try:
        return Descriptor(os.open(path, os.O_RDONLY | OPEN_FLAGS))
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
    _close_oldest(keep=len(_closable) // 2)  # the rest of the process holds more than its half
    return Descriptor(os.open(path, os.O_RDONLY | OPEN_FLAGS))


def _close_oldest(keep: int) -> None:
    with contextlib.suppress(KeyError):  # another thread took the last
        while len(_closable) > keep:
            if file := _closable.popitem(last=False)[0]():
                file._descriptor = None


def _allowance(wanted: int) -> int:
    """Return how many files may be open: half the soft limit, raised if need be for `wanted`."""
    if sys.platform == "win32":
        return _MOST
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _MOST
    if soft // 2 < min(wanted, _MOST) and soft != hard:
        raised = soft * 2 if hard == resource.RLIM_INFINITY else min(soft * 2, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return min(soft // 2, _MOST)
