"""Turns dotted names into nested structs, or finds the `--rename` after which they can be."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Collection, Iterator
from typing import TypeAlias

from dltensor.arrays.entry import Entry
from dltensor.model import limits
from dltensor.model.errors import UnsupportedError, located

Tree: TypeAlias = "dict[str, Entry | Tree]"
_Rule: TypeAlias = tuple[str, str]

_VALID = re.compile(r"[A-Za-z]\w{0,62}(\.[A-Za-z]\w{0,62})*", re.ASCII)
_KEYWORD = re.compile(
    r"(break|case|catch|classdef|continue|else|elseif|end|for|function|global|if|otherwise|parfor"
    r"|persistent|return|spmd|switch|try|while)(?=[./]|$)"
)
_MOST_SINGLED_OUT = 5


def tree_of(entries: dict[str, Entry]) -> Tree:
    for name, why in _faults(entries):
        raise UnsupportedError(f"{why}; use {_cure(list(entries))}", name=name)
    tree: Tree = {}
    for name, entry in entries.items():
        *structs, field = name.split(".")
        with located(name=name):
            limits.NESTING.check(len(structs))
        level = tree
        for step in structs:
            inner = level.setdefault(step, {})
            assert isinstance(inner, dict)
            level = inner
        level[field] = entry
    return tree


def _faults(names: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in names:
        if not _VALID.fullmatch(name):
            yield name, "a MATLAB name, or field, is a letter and up to 62 letters, digits or _"
        elif keyword := _KEYWORD.match(name):
            yield name, f"{keyword[1]} is a keyword in MATLAB"
    # Of the characters in valid names the dot sorts first, so a struct's fields directly follow.
    for name, after in itertools.pairwise(sorted(names)):
        if f"{after}.".startswith(f"{name}."):
            yield name, f'it cannot be both a tensor and the struct that holds "{after}"'


def _cure(names: list[str]) -> str:
    """Rules for all names, after one for each name that those would make clash with another."""
    rules, renamed = _general_rules(names, flatten=False)
    if any(_faults(renamed)):
        rules, renamed = _general_rules(names, flatten=True)
    clashing = {name for name, _ in _faults(renamed)}
    odd = [old for old, new in zip(names, renamed, strict=True) if new in clashing and old != new]
    if len(odd) > _MOST_SINGLED_OUT:
        return f"{_flags(rules)}, after renaming the {len(odd):,} that this would make clash"
    if odd:
        taken = {name.partition(".")[0] for name in renamed}
        spare = (name for at in itertools.count(1) if (name := f"tensor{at}") not in taken)
        new = dict(zip(odd, spare, strict=False))
        rules = [(f"^{_escaped(old)}\\Z", new[old]) for old in odd]
        rules += _general_rules([new.get(name, name) for name in names], flatten=True)[0]
    return _flags(rules)


def _general_rules(names: list[str], *, flatten: bool) -> tuple[list[_Rule], list[str]]:
    """Only the rules that are needed, since one that matches no name is an error."""
    keywords = sorted({found[1] for found in map(_KEYWORD.match, names) if found})
    rules = []
    for old, new in (
        ("/", "."),
        ("[^A-Za-z0-9_.]", "_"),
        (r"\." if flatten else r"\.(?![A-Za-z])", "_"),
        ("^(?![A-Za-z])", "x"),
        (rf"^(?=({'|'.join(keywords) or '_'})\b)", "x"),
        (r"(\w{62})(?=\w)", r"\1.x"),
    ):
        if any(_faults(names)) and (renamed := [re.sub(old, new, n) for n in names]) != names:
            rules.append((old, new))
            names = renamed
    return rules, names


def _escaped(name: str) -> str:
    return re.sub(r"\W", lambda char: f"\\U{ord(char[0]):08x}", name).replace(r"\U000000", r"\x")


def _flags(rules: list[_Rule]) -> str:
    texts = (f"s|{old}|{new}|" if old == "/" else f"s/{old}/{new}/" for old, new in rules)
    return " ".join(f"--rename {shlex.quote(text)}" for text in texts)
