"""Where paths lead. Formats reach other files only through a `Folder`, so URLs work as paths do."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import NamedTuple

from dltensor.files.source import LocalFile, Source
from dltensor.model.errors import DamagedError, NotFoundError, from_os_error


class FileSystem(ABC):
    """This machine's disks, or one remote service. Threads may share it."""

    @abstractmethod
    def open(self, path: str) -> Source:
        """The caller closes it. Raises NotFoundError if there is no such file."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The files and folders directly inside, sorted."""

    def absent(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not self.exists(path)]

    def join(self, folder: str, *steps: str) -> str:
        return folder + ("/" if folder and not folder.endswith("/") else "") + "/".join(steps)

    def split(self, path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder + "/" * folder.endswith(":/"), name


class _LocalFileSystem(FileSystem):
    def open(self, path: str) -> Source:
        return LocalFile(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder or "."))
        except OSError as error:
            raise from_os_error(error, "read", folder) from error

    def join(self, folder: str, *steps: str) -> str:
        return os.path.join(folder, *steps)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)


LOCAL = _LocalFileSystem()


class Folder(NamedTuple):
    """Names given to it may have several steps, joined by `/`, and never lead outside it."""

    fs: FileSystem
    path: str

    @property
    def name(self) -> str:
        return self.fs.split(self.path.rstrip("/" + os.sep))[1]

    def path_of(self, name: str) -> str:
        """Only the text is judged, because the files of a Hugging Face cache are all symlinks."""
        steps = name.replace("\\", "/").split("/")
        has_drive = steps[0][1:] == ":" or (os.name == "nt" and ":" in name)
        if not steps[0] or ".." in steps or "://" in name or "\0" in name or has_drive:
            raise DamagedError(f'it names "{name}", which is outside its own folder')
        return self.fs.join(self.path, *steps)

    def names(self) -> list[str]:
        return self.fs.names(self.path)

    def has(self, name: str) -> bool:
        return self.fs.exists(self.path_of(name))

    def child(self, name: str) -> Folder | None:
        """The folder of that name, if it is one."""
        path = self.path_of(name)
        return Folder(self.fs, path) if self.fs.is_folder(path) else None

    def open(self, name: str) -> Source | None:
        """None if there is no such file. The caller closes it."""
        try:
            return self.fs.open(self.path_of(name))
        except NotFoundError:
            if self.fs is LOCAL and os.path.islink(self.path_of(name)):
                raise  # a dead link is a file that was lost, not one that was never written
            return None
