"""The pickles that `np.save` writes after the header of an array of Python objects."""

from __future__ import annotations

from typing import Any, NamedTuple

from dltensor.files.source import Source
from dltensor.formats.base import Contents, DistinctNames, Input
from dltensor.formats.shared.pickles import numpy_objects
from dltensor.formats.shared.pickles.naming import Walk
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.storages import Storage
from dltensor.model.errors import LimitError
from dltensor.model.info import Other


class _Member(NamedTuple):
    """An object array: its parsed pickle, or else the limit that parsing met."""

    name: str
    kind: str
    root: Any = None
    error: LimitError | None = None


class PickledMembers:
    """Collects the tensors in all the object arrays of one file, which share its limits."""

    def __init__(self, file: Input) -> None:
        self._file, self._ledger = file, Ledger(file.source.size)
        self._members: list[_Member] = []

    def parse(self, name: str, kind: str, source: Source, start: int) -> int:
        """Parse the pickle at `start`, and return its end, or 0 if it is beyond our limits."""
        reader = Unpickler(Storage(source), self._ledger, is_the_file=source is self._file.source)
        reader.position = start
        try:
            root = reader.load()
        except LimitError as error:
            self._members.append(_Member(name, kind, error=error))
            return 0
        reader.verify()
        source.drop_cache()
        self._members.append(_Member(name, kind, numpy_objects.unboxed(root)))
        return reader.position

    def add_to(self, contents: Contents, is_whole_file: bool) -> None:
        """Add what was found. Keys follow the array's name, unless it `is_whole_file`.

        A pickle that is beyond our limits is listed, and leaves the other arrays readable.
        """
        walk = Walk(self._file, self._ledger)
        for member in self._members:
            name = self._file.stem if is_whole_file else member.name
            try:
                if member.error:
                    raise member.error
                walk.add_member(None if is_whole_file else name, member.root, member.kind)
            except LimitError as error:
                contents.others.append(Other(name, member.kind))
                contents.warnings.append(f'"{name}": its pickle is not read: {error.detail}')
        found = walk.contents()
        names = DistinctNames(contents.entries.keys() | found.entries.keys())
        for name in contents.entries.keys() & found.entries.keys():
            names.claim(name)
        for name, entry in found.entries.items():
            contents.add(entry.renamed(names.claim(name)))
        contents.absorb(found)
