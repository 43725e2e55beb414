"""Local files that are written by position, including nameless temporary ones."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

from dltensor.files import syscalls
from dltensor.files.direct import Chooser
from dltensor.files.source import Extent, Source
from dltensor.model.errors import ExistsError, from_os_error

_STEP = 1 << 20


class DiskFile(Source):
    """An open file that threads may write and read by position. It does not own `fd`."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd, self.name, self.size = fd, name, 0
        self.chooser = Chooser()

    def truncate(self, nbytes: int) -> None:
        with syscalls.os_errors("write", self.name):
            os.ftruncate(self.fd, nbytes)
        self.size = nbytes

    def write_at(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        try:  # not `os_errors`, which would cost more than a short write does
            syscalls.write_at(self.fd, offset, memoryview(data))
        except OSError as error:
            raise from_os_error(error, "write", self.name) from error

    def write_directly(self, offset: int, piece: memoryview) -> None:
        """Write a whole aligned piece past the page cache, or failing that through it."""
        if not self.chooser.write(self.fd, offset, piece):
            self.write_at(offset, piece)

    def append(self, data: bytes | bytearray | memoryview) -> None:
        """Write after the last `append` or `truncate`. Not thread-safe."""
        self.write_at(self.size, data)
        self.size += len(data)

    def as_file(self) -> BinaryIO:
        """Return a file object for a library to write with. Closing it leaves `fd` open."""
        return open(self.fd, "r+b", closefd=False)

    def copy_from(self, extent: Extent, offset: int) -> None:
        file, start, nbytes = extent
        descriptor = file.descriptor()
        done = syscalls.copy_in_kernel(descriptor.fd, start, self.fd, offset, nbytes)
        if done == nbytes:
            return
        buffer = memoryview(bytearray(min(_STEP, nbytes - done)))
        for at in range(done, nbytes, _STEP):
            file.read_into(start + at, buffer[: nbytes - at])
            self.write_at(offset + at, buffer[: nbytes - at])

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out`. Bytes that were never written read as zeros."""
        with syscalls.os_errors("write", self.name):
            count = syscalls.read_at(self.fd, offset, out)
        out[count:] = bytes(len(out) - count)


def already_exists(path: str) -> ExistsError:
    return ExistsError("already exists; pass --force to replace it", path)


@contextlib.contextmanager
def temporary_file(folder: str | None, nbytes: int) -> Iterator[DiskFile]:
    """Yield a nameless file of `nbytes`, which the system removes however the process ends."""
    name = f"a temporary file in {folder or tempfile.gettempdir()}"
    with contextlib.ExitStack() as stack:
        with syscalls.os_errors("write", name):
            handle = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
        file = DiskFile(handle.fileno(), name)
        file.truncate(nbytes)
        yield file
