"""Checks what an output would replace, and gives the staged files their names."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from dltensor.files import atomic
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.files.output import already_exists
from dltensor.files.resolve import resolve
from dltensor.formats import shards
from dltensor.formats.base import Input, ReadOptions
from dltensor.formats.registry import format_by_suffix
from dltensor.model import urls
from dltensor.model.errors import DltError, ExistsError, IoError
from dltensor.ops.convert.destination import Destination


class Publisher:
    """Checks what an output would replace, begins its `transaction`, and publishes it.

    `sets` is empty for a lone file or store. A `folder` for sets is made if it is not there.
    """

    def __init__(self, to: Destination, sets: list[atomic.FileSet], resources: ExitStack) -> None:
        self._to, self._sets = to, sets
        self.name = to.name
        fs, path = (LOCAL, "") if to.path == urls.STREAM else resolve(to.path, resources)
        self.folder = Folder(fs, fs.split(path)[0])
        fs.check_writable(self.folder.path)
        self._names = atomic.Batch(sets).paths or [self.name]
        self._makes_folder = bool(sets) and fs.has_folders and not self._has_folder()
        old = self._old()
        self.transaction = self._transaction(replaces=bool(old))
        self.left_over = self._left_over(old)

    def _left_over(self, old: set[str]) -> list[str]:
        return list(map(self.folder.path_of, sorted(old.difference(self._names))))

    @property
    def paths(self) -> list[str]:
        return [self.folder.fs.join(self.folder.path, name) for name in self._names]

    def _transaction(self, replaces: bool) -> atomic.Transaction:
        to, folder = self._to, self.folder
        if to.path == urls.STREAM:
            return atomic.SpooledTransaction(self.name, atomic.send_to_stdout)
        where = folder.fs.split(folder.path) if self._makes_folder else (folder.path, self.name)
        sync, is_one_file = to.sync or replaces, to.form == "file" and not self._sets
        return folder.fs.transaction(*where, force=to.force, sync=sync, is_one_file=is_one_file)

    def _has_folder(self) -> bool:
        fs, path = self.folder
        return fs.exists(path or ".") or fs.is_link(path)

    def within(self, staging: atomic.Staging) -> atomic.Staging:
        """Return the part of the staging folder that stands for the output's own folder."""
        return staging.inside(self.transaction.name) if self._makes_folder else staging

    def publish(self, added: Sequence[str], replacing: Sequence[str]) -> None:
        """Publish the output, with the side files that were staged beside it."""
        batch = atomic.Batch(self._sets, added, replacing)
        if self._makes_folder:
            try:
                self.transaction.publish_folder(self._check_still_absent)
            except ExistsError:
                if not self.folder.fs.is_folder(self.folder.path):
                    raise
                assert isinstance(self.transaction, atomic.LocalTransaction)
                self._makes_folder = False
                self.left_over = self._left_over(self._old())
                self.transaction.publish_into_folder(self.name, batch, self._old)
        elif self._sets:
            self.transaction.publish_batch(batch, self._old)
        elif self._to.form == "store":
            self.transaction.publish_folder(self._old)
        else:
            self.transaction.publish_file()

    def _check_still_absent(self) -> None:
        if self._has_folder():
            raise ExistsError("something else made it meanwhile", self.folder.path)

    def _old(self) -> set[str]:
        """Return the names that the output replaces. Raise if it may not."""
        if self._to.path == urls.STREAM or self._makes_folder:
            return set()
        folder, path = self.folder, self.folder.fs.join(self.folder.path, self.name)
        if self._sets:
            old = set().union(*map(self._old_set, self._sets))
        elif self._to.form == "store":
            old = self._old_store(path)
        else:
            old = {self.name} if folder.fs.is_taken(path) else set()
        if old and not self._to.force:
            raise already_exists(folder.path_of(min(old & {self._names[-1]} or old)))
        return old

    def _old_store(self, path: str) -> set[str]:
        store, row = self.folder.child(self.name), self._to.format
        # A lock is left only by a run that was killed while it published a store here.
        if store and (
            any(map(store.has, row.store_marks)) or self.folder.has(atomic.lock_name(self.name))
        ):
            return {self.name}
        if store.names() if store else self.folder.has(self.name):
            raise ExistsError(f"it exists and is not a {row.name} store, so it is kept", path)
        return set()

    def _old_set(self, files: atomic.FileSet) -> set[str]:
        fs, path = self.folder
        folder = Folder(fs, fs.join(path, files.subfolder[:-1]) if files.subfolder else path)
        present = set(folder.names() if fs.is_folder(folder.path or ".") else ())
        unsharded = files.index_name.removesuffix(shards.SUFFIX)
        old = {index := unsharded + shards.SUFFIX, *files.names}
        if self._to.form != "tensors":
            # Loaders prefer the unsharded file, so leaving one would hide the new weights.
            stem, suffix = os.path.splitext(unsharded)
            numbered = re.compile(rf"{re.escape(stem)}-\d{{5}}-of-\d{{5}}{re.escape(suffix)}")
            old |= {unsharded, *filter(numbered.fullmatch, present)}
        if index in present:
            with ExitStack() as resources, suppress(DltError):
                file = Input(folder.path_of(index), resources, ReadOptions(), fs)
                old |= set(filter(format_by_suffix, shards.read_index(file).homes.values()))
        for name in filter(folder.child, old & present) if fs.has_folders else ():
            raise IoError("cannot write: this is a folder", folder.path_of(name))
        return {files.subfolder + name for name in old & present}
