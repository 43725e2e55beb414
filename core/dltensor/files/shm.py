"""The files behind `shm://NAME`: made without a name, and named only once they are whole."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from dltensor.files import syscalls
from dltensor.files.output import DiskFile
from dltensor.files.source import LocalFile
from dltensor.model import shared_names
from dltensor.model.errors import ExistsError, IoError, NotFoundError, from_os_error
from dltensor.model.units import abbreviate


def _url(name: str) -> str:
    return shared_names.SCHEME + name.removeprefix(shared_names.SCHEME)


def _own_path(name: str) -> str:
    """Return the path for `name`. Raise if it is absent, or another user's: all may write there."""
    path = shared_names.path_of(name)
    if not os.path.lexists(path):
        kept = abbreviate(shared_names.names(), 8) or "none"
        raise NotFoundError(f"nothing is kept under this name (kept: {kept})", _url(name))
    if hasattr(os, "getuid") and os.lstat(path).st_uid != os.getuid():
        raise IoError(f"{path} belongs to another user", _url(name))
    return path


class Segment(LocalFile):
    """A model in shared memory, open for reading."""

    def __init__(self, name: str) -> None:
        self._path = _own_path(name)
        super().__init__(self._path)
        self.name = _url(name)
        self._file.pin()  # so that it outlives `dlt free`

    @property
    def version(self) -> object:
        """The segment's identity. Writes to it are meant to be seen, and make no new version."""
        return self.size, self._file.status.st_ino

    def check_unchanged(self) -> None:
        pass

    def open_writable(self) -> int:
        """Return a new descriptor, through which writes reach every process."""
        with syscalls.os_errors("map", self.name), open(self._path, "r+b") as file:
            if not os.path.sameopenfile(file.fileno(), self.fd):
                raise IoError("it was replaced while being opened; try again", self.name)
            return os.dup(file.fileno())


def _taken(name: str) -> ExistsError:
    return ExistsError(f"already kept; pass --force, or first run `dlt free {name}`", _url(name))


@contextlib.contextmanager
def new_segment(name: str, force: bool) -> Iterator[DiskFile]:
    """Yield a file that becomes `shm://name` if the block ends without an error.

    On Linux it has no name until then, so even SIGKILL leaks nothing.
    """
    path = shared_names.path_of(name)
    if os.path.lexists(path) and not force:
        raise _taken(name)
    staging = f"{path}~{os.urandom(4).hex()}"
    try:
        fd, is_nameless = _open_staged(staging)
        try:
            yield DiskFile(fd, _url(name))
            if is_nameless:
                # Giving a folder selects linkat, the one call that can follow this link.
                os.link(f"/proc/self/fd/{fd}", staging, src_dir_fd=fd, follow_symlinks=True)
        finally:
            os.close(fd)
        (os.replace if force else syscalls.rename_unless_taken)(staging, path)
    except FileExistsError:
        raise _taken(name) from None
    except OSError as error:
        raise from_os_error(error, "keep it", _url(name)) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(staging)


def _open_staged(staging: str) -> tuple[int, bool]:
    if sys.platform == "linux" and "link" in syscalls.SUPPORTED and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(os.path.dirname(staging), os.O_TMPFILE | os.O_RDWR, 0o600), True
    return os.open(staging, os.O_RDWR | os.O_CREAT | os.O_EXCL | syscalls.OPEN_FLAGS, 0o600), False


def free(name: str) -> int:
    """Drop a model that `load` kept, and return its size. Processes that use it keep it."""
    path = _own_path(name)
    with syscalls.os_errors("free it", _url(name)):
        nbytes = os.lstat(path).st_size
        os.unlink(path)
    return nbytes


def kept_sizes() -> dict[str, int]:
    sizes = {}
    for name in shared_names.names():
        with contextlib.suppress(OSError):  # freed meanwhile
            sizes[name] = os.lstat(shared_names.path_of(name)).st_size
    return sizes
