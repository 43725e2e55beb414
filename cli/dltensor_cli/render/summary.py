"""The lines that sum a file up: its format, counts, dtypes and metadata."""

import json
import os
from collections import Counter
from typing import Any

from dltensor.analysis.model_summary import ModelSummary
from dltensor.encodings.registry import SCHEMES
from dltensor.formats.registry import FORMATS
from dltensor.model.units import figure, pluralize, size_text
from dltensor.ops.inspect import Inspection
from dltensor_cli.terminal.columns import Columns
from dltensor_cli.terminal.screen import AND_MORE, Screen

ROLES = {"arg:": "arg", "aux:": "aux"}
_MOST_LISTED, _LONGEST_LIST = 6, 64
_LABEL_WIDTH = 12


def draw_others(screen: Screen, report: Inspection, show_all: bool) -> None:
    if report.others:
        screen.line()
        with screen.abridged(report.others, _MOST_LISTED, show_all) as shown:
            Columns(("not tensors", "kind"), shown).draw(screen)


def draw_summary(screen: Screen, report: Inspection, show_all: bool) -> None:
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
            screen.line(
                (f"  {'' if number else label}".ljust(_LABEL_WIDTH), "dim"),
                line,
                indent=_LABEL_WIDTH,
            )


def _tensor_counts(report: Inspection) -> str:
    count = len(report.tensors)
    total = report.model.parameters
    text = f"{count:,} of {count + report.unselected:,}" if report.unselected else f"{count:,}"
    roles = Counter(ROLES.get(info.name[:4]) for info in report.tensors)
    kinds = [f"{roles[role]:,} {role}" for role in ROLES.values() if roles[role]]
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


def value_text(value: Any) -> str:
    """Format a metadata value. A long list, such as a vocabulary, is abbreviated."""
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"{len(value):,} items: {value_text(value[:_MOST_LISTED])[:-1]}, ...]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _metadata_lines(screen: Screen, report: Inspection, show_all: bool) -> list[str]:
    items = list(report.metadata.items())
    shown = screen.head(items, _MOST_LISTED, show_all)
    lines = [f"{key} = {value_text(value)}" for key, value in shown]
    if len(shown) < len(items):
        lines.append(AND_MORE.format(len(items) - len(shown)))
    return lines if show_all else [screen.fit(line, _LABEL_WIDTH) for line in lines]
