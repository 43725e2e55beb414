"""Output that appears whole or not at all: it is written to a staging folder, then published.

The staging folder is `.NAME.XXXXXXXX.part` beside the output. On a local disk it is locked while
its process lives, so an unlocked one was left by a kill, and the next run to that name removes it.
`remote/atomic` has the transaction for object stores.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from dltensor.files import syscalls
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.files.output import DiskFile, already_exists
from dltensor.files.syscalls import os_errors
from dltensor.model.errors import DltError, IoError
from dltensor.model.units import size_text
from dltensor.threads import uninterrupted

_INTERIM_INDEX, _PIN, _OLD = ".bridge", ".in-use", ".old"


def lock_name(name: str) -> str:
    """Return the name of the lock file for an output, on a file system without true locks."""
    return f".{name[:50]}.lock"


@dataclass(frozen=True)
class Staging(ABC):
    """A hidden folder of files being written. Threads and other machines may write different ones.

    A name is a relative path, joined by `/`. Writing a name again replaces the file. The files can
    be read meanwhile in `folder`; messages name them as they will be in `final`. `sizes` collects
    the size of each file that is written through this object, or through one that `inside`
    returned.
    """

    folder: Folder
    final: Folder
    prefix: str = ""
    sync: bool = False
    sizes: list[int] = field(default_factory=list)

    @abstractmethod
    def _open(self, name: str) -> AbstractContextManager[DiskFile]: ...

    @contextmanager
    def file(self, name: str) -> Iterator[DiskFile]:
        """Open a file to write by position. It is staged if the block ends without an error."""
        with self._open(name) as file:
            yield file
            self.sizes.append(os.fstat(file.fd).st_size)

    def put(self, name: str, data: bytes | memoryview) -> None:
        with self.file(name) as file:
            file.write_at(0, data)

    def inside(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}/")

    def path_of(self, name: str) -> str:
        return self.folder.path_of(self.prefix + name)


class FileSet(NamedTuple):
    """Files listed by an index. `index_with(prefix)` gives it with `prefix` before each name."""

    names: list[str]
    index_name: str
    index_with: Callable[[str], bytes]


class Transaction(ABC):
    """The writing of one output, `name`, into `folder`. Publish inside the `begin` block."""

    staging: Staging

    def __init__(self, folder: Folder, name: str, force: bool, sync: bool) -> None:
        self.folder, self.name, self.force, self.sync = folder, name, force, sync
        self.staging_prefix = f".{name[:50]}."
        self.staging_name = f"{self.staging_prefix}{os.urandom(4).hex()}.part"
        self.staging_pattern = re.compile(rf"{re.escape(self.staging_prefix)}[0-9a-f]{{8}}\.part")

    def check_room(self, nbytes: int) -> None:  # noqa: B027
        """Raise if writing `nbytes` is known to fail. Change nothing."""

    def sweep(self) -> None:  # noqa: B027
        """Remove this output's staging folders that killed runs are known to have left."""

    @abstractmethod
    def begin(self) -> AbstractContextManager[Staging]:
        """Create the staging folder, and remove it when the block ends."""

    @abstractmethod
    def publish_file(self) -> None: ...

    @abstractmethod
    def publish_folder(self, check_old: Callable[[], object]) -> None:
        """Publish a folder. `check_old` raises if what is there must not be replaced."""

    def publish_set(self, files: FileSet, find_old: Callable[[], set[str]]) -> None:
        """Publish files and their index, and remove the files of the set that they replace.

        `find_old` returns the names of those, or raises if they must stay. The index lists a whole
        set at every moment: while new files overwrite old ones, it points into the staging folder.
        """
        with self._committing():
            old = find_old()
            if files.index_name in old and not old.isdisjoint(files.names):
                self.staging.put(_INTERIM_INDEX, files.index_with(f"{self.staging_name}/"))
                self._pin(True)
                self._move(_INTERIM_INDEX, files.index_name)
                for name in files.names:
                    self._copy(name)
                self._move(files.index_name, files.index_name)
                self._pin(False)
            else:
                self._move_all([*files.names, files.index_name], old)
            for name in old.difference(files.names, [files.index_name]):
                self._remove(name)

    def _move_all(self, names: list[str], old: set[str]) -> None:
        """Publish files in order. If one fails, remove those that replaced nothing."""
        moved = []
        try:
            for name in names:
                self._move(name, name)
                moved.append(name)
        except BaseException:
            for name in set(moved) - old:
                with suppress(DltError, OSError):
                    self._remove(name)
            raise

    @abstractmethod
    def _committing(self) -> AbstractContextManager[None]:
        """Keep out other writers and signals, as far as the file system allows."""

    @abstractmethod
    def _move(self, staged: str, final: str) -> None: ...

    @abstractmethod
    def _copy(self, name: str) -> None:
        """Publish a file, and keep it in the staging folder too."""

    @abstractmethod
    def _remove(self, name: str) -> None: ...

    @abstractmethod
    def _pin(self, pinned: bool) -> None:
        """Set whether the staging folder holds live data, and so must survive a failure."""


