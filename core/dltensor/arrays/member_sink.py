"""A sink that makes an array one member of a zip."""

from __future__ import annotations

from dltensor.arrays.base import STREAM, Sink
from dltensor.files.zip.writer import Piece, ZipWriter
from dltensor.kernels.bits import as_bytes
from dltensor.model.box import Box
from dltensor.model.lazy import NDArray


class MemberSink(Sink):
    """The member holds `preamble`, then the values."""

    grid = STREAM
    takes_turns = True

    def __init__(self, archive: ZipWriter, name: str, preamble: bytes = b"") -> None:
        self._archive, self._name, self._preamble, self._begun = archive, name, preamble, False

    def encode(self, box: Box, values: NDArray) -> Piece:
        return self._archive.prepare(as_bytes(values).data)

    def write(self, box: Box, encoded: Piece) -> None:
        self._begin()
        self._archive.append(encoded)

    def finish(self) -> None:
        self._begin()
        self._archive.end()

    def _begin(self) -> None:
        if not self._begun:
            self._archive.begin(self._name)
            self._archive.append(self._archive.prepare(self._preamble))
            self._begun = True
