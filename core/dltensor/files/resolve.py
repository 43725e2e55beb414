"""Finds the file system for what a user typed: a path or a URL."""

from __future__ import annotations

from contextlib import ExitStack

from dltensor.files.filesystem import LOCAL, FileSystem
from dltensor.model import urls


def resolve(path: str, resources: ExitStack) -> tuple[FileSystem, str]:
    """Return the file system, and the path without the credentials that a URL may carry."""
    if not urls.is_url(path):
        return LOCAL, path
    from dltensor.files.remote import remote_filesystem

    fs = remote_filesystem(path, resources)
    resources.callback(fs.close)
    return fs, urls.shown(path)
