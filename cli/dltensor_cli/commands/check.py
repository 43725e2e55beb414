"""`dlt check`."""

from typing import Unpack

import typer

from dltensor.files.isolation import isolated
from dltensor.formats.base import ReadKeywords
from dltensor.model.errors import DamagedError
from dltensor.model.units import abbreviate, pluralize
from dltensor.ops.check import FAILED, NOT_CHECKED, PASSED, CheckReport, check
from dltensor_cli import options
from dltensor_cli.options import flag, reads_files
from dltensor_cli.render.folding import fold
from dltensor_cli.terminal import output
from dltensor_cli.terminal import screen as terminal
from dltensor_cli.terminal.columns import Columns, Row
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import stderr, stdout

_STYLES = {PASSED: "green", FAILED: "bold red", NOT_CHECKED: "yellow"}
_MOST_LISTED = 20


@reads_files
def command(
    paths: list[str] = options.PATHS,
    allow_nonfinite: bool = flag("--allow-nonfinite", "NaN and inf are meant to be there."),
    strict: bool = flag("--strict", "Warnings, and code that is not checked, are findings too."),
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    threads: int | None = options.THREADS,
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Read every byte: is the file whole, finite and free of unsafe code? Exits with 1 if not.

    Example: dlt check model.safetensors
    """

    def with_progress(path: str) -> CheckReport:
        with byte_progress("checking") as progress:
            return check(
                path,
                include=include or None,
                exclude=exclude or (),
                allow_nonfinite=allow_nonfinite,
                strict=strict,
                threads=threads,
                progress=progress,
                **reading,
            )

    def job(path: str) -> CheckReport:
        try:
            return isolated(lambda: with_progress(path), path)
        except DamagedError as crash:
            return CheckReport.of_crash(crash)

    raise typer.Exit(output.report_each(paths, job, _draw, as_json, debug, _exit_code))


def _exit_code(report: CheckReport) -> int:
    if report.ok:
        return 0
    return output.FAILED if report.is_inconclusive else output.FINDING


def _draw(report: CheckReport) -> None:
    # With --quiet, what is wrong with a file is the error that is left.
    screen = stderr() if terminal.is_quiet and not report.ok else stdout()
    verdict = ("ok", "green") if report.ok else ("not ok", "bold red")
    verdict = ("not fully checked", "yellow") if report.is_inconclusive else verdict
    if report.ok and report.checks["code"].status == NOT_CHECKED:
        verdict = ("ok, but its code is not checked", "yellow")
    screen.line((report.path, "bold"), ": ", verdict)
    rows: list[Row] = [
        [f"  {name.replace('_', ' ')}", (status.replace("_", " "), _STYLES[status]), detail]
        for name, (status, detail) in report.checks.items()
    ]
    Columns(("", "", ""), rows).draw(screen)
    folds = fold((problem.name or "", problem[:2]) for problem in report.problems)
    with screen.abridged(
        folds, _MOST_LISTED, note="  and {:,} more; --json lists them all"
    ) as shown:
        for label, members in shown:
            problem = report.problems[members[0]]
            name = "" if problem.name is None else f'"{label}": '
            screen.line("  ", (name, "bold"), problem.message)
    if report.missing_nbytes:
        screen.line(f"  at least {pluralize(report.missing_nbytes, 'byte')} missing")
    if any(problem.kind in ("truncated", "damaged") for problem in report.problems):
        labels = [label for label, _ in fold((name, None) for name in report.whole)]
        if names := abbreviate(labels, len(screen.head(labels, _MOST_LISTED))):
            screen.line(f"  still whole ({pluralize(len(report.whole), 'tensor')}): {names}")
    if report.not_checked:
        screen.line(("  not checked: ", "yellow"), abbreviate(report.not_checked, 5))
