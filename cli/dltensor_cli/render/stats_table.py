"""The table of `inspect --stats`. A folded row combines its layers; an outlier is not folded."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence

from dltensor.analysis.stats import Stats
from dltensor.kernels.stats import Moments
from dltensor.model.info import TensorInfo
from dltensor.model.units import figure, size_text
from dltensor_cli.render.figures import number, sparkline
from dltensor_cli.render.folding import fold
from dltensor_cli.render.tensor_table import Dims, Extras, Summaries, draw_tensors
from dltensor_cli.terminal.screen import Screen

# A layer is an outlier if its std or largest magnitude is this factor from its fold's median.
_OUTLIER_FACTOR = 20
_MOST_SPARSE_HINTS = 6


def draw_stats(
    screen: Screen,
    tensors: Sequence[TensorInfo],
    stats: Mapping[str, Stats],
    extras: Extras,
    unfolded: bool,
    order: str | None,
    dims: Dims,
) -> None:
    def of_group(show: Callable[[Moments], str]) -> Callable[[Sequence[TensorInfo]], str]:
        def cell(group: Sequence[TensorInfo]) -> str:
            found = functools.reduce(Moments.plus, (stats[info.name].moments for info in group))
            return show(found) if found.finite else ""

        return cell

    outliers = _outliers(tensors, stats)
    summaries: Summaries = {
        "min": of_group(lambda found: number(found.low)),
        "max": of_group(lambda found: number(found.high)),
        "mean": of_group(lambda found: number(found.mean)),
        "std": of_group(lambda found: number(found.std)),
        "zeros": of_group(_zeros),
        "histogram": lambda group: _histogram(screen, [stats[info.name] for info in group]),
    }
    marks = {"!": lambda info: _marks(info, stats[info.name], outliers.get(info.name, ""))}
    draw_tensors(screen, tensors, {**marks, **extras}, unfolded, summaries, order, dims)
    _draw_sparse_hints(screen, tensors, stats, unfolded)


def _zeros(found: Moments) -> str:
    share = 100 * found.zeros / found.size
    if found.zeros in (0, found.finite):
        return f"{share:.0f}%" if share else ""
    return "<1%" if share < 1 else ">99%" if share > 99 else f"{share:.0f}%"


def _histogram(screen: Screen, group: list[Stats]) -> str:
    """Return a sparkline of the layers' histograms, rebinned to the range of the whole row."""
    group = [stats for stats in group if stats.outline]
    if not group:
        return ""
    low, high = min(s.moments.low for s in group) / 2, max(s.moments.high for s in group) / 2
    bins = len(group[0].outline)
    shares = [0.0] * bins
    for stats in group:
        start, stop = stats.moments.low / 2, stats.moments.high / 2
        for at, share in enumerate(stats.outline):
            middle = start + (stop - start) * ((at + 0.5) / bins)
            position = (middle - low) / (high - low) if high > low else 0.5
            shares[min(int(position * bins), bins - 1)] += share
    return sparkline(screen, shares)


def _marks(info: TensorInfo, stats: Stats, outlier_note: str) -> str:
    found = stats.moments
    counts = {"NaN": found.nan, "inf": found.inf, "missing": stats.missing}
    marks = [f"{count:,} {word}" for word, count in counts.items() if count]
    marks += ["overflows float16"] if stats.overflows_float16(info.dtype) else []
    marks += ["of magnitudes"] if info.dtype.kind == "complex" else []
    return ", ".join(marks) or outlier_note


def _outliers(tensors: Sequence[TensorInfo], stats: Mapping[str, Stats]) -> dict[str, str]:
    found = {}
    for _, members in fold((info.name, (info.dtype, info.shape)) for info in tensors):
        family = {tensors[at].name: stats[tensors[at].name].moments for at in members}
        spreads = {name: moments.std for name, moments in family.items()}
        extremes = {name: max(-moments.low, moments.high, 0) for name, moments in family.items()}
        for sizes in (spreads, extremes):
            usual = statistics.median_low(sizes.values())
            lowest, highest = usual / _OUTLIER_FACTOR, usual * _OUTLIER_FACTOR
            for name, size in sizes.items():
                if not lowest <= size <= highest:
                    times = size / usual if usual else 0
                    found[name] = f"{number(times, 2)}x the rest" if times else "outlier"
    return found


def _draw_sparse_hints(
    screen: Screen, tensors: Sequence[TensorInfo], stats: Mapping[str, Stats], show_all: bool
) -> None:
    hints = [(info, form) for info in tensors if (form := stats[info.name].sparse_form(info))]
    if hints:
        screen.line()
    note = "and {:,} more would be much smaller as sparse"
    with screen.abridged(hints, _MOST_SPARSE_HINTS, show_all, note) as shown:
        for info, (stype, nbytes) in shown:
            zeros = figure(100 * stats[info.name].moments.zeros / info.size)
            smaller = f"{size_text(nbytes)}, not {size_text(info.nbytes)}"
            flags = f"convert --stype {stype}" + " --drop-minus-zeros" * bool(
                stats[info.name].minus_zeros
            )
            screen.line(f'"{info.name}" is {zeros}% zeros: as sparse ({flags}), {smaller}')
