"""Output to an object store. Each file is made whole in the temporary folder and then uploaded.

One file goes straight to its name, since a store shows an upload only once it is complete.
Several go under a hidden prefix, and the store then moves them, the index or root metadata last.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from dltensor.files import syscalls
from dltensor.files.drafts import Draft, Outlet, lock_name
from dltensor.files.local_outlet import SpooledOutlet
from dltensor.files.output import DiskFile, already_exists
from dltensor.files.places import Folder
from dltensor.files.remote.locks import locked
from dltensor.files.remote.place import AT_ONCE
from dltensor.files.remote.stores import Store
from dltensor.model.errors import DltError, NotFoundError, UnsupportedError, from_os_error
from dltensor.threads import run_together, uninterrupted

# S3 takes 10,000 parts at most; its library keeps several in memory at once.
_LEAST_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 16 << 20, 9000, 4


_OLD = ".old"


def remote_outlet(folder: Folder, name: str, force: bool, is_one_file: bool) -> Outlet:
    if not is_one_file:
        return _StoreOutlet(folder, name, force)
    store, path = writable(folder), folder.path_of(name)

    def send(local: str) -> None:
        with locked(store, folder.path_of(lock_name(name))):
            if not force and store.exists(path):
                raise already_exists(path)
            _upload(store, local, path, path)

    return SpooledOutlet(name, send)


def writable(folder: Folder) -> Store:
    if not isinstance(folder.place, Store):
        raise UnsupportedError(
            "cannot write: only object stores, such as s3://, can be written to", folder.path
        )
    return folder.place


def _upload(store: Store, local: str, path: str, shown_as: str) -> None:
    fs, inner = store.fs, store.inner(path)

    def put() -> None:
        if "s3" in fs.protocol:
            part_nbytes = max(os.path.getsize(local) // _MOST_PARTS, _LEAST_PART_BYTES)
            fs.put_file(local, inner, chunksize=part_nbytes, max_concurrency=_PARTS_AT_ONCE)
        elif fs.async_impl:
            fs.put_file(local, inner)
        else:  # a file system, where a file can be seen while it grows
            fs.makedirs(inner.rpartition("/")[0], exist_ok=True)
            fs.put_file(local, hidden := f"{inner}.{os.urandom(4).hex()}.part")
            fs.mv(hidden, inner)

    store.call("write", shown_as, put)


@dataclass(frozen=True)
class RemoteDraft(Draft):
    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[DiskFile]:
        spool = f"a temporary file in {tempfile.gettempdir()}"
        try:
            with tempfile.TemporaryDirectory() as folder:
                local = os.path.join(folder, "upload")
                fd = os.open(local, os.O_RDWR | os.O_CREAT | syscalls.OPEN_FLAGS)
                try:
                    yield DiskFile(fd, spool)
                finally:
                    os.close(fd)
                final = self.final.path_of(self.prefix + name)
                _upload(writable(self.folder), local, self.path_of(name), final)
        except OSError as error:
            raise from_os_error(error, "write", spool) from error


def _top_first(names: list[str]) -> tuple[list[str], list[str]]:
    return [name for name in names if "/" not in name], [name for name in names if "/" in name]


class _StoreOutlet(Outlet):
    def __init__(self, folder: Folder, name: str, force: bool) -> None:
        super().__init__(folder, name, force, sync=False)
        self._store, self._is_pinned = writable(folder), False
        self.draft = RemoteDraft(Folder(folder.place, folder.path_of(self.draft_name)), folder)

    def check_room(self, nbytes: int) -> None:
        """A store does not say how much it will take."""

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Draft]:
        try:
            yield self.draft
        finally:
            if not self._is_pinned:
                with contextlib.suppress(DltError):
                    self._delete(self.draft.folder.path, recursive=True)

    def publish_file(self) -> None:
        self._move(self.name, self.name)

    def publish_folder(self, root: str, check_old: Callable[[], object]) -> None:
        """An old store is copied into the draft first, and put back if the new one fails."""
        path, aside = self.folder.path_of(self.name), self.draft.path_of(_OLD)
        with self._committing():
            if replaces := bool(check_old()):
                self._copy_tree(path, aside)
            self._pin(replaces)
            try:
                self._delete(path, recursive=True)
                self._copy_tree(self.draft.path_of(self.name), path)
            except DltError as failure:
                try:
                    self._delete(path, recursive=True)
                    if replaces:
                        self._copy_tree(aside, path)
                    self._pin(False)
                except DltError:
                    failure.detail += f"; the old store is whole in {aside}" * replaces
                raise
            self._pin(False)

    def _copy_tree(self, source: str, target: str) -> None:
        """The files at the top go last, since they are what makes a store."""
        for batch in reversed(_top_first(self._files_under(source))):
            jobs = [partial(self._copy_file, f"{source}/{n}", f"{target}/{n}") for n in batch]
            run_together(jobs, AT_ONCE)

    def _files_under(self, path: str) -> list[str]:
        inner = self._store.inner(path)
        found = self._store.call("read", path, lambda: self._store.fs.find(inner))
        return [name[len(inner) + 1 :] for name in found]

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        with locked(self._store, self.folder.path_of(lock_name(self.name))), uninterrupted():
            yield

    def _move(self, drafted: str, final: str) -> None:
        """A copy: the draft goes as a whole afterwards."""
        self._copy_file(self.draft.path_of(drafted), self.folder.path_of(final))

    def _copy_file(self, source: str, target: str) -> None:
        store = self._store
        paths = store.inner(source), store.inner(target)

        def copy() -> None:
            if not store.fs.async_impl:
                store.fs.makedirs(paths[1].rpartition("/")[0], exist_ok=True)
            store.fs.cp_file(*paths)

        store.call("write", target, copy)

    def _copy(self, name: str) -> None:
        self._move(name, name)

    def _remove(self, name: str) -> None:
        self._delete(self.folder.path_of(name), recursive=False)

    def _delete(self, path: str, recursive: bool) -> None:
        """File by file, since fsspec's `rm` would take a `*` in a name for a pattern."""
        store = self._store
        batches = _top_first(self._files_under(path)) if recursive else ([""], [])

        def remove(each: str) -> None:
            with contextlib.suppress(NotFoundError):
                store.call("remove", each, lambda: store.fs.rm_file(store.inner(each)))

        for batch in batches:
            run_together([partial(remove, f"{path}/{n}".removesuffix("/")) for n in batch], AT_ONCE)
        if recursive and not store.fs.async_impl and store.is_folder(path):
            for folder, _, _ in reversed(list(store.fs.walk(store.inner(path)))):
                store.call("remove", path, partial(store.fs.rmdir, folder))

    def _pin(self, pinned: bool) -> None:
        self._is_pinned = pinned
