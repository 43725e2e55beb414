"""Draws a list of tensors as a table, with repeated layers folded."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from dltensor.model.info import TensorInfo, shape_text
from dltensor.model.units import figure, pluralize, size_text
from dltensor_cli.render.folding import Fold, fold, shortened
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.screen import Screen, Span

# More columns, by heading: with a cell for each tensor, and with one for each folded row.
Extras = Mapping[str, Callable[[TensorInfo], str]]
Summaries = Mapping[str, Callable[[Sequence[TensorInfo]], str]]
Dims = Mapping[str, tuple[str | None, ...] | None]

_RIGHT = ("count", "size", "old size", "min", "max", "mean", "std", "zeros")
# What a narrow terminal does without, in order, in a table that has summaries.
_SPARE_COLUMNS = ("old size", "size", "shape", "dtype", "mean", "zeros")


def draw_tensors(
    screen: Screen,
    tensors: Sequence[TensorInfo],
    extras: Extras,
    unfolded: bool,
    summaries: Summaries | None = None,
    order: str | None = None,
    dims: Dims | None = None,
) -> None:
    """Draw the table. Tensors fold only if they agree in dtype, shape and each of `extras`."""
    extras, summaries = {"storage": _storage, **extras}, summaries or {}
    dims = dims or {}
    cells = [tuple(column(info) for column in extras.values()) for info in tensors]
    if unfolded:
        folds = [Fold(info.name, [at]) for at, info in enumerate(tensors)]
    else:
        pairs = zip(tensors, cells, strict=True)
        folds = fold((t.name, (t.dtype.name, t.shape, dims.get(t.name), more)) for t, more in pairs)
    if order == "size":
        folds.sort(key=lambda found: -sum(tensors[at].nbytes for at in found.members))

    rows: list[list[Span]] = []
    for label, members in folds:
        group = [tensors[at] for at in members]
        size = size_text(sum(info.nbytes for info in group))
        shape = shape_text(group[0].shape, dims.get(group[0].name))
        count = f"{len(group):,}" if len(group) > 1 else ""
        described = count, (group[0].dtype.name, "cyan"), shape, (size, "green")
        label = shortened(label) if screen.width is not None and len(group) > 1 else label
        rows.append([label or '""', *described, *(column(group) for column in summaries.values())])
        rows[-1] += ((text, "yellow") for text in cells[members[0]])
    headings = ["name", "count", "dtype", "shape", "size", *summaries, *extras]
    table = Columns(headings, rows, _RIGHT)
    if screen.width is not None and table.width > screen.width:
        table = Columns(headings, _under_shared_prefixes(rows), _RIGHT)
    spare = [
        heading for heading in _SPARE_COLUMNS if summaries and heading in {*headings} - {order}
    ]
    table.draw(screen, spare[:2] if "old size" in spare else spare)


def _storage(info: TensorInfo) -> str:
    if info.stored is None:
        return ""
    density = f" ({figure(100 * info.stored / info.size)}%)" if info.size else ""
    dense = size_text(info.dense_nbytes)
    return f"{info.stype}, {pluralize(info.stored, 'value')}{density}; {dense} dense"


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
    """Return `label` up to the first separator after a number, or else up to the first one."""
    separators = [at + 1 for at, char in enumerate(label[:-1]) if char in "./"]
    numbered = (at for at in separators if at > 1 and label[at - 2] in "0123456789]")
    return label[: next(numbered, separators[0] if separators else 0)]
