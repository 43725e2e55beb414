"""A file as blocks of whole lines, whatever its encoding, line ends or gzip wrapping."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, cast

from dltensor.files.source import SourceFile
from dltensor.formats.base import Input
from dltensor.model.errors import DamagedError, TruncatedError, UnknownFormatError
from dltensor.model.limits import Limit

LINE_LENGTH = Limit("the length of a line", 64 << 20)
# Small enough to stay in cache while it is parsed. Tests shrink it.
BLOCK_BYTES = 1 << 18

_READ_BYTES, _PEEK_BYTES = 1 << 20, 1 << 16
# By the first bytes: a byte-order mark, or the zero halves of Latin characters.
_ENCODINGS = (
    (rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-32"),
    (rb"\xff\xfe|\xfe\xff", "utf-16"),
    (rb".{0,64}?[\t-~]\0[\t-~]\0", "utf-16-?"),
)
# Bytes that are not UTF-8 can only be in labels and currency signs, so one code page will do.
_AS_WINDOWS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}


def is_gzip(file: Input) -> bool:
    return file.head.startswith(b"\x1f\x8b")


def peek(file: Input) -> str:
    """The start of the text, which may end within a line. Empty if it cannot be text."""
    data = file.source.read(0, min(file.source.size, _PEEK_BYTES))
    if is_gzip(file):
        try:
            data = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, _PEEK_BYTES)
        except zlib.error:
            return ""
    text = _tidied(_decoder(data).decode(data))
    return "" if re.search(r"[\0-\x08\x0e-\x19\x1b-\x1f]", text) else text


def blocks(file: Input) -> Iterator[str]:
    """Each block ends in a line feed, but for a last line that has no end of its own."""
    decoder, held, length = None, list[str](), 0
    for data in _chunks(file):
        decoder = decoder or _decoder(data)
        text = decoder.decode(data, not data)
        if "\0" in text:
            raise UnknownFormatError("not text: it holds NUL bytes; for bare values use --raw")
        # A CR at the very end may be the first half of a line end.
        end = text.rfind("\n") + 1 or text.rstrip("\r").rfind("\r") + 1
        if end:
            yield _tidied("".join([*held, text[:end]]))
            held, length = [], 0
        held.append(text[end:])
        length += len(held[-1])
        LINE_LENGTH.check(length)
    if last := _tidied("".join(held)).removesuffix("\x1a"):  # the end-of-file mark of DOS
        yield last


def split(block: str) -> list[str]:
    """Not `splitlines`, which also splits at characters that a cell may hold."""
    lines = block.split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


def shown(text: str) -> str:
    """A cell or line as a message quotes it."""
    return f'"{text[:40]}..."' if len(text) > 40 else f'"{text}"'


def _chunks(file: Input) -> Iterator[bytes]:
    """The last one is empty."""
    stream: IO[bytes] = io.BufferedReader(SourceFile(file.source), _READ_BYTES)
    if is_gzip(file):
        stream = cast("IO[bytes]", gzip.GzipFile(fileobj=stream))
    try:
        while data := stream.read(BLOCK_BYTES):
            yield data
    except EOFError:
        raise TruncatedError(
            f"truncated: the gzip stream breaks off at byte {file.source.size:,}; "
            "the download or copy may be incomplete"
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DamagedError(f"damaged gzip data ({error})") from error
    yield b""


def _decoder(start: bytes) -> codecs.IncrementalDecoder:
    for pattern, encoding in _ENCODINGS:
        if re.match(pattern, start, re.DOTALL):
            is_little = start[1::2].count(0) > start[::2].count(0)
            encoding = encoding.replace("?", "le" if is_little else "be")
            return codecs.getincrementaldecoder(encoding)("replace")
    return codecs.getincrementaldecoder("utf-8")("surrogateescape")


def _tidied(text: str) -> str:
    if "\r" in text:
        ends = io.IncrementalNewlineDecoder(None, translate=True)
        translated = ends.decode(text, True)
        if ends.newlines != "\r\n":  # Python's csv module writes CR CR LF to a text file on Windows
            translated = ends.decode(text.replace("\r\r\n", "\n"), True)
        text = translated
    if not text.isascii():
        text = text.replace("\ufeff", "")  # files that were joined have marks in the middle
        if re.search("[\udc80-\udcff]", text):
            text = text.translate(_AS_WINDOWS)
    return text
