"""Choosing tensors by name, and changing their names."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from dltensor.encodings.base import AS_STORED, Encoded
from dltensor.model.errors import CollisionError, NoSuchNameError, NotFoundError, UsageError
from dltensor.model.units import abbreviate

Patterns: TypeAlias = str | Iterable[str]
Item = TypeVar("Item")

# Comparing names for likeness is slow, so suggestions come from this many at most.
_MOST_COMPARED = 5000
_FOLDED_NUMBERS = r"\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]"


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def included(patterns: Patterns | None) -> list[str]:
    """Return `include` as a list. Refuse an empty one, which must not mean everything."""
    found = [] if patterns is None else as_list(patterns)
    if patterns is not None and not found:
        raise UsageError("include is empty, which selects nothing; None selects everything")
    return found


def matching(pattern: str, names: Collection[str], required: bool = True) -> set[str]:
    """Return the names that a glob matches. Raise if there are none, and some are `required`.

    An exact name matches itself, whatever its characters. `[0-11]` means those numbers, as
    `dlt inspect` prints folded layers.
    """
    if pattern in names:
        return {pattern}
    found = _matching_numbers(pattern, names) or set(
        filter(re.compile(fnmatch.translate(pattern)).match, names)
    )
    if required and not found:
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
    hint = f"nearest: {abbreviate(near)}" if near else "there are none"
    return NoSuchNameError(f'no tensor matches "{pattern}"; {hint}')


def aliases_of(names: Collection[str], encodings: Iterable[Encoded]) -> dict[str, str]:
    """Map the names to themselves, and the parts of each that was decoded to it."""
    own = {name: name for name in names}
    decoded = (each for each in encodings if each.is_decoded and each.name in own)
    return {part: each.name for each in decoded for part in each.parts} | own


def select_entries(
    entries: Mapping[str, Item],
    include: Patterns,
    exclude: Patterns,
    encodings: Collection[Encoded] = (),
) -> list[Item]:
    """Return what `-i` and `-x` leave, in order. Raise for a pattern that matches nothing.

    An encoded tensor answers to its own name and to those of its parts, whichever `entries` has.
    """
    include, exclude = as_list(include), as_list(exclude)
    if not include and not exclude:
        return list(entries.values())
    names = dict.fromkeys(itertools.chain(entries, *((e.name, *e.parts) for e in encodings)))
    kept, dropped = (set().union(*(matching(p, names) for p in ps)) for ps in (include, exclude))
    kept = kept if include else set(names)
    for each in encodings:
        _select_encoded(each, entries, kept, dropped)
    return [entry for name, entry in entries.items() if name in kept and name not in dropped]


def _select_encoded(
    encoded: Encoded, entries: Collection[str], kept: set[str], dropped: set[str]
) -> None:
    """Add to each set what a matched name stands for. Raise if decoding would lack a part."""
    name, parts = encoded.name, encoded.parts
    if not encoded.is_decoded:
        for found in () if name in entries else (kept, dropped):
            found.update(parts if name in found else ())
        return
    left = [part for part in parts if (part in kept or name in kept) and part not in dropped]
    if name in dropped or dropped.issuperset(parts):
        dropped.update(result.name for result in encoded.results)
    elif len(left) == len(parts):
        kept.update(result.name for result in encoded.results)
    elif left:
        lost = abbreviate([part for part in parts if part not in left])
        detail = f"it cannot be decoded without {lost}, which -i or -x leaves out; {AS_STORED}"
        raise UsageError(detail, name=name)


class Rename(NamedTuple):
    """`s/OLD/NEW/`: replaces every match of a Python regular expression. Any delimiter will do.

    In NEW, `\\1` is a group and `&` the whole match, as in sed.
    """

    rule: str
    pattern: re.Pattern[str]
    replacement: str

    @staticmethod
    def parse(rule: str) -> Rename:
        delimiter = rule[1:2]
        pieces = re.split(rf"(?<!\\){re.escape(delimiter)}", rule[2:]) if delimiter else []
        if rule[:1] != "s" or len(pieces) != 3 or pieces[2] not in ("", "g"):
            raise UsageError(f"--rename '{rule}' must look like 's/OLD/NEW/'")
        replacement = _replacement(pieces[1], delimiter, rule)
        try:
            pattern = re.compile(pieces[0])
            pattern.sub(replacement, "")  # which checks the references to groups
        except (re.error, IndexError, OverflowError) as error:
            hint = "; a group is (...), as in sed -E" if r"\(" in pieces[0] else ""
            raise UsageError(f"--rename '{rule}' is not a valid regex: {error}{hint}") from None
        return Rename(rule, pattern, replacement)

    def apply(self, names: list[str]) -> list[str]:
        if not any(map(self.pattern.search, names)):
            raise NotFoundError(
                f"--rename '{self.rule}' matches no name, such as {abbreviate(names)}"
            )
        return [self.pattern.sub(self.replacement, name) for name in names]


def _replacement(text: str, delimiter: str, rule: str) -> str:
    """Translate sed's replacement text into the form that `re.sub` takes."""

    def translated(token: re.Match[str]) -> str:
        escaped, group = token.groups()
        if group:
            raise UsageError(rf"--rename '{rule}': write \{group} for a group, or \$ for a dollar")
        if escaped is None:
            return r"\g<0>"
        return escaped if escaped in (delimiter, "&", "$") else token[0]

    return re.sub(r"\\(.)|\$\{?([0-9]+)|&", translated, text)


def renamed(names: list[str], renames: Collection[Rename]) -> list[str]:
    """Apply each rule in turn. Raise `CollisionError` if two names would become one."""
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
