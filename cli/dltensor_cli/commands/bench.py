"""`dlt bench`."""

from typing import Annotated

import typer

from dltensor.bench.run import KINDS, Benchmark
from dltensor_cli import options
from dltensor_cli.render.bench_tables import draw_bottleneck, draw_report
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import step_progress
from dltensor_cli.terminal.screen import stderr, stdout


def command(
    kind: Annotated[
        str | None,
        typer.Argument(
            metavar="[alloc|copy|cast|load]",
            autocompletion=lambda: list(KINDS),
            help="What to measure. By default, a brief set of allocations and copies.",
        ),
    ] = None,
    path: Annotated[
        str | None, typer.Argument(metavar="[PATH]", help="For load: the file to measure.")
    ] = None,
    sizes: Annotated[
        str | None,
        typer.Option("--sizes", metavar="SIZES", help="Buffer sizes, as in 4KiB,256MiB."),
    ] = None,
    devices: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            autocompletion=options.device_names,
            help="Only this device. Repeatable.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option("--threads", metavar="N", help="This many threads, rather than one and all."),
    ] = None,
    density: Annotated[
        float, typer.Option("--density", metavar="X", help="The share of a sparse tensor stored.")
    ] = 0.01,
    plot: Annotated[
        str | None,
        typer.Option("--plot", metavar="FILE", help="Draw throughput against size, as PNG or SVG."),
    ] = None,
    force: options.Force = False,
    compare: Annotated[
        str | None,
        typer.Option("--compare", metavar="OLD.json", help="Give ratios to an earlier --json."),
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Measure allocations, copies, casts, or the loading of your own file.

    Example: dlt bench load model.safetensors --device cuda:0
    """
    benchmark = Benchmark(kind, path, sizes, devices or (), threads, density, compare, plot, force)
    with step_progress() as progress:
        report = benchmark.run(progress)
    if as_json:
        emit(report.to_json())
    else:
        draw_report(stdout(), report)
    for warning in report.warnings:
        stderr().warn(warning)
    if not as_json:
        draw_bottleneck(stdout(), report)
