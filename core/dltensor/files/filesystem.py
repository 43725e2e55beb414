"""File systems, local and remote. Formats reach other files only through a `Folder`."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from dltensor.files.source import LocalFile, Source
from dltensor.files.syscalls import os_errors
from dltensor.model.errors import (
    DamagedError,
    DeniedError,
    IoError,
    NotFoundError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from dltensor.files.atomic import Staging, Transaction
    from dltensor.files.watch import FolderWatch

Answer = TypeVar("Answer")


def first_found(names: Iterable[str], probe: Callable[[str], Answer]) -> Answer | None:
    """Return the first true answer for the names. Raise a denial only if there is no answer."""
    denial = None
    for name in names:
        try:
            if answer := probe(name):
                return answer
        except DeniedError as error:
            denial = denial or error
    if denial:
        raise denial
    return None


class FileSystem(ABC):
    """The local disks, one remote service, or an archive. Threads may share it."""

    # Whether a folder exists by itself, rather than as a prefix of keys.
    has_folders = False
    # Whether listing a folder costs no requests, and whether a file can be read from its middle.
    lists_cheaply, seeks_cheaply = False, True
    # The name of a checksum that every file has.
    checksum: str | None = None

    @abstractmethod
    def open(self, path: str) -> Source:
        """Return a source for the caller to close. Raise `NotFoundError` if there is no file."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Return the sorted names of the files and folders directly inside `folder`."""

    def absent(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not self.exists(path)]

    def size_if_cheap(self, path: str) -> int | None:
        """Return a file's size, if that takes neither opening it nor a request."""
        return None

    def join(self, folder: str, *steps: str) -> str:
        return folder + ("/" if folder and not folder.endswith("/") else "") + "/".join(steps)

    def split(self, path: str) -> tuple[str, str]:
        folder, _, name = path.rpartition("/")
        return folder + "/" * folder.endswith(":/"), name

    def is_link(self, path: str) -> bool:
        return False

    def absolute(self, path: str) -> str:
        return path

    def real_path(self, path: str) -> str:
        """Return a path that is the same for every link to one file or folder."""
        return path

    def watch(self, folder: str, document: str) -> FolderWatch | None:
        """Start watching a folder that holds `document`, unless changes show in another way."""
        return None

    def spill_folder(self, folder: str) -> str | None:
        """Return where to put temporary files for output to `folder`. None is the system's."""
        return None

    def check_writable(self, path: str) -> None:
        """Raise if this file system is read-only. Call it before the methods below."""
        detail = "cannot write: only object stores, such as s3://, can be written to"
        raise UnsupportedError(detail, path)

    def is_taken(self, path: str) -> bool:
        """Return whether a new file would replace something. Raise if a file cannot go there."""
        return self.exists(path)

    def transaction(
        self, folder: str, name: str, *, force: bool, sync: bool, is_one_file: bool
    ) -> Transaction:
        """Return a transaction that makes `name` appear in `folder` whole or not at all."""
        raise NotImplementedError

    def join_staging(self, folder: str, final: str, prefix: str, sync: bool) -> Staging:
        """Return the staging folder of another process's transaction, to write in as well."""
        raise NotImplementedError


class _LocalFileSystem(FileSystem):
    has_folders = lists_cheaply = True

    def open(self, path: str) -> Source:
        return LocalFile(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, folder: str) -> list[str]:
        with os_errors("read", folder):
            return sorted(os.listdir(folder or "."))

    def size_if_cheap(self, path: str) -> int | None:
        with os_errors("read", path):
            return os.path.getsize(path)

    def join(self, folder: str, *steps: str) -> str:
        return os.path.join(folder, *steps)

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def absolute(self, path: str) -> str:
        return os.path.abspath(path)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def watch(self, folder: str, document: str) -> FolderWatch | None:
        from dltensor.files.watch import FolderWatch

        try:
            return FolderWatch(folder, document)
        except OSError:  # which opening the document will meet in its turn
            return None

    def spill_folder(self, folder: str) -> str | None:
        return folder  # the temporary folder is often small, or in memory

    def check_writable(self, path: str) -> None:
        pass

    def is_taken(self, path: str) -> bool:
        if os.path.isdir(path) or not os.path.basename(path):
            raise IoError("cannot write: this is a folder; name the output file", path)
        if os.path.exists(path) and not os.path.isfile(path):
            raise IoError("cannot write: this is a device or pipe, not a regular file", path)
        return os.path.lexists(path)

    def transaction(
        self, folder: str, name: str, *, force: bool, sync: bool, is_one_file: bool
    ) -> Transaction:
        from dltensor.files.atomic import LocalTransaction

        return LocalTransaction(folder, name, force, sync)

    def join_staging(self, folder: str, final: str, prefix: str, sync: bool) -> Staging:
        from dltensor.files.atomic import LocalStaging

        return LocalStaging(Folder(self, folder), Folder(self, final), prefix, sync, is_shared=True)


LOCAL = _LocalFileSystem()


class Folder(NamedTuple):
    """A folder on a file system. Its methods take relative paths, joined by `/`."""

    fs: FileSystem
    path: str

    @property
    def name(self) -> str:
        return self.fs.split(self.fs.absolute(self.path).rstrip("/"))[1]

    def path_of(self, name: str) -> str:
        """Return the path of `name`. Raise `DamagedError` if it leads outside this folder.

        Links are not resolved, because the files of a Hugging Face cache are all symlinks.
        """
        steps = name.replace("\\", "/").split("/")
        has_drive = steps[0][1:] == ":" or (os.name == "nt" and ":" in name)
        if not steps[0] or ".." in steps or "://" in name or "\0" in name or has_drive:
            raise DamagedError(f'it names "{name}", which is outside its own folder')
        return self.fs.join(self.path, *steps)

    def names(self) -> list[str]:
        return self.fs.names(self.path)

    def names_or(self, likely: Iterable[str]) -> list[str]:
        """Return the names in it. A web server lists none, and is asked for the `likely` ones."""
        try:
            return self.names()
        except UnsupportedError:
            return [name for name in likely if self.has(name)]

    def has(self, name: str) -> bool:
        return self.fs.exists(self.path_of(name))

    def child(self, name: str) -> Folder | None:
        """Return the subfolder `name`, or None if it is not a folder."""
        path = self.path_of(name)
        return Folder(self.fs, path) if self.fs.is_folder(path) else None

    def open(self, name: str) -> Source | None:
        """Return a source for the caller to close, or None if there is no such file."""
        try:
            return self.fs.open(self.path_of(name))
        except NotFoundError:
            if self.fs.is_link(self.path_of(name)):
                raise  # a dead link is a file that was lost, not one that was never written
            return None
