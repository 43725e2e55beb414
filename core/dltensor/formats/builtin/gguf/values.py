"""Metadata values as GGUF stores them: the type that they came with, or one that holds them."""

from __future__ import annotations

import contextlib
import json
import struct
from typing import Any

from dltensor.formats.builtin.gguf import spec

_NUMBER_NAMED = {number.name: number for number in spec.NUMBERS}
# llama.cpp asks for its counts as uint32 and its arrays as int32, and accepts no other width.
_FOR_ONE = ("bool", "uint32", "int32", "int64", "uint64", "float32", "float64")
_FOR_MANY = ("bool", "int32", "int64", "uint64", "float32", "float64")
_KINDS: dict[str, set[type]] = {"?": {bool}, "f": {int, float}, "d": {int, float}}


def string(text: str) -> bytes:
    """Raises UnicodeEncodeError for a surrogate that does not stand for a byte."""
    data = text.encode("utf-8", "surrogateescape")
    return len(data).to_bytes(8, "little") + data


def typed(value: Any, dtype: str | None) -> bytes | None:
    """The value type and the value, or None if ggml has no type for it.

    Text that has a numeric `dtype` was typed in place of a number, and is read as one.
    """
    known = _NUMBER_NAMED.get(dtype or "")
    if known and isinstance(value, str):
        value = _parsed(value, known)
    is_array = isinstance(value, list)
    items = value if is_array else [value]
    kinds = set(map(type, items))
    found = None
    if kinds <= {str} and (items or not known):
        found = spec.STRING, b"".join(map(string, items))
    elif kinds <= {bool, int, float}:
        usual = _FOR_MANY if is_array else _FOR_ONE
        choices = filter(None, (known, *map(_NUMBER_NAMED.get, usual)))
        found = next(filter(None, (_exactly(items, kinds, number) for number in choices)), None)
    if found is None:
        return None
    type_id, data = found
    if is_array:
        return struct.pack("<IIQ", spec.ARRAY, type_id, len(items)) + data
    return struct.pack("<I", type_id) + data


def _parsed(text: str, number: spec.Number) -> Any:
    with contextlib.suppress(ValueError, OverflowError, RecursionError, struct.error):
        value = json.loads(text)
        items = value if isinstance(value, list) else [value]
        layout = f"<{len(items)}{number.code}"
        if set(map(type, items)) <= _KINDS.get(number.code, {int}):
            rounded = list(struct.unpack(layout, struct.pack(layout, *items)))
            return rounded if isinstance(value, list) else rounded[0]
    return text


def _exactly(items: list[Any], kinds: set[type], number: spec.Number) -> tuple[int, bytes] | None:
    if not kinds <= _KINDS.get(number.code, {int}) or (kinds == {int} and number.code in "fd"):
        return None
    layout = f"<{len(items)}{number.code}"
    try:
        data = struct.pack(layout, *items)
    except (OverflowError, struct.error):
        return None
    pairs = zip(struct.unpack(layout, data), items, strict=True)
    return (number.id, data) if all(a == b or a != a for a, b in pairs) else None
