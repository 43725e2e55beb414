"""Deflate that does not search for repeats where there are none.

zlib spends most of its time on numbers in that search, which in the low bytes of floats finds
nothing, and in the high bytes does worse than Huffman codes alone. So each segment is sampled,
and then searched at the level asked for, only Huffman-coded, or stored. The result is one
ordinary stream, and depends on nothing but the input and zlib.
"""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterable, Iterator

from dltensor.model.lazy import NDArray

_SEGMENT, _WINDOW, _SAMPLE = 1 << 18, 1 << 15, 1 << 12
_BOTH_WAYS = (zlib.Z_HUFFMAN_ONLY, zlib.Z_DEFAULT_STRATEGY)
_FINAL_BLOCK = b"\x03\x00"
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # no name and no time


def zlib_stream(planes: NDArray, level: int) -> bytes:
    """Compress rows of bytes, each of which holds bytes of one kind, as after a shuffle."""
    if not level or planes.shape[1] < 4 * _SAMPLE:
        return zlib.compress(planes.data, level)
    check = struct.pack(">I", zlib.adler32(planes.data))
    return b"".join([b"\x78\x9c", *_blocks(planes, level), check])


def gzip_stream(data: NDArray, level: int) -> bytes:
    """Compress a flat array of bytes."""
    check = struct.pack("<II", zlib.crc32(data.data), len(data) & 0xFFFFFFFF)
    return b"".join([_GZIP_HEADER, *_blocks([data], level), check])


def _blocks(planes: Iterable[NDArray], level: int) -> Iterator[bytes]:
    for plane in planes:
        step = -(-len(plane) // -(-len(plane) // _SEGMENT))
        for start in range(0, len(plane), step):
            segment, history = plane[start : start + step], plane[max(start - _WINDOW, 0) : start]
            if level and segment[0] == segment[-1] and (segment == segment[0]).all():
                yield _constant(int(segment[0]), len(segment))
            else:
                yield _deflate(segment.data, *_method(segment, level), history.data)
    yield _FINAL_BLOCK


@functools.lru_cache(maxsize=64)
def _constant(byte: int, count: int) -> bytes:
    """Such as the high bytes of small integers, which are the same in chunk after chunk."""
    return _deflate(bytes([byte]) * count, 1, zlib.Z_RLE)


def _method(segment: NDArray, level: int) -> tuple[int, int]:
    """The level and strategy for a segment. Any doubt means the search."""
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
    if not 0.97 * coded < min(len(_deflate(spread, 1, s)) for s in _BOTH_WAYS) < 1.03 * coded:
        return search
    return (0, zlib.Z_DEFAULT_STRATEGY) if coded >= _SAMPLE else (1, zlib.Z_HUFFMAN_ONLY)


def _deflate(
    data: bytes | memoryview, level: int, strategy: int, history: bytes | memoryview = b""
) -> bytes:
    """Blocks that end on a byte boundary and leave the stream open."""
    known = {"zdict": history} if history and level and strategy != zlib.Z_HUFFMAN_ONLY else {}
    deflater = zlib.compressobj(level, zlib.DEFLATED, -zlib.MAX_WBITS, 8, strategy, **known)
    return deflater.compress(data) + deflater.flush(zlib.Z_SYNC_FLUSH)
