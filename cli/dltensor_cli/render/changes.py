"""Draws the changes that a job made, with like ones gathered on a line."""

from collections.abc import Sequence

from dltensor.model.info import Change
from dltensor.model.units import pluralize
from dltensor_cli.terminal.screen import Screen, stderr

# Losses and surprises go to stderr; the other kinds are what was asked for.
_WARNINGS = {"overflow", "underflow", "rounded"}
_WARNINGS |= {"dropped_entry", "dropped_metadata", "compatibility"}
_MOST_LINES_OF_A_KIND = 6


def draw_changes(screen: Screen, changes: Sequence[Change]) -> None:
    for line in _lines([change for change in changes if change.kind not in _WARNINGS]):
        _indented(screen, line)


def warn_of_losses(changes: Sequence[Change]) -> None:
    for line in _lines([change for change in changes if change.kind in _WARNINGS]):
        stderr().warn(line)


def _indented(screen: Screen, line: str) -> None:
    screen.line("  ", screen.fit(line, 2))


def _lines(changes: list[Change]) -> list[str]:
    kinds: dict[str, dict[str, list[Change]]] = {}
    for change in changes:
        gist = change.message if change.count is None else change.message.rpartition(": ")[0]
        gist = "renamed" if change.kind == "renamed" else gist
        kinds.setdefault(change.kind, {}).setdefault(gist, []).append(change)
    lines = []
    for kind, groups in kinds.items():
        shown = list(groups.items())[:_MOST_LINES_OF_A_KIND]
        lines += [_line(gist, group) for gist, group in shown]
        if hidden := len(groups) - len(shown):
            lines.append(f"and {hidden:,} more of kind {kind}; --json lists them all")
    return lines


def _line(gist: str, group: list[Change]) -> str:
    first = group[0]
    if len(group) == 1:
        return first.message if first.name is None else f'"{first.name}": {first.message}'
    if first.count is not None:
        gist += f": {sum(change.count or 0 for change in group):,}"
    if first.kind == "dropped_entry":
        return f'"{first.name}" and {len(group) - 1:,} more: {gist}'
    if first.kind == "renamed":
        gist = f'renamed, as "{first.name}" {first.message.removeprefix("renamed ")}'
    return f"{pluralize(len(group), 'tensor')}: {gist}"
