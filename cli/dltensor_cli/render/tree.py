"""`inspect --tree`: names as a tree, with sizes rolled up."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dltensor.model import limits
from dltensor.model.info import TensorInfo, shape_text
from dltensor.model.units import size_text
from dltensor_cli.render.folding import fold
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.screen import Screen

# For a middle child and a last one: its own branch, and what continues beneath it.
_BRANCHES = ("├─ ", "│  ", "└─ ", "   ")
_ASCII_BRANCHES = ("|- ", "|  ", "`- ", "   ")


@dataclass(slots=True)
class _Node:
    """`likeness` is equal for nodes whose whole subtrees look the same."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    info: TensorInfo | None = None
    tensors: int = 0
    values: int = 0
    nbytes: int = 0
    likeness: int = 0

    def take(self, step: str, info: TensorInfo, is_tied: bool) -> "_Node":
        """Count a tensor in the child of that name, and return the child."""
        child = self.children.setdefault(step, _Node())
        child.tensors += 1
        if not is_tied:
            child.values, child.nbytes = child.values + info.size, child.nbytes + info.nbytes
        return child


class _Style(NamedTuple):
    branches: tuple[str, ...]
    unfolded: bool
    by_size: bool


def draw_tree(
    screen: Screen,
    tensors: Sequence[TensorInfo],
    tied: Collection[str],
    depth: int | None,
    unfolded: bool,
    by_size: bool,
) -> None:
    """Tied tensors add nothing to the sums."""
    root = _Node()
    for info in tensors:
        node = root
        *steps, last = re.split(r"[./]", info.name, maxsplit=limits.NESTING.most)
        for step in steps:
            node = node.take(step, info, info.name in tied)
        # `a.b` and `a/b` are two tensors.
        is_taken = last in node.children and node.children[last].info
        node.take(info.name if is_taken else last, info, info.name in tied).info = info
    _liken(root, {})
    branches = _BRANCHES if screen.can_show("".join(_BRANCHES)) else _ASCII_BRANCHES
    style = _Style(branches, unfolded, by_size)
    rows = list(_rows(root, None, depth or limits.NESTING.most + 1, 1, style))
    headings = ("name", "tensors", "parameters", "size", "dtype", "shape")
    Columns(headings, rows, right=headings[1:4]).draw(screen)


def _liken(node: _Node, seen: dict[object, int]) -> None:
    for child in node.children.values():
        _liken(child, seen)
    own = node.info and (node.info.dtype, node.info.shape)
    below = tuple((step, child.likeness) for step, child in node.children.items())
    node.likeness = seen.setdefault((own, node.nbytes, below), len(seen))


def _rows(
    parent: _Node,
    indent: str | None,
    depth: int,
    copies: int,
    style: _Style,
) -> Iterator[Row]:
    """Under a folded node, the figures are summed over all that it stands for."""
    nodes = list(parent.children.values())
    steps = enumerate(parent.children.items())
    folds = fold((step, at if style.unfolded else node.likeness) for at, (step, node) in steps)
    if style.by_size:
        folds.sort(key=lambda found: -nodes[found.members[0]].nbytes * len(found.members))
    for number, (label, members) in enumerate(folds, 1):
        node, times = nodes[members[0]], copies * len(members)
        branch, beneath = style.branches[2:] if number == len(folds) else style.branches[:2]
        name = (label or '""') if indent is None else indent + branch + (label or '""')
        described = (node.info.dtype.name, shape_text(node.info.shape)) if node.info else ("", "")
        yield [
            (name, "bold blue" if node.children else ""),
            f"{node.tensors * times:,}",
            f"{node.values * times:,}",
            (size_text(node.nbytes * times), "green"),
            (described[0], "cyan"),
            described[1],
        ]
        if depth > 1:
            deeper = "" if indent is None else indent + beneath
            yield from _rows(node, deeper, depth - 1, times, style)
