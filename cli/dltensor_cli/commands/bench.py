"""`dlt bench`."""

from dltensor.bench.run import KINDS, Benchmark
from dltensor_cli import options
from dltensor_cli.options import argument, option
from dltensor_cli.render.bench_tables import draw_report
from dltensor_cli.terminal.output import emit
from dltensor_cli.terminal.progress import step_progress
from dltensor_cli.terminal.screen import stderr, stdout

_DEVICES = option(
    "--device DEVICE", "Only this device. Repeatable.", completions=options.DEVICE_NAMES
)


def command(
    kind: str | None = argument(
        "[alloc|copy|cast|load]",
        "What to measure. By default, a brief set of allocations and copies.",
        default=None,
        autocompletion=lambda: list(KINDS),
    ),
    path: str | None = argument("[PATH]", "For load: the file to measure.", default=None),
    sizes: str | None = option("--sizes SIZES", "Buffer sizes, as in 4KiB,256MiB."),
    devices: list[str] | None = _DEVICES,
    threads: int | None = option("--threads N", "This many threads, rather than one and all."),
    density: float = option("--density X", "The share of a sparse tensor stored.", default=0.01),
    plot: str | None = option("--plot FILE", "Draw throughput against size, as PNG or SVG."),
    force: bool = options.FORCE,
    compare: str | None = option("--compare OLD.json", "Give ratios to an earlier --json."),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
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
    if report.bottleneck and not as_json:
        stdout().line(("Bottleneck: ", "bold"), report.bottleneck)