@dataclass(frozen=True)
class LocalStaging(Staging):
    """A local staging folder. If `is_shared`, two processes may write one name at once."""

    is_shared: bool = False

    @contextmanager
    def _open(self, name: str) -> Iterator[DiskFile]:
        path, final = self.path_of(name), self.final.path_of(self.prefix + name)
        written = os.path.join(self.folder.path, os.urandom(8).hex()) if self.is_shared else path
        with os_errors("write", final):
            self._make_folders(os.path.dirname(path))
            with open(written, "w+b", buffering=0) as handle:
                yield DiskFile(handle.fileno(), final)
                if self.sync:
                    os.fsync(handle.fileno())
            if self.is_shared:
                os.replace(written, path)

    def _make_folders(self, path: str) -> None:
        """Create `path`, but never the staging folder, which a late writer must not revive."""
        if len(path) > len(self.folder.path) and not os.path.isdir(path):
            self._make_folders(os.path.dirname(path))
            with suppress(FileExistsError):
                os.mkdir(path)


class LocalTransaction(Transaction):
    """Output to a local disk. It replaces a symlink, whose target may be in a download cache."""

    def __init__(self, folder: str, name: str, force: bool, sync: bool) -> None:
        super().__init__(Folder(LOCAL, folder), name, force, sync)
        self._where, self._path = folder or ".", os.path.join(folder, name)
        self._staging_path = os.path.join(folder, self.staging_name)
        self.staging = LocalStaging(Folder(LOCAL, self._staging_path), self.folder, sync=sync)

    def check_room(self, nbytes: int) -> None:
        if not os.path.isdir(self._where):
            raise IoError(f"cannot write: there is no folder {self._where}", self._path)
        if not os.access(self._where, os.W_OK | os.X_OK):
            detail = f"cannot write: no permission in {self._where}, or it is read-only"
            raise IoError(detail, self._path)
        usage = shutil.disk_usage(self._where)
        if usage.total and nbytes > usage.free:  # some network disks report no size at all
            raise IoError(
                f"no space: the output needs {size_text(nbytes)} "
                f"and the disk has {size_text(usage.free)} free",
                self._path,
            )

    def sweep(self, pinned_too: bool = False) -> None:
        """Remove this output's staging folders whose processes have died."""
        with suppress(OSError):
            for name in filter(self.staging_pattern.fullmatch, os.listdir(self._where)):
                path = os.path.join(self._where, name)
                with syscalls.locked(path) as is_dead:
                    if is_dead and (pinned_too or not os.path.exists(os.path.join(path, _PIN))):
                        shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def begin(self) -> Iterator[Staging]:
        with ExitStack() as stack, os_errors("write", self._path):
            stack.callback(self._discard)
            while not os.path.isdir(
                self._staging_path
            ):  # another run may sweep it before it is locked
                os.mkdir(self._staging_path)
                stack.enter_context(syscalls.locked(self._staging_path, patience_s=1))
            yield self.staging

    def _discard(self) -> None:
        if not os.path.exists(os.path.join(self._staging_path, _PIN)):
            with uninterrupted():
                shutil.rmtree(self._staging_path, ignore_errors=True)

    def publish_file(self) -> None:
        with self._committing():
            if self.force:
                self._move(self.name, self.name)
                return
            try:
                syscalls.rename_unless_taken(self.staging.path_of(self.name), self._path)
            except FileExistsError:
                raise already_exists(self._path) from None

    def publish_folder(self, check_old: Callable[[], object]) -> None:
        staged = self.staging.path_of(self.name)
        for folder, _, _ in os.walk(staged) if self.sync else ():
            syscalls.sync_folder(folder)
        with self._committing():
            check_old()
            if not os.path.lexists(self._path):
                os.rename(staged, self._path)
            elif not syscalls.exchange(staged, self._path):
                self._pin(True)
                os.rename(self._path, aside := self.staging.path_of(_OLD))
                try:
                    os.rename(staged, self._path)
                except OSError:
                    os.rename(aside, self._path)
                    self._pin(False)
                    raise
                self._pin(False)

    @contextmanager
    def _committing(self) -> Iterator[None]:
        # Not for ever: whoever started us may hold this lock, as `flock FOLDER dlt ...` does.
        with syscalls.locked(self._where, patience_s=10), uninterrupted():
            yield
            if self.sync:
                syscalls.sync_folder(self._where)
            self.sweep(pinned_too=True)

    def _move(self, staged: str, final: str) -> None:
        source, target = self.staging.path_of(staged), self.folder.path_of(final)
        if os.path.isfile(target):
            with suppress(OSError):  # not every file system has permissions
                os.chmod(source, stat.S_IMODE(os.stat(target).st_mode))
        os.replace(source, target)

    def _copy(self, name: str) -> None:
        source, spare = self.staging.path_of(name), self.staging.path_of(_OLD)
        try:
            os.link(source, spare)
        except OSError:
            shutil.copyfile(source, spare)
        self._move(_OLD, name)

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.folder.path_of(name))

    def _pin(self, pinned: bool) -> None:
        if pinned:
            self.staging.put(_PIN, b"")
        else:
            os.unlink(self.staging.path_of(_PIN))


