"""Notices a change among files that are opened one after another, as a Zarr store's are.

Each file guards itself only while it is open. What was read belongs together if every file is
still the same at the end, or if none was written since the reading began. The second costs no
requests, but cannot show a removal, so the documents that describe the rest are always asked for.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from functools import partial

from dltensor.files.remote.ranges import RemoteFile
from dltensor.files.source import changed
from dltensor.threads import run_together

_DOCUMENTS = (".json", "/.zarray", "/.zgroup")
# Clocks differ, and S3 dates an object by the start of its upload. Tests shorten this.
RECENT_S = 3600.0
_MOST_FILES = 100_000


class Watch:
    """An absent file's version is None."""

    def __init__(self) -> None:
        self._versions: dict[str, Hashable] = {}
        self._old_before = time.time() - RECENT_S
        self._saw_recent = self._saw_closing = self._is_needed = False

    def opened(self, path: str, file: RemoteFile | None) -> None:
        version = file and (file.size, file.version)
        if self._versions.get(path, version) != version:
            raise changed(path)
        if len(self._versions) < _MOST_FILES:
            self._versions[path] = version
        if file and (file.modified is None or file.modified >= self._old_before):
            self._saw_recent = True
        if self._saw_closing:
            self._is_needed = True

    def closed(self) -> None:
        self._saw_closing = True

    def confirm(self, version_of: Callable[[str], Hashable], threads: int) -> None:
        def ask(path: str) -> None:
            if version_of(path) != self._versions[path]:
                raise changed(path)

        paths = [
            path
            for path, version in list(self._versions.items())
            if self._is_needed and (self._saw_recent or (version and path.endswith(_DOCUMENTS)))
        ]
        self._is_needed = False
        run_together([partial(ask, path) for path in paths], threads)
