"""Picks the reader for version 4, 5 or 7.3 from the file's first bytes."""

from __future__ import annotations

from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.mat import v4, v5
from dltensor.formats.builtin.mat.variables import HEADER_NBYTES
from dltensor.formats.foreign import refuse_foreign
from dltensor.model.errors import DamagedError, wrong_format


def read(file: Input) -> Contents:
    match file.head[HEADER_NBYTES - 4 : HEADER_NBYTES]:
        case b"\0\1IM":
            return v5.read(file, "<")
        case b"\1\0MI":
            return v5.read(file, ">")
        case b"\0\2IM" | b"\2\0MI":
            from dltensor.formats.builtin.mat import v73  # which imports h5py

            return v73.read(file)
    if order := v4.byte_order(file.head):
        return v4.read(file, order)
    if b"MATLAB".startswith(file.head[:6]):
        file.source.require(HEADER_NBYTES, "the header")
        raise DamagedError("damaged: the MATLAB header names no known version")
    refuse_foreign(file)
    raise wrong_format("a MATLAB file", file.head)
