"""Reads standard input or another pipe, by way of a temporary file that can be read by range."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import BinaryIO

from dltensor.files.filesystem import FileSystem
from dltensor.files.output import temporary_file
from dltensor.files.source import Source
from dltensor.files.syscalls import os_errors
from dltensor.model import urls
from dltensor.model.errors import NotFoundError, TruncatedError, UsageError

_STEP = 1 << 20


def is_pipe(path: str) -> bool:
    """Return whether `path` is `-`, or names a pipe, as a shell's `<(command)` does."""
    try:
        return path == urls.STREAM or stat.S_ISFIFO(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


class Pipe(FileSystem):
    """A file system whose one file is the pipe at `path`. Messages call it `name`."""

    def __init__(self, path: str, resources: ExitStack) -> None:
        self._is_stdin, self._resources = path == urls.STREAM, resources
        self.name = "stdin" if self._is_stdin else path

    def open(self, path: str) -> Source:
        what = "standard input" if self._is_stdin else "the pipe"
        if path != self.name:
            raise NotFoundError(f"{what} has no files beside it", path)
        file = self._resources.enter_context(temporary_file(None, 0))
        with os_errors("read", path), self._stream() as stream:
            while data := stream.read(_STEP):
                file.append(data)
        if not file.size:
            raise TruncatedError(f"{what} is empty, or has been read already", path)
        file.name = path
        return file

    def _stream(self) -> AbstractContextManager[BinaryIO]:
        if self._is_stdin:
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("- means standard input, and nothing is piped to it")
            return nullcontext(sys.stdin.buffer)
        # A plain open would wait for ever on a pipe that nothing writes to.
        fd = os.open(self.name, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        os.set_blocking(fd, True)
        return open(fd, "rb")

    def exists(self, path: str) -> bool:
        return False

    def is_folder(self, path: str) -> bool:
        return False

    def names(self, folder: str) -> list[str]:
        return []
