"""Notices changes to a local folder whose files are opened one after another, as a store's are.

If no file that was read has changed since the folder was opened, they all belong to one state of
it. So each file's time of change is compared with the time of opening, and nothing is kept for it.
"""

from __future__ import annotations

import os
import time

from dltensor.files.source import Source
from dltensor.model.errors import IoError, from_os_error


def _changed_ns(status: os.stat_result) -> int:
    """Return the time of the last change. A copying tool can set mtime back, but not ctime."""
    return status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns


class FolderWatch(Source):
    """A folder as it was when opened. As a source it has a version, and no bytes.

    `document` names the file that describes the folder, and so tells it from another at that path.
    `path` leads to the folder whatever the working directory becomes. Raises `OSError` if the
    document is not there. With `may_be_edited`, the document has only to stay there.
    """

    __slots__ = (
        "_document",
        "_is_on_disk",
        "_opened_ns",
        "_state",
        "may_be_edited",
        "name",
        "path",
        "size",
    )

    def __init__(self, folder: str, document: str) -> None:
        described = os.stat(os.path.join(folder, document))
        self.name, self.size, self.path = folder, 0, os.path.realpath(folder)
        self.may_be_edited = False
        self._document = os.path.join(self.path, document)
        status = os.stat(self.path)
        # A mounted bucket has no folders of its own, and makes up their times and all inodes.
        self._is_on_disk = status.st_size > 0 or os.name == "nt"
        self._state = self._state_of(described)
        self._opened_ns = max(time.time_ns(), _changed_ns(described), _changed_ns(status))

    def _state_of(self, status: os.stat_result) -> tuple[int, int, int]:
        return status.st_size, status.st_mtime_ns, status.st_ino if self._is_on_disk else 0

    @property
    def version(self) -> object:
        return self._state[:2]

    def backdate(self, opened_ns: int) -> None:
        self._opened_ns = min(self._opened_ns, opened_ns)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")

    def check_unchanged(self) -> None:
        """Raise if the folder was moved, deleted or described anew. It costs one `stat`."""
        status = self._status(self._document)
        if status is None or (self._state_of(status) != self._state and not self.may_be_edited):
            raise self._changed()

    def check_file(self, name: str) -> None:
        """Raise unless the file `name` is as it was, or was absent all along. Call it after use."""
        steps, path = name.split("/"), self.path
        for depth, step in enumerate(steps, 1):
            parent, path = path, path + os.sep + step
            if (status := self._status(path)) is None:
                self.check_listing(parent)
                return
            if self._is_on_disk or depth == len(steps):
                self._check_time(status)
        self.check_unchanged()

    def check_listing(self, path: str) -> None:
        """Raise if the folder at `path`, which is this one or in it, gained or lost an entry."""
        if (status := self._status(path)) is None:
            raise self._changed()
        if self._is_on_disk:
            self._check_time(status)
        self.check_unchanged()

    def _check_time(self, status: os.stat_result) -> None:
        # A time in the future says only that a file server's clock is ahead of ours.
        if self._opened_ns < _changed_ns(status) <= time.time_ns():
            raise self._changed()

    def _status(self, path: str) -> os.stat_result | None:
        try:
            return os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise from_os_error(error, "read", path) from error

    def _changed(self) -> IoError:
        detail = "the store was moved, deleted or changed while it was being read; try again"
        return IoError(detail, self.name or ".")
