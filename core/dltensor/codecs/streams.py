"""Steps in decoding a chunk. Each takes and gives bytes a piece at a time, so none is held twice.

Errors say what is wrong with "it"; `naming` says which chunk that is.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from dltensor.model.errors import DamagedError, TruncatedError

Pieces: TypeAlias = Iterable[bytes | memoryview]

_STEP = 1 << 20


@contextlib.contextmanager
def naming(chunk: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (DamagedError, TruncatedError) as error:
        detail = error.detail.removeprefix(f"{error.kind}: ")
        error.detail = f"{error.kind}: {chunk()}: {detail}"
        raise


def decompressed(
    pieces: Pieces,
    new: Callable[[], Any] = zlib.decompressobj,
    errors: type[Exception] = zlib.error,
    concatenated: bool = False,
) -> Iterator[bytes]:
    """Yield the decompressed pieces. `new` makes a standard decompressor, which raises `errors`.

    Bytes after the stream are another stream if `concatenated`, and otherwise ignored, as by HDF5.
    """
    stream = new()
    for pending in pieces:
        while not stream.eof or (concatenated and pending):
            stream = new() if stream.eof else stream
            try:
                piece = stream.decompress(pending, _STEP)
            except errors as error:
                raise DamagedError(f"damaged: it does not decompress ({error})") from error
            yield piece
            pending = stream.unused_data if stream.eof else getattr(stream, "unconsumed_tail", b"")
            if not pending and len(piece) < _STEP:
                break
    if not stream.eof:
        raise TruncatedError("truncated: it ends in the middle of its compressed data")


def placed(pieces: Pieces, most: int, exactly: bool = True) -> Iterator[tuple[int, memoryview]]:
    """Yield (offset, piece). Raise past `most` bytes, or short of them if `exactly`."""
    offset = 0
    for piece in pieces:
        check_size(offset + len(piece), most, exactly=False)
        yield offset, memoryview(piece)
        offset += len(piece)
    check_size(offset, most, exactly)


def check_size(nbytes: int, most: int, exactly: bool = True) -> None:
    if nbytes > most:
        raise DamagedError(f"damaged: it holds more than the {most:,} bytes that fit its shape")
    if exactly and nbytes < most:
        raise DamagedError(f"damaged: it holds {nbytes:,} bytes, and its shape needs {most:,}")


def pour(pieces: Pieces, out: memoryview, exactly: bool = True) -> memoryview:
    """Copy the pieces into `out`, and return the part that they fill."""
    end = 0
    for offset, piece in placed(pieces, len(out), exactly):
        end = offset + len(piece)
        out[offset:end] = piece
    return out[:end]


def joined(pieces: Pieces, most: int) -> memoryview:
    whole = bytearray()
    for _, piece in placed(pieces, most, exactly=False):
        whole += piece
    return memoryview(whole)


def compare_sums(name: str, found: int, recorded: int) -> None:
    if found != recorded:
        raise DamagedError(f"damaged: its {name} is {found:08x} but {recorded:08x} is recorded")
