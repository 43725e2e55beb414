"""What a container holds, and under which keys: lists, dicts, modules and other objects."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dltensor.formats.builtin.torch import numpy_objects
from dltensor.formats.builtin.torch.names import REBUILD
from dltensor.formats.builtin.torch.nodes import DICT, MAPPINGS, Call, fields
from dltensor.formats.builtin.torch.plain import Plain

# For a TorchScript class, the names of its parameters and buffers; None if it is not a module.
StateNames = Callable[[str], list[str] | None]

_SAME_AS_FIRST_ARGUMENT = "torch.jit._pickle."
_ARGUMENT_NAMES = {f"{REBUILD}nested_tensor": ("buffer", "sizes", "strides", "offsets")}
_OMEGACONF_VALUES = ("_content", "_val")
_NUMBERS = frozenset((bool, int, float))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# What a walk takes from a node: everything, its tensors, its tensors as a part of a module, or
# only the news that it has some. A child never gives more than its parent.
ALL, TENSORS, LAYER, ASIDE = range(4)


class Child(NamedTuple):
    """A child whose `key` is None takes its parent's name."""

    key: str | None
    node: Any
    mode: int = ALL


class Children:
    """`charge` is told of work that no child stands for."""

    def __init__(
        self, plain: Plain, state_names: StateNames, charge: Callable[[int], None]
    ) -> None:
        self._plain, self._state_names, self._charge = plain, state_names, charge

    def is_module(self, node: Call) -> bool:
        if type(node.state) is not Call:
            return False
        if self._state_names(node.name) is not None:
            return True
        return all(table in self._fields(node.state) for table in _MODULE_TABLES)

    def _fields(self, node: Any) -> dict[str, Any]:
        if type(node) is Call:
            self._charge(4 * (len(node.items or ()) + len(_members(node))))
        return fields(node)

    def of(self, node: Any, mode: int) -> Iterable[Child]:
        if type(node) is not Call:
            self._charge(len(node))
            return () if _NUMBERS.issuperset(map(type, node)) else _numbered(node)
        if (objects := numpy_objects.objects_in(node)) is not None:
            return _numbered(objects)
        if node.name.startswith(_SAME_AS_FIRST_ARGUMENT) and node.args:
            return [Child(None, node.args[0])]
        if mode != ASIDE and self.is_module(node):
            return self._of_module(node)
        return self._of_object(node)

    def _of_module(self, node: Call) -> Iterator[Child]:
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
        yield from (Child(key, value, LAYER) for t in tables for key, value in t.items())
        yield from (Child(key, value, ASIDE) for key, value in attributes.items())

    def _of_object(self, node: Call) -> Iterator[Child]:
        """Its items, then what it was made from, then its attributes."""
        position = -1
        for position, (key, value) in enumerate(node.pairs()):
            yield Child(text := self._plain.key(key, position), value)
            if type(key) in (Call, tuple):
                yield Child(text, key, ASIDE)
        yield from _numbered(node.appended or ())
        if node.name in MAPPINGS:
            pass
        elif len(node.args) == 1:
            yield Child(None, node.args[0], ALL if node.name == "collections.Counter" else TENSORS)
        else:
            keys = itertools.chain(_ARGUMENT_NAMES.get(node.name, ()), map(str, itertools.count()))
            yield from (Child(key, arg, TENSORS) for key, arg in zip(keys, node.args, strict=False))
        if position >= 0:  # a dict's attributes are bookkeeping, or its items again
            yield Child(None, node.state, ASIDE)
            return
        match node.state:
            case Call(name) as state if name in MAPPINGS:
                yield from self._attributes(node, state)
            case (None | Call() as state, Call(name) as slots) if name == DICT:
                yield from self._attributes(node, state)
                yield from self._attributes(node, slots)
            case state:
                yield Child(None, state, TENSORS)

    def _attributes(self, owner: Call, state: Call | None) -> Iterator[Child]:
        for position, (node, value) in enumerate(state.pairs() if state else ()):
            key = self._plain.key(node, position)
            if key in _OMEGACONF_VALUES and owner.name.startswith("omegaconf."):
                yield Child(None, value)
            else:
                yield Child(key, value, TENSORS if key.startswith("_") else ALL)


def _numbered(nodes: Iterable[Any]) -> Iterator[Child]:
    return (Child(str(number), node) for number, node in enumerate(nodes))


def _members(node: Any) -> list[Any]:
    """Of a list, or of what is made from one, as a set is."""
    node = node.args[0] if type(node) is Call and node.args else node
    return node if type(node) is list else []


def _is_scripted(node: Any) -> bool:
    """A TorchScript submodule, or the packed weights of a quantized layer."""
    return type(node) is Call and node.name.startswith(("__torch__.", "torch.ScriptObject"))
