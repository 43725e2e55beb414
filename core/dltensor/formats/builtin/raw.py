"""Bare values in C order, with nothing to say what they are: `--raw DTYPE:SHAPE` does that.

Sub-byte values are packed from the lowest bit upward, as in DLPack. Output is little-endian.
"""

from __future__ import annotations

import math

from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import StoredArray
from dltensor.formats.base import Contents, ContiguousWriter, Input
from dltensor.model.dtype import NUMERIC, DType
from dltensor.model.errors import TruncatedError, UnsupportedError, UsageError
from dltensor.model.info import Shape, checked_shape, parse_dims, shape_text
from dltensor.model.units import pluralize

_EXAMPLE = "float32:-1x768"


def read(file: Input) -> Contents:
    options, size = file.options, file.source.size
    if options.raw is None:
        raise UsageError(
            f"bare bytes do not say what they hold; pass --raw DTYPE:SHAPE, such as {_EXAMPLE}"
        )
    if not 0 <= options.raw_offset <= size:
        raise UsageError(f"--raw-offset is {options.raw_offset:,}; the file has {size:,} bytes")
    dtype, dims = _parse(options.raw)
    shape = _resolve_shape(dtype, dims, size - options.raw_offset, options.raw_offset)
    is_big = options.byte_order == "big"
    data = StoredArray(
        file.source, options.raw_offset, dtype, shape, big_endian=is_big, packed=True
    )
    contents = Contents(nameless=True)
    contents.add(Entry.dense(file.stem, data))
    return contents


def _parse(spec: str) -> tuple[DType, Shape]:
    name, colon, dims = spec.partition(":")
    if not colon or not name.strip()[:1].isalpha():
        raise UsageError(f'--raw "{spec}" is not DTYPE:SHAPE; write it like {_EXAMPLE}')
    dtype, shape = DType.parse(name), parse_dims(dims, "--raw", _EXAMPLE)
    if dtype not in NUMERIC:
        raise UsageError(f"--raw reads single numbers, which the items of {dtype} are not")
    if shape.count(-1) > 1 or (-1 in shape and 0 in shape):
        raise UsageError(f'--raw "{spec}" leaves the shape open; use one -1 at most, and no 0')
    return dtype, shape


def _resolve_shape(dtype: DType, dims: Shape, nbytes: int, offset: int) -> Shape:
    """Return the shape with its -1 worked out. Raise unless it accounts for every byte."""
    known = math.prod(checked_shape(map(abs, dims)))
    count = nbytes * 8 // (known * dtype.bits) if -1 in dims else 1
    needed = dtype.nbytes(known * count)
    if needed == nbytes:
        return tuple(count if dim == -1 else dim for dim in dims)
    has = f"the file has {pluralize(nbytes, 'byte')}" + (" after the offset" if offset else "")
    if -1 in dims:
        raise UsageError(
            f"{has}, which is {count:,} times {pluralize(known, f'{dtype} value')} "
            f"and {pluralize(nbytes - needed, 'byte')} more; check --raw and --raw-offset"
        )
    detail = f"{dtype}:{shape_text(dims)} takes {pluralize(needed, 'byte')} but {has}"
    if needed > nbytes:
        raise TruncatedError(f"{detail}; it is truncated, or --raw is wrong")
    raise UsageError(f"{detail}; check --raw, or skip a header with --raw-offset")


class Writer(ContiguousWriter):
    def lay_out(self) -> int:
        (entry,) = self.contents.entries.values()
        if not entry.data.size:
            raise UnsupportedError(
                "it would be an empty file; write .npy, or leave it out with -x", name=entry.name
            )
        spec = f"{entry.dtype}:{shape_text(entry.shape)}"
        self.warn(f"raw keeps no dtype or shape; read it back with --raw {spec}", entry.name)
        return entry.data.nbytes
