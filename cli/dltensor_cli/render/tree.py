"""`inspect --tree`: names as a tree, with sizes rolled up."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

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
    """One component of a name, with the totals of the tensors under it."""

    children: dict[str, "_Node"] = field(default_factory=dict)
    info: TensorInfo | None = None
    separator: str = "."  # what comes before it in a name
    tensors: int = 0
    values: int = 0
    nbytes: int = 0
    structure: int = 0  # equal for nodes whose subtrees look the same

    def add(self, step: str, info: TensorInfo, is_tied: bool) -> "_Node":
        """Count a tensor in the child of that name, and return the child."""
        child = self.children.setdefault(step, _Node())
        child.tensors += 1
        if not is_tied:
            child.values, child.nbytes = child.values + info.size, child.nbytes + info.nbytes
        return child


def draw_tree(
    screen: Screen,
    tensors: Sequence[TensorInfo],
    tied: Collection[str],
    depth: int | None,
    unfolded: bool,
    by_size: bool,
) -> None:
    """Draw the tree to `depth` levels. Tied tensors add nothing to the sizes."""
    root = _Node()
    for info in tensors:
        node = root
        pieces = [".", *re.split(r"([./])", info.name, maxsplit=limits.NESTING.most)]
        for at in range(0, len(pieces), 2):
            separator, step = pieces[at : at + 2]
            # `a.b` and `a/b` are two tensors.
            is_taken = at + 2 == len(pieces) and step in node.children and node.children[step].info
            node = node.add(info.name if is_taken else step, info, info.name in tied)
            node.separator = separator
        node.info = info
    total = sum(node.nbytes for node in root.children.values()) or 1
    _number_structures(root, {})
    branches = _BRANCHES if screen.can_show("".join(_BRANCHES)) else _ASCII_BRANCHES

    def rows(parent: _Node, indent: str | None, levels: int, copies: int) -> Iterator[Row]:
        """Yield the rows under `parent`, which stands for `copies` nodes folded together."""
        nodes = list(parent.children.values())
        steps = enumerate(parent.children.items())
        folds = fold((step, at if unfolded else node.structure) for at, (step, node) in steps)
        if by_size:
            folds.sort(key=lambda found: -nodes[found.members[0]].nbytes * len(found.members))
        for number, (label, members) in enumerate(folds, 1):
            node, times = nodes[members[0]], copies * len(members)
            while depth is None and len(node.children) == 1 and not node.info:
                ((step, node),) = node.children.items()  # an only child shares its parent's row
                label += node.separator + step
            branch, beneath = branches[2:] if number == len(folds) else branches[:2]
            name = (label or '""') if indent is None else indent + branch + (label or '""')
            yield [
                (name, "bold blue" if node.children else ""),
                f"{node.tensors * times:,}",
                f"{node.values * times:,}",
                (size_text(node.nbytes * times), "green"),
                f"{node.nbytes * times / total:.0%}",
                (node.info.dtype.name if node.info else "", "cyan"),
                shape_text(node.info.shape) if node.info else "",
            ]
            if levels > 1:
                deeper = "" if indent is None else indent + beneath
                yield from rows(node, deeper, levels - 1, times)

    headings = ("name", "tensors", "parameters", "size", "share", "dtype", "shape")
    table = list(rows(root, None, depth or limits.NESTING.most + 1, 1))
    Columns(headings, table, right=headings[1:5]).draw(screen, ("tensors", "parameters"))


def _number_structures(node: _Node, seen: dict[object, int]) -> None:
    for child in node.children.values():
        _number_structures(child, seen)
    own = node.info and (node.info.dtype, node.info.shape)
    below = tuple((step, child.structure) for step, child in node.children.items())
    node.structure = seen.setdefault((own, node.nbytes, below), len(seen))
