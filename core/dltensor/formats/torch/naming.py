"""Walks a parsed pickle, and names what it finds by the keys, indexes and attributes on the way.

A module gives the names of its `state_dict()`. What else it holds is searched afterwards, so that
a tensor which only such a place has is listed as left out, and does not vanish.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dltensor.arrays.entry import Entry
from dltensor.formats.base import Contents, Origin
from dltensor.formats.torch import numpy_objects
from dltensor.formats.torch.names import REBUILD
from dltensor.formats.torch.nodes import DICT, MAPPINGS, Call, Long, fields
from dltensor.formats.torch.pickles import Ledger
from dltensor.formats.torch.plain import NOT_PLAIN, Plain
from dltensor.formats.torch.tensors import QUANTIZED, WRAPPER_SUBCLASS, Builder, Tensor
from dltensor.model import limits
from dltensor.model.errors import DltError, LimitError
from dltensor.model.info import Change, Other
from dltensor.model.units import counted

# For a TorchScript class, the names of its parameters and buffers; None if it is not a module.
StateNames = Callable[[str], list[str] | None]

# Containers that share containers can spell exponentially many names. So the walk is charged for
# each node and character, and may spend a fixed sum and more for each step that parsing took.
_NODE_COST, _ALLOWANCE, _ALLOWANCE_PER_STEP = 32, 1 << 24, 64
# A container with no tensors and more values than this, such as a vocabulary, is one `Other`.
_MOST_VALUES = 1000

_SAME_AS_FIRST_ARGUMENT = "torch.jit._pickle."
_ARGUMENT_NAMES = {f"{REBUILD}nested_tensor": ("buffer", "sizes", "strides", "offsets")}
_OMEGACONF_VALUES = ("_content", "_val")
_NUMBERS = frozenset((bool, int, float))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# What a walk takes from a node: everything, its tensors, its tensors as a part of a module, or
# only the news that it has some. A child never gives more than its parent.
_ALL, _TENSORS, _LAYER, _ASIDE = range(4)


class _Child(NamedTuple):
    """A child whose `key` is None takes its parent's name."""

    key: str | None
    node: Any
    mode: int = _ALL


