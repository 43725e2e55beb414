"""`dlt check`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Unpack

import typer

from dltensor.files.isolation import isolated
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.model.errors import DamagedError, DltError
from dltensor.model.units import abbreviate, pluralize
from dltensor.ops.check import FAILED, NOT_CHECKED, PASSED, CheckReport, check
from dltensor_cli import options
from dltensor_cli.options import reads_files
from dltensor_cli.render.folding import fold
from dltensor_cli.terminal import output
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import Screen, stderr, stdout

_STYLES = {PASSED: "green", FAILED: "bold red", NOT_CHECKED: "yellow"}
_MOST_LISTED = 20


@reads_files
def command(
    paths: options.Paths,
    allow_nonfinite: Annotated[
        bool, typer.Option("--allow-nonfinite", help="NaN and inf are meant to be there.")
    ] = False,
    include: options.Include = None,
    exclude: options.Exclude = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Read every byte: is the file whole, and are its numbers finite? Exits with 1 if not.

    Example: dlt check model.safetensors
    """
    code, how = 0, ReadOptions(**reading)

    def with_progress(path: str) -> CheckReport:
        with byte_progress("checking") as progress:
            return check(
                path, how, include or (), exclude or (), allow_nonfinite, threads, progress
            )

    for number, path in enumerate(paths):
        try:
            report = _isolated(path, partial(with_progress, path))
        except DltError as error:
            if debug:
                raise
            output.report(error, as_json, path)
            code = output.FAILED
            continue
        if not report.ok:
            code = max(code, output.FAILED if report.is_inconclusive else output.FINDING)
        for warning in report.warnings:
            stderr().warn(warning)
        if as_json:
            emit(report.to_json())
        else:
            if number:
                stdout().line()
            _draw(stdout(), report)
    raise typer.Exit(code)


def _isolated(path: str, job: Callable[[], CheckReport]) -> CheckReport:
    try:
        return isolated(job, path)
    except DamagedError as crash:
        return CheckReport.of_crash(crash)


def _draw(screen: Screen, report: CheckReport) -> None:
    verdict = ("ok", "green") if report.ok else ("not ok", "bold red")
    verdict = ("not fully checked", "yellow") if report.is_inconclusive else verdict
    screen.line((report.path, "bold"), ": ", verdict)
    rows: list[Row] = [
        [f"  {name.replace('_', ' ')}", (status.replace("_", " "), _STYLES[status]), detail]
        for name, (status, detail) in report.checks.items()
    ]
    Columns(("", "", ""), rows).draw(screen)
    folds = fold((problem.name or "", problem[:2]) for problem in report.problems)
    shown = folds if screen.width is None else folds[:_MOST_LISTED]
    for label, members in shown:
        problem = report.problems[members[0]]
        screen.line("  ", ("" if problem.name is None else f'"{label}": ', "bold"), problem.message)
    if hidden := len(folds) - len(shown):
        screen.line((f"  and {hidden:,} more; --json lists them all", "dim"))
    if report.missing_nbytes:
        screen.line(f"  at least {pluralize(report.missing_nbytes, 'byte')} missing")
    if any(problem.kind in ("truncated", "damaged") for problem in report.problems):
        labels = [label for label, _ in fold((name, None) for name in report.whole)]
        names = abbreviate(labels, len(labels) if screen.width is None else _MOST_LISTED)
        if names:
            screen.line(f"  still whole ({pluralize(len(report.whole), 'tensor')}): {names}")
    if report.not_checked:
        screen.line(("  not checked: ", "yellow"), abbreviate(report.not_checked, 5))
