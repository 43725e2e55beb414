"""How each format is told from its content, cheaply enough to try them all on every file."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeAlias

from dltensor.files.filesystem import Folder
from dltensor.formats.base import Input, import_format

Signature: TypeAlias = Callable[[Input], bool]
FolderSignature: TypeAlias = Callable[[Folder, list[str]], bool]

# The names of the files of distributed checkpoints.
DCP_INDEX, SHARDING_KEY = r"(__\d{1,6})?\.metadata", "DCP_SHARDING_INFO"
DCP_SHARD = r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors"
RANK_FILE = r"(.*rank[_-]?)(\d{1,6})((?:\D.*)?\.(?:pt|pth|bin))"
ZERO_FILE = r"(bf16_)?zero_pp_rank_\d+_?mp_rank_\d+_\w+\.pt"
ORBAX_ITEM, ORBAX_STEP = "_METADATA", "_CHECKPOINT_METADATA"

SSTABLE_MAGIC = bytes.fromhex("57fb808b247547db")
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
TAR = rb".{257}ustar(\x0000|  \0)"


def matches(pattern: bytes) -> Signature:
    return lambda file: bool(re.match(pattern, file.head, re.DOTALL))


def either(*choices: Signature) -> Signature:
    return lambda file: any(signature(file) for signature in choices)


def confirmed(hint: Signature, name: str) -> Signature:
    """Return a signature that asks the reader's `recognizes`, if the quick `hint` matches."""
    return lambda file: hint(file) and import_format(name, "reader").recognizes(file)


def zip_holding(pattern: str) -> Signature:
    def signature(file: Input) -> bool:
        names = (member.filename for member in file.archive.members) if file.archive else ()
        return any(map(re.compile(pattern, re.DOTALL).fullmatch, names))

    return signature


def never(file: Input) -> bool:
    return False


def not_a_zip(file: Input) -> bool:
    return file.archive is None


def empty_zip(file: Input) -> bool:
    return file.archive is not None and not file.archive.members


def safetensors(file: Input) -> bool:
    # There is no magic: the sign is a believable length, and then the start of a JSON object.
    return file.head[5:8] == bytes(3) and bool(re.match(rb'\s*\{\s*("|\}|$)', file.head[8:]))


def hdf5(file: Input) -> bool:
    if matches(TAR)(file):  # its first member lies where a user block would end
        return False
    offset = 0
    while offset + len(HDF5_MAGIC) <= file.source.size:  # a user block may come first
        if file.source.read(offset, len(HDF5_MAGIC)) == HDF5_MAGIC:
            return True
        offset = offset * 2 or 512
    return False


def tensorflow(file: Input) -> bool:
    is_named_so = file.name.endswith(".index") and file.source.size >= len(SSTABLE_MAGIC)
    return is_named_so and file.source.read(file.source.size - 8, 8) == SSTABLE_MAGIC


def folder_with(pattern: str) -> FolderSignature:
    return lambda _, names: any(map(re.compile(pattern).fullmatch, names))


def orbax_steps(folder: Folder, names: list[str]) -> list[str]:
    """Return the finished steps in the folder of an Orbax manager, in order."""
    found = filter(None, (re.fullmatch(r"(?:\w*[a-zA-Z]_)?(\d{1,18})", name) for name in names))
    steps = [each[0] for each in sorted(found, key=lambda each: int(each[1]))]
    ends = (name for name in steps[-2:] if folder.child(name))
    return (
        [s for s in steps if folder.has(f"{s}/{ORBAX_STEP}")]
        if any(folder.has(f"{name}/{ORBAX_STEP}") for name in ends)
        else []
    )


def orbax(folder: Folder, names: list[str]) -> bool:
    return ORBAX_ITEM in names or ORBAX_STEP in names or bool(orbax_steps(folder, names))