class Walk:
    def __init__(
        self, builder: Builder, ledger: Ledger, state_names: StateNames, stem: str
    ) -> None:
        self._builder, self._ledger, self._state_names = builder, ledger, state_names
        self._stem, self._plain = stem, Plain()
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
        self._visit(name, root, _ALL, 0)

    def set_aside(self, name: str, root: Any) -> None:
        self._asides.append((name, root))

    def contents(self) -> Contents:
        while self._asides:
            self._visit(*self._asides.popleft(), _ASIDE, 0)
        return self.found()

    def found(self) -> Contents:
        """What the walk has come to so far."""
        contents = Contents(others=self._others, wrappers=self._wrappers)
        # The epoch and the loss come before the optimizer's settings.
        contents.metadata = dict(sorted(_told_apart(self._values), key=lambda v: "." in v[0]))
        for name, entry in _told_apart(self._entries):
            contents.add(
                Entry(name, entry.shape, entry.data, entry.stype, entry.indices, entry.indptr)
            )
            if id(entry) in self._quantized:
                contents.metadata[f"{name}@quantized"] = "read as float32"
                contents.changes.append(Change("dequantized", "dequantized to float32", name))
                contents.origins[f"{name}@quantized"] = Origin(owner=name)
        return contents

    def _charge(self, cost: int) -> None:
        self._plain.cost += cost
        most = _ALLOWANCE + _ALLOWANCE_PER_STEP * self._ledger.steps
        if self._plain.cost > most:
            raise LimitError(
                f"the pickle repeats its containers until their names pass the limit of {most:,} "
                "characters that its size allows"
            )

    def _visit(self, path: str | None, node: Any, mode: int, depth: int) -> None:
        """`path` is None at the root, where a lone value takes the file's stem."""
        name = self._stem if path is None else path
        self._charge(_NODE_COST + len(name))
        if tensor := self._builder.tensor_in(node):
            self._add_tensor(name, tensor, mode)
            if not _is_wrapper_subclass(tensor):
                return
            node, mode = self._builder.as_object(tensor), max(mode, _TENSORS)
        elif mode == _ALL and (value := self._plain.value(node)) is not NOT_PLAIN:
            self._values.append((name, value))
            return
        if type(node) not in (Call, list, tuple):
            if mode == _ALL:
                self._others.append(Other(name, _kind_of(node)))
            return
        if id(node) in self._open or (
            id(node) in self._seen and not self._repeats(name, node, mode)
        ):
            return
        if mode == _ASIDE and depth > limits.NESTING.most:
            self._others.append(Other(name, "object nested too deeply to search"))
            return
        limits.NESTING.check(depth)

        before = len(self._entries), len(self._values), len(self._others)
        prefix = "" if path is None else f"{path}."
        self._open.add(id(node))
        for key, child, least in self._children(node, mode):
            child_path = path if key is None else prefix + key
            if least == _ASIDE and mode != _ASIDE:
                self._charge(_NODE_COST + len(child_path or ""))
                self._asides.append((child_path, child))
            else:
                self._visit(child_path, child, max(mode, least), depth + 1)
        self._open.remove(id(node))

        has_tensors = len(self._entries) > before[0]
        self._seen.setdefault(id(node), name if has_tensors else None)
        noted = len(self._values) - before[1] + len(self._others) - before[2]
        if has_tensors:
            if path is not None and mode < _LAYER and self._is_model(node):
                self._wrappers.append(prefix)
        elif mode == _ALL and not _is_empty(node) and not 0 < noted <= _MOST_VALUES:
            del self._values[before[1] :], self._others[before[2] :]
            self._others.append(Other(name, _kind_of(node)))

    def _repeats(self, name: str, node: Any, mode: int) -> bool:
        """Whether a container that was met before gives its tensors again, as tied ones."""
        first = self._seen[id(node)]
        if first is None or mode == _ASIDE:
            return False
        if type(node) is not Call or node.name in MAPPINGS or self._is_module(node):
            return True
        # Objects tend to refer to one another, and every path through them would be a name.
        self._others.append(Other(name, f'the same object as "{first}"'))
        return False

    def _is_model(self, node: Any) -> bool:
        """Whether a container with tensors in it is a module or a state dict."""
        if type(node) is not Call:
            return False
        return self._is_module(node) or any(map(self._builder.tensor_in, fields(node, 16).values()))

    def _add_tensor(self, name: str, tensor: Tensor, mode: int) -> None:
        if mode == _ASIDE:
            if not self._builder.has_built(tensor) and id(tensor.core) not in self._seen:
                self._seen[id(tensor.core)] = None
                self._others.append(Other(name, "tensor that is not in the state dict"))
            return
        try:
            made = self._builder.build(tensor)
        except DltError as error:
            raise error.locate(name=name) from None
        if isinstance(made, str):
            self._others.append(Other(name, made))
            return
        self._entries.append((name, made))
        limits.TENSORS.check(len(self._entries))
        if isinstance(tensor.core, Call) and tensor.core.name == QUANTIZED:
            self._quantized.add(id(made))
        if tensor.attributes is not None and not _is_wrapper_subclass(tensor):
            self._asides.append((name, tensor.attributes))

    def _is_module(self, node: Call) -> bool:
        if type(node.state) is not Call:
            return False
        if self._state_names(node.name) is not None:
            return True
        return all(table in self._fields(node.state) for table in _MODULE_TABLES)

    def _fields(self, node: Any) -> dict[str, Any]:
        if type(node) is Call:
            self._charge(4 * (len(node.items or ()) + len(_members(node))))
        return fields(node)

    def _children(self, node: Any, mode: int) -> Iterable[_Child]:
        if type(node) is not Call:
            self._charge(len(node))
            return () if _NUMBERS.issuperset(map(type, node)) else _numbered(node)
        if (objects := numpy_objects.objects_in(node)) is not None:
            return _numbered(objects)
        if node.name.startswith(_SAME_AS_FIRST_ARGUMENT) and node.args:
            return [_Child(None, node.args[0])]
        if mode != _ASIDE and self._is_module(node):
            return self._of_module(node)
        return self._of_object(node)

    def _of_module(self, node: Call) -> Iterator[_Child]:
        attributes = self._fields(node.state)
        own = self._state_names(node.name)
        if own is None:
            tables = [self._fields(attributes.pop(table)) for table in _MODULE_TABLES]
            passing = _members(attributes.get("_non_persistent_buffers_set"))
            self._charge(4 * len(passing))
            for key in passing:
                if type(key) is str and key in tables[1]:
                    attributes[key] = tables[1].pop(key)
        else:
            self._charge(4 * len(own))
            tables = [{key: attributes.pop(key, None) for key in dict.fromkeys(own)}]
        scripted = [key for key, value in attributes.items() if _is_scripted(value)]
        tables.append({key: attributes.pop(key) for key in scripted})
        yield from (_Child(key, value, _LAYER) for t in tables for key, value in t.items())
        yield from (_Child(key, value, _ASIDE) for key, value in attributes.items())

    def _of_object(self, node: Call) -> Iterator[_Child]:
        """Its items, then what it was made from, then its attributes."""
        position = -1
        for position, (key, value) in enumerate(node.pairs()):
            yield _Child(text := self._plain.key(key, position), value)
            if type(key) in (Call, tuple):
                yield _Child(text, key, _ASIDE)
        yield from _numbered(node.appended or ())
        if node.name in MAPPINGS:
            pass
        elif len(node.args) == 1:
            yield _Child(
                None, node.args[0], _ALL if node.name == "collections.Counter" else _TENSORS
            )
        else:
            keys = itertools.chain(_ARGUMENT_NAMES.get(node.name, ()), map(str, itertools.count()))
            yield from (
                _Child(key, arg, _TENSORS) for key, arg in zip(keys, node.args, strict=False)
            )
        if position >= 0:  # a dict's attributes are bookkeeping, or its items again
            yield _Child(None, node.state, _ASIDE)
            return
        match node.state:
            case Call(name) as state if name in MAPPINGS:
                yield from self._attributes(node, state)
            case (None | Call() as state, Call(name) as slots) if name == DICT:
                yield from self._attributes(node, state)
                yield from self._attributes(node, slots)
            case state:
                yield _Child(None, state, _TENSORS)

    def _attributes(self, owner: Call, state: Call | None) -> Iterator[_Child]:
        for position, (node, value) in enumerate(state.pairs() if state else ()):
            key = self._plain.key(node, position)
            if key in _OMEGACONF_VALUES and owner.name.startswith("omegaconf."):
                yield _Child(None, value)
            else:
                yield _Child(key, value, _TENSORS if key.startswith("_") else _ALL)


def _numbered(nodes: Iterable[Any]) -> Iterator[_Child]:
    return (_Child(str(number), node) for number, node in enumerate(nodes))


def _members(node: Any) -> list[Any]:
    """Of a list, or of what is made from one, as a set is."""
    node = node.args[0] if type(node) is Call and node.args else node
    return node if type(node) is list else []


def _is_empty(node: Any) -> bool:
    return type(node) is Call and node.name in MAPPINGS and next(node.pairs(), None) is None


def _is_scripted(node: Any) -> bool:
    """A TorchScript submodule, or the packed weights of a quantized layer."""
    return type(node) is Call and node.name.startswith(("__torch__.", "torch.ScriptObject"))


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


def _told_apart(named: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Joined keys can collide, as `{"a.b": x, "a": {"b": y}}` do. The later is then `a.b#2`."""
    taken, uses = {name for name, _ in named}, Counter[str]()
    for name, value in named:
        uses[name] += 1
        if uses[name] == 1:
            yield name, value
            continue
        while (other := f"{name}#{uses[name]}") in taken:
            uses[name] += 1
        taken.add(other)
        yield other, value
