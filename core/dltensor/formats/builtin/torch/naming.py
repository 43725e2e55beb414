"""Walks a parsed pickle, and names what it finds by the keys, indexes and attributes on the way.

A module gives the names of its `state_dict()`. What else it holds is searched afterwards, so that
a tensor which only such a place has is listed as left out, and does not vanish.
"""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import replace
from typing import Any

from dltensor.arrays.entry import Entry
from dltensor.formats.base import Contents, Origin
from dltensor.formats.builtin.torch.children import ALL, ASIDE, LAYER, TENSORS, Children, StateNames
from dltensor.formats.builtin.torch.nodes import MAPPINGS, Call, Long, fields
from dltensor.formats.builtin.torch.pickles import Ledger
from dltensor.formats.builtin.torch.plain import NOT_PLAIN, Plain
from dltensor.formats.builtin.torch.tensors import QUANTIZED, WRAPPER_SUBCLASS, Builder, Tensor
from dltensor.formats.distinct_names import DistinctNames
from dltensor.model import limits
from dltensor.model.errors import DltError, LimitError
from dltensor.model.info import Change, Other
from dltensor.model.units import counted

# Containers that share containers can spell exponentially many names. So the walk is charged for
# each node and character, and may spend a fixed sum and more for each step that parsing took.
_NODE_COST, _ALLOWANCE, _ALLOWANCE_PER_STEP = 32, 1 << 24, 64
# A container with no tensors and more values than this, such as a vocabulary, is one `Other`.
_MOST_VALUES = 1000


class Walk:
    def __init__(
        self, builder: Builder, ledger: Ledger, state_names: StateNames, stem: str
    ) -> None:
        self._builder, self._stem, self._plain = builder, stem, Plain()
        self._charge = functools.partial(_charge, self._plain, ledger)
        self._children = Children(self._plain, state_names, self._charge)
        most = limits.FREE_TENSORS + ledger.file_nbytes
        self._room = limits.Limit("for a file of this size, the tensor count", most)
        self._entries: list[tuple[str, Entry]] = []
        self._values: list[tuple[str, Any]] = []
        self._others: list[Other] = []
        self._quantized: set[int] = set()
        self._wrappers: list[str] = []
        self._asides: deque[tuple[str | None, Any]] = deque()
        # By `id`: the containers being walked, and the first name of those that had tensors.
        self._open: set[int] = set()
        self._seen: dict[int, str | None] = {}

    @property
    def has_tensors(self) -> bool:
        return bool(self._entries)

    def take(self, name: str | None, root: Any) -> None:
        self._visit(name, root, ALL, 0)

    def set_aside(self, name: str, root: Any) -> None:
        self._asides.append((name, root))

    def contents(self) -> Contents:
        while self._asides:
            self._visit(*self._asides.popleft(), ASIDE, 0)
        return self.found()

    def found(self) -> Contents:
        """What the walk has come to so far."""
        contents = Contents(others=self._others, wrappers=self._wrappers)
        # The epoch and the loss come before the optimizer's settings.
        contents.metadata = dict(sorted(_told_apart(self._values), key=lambda v: "." in v[0]))
        for name, entry in _told_apart(self._entries):
            contents.add(entry if entry.name == name else replace(entry, name=name))
            if id(entry) in self._quantized:
                contents.metadata[f"{name}@quantized"] = "read as float32"
                contents.changes.append(Change("dequantized", "dequantized to float32", name))
                contents.origins[f"{name}@quantized"] = Origin(owner=name)
        return contents

    def _visit(self, path: str | None, node: Any, mode: int, depth: int) -> None:
        """`path` is None at the root, where a lone value takes the file's stem."""
        name = self._stem if path is None else path
        self._charge(_NODE_COST + len(name))
        if tensor := self._builder.tensor_in(node):
            self._add_tensor(name, tensor, mode)
            if not _is_wrapper_subclass(tensor):
                return
            node, mode = self._builder.as_object(tensor), max(mode, TENSORS)
        elif mode == ALL and (value := self._plain.value(node)) is not NOT_PLAIN:
            self._values.append((name, value))
            return
        if type(node) not in (Call, list, tuple):
            if mode == ALL:
                self._others.append(Other(name, _kind_of(node)))
            return
        if id(node) in self._open or (
            id(node) in self._seen and not self._repeats(name, node, mode)
        ):
            return
        if mode == ASIDE and depth > limits.NESTING.most:
            self._others.append(Other(name, "object nested too deeply to search"))
            return
        limits.NESTING.check(depth)

        before = len(self._entries), len(self._values), len(self._others)
        prefix = "" if path is None else f"{path}."
        self._open.add(id(node))
        for key, child, least in self._children.of(node, mode):
            child_path = path if key is None else prefix + key
            if least == ASIDE and mode != ASIDE:
                self._charge(_NODE_COST + len(child_path or ""))
                self._asides.append((child_path, child))
            else:
                self._visit(child_path, child, max(mode, least), depth + 1)
        self._open.remove(id(node))

        has_tensors = len(self._entries) > before[0]
        self._seen.setdefault(id(node), name if has_tensors else None)
        noted = len(self._values) - before[1] + len(self._others) - before[2]
        if has_tensors:
            if path is not None and mode < LAYER and self._is_model(node):
                self._wrappers.append(prefix)
        elif mode == ALL and not _is_empty(node) and not 0 < noted <= _MOST_VALUES:
            del self._values[before[1] :], self._others[before[2] :]
            self._others.append(Other(name, _kind_of(node)))

    def _repeats(self, name: str, node: Any, mode: int) -> bool:
        """Whether a container that was met before gives its tensors again, as tied ones."""
        first = self._seen[id(node)]
        if first is None or mode == ASIDE:
            return False
        if type(node) is not Call or node.name in MAPPINGS or self._children.is_module(node):
            return True
        # Objects tend to refer to one another, and every path through them would be a name.
        self._charge(len(first))
        self._others.append(Other(name, f'the same object as "{first}"'))
        return False

    def _is_model(self, node: Any) -> bool:
        """Whether a container with tensors in it is a module or a state dict."""
        if type(node) is not Call:
            return False
        return self._children.is_module(node) or any(
            map(self._builder.tensor_in, fields(node, 16).values())
        )

    def _add_tensor(self, name: str, tensor: Tensor, mode: int) -> None:
        if mode == ASIDE:
            if not self._builder.has_built(tensor) and id(tensor.core) not in self._seen:
                self._seen[id(tensor.core)] = None
                self._others.append(Other(name, "tensor that is not in the state dict"))
            return
        try:
            made = self._builder.build(tensor, name)
        except DltError as error:
            raise error.locate(name=name) from None
        if isinstance(made, str):
            self._others.append(Other(name, made))
            return
        self._entries.append((name, made))
        limits.TENSORS.check(len(self._entries))
        self._room.check(len(self._entries))
        if isinstance(tensor.core, Call) and tensor.core.name == QUANTIZED:
            self._quantized.add(id(made))
        if tensor.attributes is not None and not _is_wrapper_subclass(tensor):
            self._asides.append((name, tensor.attributes))


