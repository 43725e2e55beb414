"""Folds names that differ only in their numbers: `layers.[0-31].mlp.weight`."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,9})(?![0-9])")
# The time to fold a name grows with the square of how many numbers it has.
_MOST_NUMBERS = 16
_LONG_LIST = re.compile(r"\[((?:[0-9-]+,){3})(?:[0-9-]+,){8,}[0-9-]+(,[0-9-]+)\]")

_Pieces = tuple[str, ...]
# Names with the same text between their numbers: for each set of numbers, the members.
_Family = dict[_Pieces, list[int]]


class Fold(NamedTuple):
    """A label, and the positions in the input of the names that it stands for."""

    label: str
    members: list[int]


def fold(items: Iterable[tuple[str, Hashable]]) -> list[Fold]:
    """Fold the (name, key) pairs that have equal keys, in order of first appearance.

    One number is folded at a time, and only where all else agrees, so a label stands for exactly
    its members: every combination that it spells exists.
    """
    families: dict[tuple[_Pieces, Hashable], _Family] = {}
    for at, (name, key) in enumerate(items):
        pieces = _NUMBER.split(name, _MOST_NUMBERS)
        family = families.setdefault((tuple(pieces[0::2]), key), {})
        family[tuple(pieces[1::2])] = [at]
    folds = []
    for (texts, _), family in families.items():
        for slot in range(len(texts) - 1 if len(family) > 1 else 0):
            family = _fold_slot(family, slot)
        for numbers, members in family.items():
            label = "".join(
                text + number for text, number in zip(texts, (*numbers, ""), strict=True)
            )
            folds.append(Fold(label, sorted(members)))
    return sorted(folds, key=lambda found: found.members[0])


def shortened(label: str) -> str:
    """Return `label` without the middle of each long list of numbers."""
    return _LONG_LIST.sub(r"[\1...\2]", label)


def _fold_slot(family: _Family, slot: int) -> _Family:
    groups: dict[_Pieces, tuple[list[str], list[int]]] = {}
    for numbers, members in family.items():
        values, all_members = groups.setdefault(numbers[:slot] + numbers[slot + 1 :], ([], []))
        values.append(numbers[slot])
        all_members += members
    return {
        (*rest[:slot], _ranges(values), *rest[slot:]): members
        for rest, (values, members) in groups.items()
    }


def _ranges(numbers: list[str]) -> str:
    if len(numbers) == 1:
        return numbers[0]
    spans: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if spans and int(number) == int(spans[-1][-1]) + 1:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return f"[{','.join('-'.join(span) for span in spans)}]"
