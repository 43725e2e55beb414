"""What every remote file system shares: retries, a block cache, and detection of changes."""

from __future__ import annotations

import logging
import math
import os
import random
import sys
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from dltensor.files.filesystem import FileSystem
from dltensor.files.remote.ranges import BlockCache, RemoteFile, RemoteSource
from dltensor.files.source import Source, changed
from dltensor.model.errors import IoError, NotFoundError
from dltensor.threads import awaited, in_background, run_together

Result = TypeVar("Result")

# The waits between attempts. Tests shorten them.
BACKOFF_S = (0.2, 0.5, 1.0, 2.0, 4.0)
# An attempt that fails this long after the first did is the last, so that timeouts do not add up.
GIVE_UP_S = 12.0
# The longest that one request waits in all because its server asks. The Hub's window is 5 minutes.
MOST_WAIT_S = 900.0
AT_ONCE = 8
TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)

_METADATA = (".json", "/.zarray", "/.zgroup")
# Clocks differ, and S3 dates an object by the start of its upload. Tests shorten this.
RECENT_S = 3600.0
_MOST_FILES = 100_000


class ChangeDetector:
    """A check that files opened one after another, as a Zarr store's are, belong together.

    Each file detects a change only while it is open. The files belong together if each is still the
    same at the end, or if none was written since the reading began. The second test costs no
    requests, but cannot show a removal, so metadata files are always checked again. An absent
    file's version is None.
    """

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

    def check_unchanged(self, version_of: Callable[[str], Hashable], threads: int) -> None:
        def ask(path: str) -> None:
            if version_of(path) != self._versions[path]:
                raise changed(path)

        paths = [
            path
            for path, version in list(self._versions.items())
            if self._is_needed and (self._saw_recent or (version and path.endswith(_METADATA)))
        ]
        self._is_needed = False
        run_together([partial(ask, path) for path in paths], threads)


class TransientError(Exception):
    """A failure that is worth a retry, after `wait_s` if the server says so.

    Its text has no credentials.
    """

    def __init__(self, text: str, wait_s: float = 0.0) -> None:
        super().__init__(text)
        self.wait_s = wait_s


class Pause:
    """A wait that a server has asked for, which holds back every thread that shares it."""

    def __init__(self) -> None:
        self._until = 0.0

    def extend(self, fault: TransientError, path: str) -> None:
        now = time.monotonic()
        ended, self._until = self._until, max(self._until, now + fault.wait_s)
        if ended <= now:
            notice = "%s: %s; waiting %d s, as it asks"
            logging.getLogger("dltensor").warning(notice, path, fault, math.ceil(fault.wait_s))

    def wait(self) -> None:
        while (left_s := self._until - time.monotonic()) > 0:
            awaited(in_background(partial(time.sleep, left_s)))  # ends early if the job fails


def retried(
    attempt: Callable[[], Result], doing: str, path: str, pause: Pause | None = None
) -> Result:
    """Return `attempt()`, repeated after each `TransientError`. Raise `IoError` on giving up.

    A wait that the server asks for counts toward `MOST_WAIT_S`, and toward no other limit.
    """
    pause = pause or Pause()
    backoffs, deadline, asked_s, count = iter(BACKOFF_S), math.inf, 0.0, 0
    while True:
        pause.wait()
        count += 1
        try:
            return attempt()
        except TransientError as fault:
            if (asked_s := asked_s + fault.wait_s) > MOST_WAIT_S:
                detail = (
                    f"cannot {doing}: {fault}, and asks for a wait of {asked_s:,.0f} s in all, "
                    f"over the limit of {MOST_WAIT_S:,.0f} s; try again later"
                )
                raise IoError(detail, path) from None
            if fault.wait_s:
                pause.extend(fault, path)
                backoffs, deadline = iter(BACKOFF_S), math.inf
            elif (backoff_s := next(backoffs, None)) is None or time.monotonic() > deadline:
                detail = f"cannot {doing}: {fault}, in each of {count} attempts"
                raise IoError(detail, path) from None
            else:
                deadline = min(deadline, time.monotonic() + GIVE_UP_S)
                time.sleep(backoff_s * random.uniform(0.5, 1))


class RemoteFileSystem(FileSystem):
    """A file system on a network. `changes` is None once we write to it ourselves."""

    def __init__(self) -> None:
        self._cache = BlockCache()
        self.changes: ChangeDetector | None = ChangeDetector()
        self._callers_failure = sys.exception()
        _open_filesystems.add(self)

    @abstractmethod
    def find_file(self, path: str) -> RemoteFile:
        """Return the file's current version. Raise `NotFoundError` if there is no such file."""

    @abstractmethod
    def version_of(self, path: str) -> Hashable:
        """Return the file's current `size` and `version`, or None if it is absent."""

    def open(self, path: str) -> Source:
        changes = self.changes or ChangeDetector()
        try:
            file = self.find_file(path)
        except NotFoundError:
            changes.opened(path, None)
            raise
        changes.opened(path, file)
        return RemoteSource(file, self._cache, changes.closed)

    def absent(self, paths: list[str]) -> list[str]:
        found = run_together([partial(self.exists, path) for path in paths], AT_ONCE)
        return [path for path, is_there in zip(paths, found, strict=True) if not is_there]

    def after_fork(self) -> None:
        """Drop the parent's connections, on which two processes would mix their replies."""
        self._cache.after_fork()

    def close(self) -> None:
        """Raise if the files that were read do not belong together, unless the job has failed."""
        if self.changes and sys.exception() is self._callers_failure:
            self.changes.check_unchanged(self.version_of, AT_ONCE)


_open_filesystems: weakref.WeakSet[RemoteFileSystem] = weakref.WeakSet()


def _after_fork() -> None:
    for fs in _open_filesystems:
        fs.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
