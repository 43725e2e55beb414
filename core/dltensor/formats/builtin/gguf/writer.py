"""Writes one little-endian file of version 3, within the limits of ggml's own loader.

A metadata value keeps the type that it came with, or gets one that holds it. `general.file_type`
names the dtype of most weights, so it is updated after a cast.
"""

from __future__ import annotations

import contextlib
import json
import re
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.formats.base import ContiguousWriter, as_text
from dltensor.formats.builtin.gguf import header
from dltensor.formats.builtin.gguf.header import ALIGNMENT_KEY, SPLIT_KEYS, padded
from dltensor.model import limits
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Metadata, shape_text

_FILE_TYPE_KEY = "general.file_type"

# llama.cpp's numbers for each dtype. Those after the first are other mixes of it.
_FILE_TYPES = {
    "float32": (0,),
    "float16": (1,),
    "q4_0": (2,),
    "q4_1": (3,),
    "q8_0": (7,),
    "q5_0": (8,),
    "q5_1": (9,),
    "q2_k": (10, 21),
    "q3_k": (11, 12, 13),
    "q4_k": (14, 15),
    "q5_k": (16, 17),
    "q6_k": (18,),
    "iq2_xxs": (19,),
    "iq2_xs": (20, 28),
    "iq3_xxs": (23,),
    "iq1_s": (24,),
    "iq4_nl": (25,),
    "iq3_s": (26, 22, 27),
    "iq2_s": (29,),
    "iq4_xs": (30,),
    "iq1_m": (31,),
    "bfloat16": (32,),
    "tq1_0": (36,),
    "tq2_0": (37,),
    "mxfp4": (38,),
    "nvfp4": (39,),
    "q1_0": (40,),
    "q2_0": (41,),
}

_VERSION = 3
_LONGEST_NAME, _LONGEST_KEY = 63, 65_535
# Every tensor is padded to it, so a larger one could fill a disk from a tiny input.
_LARGEST_ALIGNMENT = 1 << 21
_LAYOUT_KEY, _LAYOUT_VERSION = "general.quantization_version", 2

_NUMBER_NAMED = {number.name: number for number in header.NUMBERS}
# llama.cpp asks for its counts as uint32 and its arrays as int32, and accepts no other width.
_SCALAR_TYPES = ("bool", "uint32", "int32", "int64", "uint64", "float32", "float64")
_ARRAY_TYPES = ("bool", "int32", "int64", "uint64", "float32", "float64")
_KINDS: dict[str, set[type]] = {"?": {bool}, "f": {int, float}, "d": {int, float}}


class Writer(ContiguousWriter):
    def lay_out(self) -> int:
        entries = self.contents.entries.values()
        flat = self.contents.flat_attributes()
        metadata = {k: found.attribute.value for k, found in flat.items() if k not in SPLIT_KEYS}
        self._types = {key: found.attribute.dtype for key, found in flat.items()}
        self._alignment = self._resolve_alignment(metadata)
        self._resolve_file_type(metadata)
        if any(entry.dtype.kind == "block" and entry.source_format != "gguf" for entry in entries):
            metadata.setdefault(_LAYOUT_KEY, _LAYOUT_VERSION)  # the specification requires it
        pairs = [pair for key, value in metadata.items() if (pair := self._pair(key, value))]
        header.ARRAYS.check(len(pairs))
        header.VALUES.check(
            sum(1 + len(v) if isinstance(v, list) else 1 for v in metadata.values())
        )

        counts = struct.pack("<IQQ", _VERSION, len(entries), len(pairs))
        self.header = bytearray(header.MAGIC + counts + b"".join(pairs))
        end = 0
        for entry in entries:
            _check_loadable(entry)
            rank, type_id = len(entry.shape), header.ID_OF[entry.dtype]
            self.header += string(entry.name)
            self.header += struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], type_id, end)
            end += padded(entry.data.nbytes, self._alignment)
        limits.HEADER_BYTES.check(len(self.header))
        return padded(len(self.header), self._alignment) + end

    def _resolve_alignment(self, metadata: Metadata) -> int:
        if ALIGNMENT_KEY not in metadata:
            return header.USUAL_ALIGNMENT
        given = metadata[ALIGNMENT_KEY]
        alignment = _count_in(given) or 0
        if alignment.bit_count() == 1 and alignment <= _LARGEST_ALIGNMENT:
            metadata[ALIGNMENT_KEY], self._types[ALIGNMENT_KEY] = alignment, "uint32"
            return alignment
        del metadata[ALIGNMENT_KEY]
        why = f"{as_text(given)[:40]} is not a power of two up to {_LARGEST_ALIGNMENT:,}"
        self.drop_metadata(ALIGNMENT_KEY, why)
        return header.USUAL_ALIGNMENT

    def _resolve_file_type(self, metadata: Metadata) -> None:
        if (key := _FILE_TYPE_KEY) not in metadata:
            return
        declared = _count_in(metadata[key])
        number = _file_type(declared, self.contents.entries.values())
        if number is None:
            del metadata[key]
            self.drop_metadata(key, "it has no number for the dtype of these tensors")
            return
        if number != declared:
            message = f'changed metadata "{key}" from {as_text(metadata[key])[:40]} to {number}'
            self.warn(f"{message}, to match the tensors")
        metadata[key] = number

    def _pair(self, key: str, value: Any) -> bytes | None:
        try:
            name = string(key)
            if not 0 < len(name) - 8 <= _LONGEST_KEY or "\0" in key:
                why = f"a key needs 1 to {_LONGEST_KEY:,} bytes, none of them NUL"
                self.drop_metadata(key[:100], why)
                return None
            if encoded := typed(value, self._types.get(key)):
                return name + encoded
            pair = name + struct.pack("<I", header.STRING) + string(as_text(value))
        except UnicodeEncodeError:
            self.drop_metadata(key, "it is not valid Unicode")
            return None
        self.warn(f'metadata "{key}" is written as JSON text: ggml has no type for it')
        return pair

    def parts(self) -> Iterator[bytes | tuple[str, Array]]:
        before = len(self.header)
        for name, entry in self.contents.entries.items():
            yield from (bytes(-before % self._alignment), (name, entry.data))
            before = entry.data.nbytes


