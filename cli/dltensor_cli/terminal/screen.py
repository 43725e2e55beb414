"""Writes lines to a stream. Every piece of text passes through `printable` on its way out.

Text is never parsed as markup, so a name from a file cannot change colours or move the cursor.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TextIO, TypeAlias, TypeVar

from dltensor.model.errors import from_os_error

if TYPE_CHECKING:
    from rich.console import Console

# Text, or text and a rich style.
Span: TypeAlias = str | tuple[str, str]
_Item = TypeVar("_Item")

AND_MORE = "and {:,} more; --all shows them"
# With --quiet, no line goes to standard output, and no progress is shown. JSON is still written.
is_quiet = False


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def text_of(span: Span) -> str:
    return printable(span if isinstance(span, str) else span[0])


def width_of(span: Span) -> int:
    text = text_of(span)
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def wrapped(spans: Sequence[Span], width: int, margin: int | None = None) -> list[list[Span]]:
    """Break a line at its spaces, and indent what follows. No word is ever broken."""
    words: list[list[Span]] = [[]]
    for span in spans:
        for piece in re.findall(r"[^ ]+ *| +", text_of(span)):
            words[-1].append((piece, "" if isinstance(span, str) else span[1]))
            if piece.endswith(" "):
                words.append([])
    whole = "".join(map(text_of, spans))
    indent = " " * (margin or min(len(whole) - len(whole.lstrip(" ")) + 2, width // 2))
    rows: list[list[Span]] = [[]]
    used, has_text = 0, False
    for word in words:
        text = "".join(map(text_of, word))
        if has_text and text.strip() and used + width_of(text.rstrip(" ")) > width:
            rows.append([indent])
            used = len(indent)
        rows[-1] += word
        used, has_text = used + width_of(text), has_text or bool(text.strip())
    for row in rows:  # a space in colour would still take a cell
        while row and not text_of(row[-1]).strip():
            row.pop()
        if row and not isinstance(last := row[-1], str):
            row[-1] = (last[0].rstrip(" "), last[1])
    return rows


class Screen:
    """An output stream. `width` is None for a pipe, whose output is never cut or wrapped."""

    def __init__(self, stream: TextIO, is_for_results: bool = False) -> None:
        self.stream, self.is_for_results = stream, is_for_results
        self.console: Console | None = None
        if stream.isatty():
            from rich import console

            self.console = console.Console(file=stream)
        self.width = self.console.width if self.console else None
        self.coloured = bool(
            self.console
            and self.console.color_system
            and not (self.console.no_color or self.console.legacy_windows)
        )

    def line(self, *spans: Span, indent: int | None = None) -> None:
        """Write a line. On a terminal, one that is too long goes on at `indent`, between words."""
        is_long = self.width and sum(map(width_of, spans)) > self.width
        for row in wrapped(spans, self.width, indent) if self.width and is_long else [list(spans)]:
            self._write_row(row)

    def _write_row(self, row: list[Span]) -> None:
        if not (is_quiet and self.is_for_results):
            self.write("".join(map(self._styled, row)).rstrip(" ") + "\n")

    def warn(self, message: str) -> None:
        self.line(("warning: ", "yellow"), message)

    def can_show(self, text: str) -> bool:
        """Return whether the stream's encoding has these characters."""
        return b"?" not in text.encode(self.stream.encoding or "ascii", "replace")

    def fit(self, text: str, taken: int, lines: int = 1) -> str:
        """Shorten text that would overflow some `lines`, of which `taken` cells are used."""
        if self.width is None:
            return text
        room = max(lines * self.width - taken, 12)
        text = printable(text[: room + 1])
        if width_of(text) <= room:
            return text
        from rich.cells import set_cell_size

        kept = set_cell_size(text, room - 3)
        words = kept.rpartition(" ")[0]  # unless most of it is one word, no word is cut
        return f"{words} ..." if 2 * len(words) > len(kept) else f"{kept}..."

    def head(self, items: Sequence[_Item], most: int, show_all: bool = False) -> Sequence[_Item]:
        """Return the first `most` items on a terminal, and all of them in a pipe."""
        return items if show_all or self.width is None else items[:most]

    @contextlib.contextmanager
    def abridged(
        self, items: Sequence[_Item], most: int, show_all: bool = False, note: str = AND_MORE
    ) -> Iterator[Sequence[_Item]]:
        """Yield the `head` of `items` to draw, then write `note` with the number left out."""
        yield (shown := self.head(items, most, show_all))
        if hidden := len(items) - len(shown):
            self.line((note.format(hidden), "dim"))

    def write(self, text: str) -> None:
        with self._writing():
            self.stream.write(text)

    def flush(self) -> None:
        with self._writing():
            self.stream.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # From here on, discard: the job still ends properly, with its own exit code.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise from_os_error(error, "write", self.stream.name) from error

    def _styled(self, span: Span) -> str:
        if isinstance(span, str) or not self.coloured or not span[0]:
            return text_of(span)
        from rich.console import COLOR_SYSTEMS
        from rich.style import Style

        assert self.console
        system = COLOR_SYSTEMS[self.console.color_system or ""]
        return Style.parse(span[1] or "none").render(text_of(span), color_system=system)


_screen_for = functools.lru_cache(maxsize=2)(Screen)


def stdout() -> Screen:
    return _screen_for(sys.stdout, True)


def stderr() -> Screen:
    stdout().flush()  # keeps the order when both go to one place
    return _screen_for(sys.stderr)
