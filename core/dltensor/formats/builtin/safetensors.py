"""safetensors: a u64 length, that many bytes of JSON, then the data with no gaps.

The JSON maps each name to `{"dtype", "shape", "data_offsets"}`, with offsets counted from the end
of the header, and `__metadata__` to a map of strings.
Specification: https://github.com/huggingface/safetensors#format
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Source
from dltensor.formats import base
from dltensor.formats.base import Contents, Input
from dltensor.model import limits
from dltensor.model.dtype import DTYPES
from dltensor.model.errors import DamagedError, UnsupportedError, located, wrong_format
from dltensor.model.info import Other, checked_shape, shape_text

_METADATA = "__metadata__"
_OFFICIAL_HEADER = limits.Limit("the safetensors header's size in bytes", 100_000_000)

_DTYPE_OF = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
_CODE_OF = {name: code for code, name in _DTYPE_OF.items()}


class _Record(NamedTuple):
    """A tensor's entry in the header. As a dict, it would take four times the memory."""

    code: str
    shape: tuple[Any, ...]
    begin: int
    end: int


def _as_record(fields: dict[str, Any]) -> Any:
    found: list[Any] = [fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")]
    code, shape, span = found
    is_record = type(code) is str and type(shape) is list and type(span) is list and len(span) == 2
    if is_record and type(span[0]) is type(span[1]) is int:
        return _Record(code, tuple(shape), *span)
    return fields


def read(file: Input) -> Contents:
    source = file.source
    length = int.from_bytes(source.read(0, 8, "the header's length"), "little")
    if file.head[8:].lstrip()[:1] not in (b"{", b""):
        raise wrong_format("a safetensors file", file.head)
    limits.HEADER_BYTES.check(length)
    header = base.parse_json(source.read(8, length), "the header", object_hook=_as_record)
    if not isinstance(header, dict):
        raise DamagedError("damaged: the header is not a JSON object")
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise DamagedError(f"damaged: {_METADATA} is not a JSON object")
    base.check_nesting(metadata)
    limits.TENSORS.check(len(header))
    _check_ranges(header, source, 8 + length)

    contents = Contents()
    contents.add_metadata(metadata)
    for name, record in header.items():
        if record.code not in _DTYPE_OF:
            contents.others.append(Other(name, f"tensor of unknown dtype {record.code}"))
            continue
        with located(name=name):
            contents.add(Entry.dense(name, _array(record, source, 8 + length)))
    return contents


def _check_ranges(header: dict[str, Any], source: Source, start: int) -> None:
    """Raise unless the ranges tile the data exactly. Otherwise, bytes have shifted."""
    for name, record in header.items():
        if not isinstance(record, _Record) or not 0 <= record.begin <= record.end < 1 << 64:
            raise DamagedError("damaged: it needs a dtype, a shape and two offsets", name=name)
    end = max((record.end for record in header.values()), default=0)
    source.require(start + end, "the data")
    source.require_end(start + end, "the last tensor")
    previous = (0, 0)
    for name in sorted(header, key=lambda name: header[name].begin):
        span = header[name][2:]
        if span[0] == span[1] or span == previous:  # empty, or tied
            continue
        if span[0] != previous[1]:
            raise DamagedError(
                f"damaged: its data starts at {span[0]:,}, but the tensor before it ends at "
                f"{previous[1]:,}",
                name=name,
            )
        previous = span


def _array(record: _Record, source: Source, start: int) -> StoredArray:
    dtype, shape = DTYPES[_DTYPE_OF[record.code]], checked_shape(record.shape)
    bits = math.prod(shape) * dtype.bits
    if bits != (record.end - record.begin) * 8:
        raise DamagedError(
            f"damaged: {shape_text(shape)} of {dtype} needs {bits / 8:,.12g} bytes, "
            f"but its range has {record.end - record.begin:,}"
        )
    return StoredArray(source, start + record.begin, dtype, shape, packed=True)


class Writer(base.ContiguousWriter):
    def lay_out(self) -> int:
        # Widest first, as the official writer has it: every tensor then starts aligned.
        self._entries = sorted(self.contents.entries.values(), key=lambda e: -e.dtype.bits)
        metadata = json.dumps(self._metadata(), ensure_ascii=False, separators=(",", ":"))
        header = bytearray(f'{{"{_METADATA}":{metadata}'.encode())
        end = 0
        for entry in self._entries:
            _check_writable(entry)
            begin, end = end, end + entry.data.nbytes
            header += (
                f",{json.dumps(entry.name, ensure_ascii=False)}:"
                f'{{"dtype":"{_CODE_OF[entry.dtype.name]}",'
                f'"shape":[{",".join(map(str, entry.shape))}],"data_offsets":[{begin},{end}]}}'
            ).encode()
        header += b"}" + b" " * (-(len(header) + 1) % 8)
        _OFFICIAL_HEADER.check(len(header))
        header[:0] = len(header).to_bytes(8, "little")
        self.header = header
        return len(header) + end

    def _metadata(self) -> dict[str, str]:
        metadata = {"format": "pt"}  # transformers 4 refuses a file without this key
        for key, value in self.contents.flat_metadata().items():
            if base.is_unicode(key + (text := base.as_text(value))):
                metadata[key] = text
            else:
                self.drop_metadata(key, "it is not valid Unicode")
        return metadata

    def parts(self) -> Iterable[tuple[str, Array]]:
        return ((entry.name, entry.data) for entry in self._entries)


def _check_writable(entry: Entry) -> None:
    if entry.name == _METADATA:
        raise UnsupportedError("safetensors reserves this name; use --rename", name=entry.name)
    if entry.data.size * entry.dtype.bits % 8:
        raise UnsupportedError(
            f"safetensors needs whole bytes, which {entry.data.size:,} values of {entry.dtype} "
            "do not fill; widen them with --cast",
            name=entry.name,
        )
