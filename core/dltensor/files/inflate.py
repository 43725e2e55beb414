"""Deflated data inside a file, as a byte source that several readers can share.

Deflate can only be decoded forward, so a read starts from the nearest seek point, which is a saved
state of the decoder. All streams of a file share one `SeekPoints`, whose size is bounded.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, TypeAlias

from dltensor.codecs.checksums import crc32
from dltensor.files.source import Source
from dltensor.model.errors import DamagedError
from dltensor.threads import new_lock

BEST_RATIO = 1032
_STEP, _INPUT_STEP = 1 << 20, 1 << 16
_POINTS_PER_STREAM = 64
_SYNC_FLUSH = b"\0\0\xff\xff"


@dataclass(slots=True, eq=False)
class _State:
    """A decoder's state, about 40 KiB. The identity of `packed` tells which stream it is for."""

    packed: range
    inflater: Any
    consumed: int = 0
    produced: int = 0
    crc: int = 0

    def copy(self) -> _State:
        return _State(self.packed, self.inflater.copy(), self.consumed, self.produced, self.crc)


_SeekPoint: TypeAlias = tuple[_State, ...]


class SeekPoints:
    """A bounded cache of decoder states. Callers copy a state before they advance it.

    `reads` has the start and the end of each reader's latest read. `periodic` has points spread
    along whatever has been decoded, for random access. The oldest points are evicted first.
    """

    _MOST = 64

    def __init__(self) -> None:
        self._lock = new_lock()
        self.reads: list[_SeekPoint] = []
        self.periodic: list[_SeekPoint] = []

    def nearest(self, packed: range, offset: int) -> tuple[_State | None, _SeekPoint]:
        best, best_point = None, tuple[_State, ...]()
        with self._lock:
            for point in (*self.periodic, *self.reads):
                for state in point if point[0].packed is packed else ():
                    if (best.produced if best else 0) <= state.produced <= offset:
                        best, best_point = state, point
        return best, best_point

    def add(self, points: list[_SeekPoint], point: _SeekPoint, instead_of: _SeekPoint = ()) -> None:
        with self._lock:
            if instead_of in points:
                points.remove(instead_of)
            points.append(point)
            del points[: -self._MOST]

    def forget(self, packed: range) -> None:
        with self._lock:
            for points in (self.periodic, self.reads):
                points[:] = [point for point in points if point[0].packed is not packed]


class Inflated(Source):
    """The decoded bytes of a raw deflate stream (RFC 1951). Each state has a running CRC-32."""

    __slots__ = ("_file", "_furthest", "_packed", "_seek_points", "name", "size")
    sequential = True
    _WBITS = -zlib.MAX_WBITS

    def __init__(self, file: Source, packed: range, size: int, seek_points: SeekPoints) -> None:
        self._file, self._packed, self._seek_points = file, packed, seek_points
        self.name, self.size, self._furthest = file.name, size, 0

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        state, point = self._state_at(offset)
        start, done = state.copy(), 0
        while done < len(out):
            piece = self._take(state, len(out) - done)
            out[done : done + len(piece)] = piece
            done += len(piece)
        if state.produced == self.size:
            self._on_end(state.crc)
        # After a long jump, the seek point is probably another reader's.
        is_own = point and offset - point[-1].produced < _INPUT_STEP
        self._seek_points.add(self._seek_points.reads, (start, state), point if is_own else ())

    def _on_end(self, crc: int) -> None:
        """Receive the CRC-32 of the whole stream, when a read reaches its last byte."""

    def _state_at(self, offset: int) -> tuple[_State, _SeekPoint]:
        state, point = self._resume(offset)
        while state.produced < offset:
            self._take(state, offset - state.produced)
        return state, point

    def _resume(self, offset: int) -> tuple[_State, _SeekPoint]:
        saved, point = self._seek_points.nearest(self._packed, offset)
        state = saved.copy() if saved else _State(self._packed, zlib.decompressobj(self._WBITS))
        return state, point

    def _take(self, state: _State, most: int) -> bytes:
        if not (piece := self._inflate(state, min(most, _STEP))):
            raise self._damage(f"it gives only {state.produced:,} bytes")
        return piece

    def _inflate(self, state: _State, most: int) -> bytes:
        """Decode up to `most` bytes. Return none only at the end of the stream."""
        piece, inflater = b"", state.inflater
        while not piece and not inflater.eof:
            if not (pending := inflater.unconsumed_tail):
                span = self._packed[state.consumed :][: min(_INPUT_STEP, most + 1024)]
                pending = self._file.read(span.start, len(span), "compressed data")
                state.consumed += len(span)
            try:
                piece = inflater.decompress(pending, most)
            except zlib.error as error:
                raise self._damage(str(error).rpartition(": ")[2]) from error
            if not pending:
                break
        state.produced += len(piece)
        if self._WBITS < 0:
            state.crc = crc32(piece, state.crc)
        if state.produced >= self._furthest + max(_STEP, self.size // _POINTS_PER_STREAM):
            self._furthest = state.produced
            self._seek_points.add(self._seek_points.periodic, (state.copy(),))
        return piece

    def _damage(self, detail: str) -> DamagedError:
        detail = detail.replace("incorrect data check", "its Adler-32 checksum does not match")
        return DamagedError(
            f"damaged compressed data at byte {self._packed.start:,}: {detail}", self.name
        )


class ZlibStream(Inflated):
    """A zlib stream. It records no length, so `size` is an upper bound until the owner sets it."""

    __slots__ = ("_fault", "_is_verified", "checksum")
    checksum: str | None
    _WBITS = zlib.MAX_WBITS

    def __init__(self, file: Source, start: int, nbytes: int, seek_points: SeekPoints) -> None:
        super().__init__(file, range(start, start + nbytes), nbytes * BEST_RATIO, seek_points)
        self.checksum, self._is_verified, self._fault = "adler32", False, ""

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise self._damage(f"{what} ends at byte {end:,} of at most {self.size:,}")

    def verify(self) -> None:
        """Check the stream once and remember the outcome, since each field of a struct asks."""
        if not self._is_verified and not self._fault:
            try:
                self._check_trailer()
            except DamagedError as error:
                self._fault = error.detail
        if self._fault:
            raise DamagedError(self._fault, self.name)

    def _check_trailer(self) -> None:
        """Decode to the end of the stream, where zlib compares the checksum."""
        state, _ = self._resume(self.size)
        while self._inflate(state, _STEP):
            if state.produced > self.size:
                raise self._damage(f"it goes on past its {self.size:,} bytes")
        if not state.inflater.eof:
            # Some writers flush a stream and never finish it, which leaves out only the checksum.
            if (
                state.produced < self.size
                or self._file.read(self._packed.stop - 4, 4) != _SYNC_FLUSH
            ):
                raise self._damage(f"it stops at byte {state.produced:,}, with no checksum")
            self.checksum = None
        self._is_verified = True
