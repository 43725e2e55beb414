"""The window: names on the left, and on the right a view that is read in the background."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import Footer, Input, Static, Tree
from textual.worker import get_current_worker

from dltensor.engine.mover import Progress
from dltensor.model.errors import from_foreign_error
from dltensor.model.units import pluralize, size_text
from dltensor.model.urls import scrubbed
from dltensor.ops.browse import Branch, Browser, Plane
from dltensor_cli.browser import views
from dltensor_cli.browser.canvas import Canvas, as_text
from dltensor_cli.browser.names import Held, Names
from dltensor_cli.browser.views import VALUES, VIEWS, Place
from dltensor_cli.terminal.screen import Span

# Nothing is read for a tensor that the cursor only passes over.
_PAUSE_S, _PROGRESS_S = 0.05, 0.1
_FAR = 1 << 64
# For each key, the rows, the columns and the pages of rows that it moves the values by.
_SCROLLS = {
    "up": (-1, 0, 0),
    "down": (1, 0, 0),
    "left": (0, -1, 0),
    "right": (0, 1, 0),
    "pageup": (0, 0, -1),
    "pagedown": (0, 0, 1),
    "home": (-_FAR, -_FAR, 0),
    "end": (_FAR, _FAR, 0),
}


class _DroppedError(Exception):
    """The user has moved on from what is being read."""


class _Pane(VerticalScroll):
    """Scrolls its text, or in the view of values, the window that is read."""

    app: "BrowserApp"
    _drawn_at: object = None

    def _move(self, event: events.InputEvent, key: str, times: int = 1) -> None:
        if key in _SCROLLS and self.app.scroll_values(*(times * n for n in _SCROLLS[key])):
            event.stop().prevent_default()

    def on_key(self, event: events.Key) -> None:
        self._move(event, event.key)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._move(event, "down", 3)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._move(event, "up", 3)

    def on_resize(self) -> None:
        if self.size != self._drawn_at:  # the event also comes when only the text has grown
            self._drawn_at = self.size
            self.app.draw()


class BrowserApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Names"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (64, "-wide")]  # noqa: RUF012
    CSS = """
    #left { width: 35%; min-width: 28; }
    .-narrow Horizontal { layout: vertical; }
    .-narrow #left { width: 100%; min-width: 0; height: 30%; }
    Names { overflow-x: hidden; scrollbar-size-vertical: 1; }
    Input { display: none; }
    #tabs, #status { height: 1; padding: 0 1; }
    _Pane { padding: 0 0 0 1; scrollbar-gutter: stable; scrollbar-size-vertical: 1; }
    _Pane:focus { background: $boost; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,ctrl+c", "quit", "Quit"),
        Binding("slash", "search", "Find", key_display="/", priority=True),
        Binding("escape", "end_search", show=False),
        Binding("tab", "focus_next", "Pane", priority=True),
        Binding("d", "decode", "Decode"),
        Binding("c", "compare", "Diff all"),
        Binding("s", "side", "Side"),
        Binding("j", "jump", "Jump"),
        Binding("a", "plane('turned')", "Axes"),
        Binding("right_square_bracket", "plane('stepped', 1)", "Step", key_display="[]"),
        Binding("left_square_bracket", "plane('stepped', -1)", show=False),
        Binding("o", "plane('along_next_axis')", "Other"),
        *(Binding(str(at), f"view({view!r})", show=False) for at, view in enumerate(VIEWS, 1)),
    ]

    def __init__(self, browser: Browser) -> None:
        super().__init__()
        self.browser, self.view = browser, next(iter(VIEWS))
        self.place: Place | None = None
        self._branch: Branch | None = None
        self._names, self._pane, self._search = Names(browser), _Pane(), Input(compact=True)
        self._tabs, self._body, self._status = (Static(id=i) for i in ("tabs", "body", "status"))

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield Vertical(self._search, self._names, id="left")
            with Vertical():
                yield self._tabs
                with self._pane:
                    yield self._body
                yield self._status
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._list_names()

    def _list_names(self) -> None:
        browser, text, name = self.browser, self._search.value, self.place and self.place.name

        def work(_: Progress) -> Callable[[], None]:
            if not text:
                return partial(self._names.show, browser.levels_to(name), name)
            found = browser.search(text)
            chosen = next(
                (each.path for each in found if each.path == name), found and found[0].path
            )
            return partial(self._names.show, [found], chosen or None)

        self._in_background("names", work)

    def on_tree_node_expanded(self, event: Tree.NodeExpanded[Held]) -> None:
        node, browser = event.node, self.browser
        if isinstance(branch := node.data, Branch) and not node.children:
            self._in_background(
                f"level {node.id}",
                lambda _: partial(self._names.fill, node, browser.branches(branch.path)),
            )

    def on_tree_node_highlighted(self, event: Tree.NodeHighlighted[Held]) -> None:
        self._branch = event.node.data if isinstance(event.node.data, Branch) else None
        self._go_to(self._branch.path if self._branch and self._branch.is_tensor else None)

    def _go_to(self, name: str | None, side: str | None = None) -> None:
        """Choose a tensor. From one to another of its shape, the axes and the corner stay."""
        before, self.place = self.place, None
        if name is not None and name in self.browser:
            facts = self.browser.facts(name)
            side = side or (before.side if before and before.name == name else None)
            side = side if side and side in facts.sides else facts.sides[0]
            self.place = Place(name, side, Plane.of(facts.shape_of(side)))
            if before and before.plane.shape == self.place.plane.shape:
                self.place = before._replace(name=name, side=side)
        self._pane.scroll_home(animate=False)
        self.refresh_bindings()
        self.draw()

    def _canvas(self) -> Canvas:
        """Return a canvas of the pane's size, with the heading on it."""
        canvas = Canvas(max(self._pane.size.width - 1, 20), self._pane.size.height)
        if self.place:
            views.draw_heading(canvas, self.browser, self.place)
        return canvas

    def draw(self) -> None:
        browser, place, branch, view = self.browser, self.place, self._branch, self.view
        tabs: list[Span] = []
        for at, each in enumerate(VIEWS, 1):
            tabs += [(f"{at} {each}", "reverse" if place and each == view else "dim"), "  "]
        self._tabs.update(as_text(*tabs))
        canvas = self._canvas()
        if branch and not place:
            canvas.line((branch.path, "bold"))
            canvas.line(f"{pluralize(len(branch.names), 'tensor')}, {size_text(branch.nbytes)}")
        if (
            view != VALUES or not place
        ):  # values stay until the next ones come, so as not to flicker
            self._body.update(canvas.text)

        def work(progress: Progress) -> Callable[[], None]:
            try:
                if place:
                    VIEWS[view](canvas, browser, place, progress)
                elif not branch:
                    views.draw_files(canvas, browser)
            except _DroppedError:
                raise
            except Exception as error:
                canvas.line(_message(error))
            return lambda: self._show(canvas.text)

        self._in_background("pane", work, 0 if view == VALUES else _PAUSE_S)

    def _show(self, text: Text) -> None:
        self._body.update(text)
        self._names.redraw()

    def _in_background(
        self, group: str, work: Callable[[Progress], Callable[[], object]], pause_s: float = 0
    ) -> None:
        """Run `work` in place of the group's last, and then here the function that it returns."""

        def run() -> None:
            worker, due = get_current_worker(), time.monotonic() + _PROGRESS_S

            def if_still_wanted(action: Callable[[], object]) -> None:
                self.call_later(lambda: worker.is_cancelled or action())

            def progress(done: int, total: int) -> None:
                nonlocal due
                if worker.is_cancelled:
                    raise _DroppedError
                if total and time.monotonic() > due:
                    due = time.monotonic() + _PROGRESS_S
                    if_still_wanted(
                        lambda: self._say(f"read {done / total:.0%} of {size_text(total)}")
                    )

            if not worker.cancelled_event.wait(pause_s):
                try:
                    if_still_wanted(lambda: self._say(("reading", "dim")))
                    finish = work(progress)
                    if_still_wanted(lambda: self._say(""))
                except Exception as error:
                    finish = partial(self._say, _message(error))
                if_still_wanted(finish)

        self.run_worker(run, group=group, exclusive=True, thread=True)

    def _say(self, text: Span) -> None:
        """Set the status line. With nothing else to say, it has the result of comparing all."""
        text = text or ", ".join(f"{n:,} {what}" for what, n in self.browser.tally.items())
        self._status.update(as_text(("decoded  " * self.browser.options.decode, "green"), text))

    def scroll_values(self, rows: int, columns: int, pages: int) -> bool:
        """Move the window of values. Return False if no values are on screen."""
        if self.view != VALUES or not (place := self.place):
            return False
        page = views.page_of(self._canvas(), self.browser, place)
        moves = zip(
            place.corner, (rows + pages * page[0], columns), place.plane.sides, page, strict=True
        )
        row, column = (max(min(at + by, side - shown), 0) for at, by, side, shown in moves)
        self.place = place._replace(corner=(row, column))
        self.draw()
        return True

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Say which keys apply, and so are shown."""
        if action in ("compare", "side"):
            return self.browser.is_comparing
        if action in ("search", "jump"):
            return bool(self.place) if action == "jump" else self.focused is not self._search
        if action != "plane":
            return True
        if not self.place or self.view not in views.WITH_AXES:
            return False
        least_rank = {"turned": 2, "stepped": 3, "along_next_axis": 4}[str(parameters[0])]
        return len(self.place.plane.shape) >= least_rank

    def action_view(self, view: str) -> None:
        self.view = view
        self._go_to(self.place and self.place.name)

    def action_plane(self, method: str, *arguments: Any) -> None:
        if place := self.place:
            plane = getattr(place.plane, method)(*arguments)
            corner = place.corner if plane.axes == place.plane.axes else (0, 0)
            self.place = place._replace(plane=plane, corner=corner)
            self.draw()

    def action_jump(self) -> None:
        browser, place = self.browser, self.place

        def work(progress: Progress) -> Callable[[], None]:
            index = place and browser.first_of_note(place.name, place.side, progress)
            return (
                partial(self._jump_to, index) if index else partial(self._say, "nothing stands out")
            )

        self._in_background("pane", work)

    def _jump_to(self, index: tuple[int, ...]) -> None:
        if place := self.place:
            row, column, *_ = *(index[axis] for axis in place.plane.axes), 0
            self.place = place._replace(plane=place.plane._replace(at=index), corner=(row, column))
            self.action_view(VALUES)

    def action_side(self) -> None:
        if place := self.place:
            sides = self.browser.facts(place.name).sides
            self._go_to(place.name, sides[(sides.index(place.side) + 1) % len(sides)])

    def action_decode(self) -> None:
        def work(_: Progress) -> Callable[[], None]:
            return partial(self._switch_to, self.browser.with_decoding_switched())

        self._in_background("files", work)

    def _switch_to(self, browser: Browser) -> None:
        self.browser = self._names.browser = browser
        self._branch = None
        self._go_to(self.place and self.place.name)
        self._list_names()

    def action_compare(self) -> None:
        browser = self.browser

        def work(progress: Progress) -> Callable[[], None]:
            browser.compare(None, progress)
            return self._names.redraw

        self._in_background("files", work)

    def action_search(self) -> None:
        self._search.display = True
        self.set_focus(self._search)  # at once, or the keys that follow would be commands

    def action_end_search(self) -> None:
        self._search.value, self._search.display = "", False
        self._names.focus()

    def on_input_changed(self) -> None:
        self._list_names()

    def on_input_submitted(self) -> None:
        self._names.focus()


def _message(error: Exception) -> Span:
    return scrubbed(str(from_foreign_error(error))), "red"
