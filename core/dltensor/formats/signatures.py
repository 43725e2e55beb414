"""How each format is told from its content, cheaply enough to try them all on every file."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeAlias

from dltensor.formats.base import Input, import_format

Signature: TypeAlias = Callable[[Input], bool]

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
