"""Output to an object store. Each file is completed in the temporary folder and then uploaded.

A single file goes straight to its name, since a store shows an upload only once it is complete.
Several go under a hidden prefix, and the store then copies them, the index or root metadata last.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from dltensor.files.atomic import Staging, Transaction, lock_name, staging_removed
from dltensor.files.filesystem import Folder
from dltensor.files.output import DiskFile, already_exists
from dltensor.files.remote.base import AT_ONCE
from dltensor.files.remote.stores import ObjectStore, modified
from dltensor.files.staging_names import OWNER
from dltensor.files.syscalls import os_errors
from dltensor.model.errors import DltError, ExistsError, NotFoundError
from dltensor.threads import in_background, run_together, uninterrupted

# A lock or a staging folder whose heartbeat is this old was left by a kill. Tests shorten these.
DEAD_AFTER_S, ABANDONED_AFTER_S = 20.0, 60.0
_OLD, _HEARTBEAT = ".old", ".pulse"


@contextlib.contextmanager
def kept_alive(store: ObjectStore, path: str, every_s: float) -> Iterator[None]:
    """Keep rewriting a file as a heartbeat, to show that this process is alive."""
    released = threading.Event()

    def beat() -> None:
        while not released.wait(every_s):
            with contextlib.suppress(Exception):
                store.put_small(path, os.urandom(8))

    beating = in_background(beat)
    try:
        yield
    finally:
        released.set()
        beating.result()


@contextlib.contextmanager
def locked(store: ObjectStore, path: str) -> Iterator[None]:
    """Hold a lock: a small file that is created only if it is absent, and then kept alive.

    A lock that stays the same for long was left by a kill, and is taken over. If the store cannot
    or will not create a file conditionally, the block runs without a lock.
    """
    fs, inner, ours = store.fs, store.inner(path), os.urandom(8)

    def create() -> bool:
        try:
            store.call("create", path, lambda: fs.pipe_file(inner, ours, mode="create"))
        except DltError as refusal:
            return not isinstance(refusal, ExistsError)
        return True

    seen, since = None, time.monotonic()
    # It is ours already if only the reply to an earlier attempt was lost.
    while seen != ours and not create() and time.monotonic() < since + DEAD_AFTER_S:
        with contextlib.suppress(NotFoundError):
            if (beat := store.call("read", path, lambda: fs.cat_file(inner))) != seen:
                seen, since = beat, time.monotonic()
        time.sleep(DEAD_AFTER_S / 50)
    try:
        with kept_alive(store, path, DEAD_AFTER_S / 5):
            yield
    finally:
        with contextlib.suppress(DltError):
            store.remove(path)


def upload_locked(folder: Folder, name: str, force: bool, local: str) -> None:
    """Upload the file `local` as `name`, while holding that name's lock."""
    store, path = _store_of(folder), folder.path_of(name)
    with locked(store, folder.path_of(lock_name(name))):
        if not force and store.exists(path):
            raise already_exists(path)
        store.upload(local, path, path)


def _store_of(folder: Folder) -> ObjectStore:
    assert isinstance(folder.fs, ObjectStore)
    return folder.fs


@dataclass(frozen=True)
class RemoteStaging(Staging):
    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[DiskFile]:
        spool = f"a temporary file in {tempfile.gettempdir()}"
        with os_errors("write", spool), tempfile.TemporaryDirectory() as folder:
            local = os.path.join(folder, "upload")
            with open(local, "w+b", buffering=0) as handle:
                yield DiskFile(handle.fileno(), spool)
            final = self.final.path_of(self.prefix + name)
            _store_of(self.folder).upload(local, self.path_of(name), final)


def _top_first(names: list[str]) -> tuple[list[str], list[str]]:
    return [name for name in names if "/" not in name], [name for name in names if "/" in name]


