"""`dlt diff`."""

from typing import Annotated, Unpack

import typer

from dltensor.formats.base import ReadKeywords
from dltensor.model.info import shape_text
from dltensor.model.units import abbreviate, pluralize
from dltensor.ops.diff import Difference, DiffReport, diff
from dltensor_cli import options
from dltensor_cli.options import reads_files
from dltensor_cli.render.figures import number
from dltensor_cli.render.folding import fold
from dltensor_cli.terminal import output
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Screen, stdout

_MOST_LISTED = 20


@reads_files
def command(
    a: Annotated[str, typer.Argument(metavar="A", help="A file, folder, store or URL.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The one to compare it with.")],
    atol: Annotated[float, typer.Option("--atol", metavar="X", help="Absolute tolerance.")] = 0,
    rtol: Annotated[
        float, typer.Option("--rtol", metavar="X", help="Tolerance relative to B's values.")
    ] = 0,
    ignore_dtype: Annotated[
        bool, typer.Option("--ignore-dtype", help="Compare the values of unlike dtypes.")
    ] = False,
    rename: Annotated[
        list[str] | None,
        typer.Option("--rename", metavar="s/OLD/NEW/", help="Map A's names first. Repeatable."),
    ] = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    show_all: Annotated[bool, typer.Option("--all", "-a", help="List every finding.")] = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Compare two files value by value, in any formats. Exits with 1 if they differ.

    Example: dlt diff model.pt model.safetensors --ignore-dtype --rtol 1e-2
    """
    with byte_progress("comparing") as progress:
        report = diff(
            a,
            b,
            atol=atol,
            rtol=rtol,
            ignore_dtype=ignore_dtype,
            include=include or None,
            exclude=exclude or (),
            rename=rename or (),
            threads=threads,
            progress=progress,
            **reading,
        )
    if as_json:
        emit(report.to_json())
    else:
        screen = stdout()
        _draw_verdict(screen, report, bool(atol or rtol))
        _Findings(screen, show_all or screen.width is None).draw(report)
    raise typer.Exit(0 if report.same else output.FINDING)


def _draw_verdict(screen: Screen, report: DiffReport, is_tolerant: bool) -> None:
    compared = f"{pluralize(report.compared, 'tensor')} compared"
    if report.same:
        screen.line(("same", "green"), " within the tolerance" * is_tolerant, f": {compared}")
        return
    counts = len(report.different), len(report.only_in_a), len(report.only_in_b)
    words = ("different", "only in A", "only in B")
    findings = [f"{n:,} {word}" for n, word in zip(counts, words, strict=True) if n]
    screen.line(("different", "bold red"), f": {', '.join([compared, *findings])}")


class _Findings:
    def __init__(self, screen: Screen, show_all: bool) -> None:
        self._screen, self._show_all = screen, show_all

    def draw(self, report: DiffReport) -> None:
        unlike = [found for found in report.different if found.reason != "values"]
        self._folded("", [(d.name, _unlikeness(d)) for d in unlike if d.reason == "shape"])
        self._values([found for found in report.different if found.reason == "values"])
        self._folded("", [(d.name, _unlikeness(d)) for d in unlike if d.reason == "dtype"])
        notes_a, notes_b = dict.fromkeys(report.only_in_a, ""), dict.fromkeys(report.only_in_b, "")
        for match in report.lookalikes:
            how = "transposed, equals" if match.transposed else "renamed? equals"
            notes_a[match.a] = f'{how} "{match.b}" in B'
            del notes_b[match.b]
        self._folded("only in A", list(notes_a.items()))
        self._folded("only in B", list(notes_b.items()))
        if report.not_compared:
            self._screen.line(
                ("not tensors, so not compared: ", "yellow"), abbreviate(report.not_compared)
            )
        if report.different_metadata:
            self._screen.line(
                ("metadata differs: ", "yellow"), abbreviate(report.different_metadata, 5)
            )

    def _values(self, different: list[Difference]) -> None:
        rows: list[Row] = [
            [
                found.name,
                f"{found.count:,} of {found.a.size:,}",
                ",".join(map(str, found.first_index or ())),
                (number(found.max_abs), "red"),
                number(found.relative_l2),
                "" if found.cosine is None else f"{found.cosine:.6f}",
                (_transposition(found), "yellow"),
            ]
            for found in different
        ]
        headings = ("name", "differing", "first at", "max abs", "rel L2", "cosine", "")
        self._table(headings, rows, right=headings[1:6])

    def _folded(self, heading: str, items: list[tuple[str, str]]) -> None:
        rows: list[Row] = [[label, (items[at[0]][1], "yellow")] for label, at in fold(items)]
        self._table((heading, ""), rows, right=())

    def _table(self, headings: tuple[str, ...], rows: list[Row], right: tuple[str, ...]) -> None:
        if rows:
            shown = rows if self._show_all else rows[:_MOST_LISTED]
            self._screen.line()
            Columns(headings, shown, right).draw(self._screen)
            if hidden := len(rows) - len(shown):
                self._screen.line((f"and {hidden:,} more; --all shows them", "dim"))


def _unlikeness(found: Difference) -> str:
    if found.reason == "dtype":
        return f"dtype {found.a.dtype} against {found.b.dtype}; see --ignore-dtype"
    shapes = f"shape {shape_text(found.a.shape)} against {shape_text(found.b.shape)}"
    return "; ".join(filter(None, (shapes, _transposition(found))))


def _transposition(found: Difference) -> str:
    return (
        f"equal once transposed ({','.join(map(str, found.transposed))})"
        if found.transposed
        else ""
    )
