"""The tree of names. A level is listed when it is opened, and a long one a page at a time."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widgets import Tree
from textual.widgets.tree import TreeNode

from dltensor.model.units import size_text
from dltensor.ops.browse import Branch, Browser
from dltensor_cli.browser.canvas import as_text
from dltensor_cli.terminal.screen import printable, width_of

_PAGE = 200
# A node holds a branch, or the branches of the pages still to come.
Held = Branch | Sequence[Branch]


class Names(Tree[Held]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right", "open", show=False),
        Binding("left", "close", show=False),
    ]

    def __init__(self, browser: Browser) -> None:
        super().__init__(as_text(", ".join(map(_base_name, browser.paths))))
        self.browser, self.guide_depth = browser, 2

    def show(self, levels: Sequence[Sequence[Branch]], selected: str | None) -> None:
        """Show these levels, each inside the last, and go to the tensor `selected`."""
        self.clear()
        node = self.root
        for branches in levels:
            # Far down a long level, the list starts at its page, and the earlier ones follow.
            at = next((at for at, each in enumerate(branches) if selected in each.names), 0)
            start = at - at % _PAGE
            self.fill(node, [*branches[start:], *branches[:start]])
            node.expand()
            holding = (
                c for c in node.children if isinstance(c.data, Branch) and selected in c.data.names
            )
            if (child := next(holding, None)) is None:
                break
            node = child
        if not levels[0]:
            self.root.add_leaf(as_text(("no tensors", "dim")))
        self.call_after_refresh(self._go_to, node)

    def _go_to(self, node: TreeNode[Held]) -> None:
        self.move_cursor(node)
        self.post_message(self.NodeHighlighted(node))  # which a cursor that stays put does not send

    def fill(self, parent: TreeNode[Held], branches: Sequence[Branch]) -> None:
        for branch in branches[:_PAGE]:
            parent.add(Text(), branch, allow_expand=not branch.is_tensor)
        if rest := branches[_PAGE:]:
            parent.add_leaf(as_text((f"and {len(rest):,} more", "dim")), rest)

    def on_tree_node_highlighted(self, event: Tree.NodeHighlighted[Held]) -> None:
        node, parent = event.node, event.node.parent
        if isinstance(rest := node.data, list) and parent:
            node.data = None
            node.remove()
            self.fill(parent, rest)
            self.call_after_refresh(self._go_to, parent.children[-min(len(rest), _PAGE + 1)])

    def redraw(self) -> None:
        """Draw the rows again, since comparing has changed their marks."""
        if self.browser.is_comparing:
            self._invalidate()

    def action_open(self) -> None:
        if (node := self.cursor_node) and node.allow_expand:
            node.expand()

    def action_close(self) -> None:
        if (node := self.cursor_node) and node.is_expanded and node.children and node.parent:
            node.collapse()
        else:
            self.action_cursor_parent()

    def render_label(self, node: TreeNode[Held], base_style: Style, style: Style) -> Text:
        if not isinstance(branch := node.data, Branch):
            return super().render_label(node, base_style, style)
        verdict = self.browser.verdict(branch)
        mark = _MARKS.get(verdict, ("≠ ", "red")) if self.browser.is_comparing else ""
        arrow = "" if branch.is_tensor else "▼ " if node.is_expanded else "▶ "
        size, label = size_text(branch.nbytes), printable(branch.label or '""')
        depth = sum(1 for _ in _ancestors(node))
        room = max(self.size.width - 1 - self.guide_depth * depth - width_of(mark) - len(arrow), 8)
        if width_of(label) > room:
            label = (
                _shortened(label, room) if branch.label == branch.path else f"{label[: room - 1]}…"
            )
        gap = room - width_of(label) - len(size)
        text = as_text(arrow, mark, label, (" " * gap + size if gap > 0 else "", "dim"))
        text.stylize(style)
        return text


_MARKS = {
    "": ("  ", ""),
    "same": ("= ", "green"),
    "only in A": ("A ", "yellow"),
    "only in B": ("B ", "yellow"),
}


def _shortened(name: str, room: int) -> str:
    """Keep the two parts in which whole names differ most: the first number, and the end."""
    number = re.search(r"[0-9]+", name[: 1 - room])
    head = f"…{number[0][: room // 3]}…" if number else "…"
    return head + name[len(head) - room :]


def _base_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _ancestors(node: TreeNode[Held]) -> Iterator[TreeNode[Held]]:
    while node.parent:
        yield (node := node.parent)
