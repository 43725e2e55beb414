"""Reads a text file as blocks of whole lines, parses its numbers, and spools them.

The file may be gzipped, and have any encoding and line ends. `load_rows` parses many lines at once
through numpy, and `normalize_number` takes one cell in the spellings that spreadsheets use.
"""

from __future__ import annotations

import codecs
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any, cast

from dltensor.arrays.stored import StoredArray
from dltensor.codecs.text import detect_encoding
from dltensor.files.output import DiskFile, temporary_file
from dltensor.files.source import Source, SourceFile
from dltensor.formats.base import Input
from dltensor.kernels.bits import as_bytes
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, TruncatedError, UnknownFormatError, UsageError
from dltensor.model.info import Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.limits import Limit

LINE_LENGTH = Limit("the length of a line", 64 << 20)
# Small enough to stay in cache while it is parsed.
BLOCK_BYTES = 1 << 18
# The most that a `Spool` keeps in memory.
MEMORY_BYTES = 4 << 20

_READ_BYTES, _PEEK_BYTES = 1 << 20, 1 << 16

_MISSING = frozenset(
    r"""na n/a n.a. #n/a #na <na> null none nil missing ? \n nan(ind) -nan(ind) nan(snan)
    1.#ind -1.#ind 1.#qnan -1.#qnan""".split()  # noqa: SIM905
)
_WORDS = {
    **dict.fromkeys(("", "#n/a n/a", *_MISSING), "nan"),
    **{sign + word: sign + "inf" for sign in ("", "+", "-") for word in ("∞", "1.#inf")},
    **{sign + w: sign + w for sign in ("", "+", "-") for w in ("nan", "inf", "infinity")},
}
_MONEY = r"(?:(?:us|r|a|c|hk|nz)?\$|[€£¥₹₩₽₺₪]|usd|eur|gbp|chf|jpy)"
_NUMBER = re.compile(
    rf"""(?P<open>\()? (?:{_MONEY}\s?)? (?P<sign>[-+]?) (?:{_MONEY}\s?)? (?=\.?\d)
    (?P<whole> \d* | [1-9]\d{{0,2}} (?P<gap>[,'\u2019 ]) \d{{3}} (?:(?P=gap)\d{{3}})*
        | [1-9]\d?(?:,\d\d)+,\d{{3}} )
    (?P<fraction>\.\d*)? (?: (?:e|d(?=[-+])|(?(fraction)d|(?!))) (?P<power>[-+]?\d{{1,9}}) )?
    (?: \s? (?:(?P<percent>%)|{_MONEY}) )? (?(open)\))""",
    re.VERBOSE,
)
# Minus signs and dashes, no-break and thin spaces, full-width marks; and the invisible ones.
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\u2010\u2011\xa0\u202f\u2009\uff0d\uff0b\uff0e", "----   -+.", "\u200b\u200e"
)


def is_gzip(file: Input) -> bool:
    return file.head.startswith(b"\x1f\x8b")


def peek(file: Input) -> str:
    """Return the start of the text, which may end within a line, or "" if it is not text."""
    data = file.source.read(0, min(file.source.size, _PEEK_BYTES))
    if is_gzip(file):
        try:
            data = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, _PEEK_BYTES)
        except zlib.error:
            return ""
    text = _normalize_newlines(next(_decode([data], file.options.encoding, [])))
    return "" if re.search(r"[\0-\x08\x0e-\x19\x1b-\x1f]", text) else text


def blocks(file: Input) -> Iterator[str]:
    """Yield the text in blocks of whole lines. A last line with no line feed is its own block.

    A doubt about the encoding is added to the warnings of `file.contents`.
    """
    held, length = list[str](), 0
    for text in _decode(_chunks(file), file.options.encoding, file.contents.warnings):
        if "\0" in text:
            raise UnknownFormatError(
                "not text: it holds NUL bytes; for bare values use --raw, and for UTF-16 --encoding"
            )
        # A CR at the very end may be the first half of a line end.
        end = text.rfind("\n") + 1 or text.rstrip("\r").rfind("\r") + 1
        if end:
            yield _normalize_newlines("".join([*held, text[:end]]))
            held, length = [], 0
        held.append(text[end:])
        length += len(held[-1])
        LINE_LENGTH.check(length)
    if last := _normalize_newlines("".join(held)).removesuffix("\x1a"):  # DOS's end-of-file mark
        yield last


def split(block: str) -> list[str]:
    """Return the lines. `splitlines` would also split at characters that a cell may hold."""
    lines = block.split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


def quote(text: str) -> str:
    """Return a cell or line in quotes, cut short for a message."""
    return f'"{text[:40]}..."' if len(text) > 40 else f'"{text}"'


def _chunks(file: Input) -> Iterator[bytes]:
    """Yield the file's bytes, decompressed if it is gzipped, and then an empty chunk."""
    stream: IO[bytes] = io.BufferedReader(SourceFile(file.source), _READ_BYTES)
    if is_gzip(file):
        stream = cast("IO[bytes]", gzip.GzipFile(fileobj=stream))
    try:
        while data := stream.read(BLOCK_BYTES):
            yield data + stream.readline(1024) if data[-1] > 127 else data  # no half of a character
    except EOFError:
        raise TruncatedError(
            f"truncated: the gzip stream breaks off at byte {file.source.size:,}; "
            "the download or copy may be incomplete"
        ) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DamagedError(f"damaged gzip data ({error})") from error
    yield b""


