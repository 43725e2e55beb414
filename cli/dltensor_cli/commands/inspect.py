"""`dlt inspect`."""

import json
import os
from collections import Counter
from functools import partial
from typing import Any, Unpack

import typer

from dltensor.analysis.model_summary import ModelSummary
from dltensor.encodings.registry import SCHEMES
from dltensor.formats.base import ReadKeywords
from dltensor.formats.registry import FORMATS
from dltensor.model.errors import UsageError
from dltensor.model.info import TensorInfo
from dltensor.model.units import figure, pluralize, size_text
from dltensor.ops.inspect import NOT_HASHED, ORDERS, Inspection, inspect
from dltensor_cli import options
from dltensor_cli.options import flag, option, reads_files
from dltensor_cli.render.tensor_table import draw_tensors
from dltensor_cli.terminal import output
from dltensor_cli.terminal.columns import Columns
from dltensor_cli.terminal.progress import byte_progress
from dltensor_cli.terminal.screen import AND_MORE, Screen, stdout

_MOST_LISTED, _LONGEST_LIST = 6, 64
_LABEL_WIDTH = 12
# Any number of tensors can be tied to one name, so a long name is cut in their notes.
_LONGEST_NOTED_NAME = 200
_ROLES = {"arg:": "arg", "aux:": "aux"}


@reads_files
def command(
    paths: list[str] = options.PATHS,
    include: list[str] | None = options.INCLUDE,
    exclude: list[str] | None = options.EXCLUDE,
    show_all: bool = flag("--all -a", "Unfold layers, and show all the metadata."),
    with_stats: bool = flag("--stats", "Read the values, and give their statistics."),
    with_hashes: bool = flag("--hash", "Read the values, and give each tensor's SHA-256."),
    with_descriptors: bool = options.DLPACK,
    order: str | None = option(
        "--sort KEY", "Sort by size, largest first, or by name.", completions=ORDERS
    ),
    as_tree: bool = flag("--tree", "Show the names as a tree, with sizes rolled up."),
    depth: int | None = option("--depth N", "Levels of the tree to show.", min=1),
    as_json: bool = options.JSON,
    debug: bool = options.DEBUG,
    **reading: Unpack[ReadKeywords],
) -> None:
    """Say what is in a file. Reads only the headers, unless values are asked for.

    Example: dlt inspect model.safetensors -i '*.mlp.*' --hash
    """
    as_tree = as_tree or depth is not None
    if as_tree and (with_stats or with_hashes) and not as_json:
        raise UsageError("--tree shows sizes only; drop it to see --stats or --hash")

    def job(path: str) -> Inspection:
        with byte_progress("reading") as progress:
            return inspect(
                path,
                include=include or None,
                exclude=exclude or (),
                hash=with_hashes,
                stats=with_stats,
                sort=order,
                dlpack=with_descriptors,
                progress=progress,
                **reading,
            )

    draw = partial(_draw, show_all=show_all, by_size=order == "size", as_tree=as_tree, depth=depth)
    raise typer.Exit(output.report_each(paths, job, draw, as_json, debug))


def _draw(
    report: Inspection, show_all: bool, by_size: bool, as_tree: bool, depth: int | None
) -> None:
    screen, unfolded = stdout(), show_all or report.hashes is not None
    _draw_summary(screen, report, show_all)
    if report.tensors:
        screen.line()
        if as_tree:
            from dltensor_cli.render.tree import draw_tree

            draw_tree(screen, report.tensors, report.ties, depth, unfolded, by_size)
        else:
            _draw_table(screen, report, unfolded, by_size)
    if report.descriptors:
        from dltensor_cli.render.placement import draw_descriptors

        screen.line()
        draw_descriptors(screen, report.descriptors)
    if report.others:
        screen.line()
        with screen.abridged(report.others, _MOST_LISTED, show_all) as shown:
            Columns(("not tensors", "kind"), shown).draw(screen)


def _draw_table(screen: Screen, report: Inspection, unfolded: bool, by_size: bool) -> None:
    dims = {name: labels.dims for name, labels in report.labels.items()}
    units = {name: labels.units for name, labels in report.labels.items()}
    extras = {"units": lambda info: units.get(info.name, "")} if any(units.values()) else {}
    extras["note"] = lambda info: _note(report, info)
    if (hashes := report.hashes) is not None:
        digits = 64 if screen.width is None or screen.width >= 140 else 12
        extras["sha256"] = lambda info: (hashes[info.name] or "")[:digits]
    if report.stats is None:
        draw_tensors(screen, report.tensors, extras, unfolded, by_size=by_size, dims=dims)
    else:
        from dltensor_cli.render.stats_table import draw_stats

        draw_stats(screen, report.tensors, report.stats, extras, unfolded, by_size, dims)


