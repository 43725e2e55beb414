"""Draws a list of tensors as a table, with repeated layers folded."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from dltensor.model.info import TensorInfo, shape_text
from dltensor.model.units import counted, figure, size_text
from dltensor_cli.columns import Columns, Row
from dltensor_cli.folding import Fold, fold
from dltensor_cli.screen import Screen, Span

Extras = Mapping[str, Callable[[TensorInfo], str]]


def draw_tensors(
    screen: Screen, tensors: Sequence[TensorInfo], extras: Extras, unfolded: bool
) -> None:
    """`extras` are further columns. Tensors fold only if they agree in every column."""
    extras = {"storage": _storage, **extras}
    cells = [tuple(column(info) for column in extras.values()) for info in tensors]
    if unfolded:
        folds = [Fold(info.name, [at]) for at, info in enumerate(tensors)]
    else:
        pairs = zip(tensors, cells, strict=True)
        folds = fold((info.name, (info.dtype.name, info.shape, more)) for info, more in pairs)

    rows: list[list[Span]] = []
    for label, members in folds:
        info = tensors[members[0]]
        size = size_text(sum(tensors[at].nbytes for at in members))
        described = (info.dtype.name, "cyan"), shape_text(info.shape), (size, "green")
        rows.append([label or '""', *described, *((text, "yellow") for text in cells[members[0]])])
    headings = ("name", "dtype", "shape", "size", *extras)
    table = Columns(headings, rows, right=("size",))
    if screen.width is not None and table.width > screen.width:
        table = Columns(headings, _under_shared_prefixes(rows), right=("size",))
    table.draw(screen)


def _storage(info: TensorInfo) -> str:
    if info.stored is None:
        return ""
    density = f" ({figure(100 * info.stored / info.size)}%)" if info.size else ""
    return f"{info.stype}, {counted(info.stored, 'value')}{density}"


def _under_shared_prefixes(rows: list[list[Span]]) -> list[Row]:
    """Narrow the table by giving `encoder.layer.[0-11].` one line, and indenting what follows."""
    narrowed: list[Row] = []
    for prefix, group in itertools.groupby(rows, lambda row: _layer_prefix(str(row[0]))):
        members = list(group)
        if prefix and len(members) > 1:
            narrowed.append([(prefix, "bold blue")])
            members = [["  " + str(row[0]).removeprefix(prefix), *row[1:]] for row in members]
        narrowed += members
    return narrowed


def _layer_prefix(label: str) -> str:
    """Up to the first separator after a number; failing that, up to the first separator."""
    separators = [at + 1 for at, char in enumerate(label[:-1]) if char in "./"]
    numbered = (at for at in separators if at > 1 and label[at - 2] in "0123456789]")
    return label[: next(numbered, separators[0] if separators else 0)]