def _charge(plain: Plain, ledger: Ledger, cost: int) -> None:
    plain.cost += cost
    steps = min(ledger.steps, 4 * ledger.file_nbytes)  # deflate makes any more nearly free
    if plain.cost > (most := _ALLOWANCE + _ALLOWANCE_PER_STEP * steps):
        raise LimitError(
            f"the pickle repeats its containers until their names pass the limit of {most:,} "
            "characters that its size allows"
        )


def _is_empty(node: Any) -> bool:
    return type(node) is Call and node.name in MAPPINGS and next(node.pairs(), None) is None


def _is_wrapper_subclass(tensor: Tensor) -> bool:
    return isinstance(tensor.core, Call) and tensor.core.name == WRAPPER_SUBCLASS


def _kind_of(node: Any) -> str:
    match node:
        case list() | tuple():
            return f"list of {counted(len(node), 'item')}"
        case Call(name) if name in MAPPINGS:
            return f"dict of {counted(len(node.items or ()) // 2, 'item')}"
        case Call("_codecs.encode" | "builtins.bytes" | "builtins.bytearray") | bytes():
            return "bytes"
        case Call(name):
            return f"object made by {name}"
        case Long(kind):
            return kind
    return "text"


def _told_apart(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Joined keys can collide, as `{"a.b": x, "a": {"b": y}}` do. The later is then `a.b#2`."""
    wanted = {name for name, _ in named}
    if len(wanted) == len(named):
        return named
    names = DistinctNames(wanted)
    return [(names.claim(name), value) for name, value in named]
