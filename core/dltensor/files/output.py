"""Files that we write: output that appears whole or not at all, and nameless temporary files."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator

from dltensor.files import syscalls
from dltensor.files.source import Extent, Source
from dltensor.model.errors import ExistsError, IoError, from_os_error
from dltensor.model.units import size_text

_STEP = 1 << 20


class DiskFile(Source):
    """An open file that threads may write and read by position. Its opener closes it."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd, self.name, self.size = fd, name, 0

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise from_os_error(error, "write", self.name) from error

    def truncate(self, nbytes: int) -> None:
        with self._writing():
            os.ftruncate(self.fd, nbytes)
        self.size = nbytes

    def write_at(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        with self._writing():
            syscalls.write_at(self.fd, offset, memoryview(data))

    def copy_from(self, extent: Extent, offset: int) -> None:
        file, start, nbytes = extent
        done = syscalls.copy_in_kernel(file.fd, start, self.fd, offset, nbytes)
        buffer = memoryview(bytearray(min(_STEP, nbytes - done)))
        for at in range(done, nbytes, _STEP):
            file.read_into(start + at, buffer[: nbytes - at])
            self.write_at(offset + at, buffer[: nbytes - at])

    def read_into(self, offset: int, out: memoryview) -> None:
        """What was never written reads as zeros."""
        with self._writing():
            count = syscalls.read_at(self.fd, offset, out)
        out[count:] = bytes(len(out) - count)


def check_target(path: str, force: bool, nbytes: int) -> None:
    """Refuse, without touching anything, what writing `nbytes` to `path` would fail on."""
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not os.path.basename(path):
        raise IoError("cannot write: this is a folder; name the output file", path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise IoError("cannot write: this is a device or pipe, not a regular file", path)
    if os.path.lexists(path) and not force:
        raise _exists(path)
    if not os.path.isdir(folder):
        raise IoError(f"cannot write: there is no folder {folder}", path)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise IoError(f"cannot write: no permission in {folder}, or it is read-only", path)
    usage = shutil.disk_usage(folder)
    if usage.total and nbytes > usage.free:  # some network disks report no size at all
        raise IoError(
            f"no space: the output needs {size_text(nbytes)} "
            f"and the disk has {size_text(usage.free)} free",
            path,
        )


def _exists(path: str) -> ExistsError:
    return ExistsError("already exists; pass --force to replace it", path)


@contextlib.contextmanager
def whole_file(path: str, force: bool, sync: bool) -> Iterator[DiskFile]:
    """Write under a hidden name beside `path`, and rename only if the block ends well.

    A file that is replaced keeps its permissions, and is given up only once the new data is on
    disk. A symlink is replaced, not followed: its target may be a blob in a download cache.
    """
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.part")
    try:
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | syscalls.OPEN_FLAGS, 0o666)
        try:
            if os.path.isfile(path):
                with contextlib.suppress(OSError):  # not every file system has permissions
                    os.chmod(draft, stat.S_IMODE(os.stat(path).st_mode))
            yield DiskFile(fd, path)
            sync = sync or os.path.lexists(path)
            if sync:
                os.fsync(fd)
        finally:
            os.close(fd)
        (os.replace if force else syscalls.rename_unless_taken)(draft, path)
        if sync:
            syscalls.sync_folder(folder or ".")
    except FileExistsError:
        raise _exists(path) from None
    except OSError as error:
        raise from_os_error(error, "write", path) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


@contextlib.contextmanager
def temporary_file(folder: str | None, nbytes: int) -> Iterator[DiskFile]:
    """A file with no name, which the system removes however the process ends."""
    name = f"a temporary file in {folder or tempfile.gettempdir()}"
    with contextlib.ExitStack() as stack:
        try:
            handle = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
        except OSError as error:
            raise from_os_error(error, "write", name) from error
        file = DiskFile(handle.fileno(), name)
        file.truncate(nbytes)
        yield file
