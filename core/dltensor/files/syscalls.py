"""Positional I/O, with a portable fallback for each call that only some systems have.

Every function is safe to call from several threads on one descriptor.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from dltensor.model.errors import from_os_error
from dltensor.threads import new_lock

# Tests empty this set to run what macOS and Windows run.
SUPPORTED = {
    call
    for call in ("preadv", "pwrite", "copy_file_range", "posix_fadvise", "link")
    if hasattr(os, call)
} | ({"flock", "exchange"} if os.name == "posix" else set())
OPEN_FLAGS = getattr(os, "O_BINARY", 0)

# Some systems refuse a single transfer of 2 GiB.
_MOST_AT_ONCE = 1 << 30
_seek_lock = new_lock()


@contextlib.contextmanager
def os_errors(doing: str, path: str) -> Iterator[None]:
    """Raise an `OSError` from the block as an `IoError`; `doing` is a verb such as "read"."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, doing, path) from error


def read_at(fd: int, offset: int, out: memoryview) -> int:
    """Fill `out`; return the bytes read, which are fewer only at the end of the file."""
    done = 0
    while done < len(out):
        rest = out[done : done + _MOST_AT_ONCE]
        if "preadv" in SUPPORTED:
            count = os.preadv(fd, [rest], offset + done)
        else:
            with _seek_lock, open(fd, "rb", buffering=0, closefd=False) as file:
                file.seek(offset + done)
                count = file.readinto(rest)
        if not count:
            break
        done += count
    return done


def write_at(fd: int, offset: int, data: memoryview) -> None:
    done = 0
    while done < len(data):
        rest = data[done : done + _MOST_AT_ONCE]
        if "pwrite" in SUPPORTED:
            done += os.pwrite(fd, rest, offset + done)
        else:
            with _seek_lock:
                os.lseek(fd, offset + done, os.SEEK_SET)
                done += os.write(fd, rest)


def copy_in_kernel(source: int, source_offset: int, target: int, offset: int, nbytes: int) -> int:
    """Copy as much as the kernel will, and return how much.

    A failure is not raised: the caller's plain read and write of the rest will either succeed
    or show which of the two files is at fault.
    """
    done = 0
    with contextlib.suppress(OSError):
        while "copy_file_range" in SUPPORTED and done < nbytes:
            count = os.copy_file_range(
                source, target, nbytes - done, source_offset + done, offset + done
            )
            if not count:
                break
            done += count
    return done


def rename_unless_taken(source: str, target: str) -> None:
    """Rename, or raise `FileExistsError` if `target` exists. Atomic where hard links exist."""
    if "link" in SUPPORTED:
        try:
            os.link(source, target)
        except OSError:
            pass  # the name is taken, or this file system has no links: both are settled below
        else:
            os.unlink(source)
            return
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    os.rename(source, target)


def exchange(first: str, second: str) -> bool:
    """Swap two paths atomically. Return False if the system or the file system cannot."""
    if "exchange" not in SUPPORTED:
        return False
    import ctypes

    library, cwd_fd, swap = ctypes.CDLL(None), -100, 2
    paths = os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renamex_np"):
        return not library.renamex_np(*paths, swap)
    if hasattr(library, "renameat2"):
        return not library.renameat2(cwd_fd, paths[0], cwd_fd, paths[1], swap)
    return False


@contextlib.contextmanager
def locked(path: str, patience_s: float = 0) -> Iterator[bool]:
    """Hold an advisory lock on a folder, or on a file that is created if it is absent.

    Yield False if no lock can be had there. Raise `BlockingIOError` if another holds it for longer
    than `patience_s`. The holder may unlink the file. Only a file's lock reaches other machines.
    """
    fd, deadline = None, time.monotonic() + patience_s
    while "flock" in SUPPORTED and fd is None:
        try:
            fd = _lock_now(path)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)
        except OSError:  # not every file system has locks
            break
    try:
        yield fd is not None
    finally:
        if fd is not None:
            os.close(fd)


def _lock_now(path: str) -> int | None:
    """Return a locked descriptor, or None if the last holder has just unlinked the file."""
    import fcntl

    flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, flags, 0o666))
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                stack.pop_all()
                return fd
    return None


def sync_folder(path: str) -> None:
    """Make a rename durable. Windows and some network disks cannot, and need not."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