class SpooledTransaction(LocalTransaction):
    """One file that is written in the temporary folder, and whose path is then given to `send`."""

    def __init__(self, name: str, send: Callable[[str], None]) -> None:
        super().__init__(tempfile.gettempdir(), name, force=True, sync=False)
        self._send = send

    @contextmanager
    def begin(self) -> Iterator[Staging]:
        with super().begin() as staging:
            os.chmod(staging.folder.path, 0o700)  # the temporary folder is everyone's
            yield staging

    def publish_file(self) -> None:
        self._send(self.staging.path_of(self.name))


def send_to_stdout(path: str) -> None:
    with open(path, "rb") as file, os_errors("write", "stdout"), suppress(BrokenPipeError):
        sys.stdout.flush()
        shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)
        sys.stdout.buffer.flush()


@contextmanager
def whole_file(path: str, force: bool) -> Iterator[DiskFile]:
    """Write or replace one local file."""
    transaction = LocalTransaction(*os.path.split(path), force, sync=os.path.lexists(path))
    with transaction.begin() as staging:
        with staging.file(transaction.name) as file:
            yield file
        transaction.publish_file()


def check_file_path(path: str, force: bool) -> None:
    """Raise if one file cannot be written at this local path, or would need `force`."""
    if LOCAL.is_taken(path) and not force:
        raise already_exists(path)
    LocalTransaction(*os.path.split(path), force, False).check_room(0)
