"""What a pickle is parsed into, beside None, bools, numbers, text, bytes, lists and tuples.

These may be cyclic, shared or nested without end, so none is ever hashed, compared or printed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dltensor.formats.builtin.torch.storages import Storage


@dataclass(slots=True, eq=False, repr=False)
class Global:
    """Something that the pickle would import."""

    name: str


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """The object that calling `name` would make, and what the pickle then does to it.

    A dict is a call to `DICT`. Its `items` are keys and values in turn.
    """

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] | None = None
    appended: list[Any] | None = None

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        if self.name in MAPPINGS and self.args and type(self.args[0]) is list:  # Python 2's way
            for pair in self.args[0]:
                is_pair = type(pair) in (list, tuple) and len(pair) == 2
                yield (pair[0], pair[1]) if is_pair else (None, pair)
        items = iter(self.items or ())
        yield from zip(items, items, strict=True)


@dataclass(slots=True, eq=False, repr=False)
class Long:
    """Text, bytes or an integer that stays in the file. `kind` is which of those."""

    kind: str
    storage: Storage
    start: int
    nbytes: int


@dataclass(slots=True, eq=False, repr=False)
class Stored:
    """`count` elements of a storage, from element `first`. `kind` is the storage's class."""

    find: Callable[[str], Storage]
    key: str
    kind: str
    count: int
    first: int = 0


DICT, ORDERED_DICT = "builtins.dict", "collections.OrderedDict"
MAPPINGS = (DICT, ORDERED_DICT, "collections.defaultdict")


def fields(node: Any, most: int | None = None) -> dict[str, Any]:
    """A dict's values by those of its first `most` keys that are text. Empty for anything else."""
    pairs = itertools.islice(node.pairs(), most) if type(node) is Call else ()
    return {key: value for key, value in pairs if type(key) is str}


def counts(node: Any) -> tuple[int, ...] | None:
    """A shape or its strides, if the node can be one."""
    if type(node) is Call and node.name == "torch.Size" and node.args:
        node = node.args[0]
    if type(node) in (tuple, list) and len(node) <= 1024 and all(map(is_count, node)):
        return tuple(node)
    return None


def is_count(node: Any) -> bool:
    return type(node) is int and 0 <= node < 1 << 63
