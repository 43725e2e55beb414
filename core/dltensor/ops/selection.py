"""Choosing tensors by name, and changing their names."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.model.errors import CollisionError, NotFoundError, UsageError
from dltensor.model.units import few

Patterns: TypeAlias = str | Iterable[str]

# Comparing names for likeness is slow, so suggestions come from this many at most.
_MOST_COMPARED = 5000
_FOLDED_NUMBERS = r"\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]"


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matching(pattern: str, names: Collection[str]) -> set[str]:
    """The names that a glob matches. An exact name matches itself, whatever its characters.

    `[0-11]` means those numbers, as `dlt inspect` prints folded layers.
    """
    if pattern in names:
        return {pattern}
    found = _matching_numbers(pattern, names) or set(
        filter(re.compile(fnmatch.translate(pattern)).match, names)
    )
    if not found:
        raise no_such_tensor(pattern, names)
    return found


def _matching_numbers(pattern: str, names: Collection[str]) -> set[str]:
    pieces = re.split(_FOLDED_NUMBERS, pattern)
    globs, lists = pieces[0::2], pieces[1::2]
    # Without a list or a range, `[01]` is an ordinary set of characters.
    if not lists or any("[" in glob for glob in globs) or any(text.isdigit() for text in lists):
        return set()
    spans = [[[int(n) for n in span.split("-")] for span in text.split(",")] for text in lists]
    literal = (re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs)
    regex = re.compile(r"(?<!\d)(\d{1,18})(?!\d)".join(literal), re.DOTALL)
    return {
        name
        for name in names
        if (match := regex.fullmatch(name))
        and all(
            any(span[0] <= int(number) <= span[-1] for span in allowed)
            for number, allowed in zip(match.groups(), spans, strict=True)
        )
    }


def no_such_tensor(pattern: str, names: Collection[str]) -> NotFoundError:
    core, pool = pattern.strip("*?").lower(), list(itertools.islice(names, _MOST_COMPARED))
    near = [name for name in names if core in name.lower()]
    near = near or difflib.get_close_matches(pattern, pool, n=3, cutoff=0.3) or pool[:3]
    hint = f"nearest: {few(near)}" if near else "there are none"
    return NotFoundError(f'no tensor matches "{pattern}"; {hint}')


def select(entries: Mapping[str, Entry], include: Patterns, exclude: Patterns) -> list[Entry]:
    wanted = [matching(pattern, entries) for pattern in as_list(include)]
    kept: Collection[str] = set().union(*wanted) if wanted else entries
    dropped = set().union(*(matching(pattern, entries) for pattern in as_list(exclude)))
    return [entry for name, entry in entries.items() if name in kept and name not in dropped]


class Rename(NamedTuple):
    """`s/OLD/NEW/`: replaces every match of a regular expression. Any delimiter will do."""

    rule: str
    pattern: re.Pattern[str]
    replacement: str

    @staticmethod
    def parse(rule: str) -> Rename:
        delimiter = rule[1:2]
        pieces = re.split(rf"(?<!\\){re.escape(delimiter)}", rule[2:]) if delimiter else []
        if rule[:1] != "s" or len(pieces) != 3 or pieces[2] not in ("", "g"):
            raise UsageError(f"--rename {rule!r} must look like 's/OLD/NEW/'")
        replacement = pieces[1].replace("\\" + delimiter, delimiter)
        try:
            pattern = re.compile(pieces[0])
            pattern.sub(replacement, "")  # which checks the references to groups
        except (re.error, IndexError, OverflowError) as error:
            raise UsageError(f"--rename {rule!r} is not a valid regex: {error}") from None
        return Rename(rule, pattern, replacement)

    def apply(self, names: list[str]) -> list[str]:
        if not any(map(self.pattern.search, names)):
            raise NotFoundError(f"--rename {self.rule!r} matches no name, such as {few(names)}")
        return [self.pattern.sub(self.replacement, name) for name in names]


def renamed(names: list[str], renames: Collection[Rename]) -> list[str]:
    """The names after each rule in turn. No two may become one."""
    new_names = names
    for rename in renames:
        new_names = rename.apply(new_names)
    owners: dict[str, str] = {}
    for old, new in zip(names, new_names, strict=True) if renames else ():
        if owners.setdefault(new, old) != old:
            raise CollisionError(
                f'"{owners[new]}" and "{old}" would both be named "{new}"; '
                "change --rename, or leave one out with -x"
            )
    return new_names
