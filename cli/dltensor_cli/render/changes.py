"""Draws the changes that a job made, with similar ones gathered on one line."""

from collections.abc import Sequence

from dltensor.model.info import Change
from dltensor.model.units import abbreviate, pluralize
from dltensor_cli.terminal.screen import Screen, stderr

# Losses and surprises go to stderr; the other kinds are what was asked for.
_WARNINGS = {"overflow", "underflow", "rounded", "precision", "minus_zeros"}
_WARNINGS |= {"dropped_entry", "dropped_metadata", "compatibility"}
_MOST_LINES_OF_A_KIND = 6


def draw_changes(screen: Screen, changes: Sequence[Change]) -> None:
    for line in _lines([change for change in changes if change.kind not in _WARNINGS]):
        screen.line("  ", screen.fit(line, 2, lines=3))


def warn_of_losses(changes: Sequence[Change]) -> None:
    for line in _lines([change for change in changes if change.kind in _WARNINGS]):
        stderr().warn(line)


def _lines(changes: list[Change]) -> list[str]:
    kinds: dict[str, dict[str, list[Change]]] = {}
    for change in changes:
        summary = change.message if change.count is None else change.message.rpartition(": ")[0]
        summary = "renamed" if change.kind == "renamed" else summary
        kinds.setdefault(change.kind, {}).setdefault(summary, []).append(change)
    lines = []
    for kind, groups in kinds.items():
        shown = list(groups.items())[:_MOST_LINES_OF_A_KIND]
        lines += [_line(summary, group) for summary, group in shown]
        if hidden := len(groups) - len(shown):
            lines.append(f"and {hidden:,} more of kind {kind}; --json lists them all")
    return lines


def _line(summary: str, group: list[Change]) -> str:
    first = group[0]
    if len(group) == 1:
        return first.message if first.name is None else f"{_quoted(first)}: {first.message}"
    if first.count is not None:
        summary += f": {sum(change.count or 0 for change in group):,}"
    if first.kind in ("dropped_entry", "compatibility") and first.name is not None:
        return f"{abbreviate([_quoted(change) for change in group])}: {summary}"
    if first.kind == "renamed":
        summary = f'renamed, as "{first.name}" {first.message.removeprefix("renamed ")}'
    return f"{pluralize(len(group), 'tensor')}: {summary}"


def _quoted(change: Change) -> str:
    return f'"{change.name}"'
