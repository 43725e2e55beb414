"""The zip layout, from torch 1.6 on. Its members share one folder, of any name.

data.pkl, data/KEY               the object, and the bytes of each storage
byteorder                        `little` or `big`
constants.pkl, constants/KEY     TorchScript's constants
code/MODULE.py                   TorchScript's classes, which list their parameters and buffers
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

from dltensor.files.zip.directory import STORED, Member
from dltensor.files.zip.reader import ZipArchive
from dltensor.formats.builtin.torch.legacy import stored_for
from dltensor.formats.builtin.torch.pickles import Ledger, Unpickler
from dltensor.formats.builtin.torch.storages import Deferred, Storage
from dltensor.model.errors import DamagedError, UnknownFormatError, UnsupportedError
from dltensor.model.info import Other
from dltensor.model.units import few

_PICKLE = "data.pkl"
_LITTER = re.compile(r"(.*/)?(__MACOSX/.*|\.DS_Store|\._[^/]*)", re.DOTALL)
_OWN = re.compile(
    r"(\.?data|code|constants|traced_inputs)(/.*|\.pkl)|byteorder|version|\.\w+", re.DOTALL
)
_SCRIPTED = re.compile(
    r"^class (\w+)\(Module\):\n +__parameters__ = \[(.*)\]\n(?: +__buffers__ = \[(.*)\]\n)?",
    re.MULTILINE,
)
_MOST_CODE_BYTES = 64 << 20
# Listing compares a pickle's checksum unless that means reading more arrays than this.
_MOST_SKIPPED_BYTES = 16 << 20


class Checkpoint:
    def __init__(self, archive: ZipArchive, ledger: Ledger) -> None:
        self._archive, self._ledger = archive, ledger
        self._members = {info.filename: info for info in archive.members}
        self._folder = _folder_of(self._members)
        # torch.serialization.set_crc32_options(False) writes zeros.
        self._has_checksums = self._members[self._folder + _PICKLE].CRC != 0
        self._storages: dict[str, Storage] = {}
        self._classes: dict[str, dict[str, list[str]]] = {}
        self._code_left = _MOST_CODE_BYTES
        self.is_scripted = self._has("constants.pkl")

    def _has(self, name: str) -> bool:
        return self._folder + name in self._members

    def strangers(self) -> Iterator[Other]:
        """Files that are no part of the layout, such as TorchScript's `extra/`."""
        for name, info in self._members.items():
            if name in self._storages:
                continue
            is_own = name.startswith(self._folder) and _OWN.fullmatch(name, len(self._folder))
            if not is_own and not _LITTER.fullmatch(name):
                self._archive.locate(info)  # which tells a damaged name from another file
                yield Other(name, "file")

    def is_big_endian(self) -> bool:
        word = self._text("byteorder", 16) if self._has("byteorder") else "little"
        if word not in ("little", "big"):
            raise DamagedError("damaged: its byteorder is neither little nor big")
        return word == "big"

    def load(self, stem: str) -> Any:
        """The object in `STEM.pkl`, whose storages are in the folder `STEM`."""
        reader = Unpickler(self._open(self._members[f"{self._folder}{stem}.pkl"]), self._ledger)
        find = functools.partial(self._find, stem)
        root = reader.load(lambda identifier: stored_for(identifier, find))
        if reader.skipped_nbytes <= _MOST_SKIPPED_BYTES:
            reader.storage.source.verify()
        return root

    def state_names(self, kind: str) -> list[str] | None:
        """The parameters and buffers of a TorchScript module's class."""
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
        storage = self._open(self._members[self._folder + name])
        if storage.nbytes > most:
            return None
        raw = storage.source.read(storage.start, storage.nbytes)
        storage.source.verify()
        return raw.decode(errors="replace")

    def _find(self, stem: str, key: str) -> Storage:
        name = f"{self._folder}{stem}/{key}"
        if (storage := self._storages.get(name)) is not None:
            return storage
        if (info := self._members.get(name)) is not None:
            name = info.filename  # so that only one copy is kept
            storage = self._deferred(info) if self._archive.source.sequential else self._open(info)
        elif lost := self._archive.lost():
            storage = Storage(lost)
        else:
            raise DamagedError(f'damaged: its storage, "{name}", is missing from the zip')
        self._storages[name] = storage
        return storage

    def _deferred(self, info: Member) -> Storage:
        member = Deferred(
            self._archive.source.name,
            info.file_size,
            functools.partial(self._open, info),
            functools.partial(self._archive.announce, info),
            checksum=None if self._lacks_checksum(info) else "crc32",
        )
        return Storage(member)

    def _lacks_checksum(self, info: Member) -> bool:
        if self._has_checksums or info.CRC:
            return False
        return info.compress_type == STORED and info.file_size == info.compress_size

    def _open(self, info: Member) -> Storage:
        if self._lacks_checksum(info):
            return Storage(self._archive.source, self._archive.locate(info), info.file_size)
        return Storage(self._archive.open(info))


def _folder_of(members: dict[str, Member]) -> str:
    folders = [
        name.removesuffix(_PICKLE)
        for name in members
        if name.endswith(_PICKLE)
        and name[: -len(_PICKLE)][-1:] in "/"
        and not _LITTER.fullmatch(name)
    ]
    if not folders:
        raise UnknownFormatError(f"not a torch checkpoint: the zip has no {_PICKLE}")
    outermost = min(folders, key=len)
    if not all(folder.startswith(outermost) for folder in folders):
        raise UnsupportedError(
            f"the zip holds several checkpoints ({few(folders)}); zip each alone"
        )
    return outermost
