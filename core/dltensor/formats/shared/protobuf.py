"""Protobuf's encoding, walked without loading what is stepped over.

A field is a varint tag, `number * 8 + wire type`, and then a varint (type 0), eight bytes (1), a
varint length and that many bytes (2), or four bytes (5). Repeated numbers come either packed into
one field of type 2, or each with a tag of its own.
Specification: https://protobuf.dev/programming-guides/encoding/
"""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Iterator
from typing import NamedTuple, TypeAlias

from dltensor.files.source import Cursor, Source
from dltensor.model import limits
from dltensor.model.errors import DamagedError

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
WIDTHS = {FIXED64: 8, FIXED32: 4}
LONGEST_VARINT = 10
# The most bytes of tagged numbers that are given as one field.
RUN_BYTES = 1 << 15

# A tag, and where its value starts and ends. Plain tuples, since a graph has millions.
Field: TypeAlias = tuple[int, int, int]

_FIELD_HEAD = 2 * LONGEST_VARINT
_VALUE_PATTERNS = {VARINT: rb"[\x80-\xff]{0,9}[\0-\x7f]", FIXED64: b".{8}", FIXED32: b".{4}"}


class Span(NamedTuple):
    start: int
    end: int


def tag(number: int, wire_type: int = BYTES) -> int:
    return number << 3 | wire_type


def encode_varint(value: int) -> bytes:
    """Return the varint of a number that is not negative."""
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])


def decode_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the varint at `at`, and its end. Raise `IndexError` if it does not end."""
    value = 0
    for shift in range(0, 7 * LONGEST_VARINT, 7):
        byte = data[at]
        value |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return value, at
    raise IndexError


@functools.cache
def _run_pattern(key: int) -> re.Pattern[bytes]:
    return re.compile(b"(?:\\x%02x%s)*+" % (key, _VALUE_PATTERNS[key & 7]), re.DOTALL)


class Wire:
    """A reader of the messages in one source, which are addressed by their byte ranges."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.whole = Span(0, source.size)
        self._cursor, self._text_nbytes = Cursor(source), 0

    def fields(
        self, start: int, end: int, runs: Container[int] = (), *, cut: bool = False
    ) -> Iterator[Field]:
        """Yield the fields of the message from `start` to `end`.

        Consecutive numbers under a tag in `runs` are yielded as one field, which includes their
        tags. With `cut`, a last field that runs past the end is yielded with its claimed end.
        """
        held, base, safe = b"", 0, 0
        while start < end:
            if start >= safe:
                held, base = self._hold(start, _FIELD_HEAD)
                safe = base + len(held) - _FIELD_HEAD
            at = start - base
            try:
                key = held[at]
                if key < 128:
                    at += 1
                else:
                    key, at = decode_varint(held, at)
                wire_type = key & 7
                if wire_type == BYTES:
                    length = held[at]
                    if length < 128:
                        at += 1
                    else:
                        length, at = decode_varint(held, at)
                elif wire_type == VARINT:
                    length = 1 if held[at] < 128 else decode_varint(held, at)[1] - at
                else:
                    length = WIDTHS.get(wire_type, -1)
            except IndexError:
                if end == self.source.size and end - start < _FIELD_HEAD:
                    self._overrun(start, end + 1, end)
                key = length = -1
            if key < 8 or length < 0:
                raise DamagedError(f"damaged: byte {start:,} does not start a protobuf field")
            first = base + at
            after = first + length
            if after > end and not cut:
                self._overrun(start, after, end)
            if key in runs:
                most = min(end, start + RUN_BYTES) - base
                found = _run_pattern(key).match(held, start - base, most)
                if not found or found.end() + base < after:
                    raise DamagedError(f"damaged: the tag at byte {start:,} is padded")
                first, after = start, found.end() + base
            yield key, first, after
            start = after

    def _overrun(self, start: int, claimed: int, end: int) -> None:
        if end == self.source.size:
            self.source.require(claimed, f"the field at byte {start:,}")
        raise DamagedError(
            f"damaged: the field at byte {start:,} ends at {claimed:,}, "
            f"but the message that holds it ends at {end:,}"
        )

    def _hold(self, start: int, nbytes: int) -> tuple[bytes, int]:
        """Return bytes that cover as much of this range as the file has, and where they start."""
        self._cursor.position = start
        self._cursor.hold(min(nbytes, self._cursor.left), "the field")
        return self._cursor.held, self._cursor.base

    def take(self, start: int, end: int) -> bytes:
        held, base = self._hold(start, end - start)
        return held[start - base : end - base]

    def text(self, start: int, end: int) -> str:
        self._text_nbytes += end - start
        limits.HEADER_BYTES.check(self._text_nbytes)
        return self.take(start, end).decode(errors="surrogateescape")

    def integers(self, start: int, end: int) -> list[int]:
        """Return the signed 64-bit numbers of a short field, packed or not."""
        data, at, found = self.take(start, min(end, start + RUN_BYTES)), 0, []
        while at < end - start:
            try:
                value, at = decode_varint(data, at)
            except IndexError:
                raise DamagedError(f"damaged: the numbers at byte {start:,} do not end") from None
            found.append((value + (1 << 63)) % (1 << 64) - (1 << 63))
        return found

    def integer(self, start: int, end: int) -> int:
        return self.integers(start, end)[0]

    def last(self, span: Span, *keys: int, runs: Container[int] = ()) -> dict[int, Span]:
        """Return the last field under each of `keys`, which counts if it is not `repeated`."""
        return {key: Span(a, b) for key, a, b in self.fields(*span, runs) if key in keys}

    def pair(self, start: int, end: int) -> tuple[str, str]:
        """Return the key and the value of a message whose fields 1 and 2 are text."""
        found = self.last(Span(start, end), *(keys := (tag(1), tag(2))))
        key, value = (self.text(*found[key]) if key in found else "" for key in keys)
        return key, value