def _decode(chunks: Iterable[bytes], given: str | None, doubts: list[str]) -> Iterator[str]:
    """Decode in the `given` encoding, or else in that of the first chunk that is not ASCII."""
    encoding = None
    for data in chunks:
        try:
            if encoding in (None, "ascii"):
                encoding = given or detect_encoding(data)
                "0".encode(encoding)  # refuses codecs that are not for text, such as base64
                decoder = codecs.getincrementaldecoder(encoding)("strict" if given else "replace")
                if not given and codecs.lookup(encoding).name == "cp1252":
                    doubts.append(
                        "the text is not UTF-8, and was read as Windows-1252; if its words look "
                        "wrong, name its code page, as in --encoding cp1251"
                    )
            yield decoder.decode(data, not data)
        except LookupError:
            raise UsageError(f'--encoding "{given}" is unknown; try utf-8 or cp1252') from None
        except UnicodeError as error:
            raise UsageError(f"it is not {given} text ({error}); check --encoding") from None


def _normalize_newlines(text: str) -> str:
    """Return `text` with line feeds for line ends, and without byte order marks."""
    if "\r" in text:
        ends = io.IncrementalNewlineDecoder(None, translate=True)
        translated = ends.decode(text, True)
        if ends.newlines != "\r\n":  # Python's csv module writes CR CR LF to a text file on Windows
            translated = ends.decode(text.replace("\r\r\n", "\n"), True)
        text = translated
    return text.replace("\ufeff", "")  # files that were joined have marks in the middle


def normalize_number(cell: str) -> str | None:
    """Return a number spelled as `float` reads it, or None if the cell is other text.

    The cell's decimal mark must be a point. An integer stays digits alone, and a word for a missing
    value becomes `nan`.
    """
    text = (cell if cell.isascii() else cell.translate(_TYPOGRAPHY)).strip().lower()
    if word := _WORDS.get(text):
        return word
    if text[0] in "'=":  # how a spreadsheet is told to keep a number as typed
        text = text.strip("'=\"")
    if text.endswith("-"):  # as SAP exports it
        text = "-" + text[:-1]
    if not (found := _NUMBER.fullmatch(text)):
        return None
    whole = found["whole"].replace(found["gap"] or ",", "")
    digits = (found["sign"] or ("-" if found["open"] else "")) + whole + (found["fraction"] or "")
    if found["percent"]:  # moving the point rounds once, where dividing would round twice
        return f"{digits}e{int(found['power'] or 0) - 2}"
    return f"{digits}e{found['power']}" if found["power"] else digits


def has_fraction(text: str) -> bool:
    """Return whether any number in `text`, spelled as `float` reads it, is not an integer."""
    return any(char in text for char in ".eEnN")


def load_rows(lines: list[str], dtype: Any, delimiter: str | None = None) -> NDArray | None:
    """Parse rows of plain numbers, or return None for anything else. Not all may be blank."""
    if np.lib.NumpyVersion(np.__version__) < "1.24.4":  # whose loadtxt can crash on odd text
        return None
    with warnings.catch_warnings():
        # Older numpy reads 1.7 as the integer 1, with only this warning.
        warnings.filterwarnings("error", "loadtxt", DeprecationWarning)
        try:
            rows: NDArray = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, ndmin=2)
        except ValueError:
            return None
    return rows


def has_overflow(values: NDArray, text: str) -> bool:
    """Return whether a finite number in `text`, such as 1e999, is infinite in `values`."""
    count = int(np.count_nonzero(np.isinf(values)))
    return bool(count) and count != text.lower().count("inf")


class Spool(Source):
    """Parsed values, kept in memory while they are few and then in a temporary file.

    One thread appends, and then any may read. It closes with the input `file`.
    """

    def __init__(self, file: Input) -> None:
        self.name, self.size = file.source.name, 0
        self._held: bytearray | DiskFile | None = bytearray()
        self._closing = ExitStack()
        file.resources.enter_context(self)

    def append(self, values: NDArray) -> None:
        data = as_bytes(np.ascontiguousarray(values)).data
        if isinstance(self._held, bytearray) and self.size + len(data) > MEMORY_BYTES:
            file = self._closing.enter_context(temporary_file(None, 0))
            file.write_at(0, self._held)
            self._held = file
        if isinstance(self._held, DiskFile):
            self._held.write_at(self.size, data)
        elif self._held is not None:
            self._held += data
        self.size += len(data)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._held is None:
            raise UsageError("the file has been closed", self.name)
        if isinstance(self._held, DiskFile):
            self._held.read_into(offset, out)
        else:
            out[:] = memoryview(self._held)[offset : offset + len(out)]

    def array(self, dtype: DType, shape: Shape, first_item: int = 0) -> StoredArray:
        return StoredArray(self, first_item * dtype.itemsize, dtype, shape)

    def close(self) -> None:
        self._held = None
        self._closing.close()
