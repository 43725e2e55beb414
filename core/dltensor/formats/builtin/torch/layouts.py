"""Tells torch's layouts apart, and turns the object that each holds into `Contents`."""

from __future__ import annotations

from typing import Any

from dltensor.files.windows import Held
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.torch import legacy, names
from dltensor.formats.builtin.torch.archive import Checkpoint
from dltensor.formats.builtin.torch.children import StateNames
from dltensor.formats.builtin.torch.naming import Walk
from dltensor.formats.builtin.torch.pickles import Ledger, Unpickler
from dltensor.formats.builtin.torch.storages import Storage
from dltensor.formats.builtin.torch.tensors import Builder
from dltensor.model.errors import (
    DamagedError,
    DltError,
    TruncatedError,
    UnknownFormatError,
    UnsupportedError,
)
from dltensor.model.info import Other

_TAR_MEMBERS = ("storages", "tensors", "pickle")
_PROTOCOL, _PICKLE_STARTS = b"\x80", b"\x80(}]cL"


def _is_tar(file: Input) -> bool:
    return file.head[257:262] == b"ustar" and file.head[:1] != _PROTOCOL


def recognizes(file: Input) -> bool:
    """For what is not a zip: a tar with torch's members, or a start that parses as a pickle."""
    try:
        if _is_tar(file):
            return "storages" in legacy.tar_members(file.source)
        Unpickler(Storage(Held(memoryview(file.head), file.path)), Ledger(0)).load()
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
    contents.foreign_globals = sorted(n for n in ledger.globals if names.is_foreign(n, scripted))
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
        walk.take(None, root)
    except (DamagedError, TruncatedError):
        file.contents = walk.found()
        raise
    return walk


def _read_zip(file: Input, checkpoint: Checkpoint, ledger: Ledger) -> Contents:
    root = checkpoint.load("data")
    walk = _walk(file, ledger, root, checkpoint.is_big_endian(), checkpoint.state_names)
    if checkpoint.is_scripted:
        # Freezing moves a model's weights among its constants.
        (walk.set_aside if walk.has_tensors else walk.take)(
            "constants", checkpoint.load("constants")
        )
    contents = walk.contents()
    contents.others += checkpoint.strangers()
    return contents


def _read_tar(file: Input, ledger: Ledger) -> Contents:
    members = legacy.tar_members(file.source)
    if missing := [name for name in _TAR_MEMBERS if name not in members]:
        raise UnknownFormatError(f"a tar, but not torch's: it has no {missing[0]}; unpack it first")
    root = legacy.read_tar(*(Unpickler(members[name], ledger) for name in _TAR_MEMBERS))
    return _walk(file, ledger, root).contents()


def _read_stream(file: Input, ledger: Ledger) -> Contents:
    """Objects that were saved one after another are read as a list."""
    if file.head[:1] not in _PICKLE_STARTS:
        raise UnknownFormatError(
            f"not a torch checkpoint: it starts with {file.head[:12]!r}; "
            "if it is bare values, pass --raw DTYPE:SHAPE"
        )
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
