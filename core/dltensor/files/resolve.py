"""Finds the file system for what a user typed: a path, a URL, or `-` for standard input."""

from __future__ import annotations

import sys
from contextlib import ExitStack

from dltensor.files.filesystem import LOCAL, FileSystem
from dltensor.files.output import temporary_file
from dltensor.files.source import Source
from dltensor.files.syscalls import os_errors
from dltensor.model import urls
from dltensor.model.errors import NotFoundError, TruncatedError, UsageError

_STDIN = "stdin"
_STEP = 1 << 20


def resolve(path: str, resources: ExitStack) -> tuple[FileSystem, str]:
    """Return the file system, and the path without the credentials that a URL may carry."""
    if path == urls.STREAM:
        return _StandardInput(resources), _STDIN
    if not urls.is_url(path):
        return LOCAL, path
    from dltensor.files.remote import remote_filesystem

    fs = remote_filesystem(path)
    resources.callback(fs.close)
    return fs, urls.shown(path)


class _StandardInput(FileSystem):
    """Standard input, copied to a temporary file because a pipe cannot be read by range."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources

    def open(self, path: str) -> Source:
        if path != _STDIN:
            raise NotFoundError("standard input has no files beside it", path)
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("- means standard input, and nothing is piped to it")
        file = self._resources.enter_context(temporary_file(None, 0))
        with os_errors("read", _STDIN):
            while data := sys.stdin.buffer.read(_STEP):
                file.append(data)
        if not file.size:
            raise TruncatedError("standard input is empty, or has been read already", _STDIN)
        file.name = _STDIN
        return file

    def exists(self, path: str) -> bool:
        return False

    def is_folder(self, path: str) -> bool:
        return False

    def names(self, folder: str) -> list[str]:
        return []
