"""`dlt diff`."""

import math
from typing import Unpack

import typer

from dltensor.analysis.compare_labels import OtherDifference
from dltensor.formats.base import ReadKeywords
from dltensor.model.info import shape_text
from dltensor.model.units import abbreviate, pluralize
from dltensor.ops.diff import Difference, DiffReport, diff
from dltensor_cli import options
from dltensor_cli.options import argument, flag, option, reads_files
from dltensor_cli.render.figures import number
from dltensor_cli.render.folding import fold
from dltensor_cli.terminal import output
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Screen, stderr, stdout

_MOST_LISTED = 20
_VALUE_HEADINGS = ("name", "differing", "first at", "max abs", "rel L2", "cosine", "")
_NOT_FINITE = "NaN or inf, which rel L2 leaves out"
_RENAME = option("--rename s/OLD/NEW/", "Map A's names first. Repeatable.")


@reads_files
def command(
    a: str = argument("A", "A file, folder, store or URL."),
    b: str = argument("B", "The one to compare it with."),
    atol: float = option("--atol X", "Absolute tolerance.", default=0),
    rtol: float = option("--rtol X", "Tolerance relative to B's values.", default=0),
    ignore_dtype: bool = flag("--ignore-dtype", "Compare the values of unlike dtypes."),
    strict: bool = flag("--strict", "Unlike metadata and entries not compared are findings too."),
    rename: list[str] | None = _RENAME,
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    show_all: bool = flag("--all -a", "List every finding."),
    plot: str | None = option("--plot FILE", "Draw the error across layers, in a .png or .svg."),
    force: bool = options.FORCE,
    threads: int | None = options.THREADS,
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Compare two files value by value, in any formats. Exits with 1 if they differ.

    Example: dlt diff model.pt model.safetensors --ignore-dtype --rtol 1e-2
    """
    plot_file = None
    if plot is not None:
        from dltensor.analysis.plot import PlotFile, layers_sheet

        plot_file = PlotFile(plot, force)
    with byte_progress("comparing") as progress:
        report = diff(
            a,
            b,
            atol=atol,
            rtol=rtol,
            ignore_dtype=ignore_dtype,
            strict=strict,
            include=include or None,
            exclude=exclude or (),
            rename=rename or (),
            threads=threads,
            progress=progress,
            **reading,
        )
    for warning in report.warnings:
        stderr().warn(warning)
    errors = {each.name: each.relative_l2 for each in report.different if each.relative_l2}
    if plot and (odd := [each.name for each in report.different if _is_not_finite(each)]):
        stderr().warn(
            f"the plot does not show the NaN or inf by which these differ: {abbreviate(odd)}"
        )
    if plot_file and errors:
        plot_file.save(
            layers_sheet(f"{report.a} against {report.b}", {"relative L2 error": errors})
        )
    elif plot_file:
        stderr().warn(f"{plot} was not written: there is no difference in values to draw")
    if as_json:
        output.emit(report.to_json())
    else:
        _draw_verdict(stdout(), report, bool(atol or rtol))
        _draw_findings(stdout(), report, show_all)
        if plot and errors:
            stdout().line(("wrote ", "green"), (plot, "bold"))
    raise typer.Exit(0 if report.same else output.FINDING)


def _draw_verdict(screen: Screen, report: DiffReport, is_tolerant: bool) -> None:
    compared = f"{pluralize(report.compared, 'tensor')} compared"
    counts = {
        "different": len(report.different),
        "only in A": len(report.only_in_a),
        "only in B": len(report.only_in_b),
    }
    findings = [f"{n:,} {word}" for word, n in counts.items() if n]
    beside = ["metadata differs"] * bool(report.different_metadata or report.unmatched_metadata)
    beside += ["other entries differ"] * bool(report.different_others)
    beside += ["other entries not compared"] * bool(_undecided(report))
    verdict = ("same tensors", "yellow") if beside else ("same", "green")
    screen.line(
        verdict if report.same else ("different", "bold red"),
        " within the tolerance" * (is_tolerant and report.same),
        f": {'; '.join([', '.join([compared, *findings]), *beside])}",
    )
    if report.relative_l2 is not None:
        screen.line(
            f"relative L2 error of all float tensors together: {number(report.relative_l2)}"
        )


def _undecided(report: DiffReport) -> list[str]:
    """Return the entries that were not compared, less those that differ all the same."""
    different = {found.name for found in report.different_others}
    return [name for name in report.not_compared if name not in different]


def _draw_findings(screen: Screen, report: DiffReport, show_all: bool) -> None:
    def having(reason: str) -> list[Difference]:
        return [found for found in report.different if found.reason == reason]

    once = _folded if show_all else _said_once
    notes_a, notes_b = dict.fromkeys(report.only_in_a, ""), dict.fromkeys(report.only_in_b, "")
    for match in report.lookalikes:
        how = "transposed, equals" if match.transposed else "renamed? equals"
        notes_a[match.a] = f'{how} "{match.b}" in B'
        del notes_b[match.b]
    tables = [
        (("", ""), once([(found.name, _shape_note(found)) for found in having("shape")])),
        (_VALUE_HEADINGS, [_value_row(found) for found in having("values")]),
        (("", ""), once([(found.name, _dtype_note(found)) for found in having("dtype")])),
        (("only in A", ""), _folded(list(notes_a.items()))),
        (("only in B", ""), _folded(list(notes_b.items()))),
        (
            ("other entries that differ", ""),
            _folded(list(map(_other_note, report.different_others))),
        ),
    ]
    for headings, rows in tables:
        if rows:
            screen.line()
            spare = ("cosine", "first at", "max abs") if headings == _VALUE_HEADINGS else ()
            with screen.abridged(rows, _MOST_LISTED, show_all) as shown:
                Columns(headings, shown, right=_VALUE_HEADINGS[1:-1]).draw(screen, spare)
    for label, names in (
        ("cannot be read, so not compared: ", _undecided(report)),
        ("metadata differs: ", report.different_metadata),
        ("metadata on one side only: ", report.unmatched_metadata),
    ):
        if names:
            screen.line((label, "yellow"), abbreviate(names, len(names) if show_all else 5))


def _other_note(found: OtherDifference) -> tuple[str, str]:
    if found.a and found.b:
        return found.name, f"{found.a} against {found.b}"
    return found.name, f"only in A: {found.a}" if found.a else f"only in B: {found.b}"


def _is_not_finite(found: Difference) -> bool:
    return not math.isfinite(found.max_abs or 0)


def _value_row(found: Difference) -> Row:
    return [
        found.name,
        f"{found.count:,} of {found.a.size:,}",
        ",".join(map(str, found.first_index or ())),
        (number(found.max_abs), "red"),
        number(found.relative_l2),
        "" if found.cosine is None else f"{found.cosine:.6f}",
        (_transposition(found) or _NOT_FINITE * _is_not_finite(found), "yellow"),
    ]


def _folded(notes: list[tuple[str, str]]) -> list[Row]:
    """Return rows for (name, note) pairs, folding the names that have the same note."""
    return [[label, (notes[members[0]][1], "yellow")] for label, members in fold(notes)]


def _said_once(notes: list[tuple[str, str]]) -> list[Row]:
    """Return one row for each different note, with a count if its names do not fold into one."""
    by_note: dict[str, list[tuple[str, str]]] = {}
    for name, note in notes:
        by_note.setdefault(note, []).append((name, note))
    rows = ((_folded(alike), len(alike)) for alike in by_note.values())
    return [f[0] if len(f) == 1 else [pluralize(count, "tensor"), f[0][1]] for f, count in rows]


def _dtype_note(found: Difference) -> str:
    return f"dtype {found.a.dtype} against {found.b.dtype}; see --ignore-dtype"


def _shape_note(found: Difference) -> str:
    shapes = f"shape {shape_text(found.a.shape)} against {shape_text(found.b.shape)}"
    return "; ".join(filter(None, (shapes, _transposition(found))))


def _transposition(found: Difference) -> str:
    axes = ",".join(map(str, found.transposed or ()))
    return f"equal once transposed ({axes})" if axes else ""
