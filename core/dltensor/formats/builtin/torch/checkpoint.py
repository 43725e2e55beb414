"""The layout from torch 1.6 on: a zip with one folder, of any name, or that folder unzipped.

data.pkl, data/KEY               the object, and the bytes of each storage
byteorder                        `little` or `big`
constants.pkl, constants/KEY     TorchScript's constants
code/MODULE.py                   TorchScript's classes, which list their parameters and buffers
"""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from dltensor.files.zip.reader import STORED, Member, ZipArchive
from dltensor.formats.base import Input
from dltensor.formats.shared.pickles import legacy
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.storages import DeferredSource, Storage, open_member
from dltensor.model.errors import (
    DamagedError,
    MissingPartError,
    NotFoundError,
    UnknownFormatError,
    UnsupportedError,
)
from dltensor.model.info import Other
from dltensor.model.units import abbreviate

PICKLE = "data.pkl"
_OS_CLUTTER = re.compile(r"(.*/)?(__MACOSX/.*|\.DS_Store|\._[^/]*)", re.DOTALL)
_OWN = re.compile(
    r"(\.?data|code|constants|traced_inputs)(/.*|\.pkl)|byteorder|version|\.\w+", re.DOTALL
)
_SCRIPTED = re.compile(
    r"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\]\n)?",
    re.MULTILINE,
)
_MOST_CODE_BYTES = 64 << 20


class Checkpoint(ABC):
    """A checkpoint's files, by their names within its folder."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._code_left = ledger, _MOST_CODE_BYTES
        self._storages: dict[str, Storage] = {}
        self._classes: dict[str, dict[str, list[str]]] = {}
        self.is_scripted = self._has("constants.pkl")

    @abstractmethod
    def _has(self, name: str) -> bool: ...

    @abstractmethod
    def _file(self, name: str) -> Storage:
        """Open a file that is known to be there."""

    @abstractmethod
    def _find(self, stem: str, key: str) -> Storage:
        """Return the storage `STEM/KEY`, the same one each time. Raise if it is missing."""

    @abstractmethod
    def extra_files(self) -> Iterator[Other]:
        """Yield the files that are no part of the layout, such as TorchScript's `extra/`."""

    def is_big_endian(self) -> bool:
        word = self._text("byteorder", 16) if self._has("byteorder") else "little"
        if word not in ("little", "big"):
            raise DamagedError("damaged: its byteorder is neither little nor big")
        return word == "big"

    def load(self, stem: str) -> Any:
        """Parse the object in `STEM.pkl`, whose storages are in the folder `STEM`."""
        reader = Unpickler(self._file(f"{stem}.pkl"), self._ledger)
        find = functools.partial(self._find, stem)
        root = reader.load(lambda identifier: legacy.stored_for(identifier, find))
        reader.verify()
        return root

    def state_names(self, kind: str) -> list[str] | None:
        """Return the parameters and buffers of a TorchScript module's class, or else None."""
        if not (self.is_scripted and kind.startswith("__torch__.")):
            return None
        module, _, name = kind.rpartition(".")
        if module not in self._classes:
            path = f"code/{module.replace('.', '/')}.py"
            code = (self._has(path) and self._text(path, self._code_left)) or ""
            self._code_left -= len(code)
            self._classes[module] = {
                found[1]: re.findall(r'"([^"]*)"', found[2] + (found[3] or ""))
                for found in _SCRIPTED.finditer(code)
            }
        return self._classes[module].get(name)

    def _text(self, name: str, most: int) -> str | None:
        storage = self._file(name)
        if storage.nbytes > most:
            return None
        raw = storage.source.read(storage.start, storage.nbytes)
        storage.source.verify()
        return raw.decode(errors="replace")


class Unzipped(Checkpoint):
    """The folder that holds `file`, its `data.pkl`."""

    def __init__(self, file: Input, ledger: Ledger) -> None:
        self._input = file
        super().__init__(ledger)

    def _has(self, name: str) -> bool:
        return self._input.folder.has(name)

    def _file(self, name: str) -> Storage:
        return Storage((self._input if name == PICKLE else self._input.neighbour(name)).source)

    def _find(self, stem: str, key: str) -> Storage:
        if (name := f"{stem}/{key}") not in self._storages:
            try:
                self._storages[name] = self._file(name)
            except NotFoundError:
                raise MissingPartError(
                    f'its storage, "{name}", is missing from the folder of this unzipped checkpoint'
                ) from None
        return self._storages[name]

    def extra_files(self) -> Iterator[Other]:
        folder = self._input.folder
        for name in folder.names() if folder.fs.lists_cheaply else ():
            if not (_OWN.fullmatch(name) or _OWN.fullmatch(f"{name}/")):
                yield Other(name, "file")


class Zipped(Checkpoint):
    def __init__(self, archive: ZipArchive, ledger: Ledger) -> None:
        self._archive = archive
        self._members = {info.filename: info for info in archive.members}
        self._folder = _folder_of(self._members)
        # torch.serialization.set_crc32_options(False) writes zeros.
        self._has_checksums = self._members[self._folder + PICKLE].CRC != 0
        super().__init__(ledger)

    def _has(self, name: str) -> bool:
        return self._folder + name in self._members

    def _file(self, name: str) -> Storage:
        return self._open(self._members[self._folder + name])

    def extra_files(self) -> Iterator[Other]:
        for name, info in self._members.items():
            if name in self._storages:
                continue
            is_own = name.startswith(self._folder) and _OWN.fullmatch(name, len(self._folder))
            if not is_own and not _OS_CLUTTER.fullmatch(name):
                self._archive.locate(info)  # which tells a damaged name from another file
                yield Other(name, "file")

    def _find(self, stem: str, key: str) -> Storage:
        name = f"{self._folder}{stem}/{key}"
        if (storage := self._storages.get(name)) is not None:
            return storage
        if (info := self._members.get(name)) is not None:
            name = info.filename  # so that only one copy is kept
            if self._archive.source.sequential:
                storage = Storage(DeferredSource(self._archive, info, self._has_checksum(info)))
            else:
                storage = self._open(info)
        elif lost := self._archive.lost():
            storage = Storage(lost)
        else:
            raise DamagedError(f'damaged: its storage, "{name}", is missing from the zip')
        self._storages[name] = storage
        return storage

    def _has_checksum(self, info: Member) -> bool:
        if self._has_checksums or info.CRC:
            return True
        return info.compress_type != STORED or info.file_size != info.compress_size

    def _open(self, info: Member) -> Storage:
        return open_member(self._archive, info, self._has_checksum(info))


def _folder_of(members: dict[str, Member]) -> str:
    folders = [
        name.removesuffix(PICKLE)
        for name in members
        if name.endswith(PICKLE)
        and name[: -len(PICKLE)][-1:] in "/"
        and not _OS_CLUTTER.fullmatch(name)
    ]
    if not folders:
        raise UnknownFormatError(f"not a torch checkpoint: the zip has no {PICKLE}")
    outermost = min(folders, key=len)
    if not all(folder.startswith(outermost) for folder in folders):
        raise UnsupportedError(
            f"the zip holds several checkpoints ({abbreviate(folders)}); zip each alone"
        )
    return outermost
