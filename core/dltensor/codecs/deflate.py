"""Writes deflate streams from blocks that threads compress apart, in any of three framings.

zlib spends most of its time on numbers searching for repeats, which in the low bytes of floats
finds nothing, and in the high bytes does worse than Huffman codes alone. So each segment is
sampled, and then searched at the level asked for, only Huffman-coded, or stored. The result is
one ordinary stream, and depends on nothing but the input and zlib.
"""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dltensor.codecs.checksums import adler32_combine, crc32, crc32_combine
from dltensor.model.lazy import NDArray, np

_SEGMENT, _WINDOW, _SAMPLE = 1 << 18, 1 << 15, 1 << 12
_STRATEGIES = (zlib.Z_HUFFMAN_ONLY, zlib.Z_DEFAULT_STRATEGY)
_FINAL_BLOCK = b"\x03\x00"


class Framing(NamedTuple):
    """The bytes around deflated data. `trailer` takes the checksum and the uncompressed size."""

    header: bytes
    trailer: Callable[[int, int], bytes]
    checksum: Callable[[bytes | memoryview], int] = crc32
    combine: Callable[[int, int, int], int] = crc32_combine


ZIP = Framing(b"", lambda *_: b"")
GZIP = Framing(  # with no name and no time
    b"\x1f\x8b\x08\0\0\0\0\0\0\xff", lambda crc, nbytes: struct.pack("<2I", crc, nbytes % 2**32)
)
ZLIB = Framing(
    b"\x78\x9c", lambda adler, _: struct.pack(">I", adler), zlib.adler32, adler32_combine
)


class DeflatedBlock(NamedTuple):
    """Part of a stream. `nbytes` and `checksum` describe the uncompressed bytes."""

    data: bytes | memoryview
    nbytes: int
    checksum: int


class Deflater(NamedTuple):
    """A thread-safe compressor of blocks. With no `level`, it only checksums them."""

    framing: Framing
    level: int | None

    def block(self, data: bytes | memoryview) -> DeflatedBlock:
        packed = data if self.level is None else b"".join(_segments(data, self.level))
        return DeflatedBlock(packed, len(data), self.framing.checksum(data))

    def whole(self, parts: Iterable[bytes | memoryview]) -> bytes:
        """Return a complete stream. Each part should hold bytes of one kind, as after a shuffle."""
        pieces: list[bytes | memoryview] = []
        joiner = BlockJoiner(self, pieces.append)
        for part in parts:
            joiner.append(self.block(part))
        joiner.end()
        return b"".join(pieces)


class BlockJoiner:
    """A writer of one stream to `put`: the header at once, each block, and the trailer at `end`."""

    def __init__(self, deflater: Deflater, put: Callable[[bytes | memoryview], object]) -> None:
        self._framing, self._put = deflater.framing, put
        self._is_framed = deflater.level is not None
        self.nbytes, self.checksum = 0, self._framing.checksum(b"")
        if self._is_framed:
            put(self._framing.header)

    def append(self, block: DeflatedBlock) -> None:
        self._put(block.data)
        self.checksum = self._framing.combine(self.checksum, block.checksum, block.nbytes)
        self.nbytes += block.nbytes

    def end(self) -> None:
        if self._is_framed:
            self._put(_FINAL_BLOCK + self._framing.trailer(self.checksum, self.nbytes))


def zlib_stream(planes: NDArray, level: int) -> bytes:
    """Compress a matrix of bytes as one stream, each row apart unless the rows are short."""
    if not level or planes.shape[1] < 4 * _SAMPLE:
        return zlib.compress(planes.data, level)
    return Deflater(ZLIB, level).whole(plane.data for plane in planes)


def _segments(data: bytes | memoryview, level: int) -> Iterator[bytes]:
    plane, count = np.frombuffer(data, np.uint8), -(-len(data) // _SEGMENT)
    for start in range(0, len(plane), step := -(-len(plane) // count) if count else 1):
        segment, history = plane[start : start + step], plane[max(start - _WINDOW, 0) : start]
        if level and segment[0] == segment[-1] and (segment == segment[0]).all():
            yield _constant(int(segment[0]), len(segment))
        else:
            yield _deflate(segment.data, *_method(segment, level), history.data)


@functools.lru_cache(maxsize=64)
def _constant(byte: int, count: int) -> bytes:
    """Deflate a run of one byte. Runs recur, as in the high bytes of small integers."""
    return _deflate(bytes([byte]) * count, 1, zlib.Z_RLE)


def _method(segment: NDArray, level: int) -> tuple[int, int]:
    """Return the level and strategy for a segment. If in doubt, search for repeats."""
    search = level, zlib.Z_DEFAULT_STRATEGY
    if not level or len(segment) < 4 * _SAMPLE:
        return search
    # The end, with the window before it, shows repeats as far apart as deflate can use.
    end, history = segment[-_SAMPLE:].data, segment[-_SAMPLE - _WINDOW : -_SAMPLE].data
    coded = len(_deflate(end, 1, zlib.Z_HUFFMAN_ONLY))
    if len(_deflate(end, *search, history)) < 0.97 * coded:
        return search
    # Short runs from all over show whether the rest is like the end.
    apart = len(segment) // 64
    spread = segment[: apart * 64].reshape(64, apart)[:, : _SAMPLE // 64].tobytes()
    if not 0.97 * coded < min(len(_deflate(spread, 1, s)) for s in _STRATEGIES) < 1.03 * coded:
        return search
    return (0, zlib.Z_DEFAULT_STRATEGY) if coded >= _SAMPLE else (1, zlib.Z_HUFFMAN_ONLY)


def _deflate(
    data: bytes | memoryview, level: int, strategy: int, history: bytes | memoryview = b""
) -> bytes:
    """Return deflate blocks that end on a byte boundary and leave the stream open."""
    known = {"zdict": history} if history and level and strategy != zlib.Z_HUFFMAN_ONLY else {}
    deflater = zlib.compressobj(level, zlib.DEFLATED, -zlib.MAX_WBITS, 8, strategy, **known)
    return deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)