def _note(report: Inspection, info: TensorInfo) -> str:
    notes = [_ROLES.get(info.name[:4])]
    if info.name in report.ties:
        notes.append(f"tied to {report.ties[info.name][:_LONGEST_NOTED_NAME]}")
    if info.name in report.unreadable:
        notes.append(f"unreadable: {report.unreadable[info.name]}")
    if report.hashes is not None and report.hashes[info.name] is None:
        notes.append(NOT_HASHED)
    return ", ".join(filter(None, notes))


def _draw_summary(screen: Screen, report: Inspection, show_all: bool) -> None:
    path = report.path
    if screen.width is not None and len(path) > screen.width:
        path = "..." + path.rstrip(os.sep)[3 - screen.width :]
    screen.line((path, "bold"))
    shards = f" in {report.file_count:,} files" if report.file_count > 1 else ""
    size = f", {size_text(report.file_nbytes)}" if report.file_nbytes else ""
    ranks = f", from {pluralize(report.ranks, 'rank')}" if report.ranks else ""
    # In other files than checkpoints, the first steps of the names are only layers.
    is_checkpoint = report.format in FORMATS and FORMATS[report.format].claims_folder
    parts = report.parts.items() if is_checkpoint else ()
    fields = {
        "format": [f"{report.format}{size}{shards}{ranks}"],
        "model": [report.model.architecture] if report.model.architecture else [],
        "tensors": [_tensor_counts(report)],
        "encoded": _encoding_lines(report.model),
        "parts": _comma_lines(screen, [f"{name} {size_text(nbytes)}" for name, nbytes in parts]),
        "dtypes": _bytes_by_dtype(screen, report),
        "pickled": _comma_lines(
            screen, [] if report.ranks and not show_all else report.foreign_globals
        ),
        "metadata": _metadata_lines(screen, report, show_all),
    }
    for label, lines in fields.items():
        for number, line in enumerate(lines):
            screen.line((f"  {'' if number else label}".ljust(_LABEL_WIDTH), "dim"), line)


def _tensor_counts(report: Inspection) -> str:
    count = len(report.tensors)
    total = report.model.parameters
    text = f"{count:,} of {count + report.unselected:,}" if report.unselected else f"{count:,}"
    roles = Counter(_ROLES.get(info.name[:4]) for info in report.tensors)
    kinds = [f"{roles[role]:,} {role}" for role in _ROLES.values() if roles[role]]
    kinds += [f"{len(report.ties):,} tied"] if report.ties else []
    text += f" ({', '.join(kinds)})" if kinds else ""
    scales = (("trillion", 1e12), ("billion", 1e9), ("million", 1e6))
    rounded = next((f" ({figure(total / n)} {word})" for word, n in scales if total >= n), "")
    return f"{text}, with {pluralize(total, 'parameter')}{rounded}"


def _encoding_lines(model: ModelSummary) -> list[str]:
    if not model.encodings:
        return [f"cannot be decoded: {model.decode_error}"] if model.decode_error else []
    counts = Counter(each.scheme for each in model.encodings)
    line = ", ".join(f"{pluralize(count, 'tensor')} as {name}" for name, count in counts.items())
    if any(SCHEMES[name].is_quantization for name in counts) and model.bits_per_parameter:
        line += f"; {figure(model.bits_per_parameter)} bits a parameter overall"
    faulty = [each for each in model.encodings if each.problem]
    lines = [f'"{each.name}" cannot be decoded: {each.problem}' for each in faulty[:1]]
    return [line, *lines, *([f"nor can {len(faulty) - 1:,} more"] if len(faulty) > 1 else [])]


def _bytes_by_dtype(screen: Screen, report: Inspection) -> list[str]:
    nbytes: Counter[str] = Counter()
    for info in report.tensors:
        nbytes[info.dtype.name] += 0 if info.name in report.ties else info.nbytes
    return _comma_lines(
        screen, [f"{name} {size_text(size)}" for name, size in nbytes.most_common()]
    )


def _comma_lines(screen: Screen, items: list[str]) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and (not screen.width or _LABEL_WIDTH + len(lines[-1] + item) + 2 <= screen.width):
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return lines


def _value_text(value: Any) -> str:
    """Format a metadata value. A long list, such as a vocabulary, is abbreviated."""
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"{len(value):,} items: {_value_text(value[:_MOST_LISTED])[:-1]}, ...]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _metadata_lines(screen: Screen, report: Inspection, show_all: bool) -> list[str]:
    items = list(report.metadata.items())
    shown = screen.head(items, _MOST_LISTED, show_all)
    lines = [f"{key} = {_value_text(value)}" for key, value in shown]
    if len(shown) < len(items):
        lines.append(AND_MORE.format(len(items) - len(shown)))
    return lines if show_all else [screen.fit(line, _LABEL_WIDTH) for line in lines]
