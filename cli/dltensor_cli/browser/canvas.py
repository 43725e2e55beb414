"""A screen that collects its lines, so that a pane can show what the commands draw."""

import io

from rich.text import Text

from dltensor_cli.terminal.screen import Screen, Span, text_of


class Canvas(Screen):
    width: int

    def __init__(self, width: int, height: int) -> None:
        super().__init__(io.StringIO())
        self.width, self.height, self.coloured = width, height, True
        self._lines: list[Text] = []

    def can_show(self, text: str) -> bool:
        return True

    def _write_row(self, row: list[Span]) -> None:
        self._lines.append(as_text(*row))

    @property
    def rows_left(self) -> int:
        return self.height - len(self._lines)

    @property
    def text(self) -> Text:
        return Text("\n").join(self._lines)


def as_text(*spans: Span) -> Text:
    """Return spans for a widget. A plain string would be parsed as markup there."""
    return Text.assemble(*((text_of(s), "" if isinstance(s, str) else s[1]) for s in spans))
