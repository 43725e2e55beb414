"""Aligned columns. rich's Table measures and wraps each cell, too slowly for 100,000 rows."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from dltensor_cli.terminal.screen import Screen, Span, width_of

Row: TypeAlias = Sequence[Span]

_GAP = 2
# The most room that columns are dropped for, and the least that a remark is wrapped in.
_NAME_ROOM, _REMARK_ROOM = 48, 28
# A last column wider than this holds remarks.
_WIDEST_FIGURE = 16
# A longer cell overflows its column, so that not every row is padded to its length.
_WIDEST_COLUMN = 500
# In a pipe, a longer first cell pushes only its own row out of line.
_WIDEST_PIPED = 120


class Columns:
    """A table, less the columns that no row fills. `right` names those that align to the right.

    On a terminal, a first cell too long for its column gets a line to itself, and is never cut.
    So does a long remark at the end of a row.
    """

    def __init__(self, headings: Sequence[str], rows: Sequence[Row], right: Collection[str] = ()):
        self._headings, self._rows, self._right = headings, rows, right
        self._widths: dict[int, int] = {}
        for at, heading in enumerate(headings):
            widest = max((width_of(row[at]) for row in rows if at < len(row)), default=0)
            if widest or not at:
                self._widths[at] = max(min(widest, _WIDEST_COLUMN), len(heading))

    @property
    def width(self) -> int:
        return sum(self._widths.values()) + _GAP * (len(self._widths) - 1)

    @property
    def width_after_first(self) -> int:
        """The total width of the columns that must share a line with the first."""
        return sum(n + _GAP for at, n in self._widths.items() if at not in (0, self._remarks))

    @property
    def _remarks(self) -> int | None:
        """The index of the column of remarks, if there is one."""
        last = max(self._widths)
        return last if last and self._widths[last] > _WIDEST_FIGURE else None

    def draw(self, screen: Screen, spare: Sequence[str] = ()) -> None:
        """Draw the table. `spare` columns are dropped in turn while the first is short of room."""
        dropped = []
        for heading in spare if screen.width else ():
            is_short = min(self._widths[0], _NAME_ROOM) + self.width_after_first > (
                screen.width or 0
            )
            if is_short and self._widths.pop(self._headings.index(heading), 0):
                dropped.append(heading)
        self._draw(screen)
        if dropped:
            screen.line((f"a wider window or a pipe also shows: {', '.join(dropped)}", "dim"))

    def _draw(self, screen: Screen) -> None:
        widths = dict(self._widths)
        is_piped = screen.width is None
        room = _WIDEST_PIPED if screen.width is None else screen.width - self.width_after_first
        if widths[0] > room:
            fitting = (width_of(row[0]) for row in self._rows)
            widths[0] = max([len(self._headings[0]), *(n for n in fitting if n <= room)])
        if any(self._headings):
            self._draw_row(screen, [(heading, "bold") for heading in self._headings], widths)
        for row in self._rows:
            if not is_piped and len(row) > 1 and width_of(row[0]) > widths[0]:
                screen.line(row[0])
                row = ["", *row[1:]]
            self._draw_row(screen, row, widths)

    def _draw_row(self, screen: Screen, row: Row, widths: dict[int, int]) -> None:
        spans: list[Span] = []
        for at, width in widths.items():
            if at < len(row):
                cell = row[at]
                if screen.width is not None and at == self._remarks:
                    if (start := sum(map(width_of, spans))) + _REMARK_ROOM <= screen.width:
                        screen.line(*spans, cell, indent=start)
                        return
                    if start + width_of(cell) > screen.width and width_of(cell):
                        screen.line(*spans)
                        spans = [" " * max(screen.width - width_of(cell), _GAP)]
                    spans.append(cell)
                    break
                padding = " " * (width - width_of(cell))
                is_right = self._headings[at] in self._right
                spans += [padding, cell, " " * _GAP] if is_right else [cell, padding + " " * _GAP]
        screen.line(*spans)