def _count_in(value: Any) -> int | None:
    """Return a value as a count, or None. `--meta` and safetensors give counts as text."""
    is_count = type(value) in (int, str) and re.fullmatch("[0-9]{1,9}", str(value))
    return int(value) if is_count else None


def _check_loadable(entry: Entry) -> None:
    if (length := len(entry.name.encode())) > _LONGEST_NAME:
        problem = f"ggml allows a name {_LONGEST_NAME} bytes, and this has {length:,}; use --rename"
    elif "\0" in entry.name:
        problem = "ggml would end the name at its NUL; use --rename"
    elif 0 in entry.shape[:-1]:
        problem = (
            f"ggml cannot load the shape {shape_text(entry.shape)}, as only the last axis may be "
            "empty; leave it out with -x"
        )
    else:
        return
    raise UnsupportedError(problem, name=entry.name)


def _file_type(declared: int | None, entries: Collection[Entry]) -> int | None:
    """Return the `general.file_type` to write, if any. A mix keeps its `declared` number."""
    if declared is not None and all(entry.source_format == "gguf" for entry in entries):
        return declared
    weights = [entry for entry in entries if not entry.dtype.is_integer]
    sizes: Counter[str] = Counter()
    for entry in [entry for entry in weights if len(entry.shape) > 1] or weights:
        sizes[entry.dtype.name] += entry.info.size
    numbers = _FILE_TYPES.get(sizes.most_common(1)[0][0], ()) if sizes else ()
    return declared if declared in numbers else next(iter(numbers), None)


def string(text: str) -> bytes:
    """Encode a GGUF string. Raise `UnicodeEncodeError` for a surrogate that is not a byte."""
    data = text.encode("utf-8", "surrogateescape")
    return len(data).to_bytes(8, "little") + data


def typed(value: Any, dtype: str | None) -> bytes | None:
    """Encode a value after its type id, or return None if ggml has no type for it.

    Text that has a numeric `dtype` was given in place of a number, and is parsed as one.
    """
    known = _NUMBER_NAMED.get(dtype or "")
    if known and isinstance(value, str):
        value = _parsed(value, known)
    is_array = isinstance(value, list)
    items = value if is_array else [value]
    kinds = set(map(type, items))
    found = None
    if kinds <= {str} and (items or not known):
        found = header.STRING, b"".join(map(string, items))
    elif kinds <= {bool, int, float}:
        usual = _ARRAY_TYPES if is_array else _SCALAR_TYPES
        choices = filter(None, (known, *map(_NUMBER_NAMED.get, usual)))
        found = next(
            filter(None, (_pack_lossless(items, kinds, number) for number in choices)), None
        )
    if found is None:
        return None
    type_id, data = found
    if is_array:
        return struct.pack("<IIQ", header.ARRAY, type_id, len(items)) + data
    return struct.pack("<I", type_id) + data


def _parsed(text: str, number: header.Number) -> Any:
    with contextlib.suppress(ValueError, OverflowError, RecursionError, struct.error):
        value = json.loads(text)
        items = value if isinstance(value, list) else [value]
        layout = f"<{len(items)}{number.code}"
        if set(map(type, items)) <= _KINDS.get(number.code, {int}):
            rounded = list(struct.unpack(layout, struct.pack(layout, *items)))
            return rounded if isinstance(value, list) else rounded[0]
    return text


def _pack_lossless(
    items: list[Any], kinds: set[type], number: header.Number
) -> tuple[int, bytes] | None:
    if not kinds <= _KINDS.get(number.code, {int}) or (kinds == {int} and number.code in "fd"):
        return None
    layout = f"<{len(items)}{number.code}"
    try:
        data = struct.pack(layout, *items)
    except (OverflowError, struct.error):
        return None
    pairs = zip(struct.unpack(layout, data), items, strict=True)
    return (number.id, data) if all(a == b or a != a for a, b in pairs) else None
