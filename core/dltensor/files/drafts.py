"""Output that appears whole or not at all: it is drafted in a hidden folder, then published."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from dltensor.files.filesystem import Folder
from dltensor.files.output import DiskFile
from dltensor.model.errors import DltError

_BRIDGE = ".bridge"


def lock_name(name: str) -> str:
    """The file that stands for a lock on an output, where a place has no true locks."""
    return f".{name[:50]}.lock"


@dataclass(frozen=True)
class Draft(ABC):
    """Files being written. Threads, and other machines, may write different ones.

    A name may have several steps, joined by `/`. Writing a name again replaces it. The files can
    be read meanwhile in `folder`; messages name them as they will be in `final`.
    """

    folder: Folder
    final: Folder
    prefix: str = ""

    @abstractmethod
    def file(self, name: str) -> AbstractContextManager[DiskFile]:
        """A file to write by position. It is part of the draft once the block has ended well."""

    def put(self, name: str, data: bytes | memoryview) -> None:
        with self.file(name) as file:
            file.write_at(0, data)

    def inside(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}/")

    def path_of(self, name: str) -> str:
        return self.folder.path_of(self.prefix + name)


class FileSet(NamedTuple):
    """Files that an index ties together. `index_with(prefix)` puts `prefix` before their names."""

    names: list[str]
    index_name: str
    index_with: Callable[[str], bytes]


class Outlet(ABC):
    """One output, called `name`, on its way into `folder`. Publish inside `drafting`."""

    draft: Draft

    def __init__(self, folder: Folder, name: str, force: bool, sync: bool) -> None:
        self.folder, self.name, self.force, self.sync = folder, name, force, sync
        self.draft_prefix = f".{name[:50]}."
        self.draft_name = f"{self.draft_prefix}{os.urandom(4).hex()}.part"

    @abstractmethod
    def check_room(self, nbytes: int) -> None:
        """Refuse, without touching anything, what writing this much would fail on."""

    def sweep(self) -> None:  # noqa: B027
        """Remove what killed runs left of this output, where they can be told from live ones."""

    @abstractmethod
    def drafting(self) -> AbstractContextManager[Draft]:
        """Whatever has not been published is gone when the block ends."""

    @abstractmethod
    def publish_file(self) -> None: ...

    @abstractmethod
    def publish_folder(self, root: str, check_old: Callable[[], object]) -> None:
        """`root` is the file that makes it whole. `check_old` raises if what is there must stay."""

    def publish_set(self, files: FileSet, find_old: Callable[[], set[str]]) -> None:
        """`find_old` gives the files of the set being replaced, or raises if it must stay.

        At every moment the index names a whole set: where new files take the names of old ones,
        it points into the draft while they do.
        """
        with self._committing():
            old = find_old()
            if files.index_name in old and not old.isdisjoint(files.names):
                self.draft.put(_BRIDGE, files.index_with(f"{self.draft_name}/"))
                self._pin(True)
                self._move(_BRIDGE, files.index_name)
                for name in files.names:
                    self._copy(name)
                self._move(files.index_name, files.index_name)
                self._pin(False)
            else:
                self._move_all([*files.names, files.index_name], old)
            for name in old.difference(files.names, [files.index_name]):
                self._remove(name)

    def _move_all(self, names: list[str], old: set[str]) -> None:
        """In order; if one fails, those that took no other file's place are taken back."""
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
        """Keeps out other writers and interruptions, as far as the place allows."""

    @abstractmethod
    def _move(self, drafted: str, final: str) -> None: ...

    @abstractmethod
    def _copy(self, name: str) -> None:
        """Publish a file, and keep it in the draft too."""

    @abstractmethod
    def _remove(self, name: str) -> None: ...

    @abstractmethod
    def _pin(self, pinned: bool) -> None:
        """A pinned draft holds data that is in use, and outlives a failure."""
