"""Output that appears whole or not at all: it is written to a staging folder, then published.

The staging folder is hidden beside the output; `staging_names` names it, and sweeps dead ones.
`remote/atomic` has the transaction for object stores.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from dltensor.files import syscalls
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.files.output import DiskFile, already_exists
from dltensor.files.staging_names import OWNER, PIN, StagingNames, hidden_name
from dltensor.files.syscalls import os_errors
from dltensor.model.errors import DltError, IoError
from dltensor.model.units import size_text
from dltensor.threads import uninterrupted

_INTERIM_INDEX, _OLD = ".bridge", ".old"
# How long to wait while another run publishes the same output. Tests shorten this.
PATIENCE_S = 600.0


def lock_name(name: str) -> str:
    """Return the name of the lock file for an output, on a file system without true locks."""
    return hidden_name(name, "lock")


def staging_removed(path: str) -> IoError:
    return IoError(
        "cannot write: the staging folder was removed, as another run does to one "
        "that has long been silent; try again",
        path,
    )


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
    """Files listed by an index. `index_with(prefix)` gives it with `prefix` before each name.

    A lone file is a set too, as the index of no files. `subfolder` is empty or ends in a slash.
    """

    names: list[str]
    index_name: str
    index_with: Callable[[str], bytes] = lambda _: b""
    subfolder: str = ""

    @property
    def paths(self) -> list[str]:
        """The relative paths of the files, and last that of the index."""
        return [self.subfolder + name for name in (*self.names, self.index_name)]


class Batch(NamedTuple):
    """Sets, and the files beside them: `added` unless they are there, and `replacing` old ones."""

    sets: Sequence[FileSet]
    added: Sequence[str] = ()
    replacing: Sequence[str] = ()

    @property
    def paths(self) -> list[str]:
        return [*self.added, *(path for each in self.sets for path in each.paths), *self.replacing]


class Transaction(ABC):
    """The writing of one output, `name`, into `folder`. Publish inside the `begin` block."""

    staging: Staging

    def __init__(self, folder: Folder, name: str, force: bool, sync: bool) -> None:
        self.folder, self.name, self.force, self.sync = folder, name, force, sync
        self.staging_names = StagingNames(name)
        self.staging_name = self.staging_names.new()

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

    def publish_batch(self, batch: Batch, find_old: Callable[[], set[str]]) -> None:
        """Publish files, and remove what is left of the sets that they replace.

        `find_old` returns the paths in the old sets, or raises if they must stay.
        """
        with self._committing():
            old = find_old()
            overwriting = [s for s in batch.sets if s.paths[-1] in old and old & {*s.paths[:-1]}]
            added = [name for name in batch.added if not self.folder.has(name)]
            rest = [path for each in batch.sets if each not in overwriting for path in each.paths]
            self._move_all([*added, *rest], old)
            for files in overwriting:
                self._overwrite(files)
            for name in batch.replacing:
                self._move(name, name)
            for name in old.difference(batch.paths):
                self._remove(name)

    def _overwrite(self, files: FileSet) -> None:
        """Keep the index true at every moment: meanwhile, it points into the staging folder."""
        *paths, index = files.paths
        staged = f"{'../' * files.subfolder.count('/')}{self.staging_name}/{files.subfolder}"
        self.staging.put(_INTERIM_INDEX, files.index_with(staged))
        self._pin(True)
        self._move(_INTERIM_INDEX, index)
        for path in paths:
            self._copy(path)
        self._move(index, index)
        self._pin(False)

    def _move_all(self, names: list[str], old: set[str]) -> None:
        """Publish files in order. If one fails, remove those that replaced nothing."""
        moved = []
        try:
            for name in names:
                moved.append(name)  # a store's failed copy can leave an empty file
                self._move(name, name)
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

    def sweep(self) -> None:
        self.staging_names.sweep(self._where, pinned_too=False)

    @contextmanager
    def begin(self) -> Iterator[Staging]:
        owner = self.staging.path_of(OWNER)
        with ExitStack() as stack, os_errors("write", self._path):
            stack.callback(self._discard)
            while not os.path.exists(owner):  # another run may sweep it before it is locked
                os.mkdir(self._staging_path)
                with suppress(FileNotFoundError):
                    os.close(os.open(owner, os.O_WRONLY | os.O_CREAT, 0o666))
                    stack.enter_context(syscalls.locked(owner, PATIENCE_S))
            try:
                yield self.staging
            except (DltError, OSError):
                self._check_intact()
                raise

    def _check_intact(self) -> None:
        try:  # NFS may answer `stat` from its cache, but asks the server on `open`
            os.close(os.open(self.staging.path_of(OWNER), os.O_RDONLY))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                raise staging_removed(self._path) from None

    def _discard(self) -> None:
        if not os.path.exists(self.staging.path_of(PIN)):
            with uninterrupted():
                shutil.rmtree(self._staging_path, ignore_errors=True)

    def publish_file(self) -> None:
        # An index may still point into the pinned folder of shards that were given this name.
        with self._committing(replaces_pinned=False):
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

    def publish_into_folder(
        self, name: str, batch: Batch, find_old: Callable[[], set[str]]
    ) -> None:
        """Publish a staged folder's files as the set `name`, in a folder made meanwhile."""
        inner = LocalTransaction(self._path, name, self.force, sync=True)
        with inner.begin() as staging:
            for each in batch.paths:
                os.makedirs(os.path.dirname(staging.path_of(each)), exist_ok=True)
                os.rename(self.staging.inside(self.name).path_of(each), staging.path_of(each))
                with open(staging.path_of(each), "r+b") as file:
                    os.fsync(file.fileno())
            inner.publish_batch(batch, find_old)

    @contextmanager
    def _committing(self, replaces_pinned: bool = True) -> Iterator[None]:
        lock = os.path.join(self._where, hidden_name(self.name, "flock"))
        with ExitStack() as stack:
            try:
                stack.enter_context(syscalls.locked(lock, PATIENCE_S))
            except BlockingIOError:
                detail = f"cannot write: another run has held {lock} for {PATIENCE_S:.0f} seconds"
                raise IoError(detail, self._path) from None
            with uninterrupted():
                try:
                    self._check_intact()
                    yield
                    if self.sync:
                        syscalls.sync_folder(self._where)
                    self.staging_names.sweep(self._where, replaces_pinned)
                finally:
                    with suppress(OSError):
                        os.unlink(lock)

    def _move(self, staged: str, final: str) -> None:
        source, target = self.staging.path_of(staged), self.folder.path_of(final)
        if os.path.isfile(target):
            with suppress(OSError):  # not every file system has permissions
                os.chmod(source, stat.S_IMODE(os.stat(target).st_mode))
        elif "/" in final:
            os.makedirs(os.path.dirname(target), exist_ok=True)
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
            self.staging.put(PIN, b"")
        else:
            os.unlink(self.staging.path_of(PIN))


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
