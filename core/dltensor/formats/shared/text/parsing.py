"""A file as blocks of whole lines, whatever its encoding, line ends or gzip wrapping.

Numbers from text: many lines at once through numpy's parser, or one cell with every care.

Where parsed values wait: in memory while they are few, then in a nameless temporary file.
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
# Small enough to stay in cache while it is parsed. Tests shrink it.
BLOCK_BYTES = 1 << 18

_READ_BYTES, _PEEK_BYTES = 1 << 20, 1 << 16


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
    text = _tidied(next(_decoded([data], file.options.encoding)))
    return "" if re.search(r"[\0-\x08\x0e-\x19\x1b-\x1f]", text) else text


def blocks(file: Input) -> Iterator[str]:
    """Each block ends in a line feed, but for a last line that has no end of its own."""
    held, length = list[str](), 0
    for text in _decoded(_chunks(file), file.options.encoding):
        if "\0" in text:
            raise UnknownFormatError(
                "not text: it holds NUL bytes; for bare values use --raw, and for UTF-16 --encoding"
            )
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


def _decoded(chunks: Iterable[bytes], given: str | None) -> Iterator[str]:
    """Decode in the `given` encoding, or else in that of the first chunk that is not ASCII."""
    encoding = None
    for data in chunks:
        try:
            if encoding in (None, "ascii"):
                encoding = given or detect_encoding(data)
                "0".encode(encoding)  # refuses codecs that are not for text, such as base64
                decoder = codecs.getincrementaldecoder(encoding)("strict" if given else "replace")
            yield decoder.decode(data, not data)
        except LookupError:
            raise UsageError(f'--encoding "{given}" is unknown; try utf-8 or cp1252') from None
        except UnicodeError as error:
            raise UsageError(f"it is not {given} text ({error}); check --encoding") from None


def _tidied(text: str) -> str:
    if "\r" in text:
        ends = io.IncrementalNewlineDecoder(None, translate=True)
        translated = ends.decode(text, True)
        if ends.newlines != "\r\n":  # Python's csv module writes CR CR LF to a text file on Windows
            translated = ends.decode(text.replace("\r\r\n", "\n"), True)
        text = translated
    return text.replace("\ufeff", "")  # files that were joined have marks in the middle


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


def respelled(cell: str) -> str | None:
    """A number as `float` reads it, whose decimal mark must be a point. None for other text.

    An integer stays digits alone. What stands for a missing value becomes `nan`.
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
    """Whether plainly spelled numbers are anything but integers."""
    return any(char in text for char in ".eEnN")


def loaded(lines: list[str], dtype: Any, delimiter: str | None = None) -> NDArray | None:
    """Rows of plain numbers, or None if they are anything else. Some line must not be blank."""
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


def overflowed(values: NDArray, text: str) -> bool:
    """Whether a number such as 1e999 has become infinite, beside those that were spelled so."""
    count = int(np.count_nonzero(np.isinf(values)))
    return bool(count) and count != text.lower().count("inf")


MEMORY_BYTES = 4 << 20


class Spool(Source):
    """Appended to by one thread, and then read by any. It closes with `resources`."""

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
