"""A pickle in a compressed stream, as `joblib.dump(compress=...)` and `gzip.open` write it.

Such a stream records no size and its arrays lie between its opcodes, so it is unpacked whole.
"""

from __future__ import annotations

import importlib
import itertools
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack

from dltensor.codecs.streams import decompressed
from dltensor.files.inflate import BEST_RATIO
from dltensor.files.output import temporary_file
from dltensor.files.source import Source, SourceView, steps_of
from dltensor.formats.base import Input
from dltensor.model import limits
from dltensor.model.errors import UsageError

_DEFLATE = rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]"
# By magic: a standard module, and its decompressor.
_OTHER_CODECS = {
    rb"BZh[1-9]": ("bz2", "BZ2Decompressor"),
    rb"\xfd7zXZ\0|\x5d\0\0": ("lzma", "LZMADecompressor"),
}
# An LZ4 frame's first bytes are literals, so the start of the pickle shows.
_NOT_READ = {
    rb"\x04\x22\x4d\x18.{7,80}?\x80[\x02-\x05]": (
        "a pickle compressed with LZ4, as joblib writes it; `lz4 -d` unpacks it"
    ),
    rb"ZF0x[0-9a-f]+": "the compressed format of joblib before 0.10; load it and dump it again",
}
_FREE_BYTES = 1 << 30


def refusal(file: Input) -> str | None:
    """Return what the file is, if it is a pickle in a compression that is not read."""
    known = (what for magic, what in _NOT_READ.items() if re.match(magic, file.head, re.DOTALL))
    return next(known, None)


def pieces_of(file: Input) -> Iterator[bytes] | None:
    """Return the decompressed bytes, piece by piece, or None if the file is not compressed."""
    rest = SourceView(file.source, len(file.head), file.source.size - len(file.head))
    packed = itertools.chain([memoryview(file.head)], steps_of(rest))
    if re.match(_DEFLATE, file.head):
        return decompressed(
            packed, lambda: zlib.decompressobj(32 + zlib.MAX_WBITS), concatenated=True
        )
    for magic, (module, name) in _OTHER_CODECS.items():
        if re.match(magic, file.head):
            new = getattr(importlib.import_module(module), name)
            return decompressed(packed, new, Exception, concatenated=True)
    return None


class Unpacked(Source):
    """A file's decompressed `pieces`, in a temporary file that closes with it."""

    def __init__(self, file: Input, pieces: Iterator[bytes]) -> None:
        self.name, self._closing, self._is_closed = file.source.name, ExitStack(), False
        file.resources.enter_context(self)
        self._file = self._closing.enter_context(temporary_file(None, 0))
        most = _FREE_BYTES + BEST_RATIO * file.source.size
        limit = limits.Limit("for a file of this size, the decompressed size in bytes", most)
        for piece in pieces:
            limit.check(self._file.size + len(piece))
            self._file.append(piece)
        self.size = self._file.size

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._is_closed:
            raise UsageError("the file has been closed", self.name)
        self.require(offset + len(out), "the data")
        self._file.read_into(offset, out)

    def close(self) -> None:
        self._is_closed = True
        self._closing.close()
