"""Tells torch's layouts apart, and turns the object that each holds into `Contents`.

The older layouts are in `legacy`. From torch 1.6 on, a file is a zip with one folder, of any name:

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

from dltensor.files.source import MemorySource
from dltensor.files.zip.reader import STORED, Member, ZipArchive
from dltensor.formats.base import Contents, Input
from dltensor.formats.shared.pickles import legacy, nodes
from dltensor.formats.shared.pickles.naming import StateNames, Walk
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.storages import DeferredSource, Storage, open_member
from dltensor.formats.shared.pickles.tensors import Builder
from dltensor.model.errors import (
    DamagedError,
    DltError,
    TruncatedError,
    UnknownFormatError,
    UnsupportedError,
    wrong_format,
)
from dltensor.model.info import Other
from dltensor.model.units import abbreviate

_PICKLE = "data.pkl"
_OS_CLUTTER = re.compile(r"(.*/)?(__MACOSX/.*|\.DS_Store|\._[^/]*)", re.DOTALL)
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

_PROTOCOL, _PICKLE_STARTS = b"\x80", b"\x80(}]cL"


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

    def extra_files(self) -> Iterator[Other]:
        """Yield the members that are no part of the layout, such as TorchScript's `extra/`."""
        for name, info in self._members.items():
            if name in self._storages:
                continue
            is_own = name.startswith(self._folder) and _OWN.fullmatch(name, len(self._folder))
            if not is_own and not _OS_CLUTTER.fullmatch(name):
                self._archive.locate(info)  # which tells a damaged name from another file
                yield Other(name, "file")

    def is_big_endian(self) -> bool:
        word = self._text("byteorder", 16) if self._has("byteorder") else "little"
        if word not in ("little", "big"):
            raise DamagedError("damaged: its byteorder is neither little nor big")
        return word == "big"

    def load(self, stem: str) -> Any:
        """Parse the object in `STEM.pkl`, whose storages are in the folder `STEM`."""
        reader = Unpickler(self._open(self._members[f"{self._folder}{stem}.pkl"]), self._ledger)
        find = functools.partial(self._find, stem)
        root = reader.load(lambda identifier: legacy.stored_for(identifier, find))
        if reader.skipped_nbytes <= _MOST_SKIPPED_BYTES:
            reader.storage.source.verify()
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
        name.removesuffix(_PICKLE)
        for name in members
        if name.endswith(_PICKLE)
        and name[: -len(_PICKLE)][-1:] in "/"
        and not _OS_CLUTTER.fullmatch(name)
    ]
    if not folders:
        raise UnknownFormatError(f"not a torch checkpoint: the zip has no {_PICKLE}")
    outermost = min(folders, key=len)
    if not all(folder.startswith(outermost) for folder in folders):
        raise UnsupportedError(
            f"the zip holds several checkpoints ({abbreviate(folders)}); zip each alone"
        )
    return outermost


def _is_tar(file: Input) -> bool:
    return file.head[257:262] == b"ustar" and file.head[:1] != _PROTOCOL


def recognizes(file: Input) -> bool:
    """Return whether a file that is not a zip is a tar of torch's, or starts like a pickle."""
    try:
        if _is_tar(file):
            return "storages" in legacy.tar_members(file.source)
        Unpickler(Storage(MemorySource(memoryview(file.head), file.path)), Ledger(0)).load()
    except TruncatedError:
        return not _is_tar(file) or file.head.startswith((b"sys_info\0", b"././@PaxHeader"))
    except DltError:
        return False
    return True


def read(file: Input) -> Contents:
    ledger = Ledger(file.source.size)
    if file.archive is not None:
        checkpoint = Checkpoint(file.archive, ledger)
        del file.archive  # its directory takes more memory than all that is kept of it
        contents, scripted = _read_zip(file, checkpoint, ledger), checkpoint.is_scripted
    else:
        contents, scripted = (_read_tar if _is_tar(file) else _read_stream)(file, ledger), False
    contents.foreign_globals = sorted(n for n in ledger.globals if nodes.is_foreign(n, scripted))
    return contents


def _walk(
    file: Input,
    ledger: Ledger,
    root: Any,
    big_endian: bool = False,
    state_names: StateNames = lambda kind: None,
) -> Walk:
    builder = Builder(file.path, big_endian, lambda s: legacy.read_stream(Unpickler(s, ledger)))
    walk = Walk(builder, ledger, state_names, file.stem)
    try:
        walk.add_root(root)
    except (DamagedError, TruncatedError):
        file.contents = walk.found()
        raise
    return walk


def _read_zip(file: Input, checkpoint: Checkpoint, ledger: Ledger) -> Contents:
    root = checkpoint.load("data")
    walk = _walk(file, ledger, root, checkpoint.is_big_endian(), checkpoint.state_names)
    if checkpoint.is_scripted:
        walk.add_constants(checkpoint.load("constants"))
    contents = walk.contents()
    contents.others += checkpoint.extra_files()
    return contents


def _read_tar(file: Input, ledger: Ledger) -> Contents:
    members = legacy.tar_members(file.source)
    if missing := [name for name in legacy.TAR_MEMBERS if name not in members]:
        raise UnknownFormatError(f"a tar, but not torch's: it has no {missing[0]}; unpack it first")
    root = legacy.read_tar(*(Unpickler(members[name], ledger) for name in legacy.TAR_MEMBERS))
    return _walk(file, ledger, root).contents()


def _read_stream(file: Input, ledger: Ledger) -> Contents:
    """Read a file of pickles. Several objects, saved one after another, are read as a list."""
    if file.head[:1] not in _PICKLE_STARTS:
        advice = "; if it is bare values, pass --raw DTYPE:SHAPE"
        raise wrong_format("a torch checkpoint", file.head, advice)
    reader = Unpickler(Storage(file.source), ledger, is_the_file=True)
    try:
        roots = [legacy.read_stream(reader)]
        while reader.peek() == _PROTOCOL:
            roots.append(legacy.read_stream(reader))
    except (DamagedError, TruncatedError):
        if "joblib.numpy_pickle.NumpyArrayWrapper" in ledger.globals:
            raise UnsupportedError("this is joblib's format; save it with pickle instead") from None
        raise
    contents = _walk(file, ledger, roots if len(roots) > 1 else roots[0]).contents()
    if reader.left:
        contents.others.append(Other(file.name, f"{reader.left:,} bytes after the last pickle"))
    return contents
