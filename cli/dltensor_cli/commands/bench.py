"""`dlt bench`."""

from dltensor.bench.run import KINDS, Benchmark
from dltensor.model.errors import UsageError
from dltensor_cli import options
from dltensor_cli.options import argument, flag, option
from dltensor_cli.render.bench_tables import draw_markdown, draw_report
from dltensor_cli.terminal.output import FINDING, emit
from dltensor_cli.terminal.progress import step_progress
from dltensor_cli.terminal.screen import stderr, stdout

_DEVICES = option(
    "--device DEVICE", "Only this device. Repeatable.", completions=options.DEVICE_NAMES
)


def command(
    kind: str | None = argument(
        "[SUITE]",
        "alloc, copy, cast, load or convert. By default, a little of the first three.",
        default=None,
        autocompletion=lambda: list(KINDS),
    ),
    path: str | None = argument(
        "[PATH]", "For load and convert: the file to measure.", default=None
    ),
    sizes: str | None = option("--sizes SIZES", "Buffer sizes, as in 4KiB,256MiB."),
    devices: list[str] | None = _DEVICES,
    threads: int | None = option("--threads N", "This many threads, rather than one and all."),
    density: float = option("--density X", "The share of a sparse tensor stored.", default=0.01),
    plot: str | None = option("--plot FILE", "Draw throughput against size, as PNG or SVG."),
    force: bool = options.FORCE,
    compare: str | None = option("--compare OLD.json", "Give ratios to an earlier --json."),
    max_slowdown: float | None = option(
        "--max-slowdown X", "Exit with 1 if a figure is over X times slower, beyond the noise."
    ),
    rounds: int | None = option("--rounds N", "By default 1; with --json or --compare, 5."),
    markdown: bool = flag("--markdown", "Print Markdown, for a report or an issue."),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
) -> int:
    """Measure allocations, copies, casts, or the loading or converting of your own file.

    Example: dlt bench load model.safetensors --device cuda:0
    """
    if markdown and as_json:
        raise UsageError("choose one of --markdown and --json")
    benchmark = Benchmark(kind, path, sizes, devices or (), threads, density, compare, plot, force)
    benchmark = benchmark._replace(max_slowdown=max_slowdown, rounds=rounds, is_saved=as_json)
    with step_progress() as progress:
        report = benchmark.run(progress)
    if as_json:
        emit(report.to_json())
    else:
        (draw_markdown if markdown else draw_report)(stdout(), report)
    for warning in report.warnings:
        stderr().warn(warning)
    if report.bottleneck and not as_json:
        stdout().line(("Bottleneck: ", "bold"), report.bottleneck)
    if report.too_slow:
        stderr().line(
            ("too slow: ", "bold red"), f"a figure takes over {max_slowdown:g} times as long"
        )
    return FINDING if report.too_slow else 0
