"""Deflated data inside a file, as a byte source that several readers can share.

Deflate can only be decoded forward, so a read starts from the nearest saved state of the decoder.
All streams of a file keep those in one `SeekPoints`, whose size is fixed.
"""

from __future__ import annotations

import threading
import zlib
from dataclasses import dataclass
from typing import Any, TypeAlias

from dltensor.codecs.checksums import crc32
from dltensor.files.source import Source
from dltensor.model.errors import DamagedError

BEST_RATIO = 1032
_STEP, _INPUT_STEP = 1 << 20, 1 << 16
_LANDMARKS_IN_A_STREAM = 64
_SYNC_FLUSH = b"\0\0\xff\xff"


@dataclass(slots=True, eq=False)
class _State:
    """About 40 KiB, most of it the decoder's window. `packed` tells its stream, by identity."""

    packed: range
    inflater: Any
    consumed: int = 0
    produced: int = 0
    crc: int = 0

    def copy(self) -> _State:
        return _State(self.packed, self.inflater.copy(), self.consumed, self.produced, self.crc)


_Mark: TypeAlias = tuple[_State, ...]


class SeekPoints:
    """Saved states, which are only ever copied. The oldest give way to new ones.

    `reads` has the start and the end of each reader's latest read. `landmarks` are spread along
    whatever has been decoded, for readers that jump about.
    """

    _MOST = 64

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.reads: list[_Mark] = []
        self.landmarks: list[_Mark] = []

    def nearest(self, packed: range, offset: int) -> tuple[_State | None, _Mark]:
        best, home = None, tuple[_State, ...]()
        with self._lock:
            for mark in (*self.landmarks, *self.reads):
                for state in mark if mark[0].packed is packed else ():
                    if (best.produced if best else 0) <= state.produced <= offset:
                        best, home = state, mark
        return best, home

    def add(self, marks: list[_Mark], mark: _Mark, instead_of: _Mark = ()) -> None:
        with self._lock:
            if instead_of in marks:
                marks.remove(instead_of)
            marks.append(mark)
            del marks[: -self._MOST]

    def forget(self, packed: range) -> None:
        with self._lock:
            for marks in (self.landmarks, self.reads):
                marks[:] = [mark for mark in marks if mark[0].packed is not packed]


class Inflated(Source):
    """What bare deflate (RFC 1951) decodes to. Its states keep a CRC-32 of all that is before."""

    __slots__ = ("_file", "_furthest", "_packed", "_seek_points", "name", "size")
    sequential = True
    _WBITS = -zlib.MAX_WBITS

    def __init__(self, file: Source, packed: range, size: int, seek_points: SeekPoints) -> None:
        self._file, self._packed, self._seek_points = file, packed, seek_points
        self.name, self.size, self._furthest = file.name, size, 0

    def read_into(self, offset: int, out: memoryview) -> None:
        self.require(offset + len(out), "the data")
        state, mark = self._state_at(offset)
        start, done = state.copy(), 0
        while done < len(out):
            piece = self._take(state, len(out) - done)
            out[done : done + len(piece)] = piece
            done += len(piece)
        if state.produced == self.size:
            self._at_the_end(state.crc)
        # After a long jump, the mark is probably another reader's.
        is_own = mark and offset - mark[-1].produced < _INPUT_STEP
        self._seek_points.add(self._seek_points.reads, (start, state), mark if is_own else ())

    def _at_the_end(self, crc: int) -> None:
        """A read has come to the last byte."""

    def _state_at(self, offset: int) -> tuple[_State, _Mark]:
        state, mark = self._resume(offset)
        while state.produced < offset:
            self._take(state, offset - state.produced)
        return state, mark

    def _resume(self, offset: int) -> tuple[_State, _Mark]:
        saved, mark = self._seek_points.nearest(self._packed, offset)
        return saved.copy() if saved else _State(
            self._packed, zlib.decompressobj(self._WBITS)
        ), mark

    def _take(self, state: _State, most: int) -> bytes:
        if not (piece := self._inflate(state, min(most, _STEP))):
            raise self._damage(f"it gives only {state.produced:,} bytes")
        return piece

    def _inflate(self, state: _State, most: int) -> bytes:
        """At least one byte, unless the stream has ended."""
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
        if state.produced >= self._furthest + max(_STEP, self.size // _LANDMARKS_IN_A_STREAM):
            self._furthest = state.produced
            self._seek_points.add(self._seek_points.landmarks, (state.copy(),))
        return piece

    def _damage(self, detail: str) -> DamagedError:
        detail = detail.replace("incorrect data check", "its Adler-32 checksum does not match")
        return DamagedError(
            f"damaged compressed data at byte {self._packed.start:,}: {detail}", self.name
        )


class ZlibStream(Inflated):
    """zlib records no length, so `size` is the most that is possible until the owner lowers it."""

    __slots__ = ("_checksum", "_fault", "_whole")
    _WBITS = zlib.MAX_WBITS

    def __init__(self, file: Source, start: int, nbytes: int, seek_points: SeekPoints) -> None:
        super().__init__(file, range(start, start + nbytes), nbytes * BEST_RATIO, seek_points)
        self._whole, self._fault = False, ""
        self._checksum: str | None = "adler32"

    @property
    def checksum(self) -> str | None:
        return self._checksum

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise self._damage(f"{what} ends at byte {end:,} of at most {self.size:,}")

    def verify(self) -> None:
        """Done once, though each field of a struct asks."""
        if not self._whole and not self._fault:
            try:
                self._read_to_the_end()
            except DamagedError as error:
                self._fault = error.detail
        if self._fault:
            raise DamagedError(self._fault, self.name)

    def _read_to_the_end(self) -> None:
        """zlib compares the checksum on reaching it."""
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
            self._checksum = None
        self._whole = True
