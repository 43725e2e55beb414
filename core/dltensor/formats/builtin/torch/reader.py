"""Tells torch's layouts apart, and turns the object that each holds into `Contents`.

The zip is in `checkpoint`, and the older layouts in `formats/shared/pickles/legacy.py`. The files
of `pickle`, joblib and Paddle are read as the oldest is: as a stream of pickles.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from dltensor.encodings.base import PADDLE_BFLOAT16, SEE_DECODE, Node
from dltensor.files.source import MemorySource, Source
from dltensor.formats.base import HEAD_BYTES, Contents, Input
from dltensor.formats.builtin.torch import compressed
from dltensor.formats.builtin.torch.checkpoint import PICKLE, Checkpoint, Unzipped, Zipped
from dltensor.formats.shared.pickles import legacy, nodes
from dltensor.formats.shared.pickles.joblib_objects import JoblibUnpickler
from dltensor.formats.shared.pickles.naming import Walk
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.storages import Storage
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

_PROTOCOL, _PICKLE_STARTS = b"\x80", b"\x80(}]cL"
_PADDLE_KEY, _PADDLE_SUFFIXES = "StructuredToParameterName@@", (".pdparams", ".pdopt")


class _OutsideDataError(UnsupportedError):
    """A pickle has a persistent id, and nothing in its file says what that stands for."""


def _refuse_outside_data(identifier: Any) -> Any:
    raise _OutsideDataError(
        "this pickle refers to data that is kept outside it; if it is from an unzipped "
        f"checkpoint, leave it in its folder, as {PICKLE}"
    )


def _is_tar(file: Input) -> bool:
    return file.head[257:262] == b"ustar" and file.head[:1] != _PROTOCOL


def recognizes(file: Input) -> bool:
    """Return whether a file that is not a zip is a tar of torch's, or starts like a pickle."""
    try:
        if _is_tar(file):
            return "storages" in legacy.tar_members(file.source)
        if compressed.refusal(file):
            return True
        head = file.head if (pieces := compressed.pieces_of(file)) is None else _head_of(pieces)
        if pieces and not re.match(rb"\x80[\x02-\x05]", head):
            return False
        storage = Storage(MemorySource(memoryview(head), file.path))
        JoblibUnpickler(storage, Ledger(0)).load(lambda identifier: None)
    except TruncatedError:
        return not _is_tar(file) or file.head.startswith((b"sys_info\0", b"././@PaxHeader"))
    except DltError:
        return False
    return True


def _head_of(pieces: Iterator[bytes]) -> bytes:
    try:
        return next(filter(None, pieces), b"")[:HEAD_BYTES]
    except (DamagedError, TruncatedError):
        return b""


def read(file: Input) -> Contents:
    if file.archive is not None:
        return _read_zip(file)
    if _is_tar(file):
        return _read_tar(file)
    if what := compressed.refusal(file):
        raise UnsupportedError(f"this is {what}")
    if pieces := compressed.pieces_of(file):
        return _read_stream(file, compressed.Unpacked(file, pieces))
    # TorchScript's pickle starts with a class of its own, and if frozen it has no storages.
    if file.name != PICKLE or not file.head.startswith(b"\x80\x02c__torch__"):
        try:
            return _read_stream(file, file.source)
        except _OutsideDataError:
            if file.name != PICKLE:
                raise
    ledger = Ledger(file.source.size)
    return _read_checkpoint(file, Unzipped(file, ledger), ledger, file.folder.name)


def _walk(file: Input, walk: Walk, root: Any) -> Walk:
    try:
        walk.add_root(root)
    except (DamagedError, TruncatedError):
        file.contents = walk.found()
        raise
    return walk


def _read_zip(file: Input) -> Contents:
    assert file.archive
    ledger, before = Ledger(file.source.size), file.archive.nbytes_before
    checkpoint = Zipped(file.archive, ledger)
    del file.archive  # its directory takes more memory than all that is kept of it
    contents = _read_checkpoint(file, checkpoint, ledger)
    if before:  # torch.load would take the last zip's directory, and the first one's values
        raise DamagedError(
            f"{before:,} bytes come before its last checkpoint: torch.save was called twice on "
            f"one open file, or a download was appended; `head -c {before}` and "
            f"`tail -c +{before + 1}` part them"
        )
    return contents


def _read_checkpoint(
    file: Input, checkpoint: Checkpoint, ledger: Ledger, stem: str | None = None
) -> Contents:
    root = checkpoint.load("data")
    walk = Walk(file, ledger, checkpoint.is_big_endian(), checkpoint.state_names, stem)
    _walk(file, walk, root)
    if checkpoint.is_scripted:
        walk.add_constants(checkpoint.load("constants"))
    contents = walk.contents(checkpoint.is_scripted)
    contents.others += checkpoint.extra_files()
    return contents


def _read_tar(file: Input) -> Contents:
    members, ledger = legacy.tar_members(file.source), Ledger(file.source.size)
    if missing := [name for name in legacy.TAR_MEMBERS if name not in members]:
        raise UnknownFormatError(f"a tar, but not torch's: it has no {missing[0]}; unpack it first")
    root = legacy.read_tar(*(Unpickler(members[name], ledger) for name in legacy.TAR_MEMBERS))
    return _walk(file, Walk(file, ledger), root).contents()


def _read_stream(file: Input, source: Source) -> Contents:
    """Read a file of pickles. Several objects, saved one after another, are read as a list."""
    ledger = Ledger(file.source.size)
    reader = JoblibUnpickler(Storage(source), ledger, is_the_file=source is file.source)
    if reader.peek() not in _PICKLE_STARTS:
        advice = "; if it is bare values, pass --raw DTYPE:SHAPE"
        raise wrong_format("a torch checkpoint", file.head, advice)
    roots = [legacy.read_stream(reader, _refuse_outside_data)]
    while reader.peek() == _PROTOCOL:
        roots.append(legacy.read_stream(reader, _refuse_outside_data))
    contents = _walk(file, Walk(file, ledger), roots if len(roots) > 1 else roots[0]).contents()
    if len(roots) > 1:
        contents.warnings.append(
            f"the file holds {len(roots):,} objects, saved one after another, and each name starts "
            "with its object's number; loading the file once gives only object 0"
        )
    if reader.left:
        contents.others.append(Other(file.name, f"{reader.left:,} bytes after the last pickle"))
        if source.read(reader.position, min(reader.left, 4)) == b"PK\x03\x04":
            contents.warnings.append(
                "another checkpoint, a zip, follows the one that was read; "
                f"`tail -c +{reader.position + 1}` gives it"
            )
    _mark_paddle_floats(file, roots[0], contents)
    return contents


def _mark_paddle_floats(file: Input, root: Any, contents: Contents) -> None:
    names = [name for name, entry in contents.entries.items() if entry.dtype == "uint16"]
    if names and (file.name.endswith(_PADDLE_SUFFIXES) or _PADDLE_KEY in nodes.fields(root)):
        contents.nodes.append(Node(PADDLE_BFLOAT16, tuple(names), {}))
        contents.warnings.append(
            f"{abbreviate(names)}: Paddle saves bfloat16 as uint16, so these integers are the bits "
            f"of the weights; {SEE_DECODE}"
        )