class StoreTransaction(Transaction):
    def __init__(self, folder: Folder, name: str, force: bool) -> None:
        super().__init__(folder, name, force, sync=False)
        self._store, self._is_pinned = _store_of(folder), False
        self.staging = RemoteStaging(Folder(folder.fs, folder.path_of(self.staging_name)), folder)

    @contextlib.contextmanager
    def begin(self) -> Iterator[Staging]:
        try:
            self._store.put_small(self.staging.path_of(OWNER), ascii(self.name).encode())
            with kept_alive(self._store, self.staging.path_of(_HEARTBEAT), ABANDONED_AFTER_S / 4):
                yield self.staging
        finally:
            if not self._is_pinned:
                with contextlib.suppress(DltError):
                    self._delete_tree(self.staging.folder.path)

    def publish_file(self) -> None:
        self._move(self.name, self.name)

    def publish_folder(self, check_old: Callable[[], object]) -> None:
        """Back up any old store in the staging folder, and restore it if publishing fails."""
        path, aside = self.folder.path_of(self.name), self.staging.path_of(_OLD)
        with self._committing():
            if replaces := bool(check_old()):
                self._copy_tree(path, aside)
            self._pin(replaces)
            try:
                self._delete_tree(path)
                self._copy_tree(self.staging.path_of(self.name), path)
            except DltError as failure:
                try:
                    self._delete_tree(path)
                    if replaces:
                        self._copy_tree(aside, path)
                    self._pin(False)
                except DltError:
                    failure.detail += f"; the old store is whole in {aside}" * replaces
                raise
            self._pin(False)

    def _copy_tree(self, source: str, target: str) -> None:
        """Copy a folder. Its top-level files go last, since they mark it as a store."""
        names = [name for name in self._store.files_under(source) if name.rpartition("/")[2]]
        for batch in reversed(_top_first(names)):
            jobs = [partial(self._store.copy, f"{source}/{n}", f"{target}/{n}") for n in batch]
            run_together(jobs, AT_ONCE)

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        with locked(self._store, self.folder.path_of(lock_name(self.name))):
            if not self._store.exists(self.staging.path_of(OWNER)):
                raise staging_removed(self.folder.path_of(self.name))
            with uninterrupted():
                yield
            with contextlib.suppress(DltError):
                self._sweep_abandoned()

    def _sweep_abandoned(self) -> None:
        """Remove dead runs' staging folders. Publish first: the old output may be in one."""
        store = self._store
        names = store.names_starting(self.folder.path, self.staging_names.prefix)
        others = set(filter(self.staging_names.pattern.fullmatch, names)) - {self.staging_name}
        if others:
            store.put_small(pulse := self.staging.path_of(_HEARTBEAT), b"")
            now = modified(store.info(pulse))  # by the store's clock, like the other dates
            for staging in (Folder(store, self.folder.path_of(name)) for name in others):
                if now and self._is_abandoned(staging, now):
                    self._delete(staging.path_of(OWNER))
                    self._delete_tree(staging.path)

    def _is_abandoned(self, staging: Folder, now: float) -> bool:
        if (owner := staging.open(OWNER)) is None:
            return True  # the rest of an interrupted sweep, or a late worker's files
        with owner:
            if owner.read(0, owner.size) != ascii(self.name).encode():
                return False  # in release 0.1.0, long names that begin alike share a prefix
        info = self._store.info
        last = info(staging.path_of(_HEARTBEAT)) or info(staging.path_of(OWNER))
        return (modified(last) or now) < now - ABANDONED_AFTER_S

    def _move(self, staged: str, final: str) -> None:
        """Copy the file, since the whole staging folder is removed afterwards."""
        self._store.copy(self.staging.path_of(staged), self.folder.path_of(final))

    def _copy(self, name: str) -> None:
        self._move(name, name)

    def _remove(self, name: str) -> None:
        self._delete(self.folder.path_of(name))

    def _delete(self, path: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._store.remove(path)

    def _delete_tree(self, path: str) -> None:
        store = self._store
        for batch in _top_first(store.files_under(path)):
            run_together([partial(self._delete, f"{path}/{name}") for name in batch], AT_ONCE)
        if not store.fs.async_impl and store.is_folder(path):
            for folder, _, _ in reversed(list(store.fs.walk(store.inner(path)))):
                store.call("remove", path, partial(store.fs.rmdir, folder))

    def _pin(self, pinned: bool) -> None:
        self._is_pinned = pinned
