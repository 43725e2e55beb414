"""Decompressors. Each fills the start of `out`, returns that part, and raises if it is too small.

numcodecs trusts the sizes inside the data and does not say how much it wrote, so the headers are
read here first.
"""

from __future__ import annotations

import importlib
import itertools
import struct
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dltensor.codecs import streams
from dltensor.model.errors import DamagedError, TruncatedError
from dltensor.model.lazy import require
from dltensor.model.limits import Limit

Config = dict[str, Any]

_STEP = 1 << 18
_BLOSC_HEADER = struct.Struct("<4xI4xI")
_ZSTD_MAGIC, _ZSTD_SKIPPABLE, _ZSTD_RLE_BLOCK = 0xFD2FB528, 0x184D2A5, 1


def numcodecs_for(codec: str) -> ModuleType:
    numcodecs = require("numcodecs", f"Zarr's {codec} codec")
    # Its own threads would compete with ours, and write blocks in whatever order they finish.
    numcodecs.blosc.use_threads = False
    return numcodecs


def _piece_counter(out: memoryview) -> Callable[[], None]:
    """Return a function to call for each stream, frame or block. It limits floods of empty ones."""
    limit = Limit("the number of pieces that a chunk is compressed in", 64 + len(out) // 256)
    counter = itertools.count(1)
    return lambda: limit.check(next(counter))


def _streamed(
    new: Callable[[], Any], errors: type[Exception], data: memoryview, out: memoryview
) -> memoryview:
    steps = (data[at : at + _STEP] for at in range(0, len(data), _STEP))
    count_one = _piece_counter(out)

    def counted() -> Any:
        count_one()
        return new()

    pieces = streams.decompressed(steps, counted, errors, concatenated=True)
    return streams.pour(pieces, out, exactly=False)


def inflate(config: Config, data: memoryview, out: memoryview) -> memoryview:
    """Decompress a zlib or a gzip stream, as its header says."""
    return _streamed(lambda: zlib.decompressobj(32 + zlib.MAX_WBITS), zlib.error, data, out)


def bz2(config: Config, data: memoryview, out: memoryview) -> memoryview:
    return _streamed(importlib.import_module("bz2").BZ2Decompressor, OSError, data, out)


def lzma(config: Config, data: memoryview, out: memoryview) -> memoryview:
    module = importlib.import_module("lzma")
    settings = {}
    if config.get("format") == module.FORMAT_RAW:
        settings = {"format": module.FORMAT_RAW, "filters": config.get("filters")}
    return _streamed(lambda: module.LZMADecompressor(**settings), Exception, data, out)


def _require(data: memoryview, end: int) -> None:
    if end > len(data):
        raise TruncatedError(f"truncated: it has {len(data):,} bytes and needs {end:,} or more")


def _read_uint(data: memoryview, at: int, width: int) -> int:
    _require(data, at + width)
    return int.from_bytes(data[at : at + width], "little")


def _decompress(codec: str, data: memoryview, out: memoryview, nbytes: int) -> memoryview:
    streams.check_size(nbytes, len(out), exactly=False)
    if nbytes:
        getattr(numcodecs_for(codec), codec).decompress(data, out[:nbytes])
    return out[:nbytes]


def blosc(config: Config, data: memoryview, out: memoryview) -> memoryview:
    _require(data, _BLOSC_HEADER.size)
    nbytes, packed_nbytes = _BLOSC_HEADER.unpack_from(data)
    _require(data, packed_nbytes)
    return _decompress("blosc", data, out, nbytes)


def lz4(config: Config, data: memoryview, out: memoryview) -> memoryview:
    return _decompress("lz4", data, out, _read_uint(data, 0, 4))


def zstd(config: Config, data: memoryview, out: memoryview) -> memoryview:
    """Decompress each frame. One of unstated size must fill `out`, which numcodecs checks."""
    _require(data, 4)
    start, done, count_one = 0, 0, _piece_counter(out)
    while start < len(data):
        count_one()
        magic = _read_uint(data, start, 4)
        if magic >> 4 == _ZSTD_SKIPPABLE:
            start += 8 + _read_uint(data, start + 4, 4)
            continue
        if magic != _ZSTD_MAGIC:
            raise DamagedError(f"damaged: there is no zstd frame at byte {start:,}")
        end, nbytes = _zstd_frame(data, start + 4, count_one)
        if nbytes is None:
            end, nbytes = len(data), len(out) - done
        streams.check_size(done + nbytes, len(out), exactly=False)
        done += len(_decompress("zstd", data[start:end], out[done:], nbytes))
        start = end
    return out[:done]


def _zstd_frame(data: memoryview, at: int, count_one: Callable[[], None]) -> tuple[int, int | None]:
    """Return the end of the frame whose descriptor is at `at`, and any stated size (RFC 8878)."""
    flags = _read_uint(data, at, 1)
    is_one_segment, has_checksum = flags >> 5 & 1, flags >> 2 & 1
    at += 2 - is_one_segment + (0, 1, 2, 4)[flags & 3]
    width = (is_one_segment, 2, 4, 8)[flags >> 6]
    nbytes = _read_uint(data, at, width) + (256 if width == 2 else 0) if width else None
    at, is_last = at + width, 0
    while not is_last:
        count_one()
        header = _read_uint(data, at, 3)
        is_last = header & 1
        at += 3 + (1 if header >> 1 & 3 == _ZSTD_RLE_BLOCK else header >> 3)
    _require(data, end := at + 4 * has_checksum)
    return end, nbytes
