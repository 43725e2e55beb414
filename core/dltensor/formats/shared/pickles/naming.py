"""Walks a parsed pickle, and names what it finds by the keys, indexes and attributes on the way.

Tensors become entries, and numbers, short text and small lists become metadata. A module gives
the names of its `state_dict()`. What else it holds is searched afterwards, so that a tensor found
only there is listed as left out, and does not vanish. An object of an unknown class is taken apart
like a dict, with a warning.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from dltensor.arrays.entry import Attribute, Entry, Opaque
from dltensor.formats.base import Contents, DistinctNames, Input
from dltensor.formats.shared.pickles import doubts, legacy, nodes, numpy_objects
from dltensor.formats.shared.pickles.nodes import MAPPINGS, Call, Global, Long, fields
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.tensors import QUANTIZED, WRAPPER_SUBCLASS, Builder, Tensor
from dltensor.model import limits
from dltensor.model.errors import LimitError, located
from dltensor.model.info import Change, Other
from dltensor.model.units import pluralize

NOT_PLAIN: Any = object()
_MADE_FROM_TEXT = ("torch.device", "torch.torch_version.TorchVersion", nodes.GET_LAYOUT)
_MOST_ITEMS, _MOST_TEXT_BYTES = 64, 1 << 16

# For a TorchScript class, the names of its parameters and buffers; None if it is not a module.
StateNames = Callable[[str], list[str] | None]

_SAME_AS_FIRST_ARGUMENT = "torch.jit._pickle."
_ARGUMENT_NAMES = {f"{nodes.REBUILD}nested_tensor": ("buffer", "sizes", "strides", "offsets")}
_OMEGACONF_VALUES = ("_content", "_val")
_NUMBERS = frozenset((bool, int, float))
_LEAVES = _NUMBERS | {str, bytes, type(None)}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# What a walk collects from a node: everything; only tensors; tensors, as a layer of a module; or
# only a note of tensors that are left out. A child never gives more than its parent.
ALL, TENSORS, LAYER, DEFERRED = range(4)

# Containers that share containers can spell exponentially many names. So the walk is charged for
# each node and character, and may spend a fixed sum and more for each step that parsing took.
_NODE_COST, _ALLOWANCE, _ALLOWANCE_PER_STEP = 32, 1 << 24, 64
# A container with no tensors and more values than this, such as a vocabulary, is one `Other`.
_MOST_VALUES = 1000


class PlainValues:
    """Converts nodes to metadata values and keys, and keeps count of the whole walk's `cost`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.cost = ledger, 0

    def charge(self, cost: int) -> None:
        """Add to the cost. Raise `LimitError` if it is more than the pickle's size allows."""
        self.cost += cost
        # Deflate makes any further steps nearly free.
        steps = min(self._ledger.steps, 4 * self._ledger.file_nbytes)
        if self.cost > (most := _ALLOWANCE + _ALLOWANCE_PER_STEP * steps):
            raise LimitError(
                f"the pickle repeats its containers until their names pass the limit of {most:,} "
                "characters that its size allows"
            )

    def value(self, node: Any) -> Any:
        """Return the node as a value that JSON can hold, or `NOT_PLAIN`."""
        self._items_left = _MOST_ITEMS
        return self._value(node)

    def key(self, node: Any, position: int) -> str:
        """Return a key as Python prints it. An enum gives its value, and an object its position."""
        if type(node) is str:
            return node
        value = self.value(node)
        if value is NOT_PLAIN and type(node) is Call and len(node.args) == 1:
            value = self.value(node.args[0])
        if value is NOT_PLAIN:
            return str(position)
        return str(tuple(value) if type(value) is list else value)

    def _value(self, node: Any) -> Any:
        self.cost += 8
        match node:
            case None | bool() | float():
                return node
            case int():  # other formats' metadata holds 64 bits at most
                return node if abs(node) < 1 << 63 else self._text(str(node))
            case str(text) | Global(text):
                return self._text(text)
            case Long("text") if node.nbytes <= _MOST_TEXT_BYTES:
                source = node.storage.source
                if source.sequential:  # getting back to the text means inflating what is before it
                    self.cost += source.size >> 12
                raw = source.read(node.storage.start + node.start, node.nbytes)
                return self._text(raw.decode(errors="replace"))
            case list() | tuple():
                return self._list(node)
            case bytes() | Call("_codecs.encode"):
                data = numpy_objects.short_bytes(node)
                return self._text(data.decode()) if data and data.isascii() else NOT_PLAIN
            case Call():
                return self._called(node)
        return NOT_PLAIN

    def _text(self, text: str) -> Any:
        self.cost += len(text)
        return text if len(text) <= _MOST_TEXT_BYTES else NOT_PLAIN

    def _list(self, items: list[Any] | tuple[Any, ...]) -> Any:
        self._items_left -= len(items)
        if self._items_left < 0:
            return NOT_PLAIN
        values = []
        for node in items:
            values.append(self._value(node))
            if values[-1] is NOT_PLAIN:
                return NOT_PLAIN
        return values

    def _called(self, call: Call) -> Any:
        match call.name, call.args:
            case "torch.Size" | "builtins.set" | "builtins.frozenset", (list() | tuple() as items,):
                return self._list(items)
            case "torch.device", (str(kind), int(number)):
                return self._text(f"{kind}:{number}")
            case name, (str(text),) if name in _MADE_FROM_TEXT:
                return self._text(text)
            case "builtins.complex", (float(real), float(imaginary)):
                return str(complex(real, imaginary))
            case name, _ if name in numpy_objects.SCALARS:
                scalar = numpy_objects.scalar_of(call)
                return NOT_PLAIN if scalar is None else self._value(scalar)
            case name, steps if name.startswith("pathlib.") and 0 < len(steps) <= _MOST_ITEMS:
                if all(type(step) is str for step in steps):
                    return self._text("/".join(steps).replace("//", "/", 1))
        return NOT_PLAIN


class Child(NamedTuple):
    """A child whose `key` is None takes its parent's name."""

    key: str | None
    node: Any
    mode: int = ALL


class Children:
    """Lists what a container holds, and under which keys: a list, dict, module or object."""

    def __init__(self, plain: PlainValues, state_names: StateNames) -> None:
        self._plain, self._state_names = plain, state_names

    def is_module(self, node: Call) -> bool:
        if type(node.state) is not Call:
            return False
        if self._state_names(node.name) is not None:
            return True
        return all(table in self._fields(node.state) for table in _MODULE_TABLES)

    def _fields(self, node: Any) -> dict[str, Any]:
        if type(node) is Call:
            self._plain.charge(4 * (len(node.items or ()) + len(_members(node))))
        return fields(node)

    def of(self, node: Any, mode: int) -> Iterable[Child]:
        if type(node) is not Call:
            self._plain.charge(len(node))
            return () if _NUMBERS.issuperset(map(type, node)) else _numbered(node)
        if (objects := numpy_objects.objects_in(node)) is not None:
            return _numbered(objects)
        if node.name.startswith(_SAME_AS_FIRST_ARGUMENT) and node.args:
            return [Child(None, node.args[0])]
        if mode != DEFERRED and self.is_module(node):
            return self._of_module(node)
        return self._of_object(node)

    def _of_module(self, node: Call) -> Iterator[Child]:
        attributes = self._fields(node.state)
        own = self._state_names(node.name)
        if own is None:
            tables = [self._fields(attributes.pop(table)) for table in _MODULE_TABLES]
            non_persistent = _members(attributes.get("_non_persistent_buffers_set"))
            self._plain.charge(4 * len(non_persistent))
            for key in non_persistent:
                if type(key) is str and key in tables[1]:
                    attributes[key] = tables[1].pop(key)
        else:
            self._plain.charge(4 * len(own))
            tables = [{key: attributes.pop(key, None) for key in dict.fromkeys(own)}]
        scripted = [key for key, value in attributes.items() if _is_scripted(value)]
        tables.append({key: attributes.pop(key) for key in scripted})
        yield from (Child(key, value, LAYER) for t in tables for key, value in t.items())
        yield from (Child(key, value, DEFERRED) for key, value in attributes.items())

    def _of_object(self, node: Call) -> Iterator[Child]:
        """Yield an object's items, then its constructor's arguments, then its attributes."""
        position = -1
        for position, (key, value) in enumerate(node.pairs()):
            yield Child(text := self._plain.key(key, position), value)
            if type(key) in (Call, tuple):
                yield Child(text, key, DEFERRED)
        yield from _numbered(node.appended or ())
        if node.name in MAPPINGS:
            pass
        elif len(node.args) == 1:
            yield Child(None, node.args[0], ALL if node.name == "collections.Counter" else TENSORS)
        else:
            keys = itertools.chain(_ARGUMENT_NAMES.get(node.name, ()), map(str, itertools.count()))
            yield from (Child(key, arg, TENSORS) for key, arg in zip(keys, node.args, strict=False))
        if position >= 0:  # a dict's attributes are bookkeeping, or its items again
            yield Child(None, node.state, DEFERRED)
            return
        match node.state:
            case Call(name) as state if name in MAPPINGS:
                yield from self._attributes(node, state)
            case (None | Call() as state, Call(name) as slots) if name == nodes.DICT:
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


def _numbered(items: Iterable[Any]) -> Iterator[Child]:
    return (Child(str(number), node) for number, node in enumerate(items))


def _members(node: Any) -> list[Any]:
    """Return the items of a list, or of an object that is made from one, such as a set."""
    node = node.args[0] if type(node) is Call and node.args else node
    return node if type(node) is list else []


def _is_scripted(node: Any) -> bool:
    """Return whether this is a TorchScript submodule, or a quantized layer's packed weights."""
    return type(node) is Call and node.name.startswith(("__torch__.", "torch.ScriptObject"))


class Walk:
    """One traversal of a file's pickles, which collects its tensors and metadata."""

    def __init__(
        self,
        file: Input,
        ledger: Ledger,
        big_endian: bool = False,
        state_names: StateNames = lambda kind: None,
        stem: str | None = None,
        takes_subclass: Callable[[str, Tensor, Builder], bool] = lambda *_: False,
    ) -> None:
        """`stem` names a tensor that is the whole of a pickle. By default it is the file's.

        A tensor subclass is taken apart like any object, unless `takes_subclass` has understood it.
        """
        self._takes_subclass = takes_subclass
        self._builder = Builder(
            file.path, big_endian, lambda storage: legacy.read_stream(Unpickler(storage, ledger))
        )
        self._stem, self._ledger, self._plain = stem or file.stem, ledger, PlainValues(ledger)
        self._children = Children(self._plain, state_names)
        most = limits.FREE_TENSORS + ledger.file_nbytes
        self._tensor_limit = limits.Limit("for a file of this size, the tensor count", most)
        self._entries: list[tuple[str, Entry]] = []
        self._values: list[tuple[str, Any]] = []
        self._others: list[Other] = []
        self._wrappers: list[str] = []
        self._doubts: list[doubts.Doubt] = []
        # The long values that were passed over, in places where only tensors are collected.
        self._unshown = 0
        self._deferred: deque[tuple[str | None, Any]] = deque()
        # By `id`: the containers being walked, and the first name of those that had tensors.
        self._open: set[int] = set()
        self._seen: dict[int, str | None] = {}

    def add_root(self, root: Any) -> None:
        self._visit(None, root, ALL, 0)

    def add_member(self, path: str | None, root: Any, kind: str) -> None:
        """Add one of a file's several objects. Unless it has tensors, only list it, as `kind`."""
        lists: list[list[Any]] = [self._entries, self._values, self._others, self._doubts]
        before, has_tensors = list(map(len, lists)), False
        items = numpy_objects.objects_in(root) if type(root) is Call else None
        try:
            if items is None or not _LEAVES.issuperset(map(type, items)):
                self._visit(path, root, ALL, 0)
            has_tensors = len(self._entries) > before[0]
        finally:
            if not has_tensors:
                for found, length in zip(lists, before, strict=True):
                    del found[length:]
        if not has_tensors:
            self._others.append(Other(self._stem if path is None else path, kind))

    def add_constants(self, root: Any) -> None:
        """Add TorchScript's constants. Only in a frozen model are they the weights."""
        if self._entries:
            self._deferred.append(("constants", root))
        else:
            self._visit("constants", root, ALL, 0)

    def contents(self, scripted: bool = False) -> Contents:
        """Search what was deferred, and return everything found."""
        while self._deferred:
            self._visit(*self._deferred.popleft(), DEFERRED, 0)
        return self.found(scripted)

    def found(self, scripted: bool = False) -> Contents:
        """Return what has been found so far. If `scripted`, TorchScript's globals are its own."""
        contents = Contents(others=self._others, wrappers=self._wrappers)
        contents.foreign_globals = self._ledger.foreign_globals(scripted)
        contents.warnings = doubts.warnings_of(self._doubts)
        # The epoch and the loss come before the optimizer's settings.
        contents.add_metadata(
            dict(sorted(_with_unique_names(self._values), key=lambda v: "." in v[0]))
        )
        for name, entry in _with_unique_names(self._entries):
            if "quantized" in entry.attributes:
                contents.changes.append(Change("dequantized", "dequantized to float32", name))
            contents.add(entry.renamed(name))
        return contents

    def _visit(self, path: str | None, node: Any, mode: int, depth: int) -> None:
        """Collect what a node holds. `path` is None at the root, which takes the file's stem."""
        name = self._stem if path is None else path
        self._plain.charge(_NODE_COST + len(name))
        if tensor := self._builder.tensor_in(node):
            self._add_tensor(name, tensor, mode)
            if tensor.maker != WRAPPER_SUBCLASS:
                return
            with located(name=name):
                if mode != DEFERRED and self._takes_subclass(name, tensor, self._builder):
                    return
            node, mode = self._builder.as_object(tensor), max(mode, TENSORS)
        elif mode == ALL and (value := self._plain.value(node)) is not NOT_PLAIN:
            self._values.append((name, value))
            return
        if mode == TENSORS and _is_long(node):
            self._unshown += 1
        if type(node) not in (Call, list, tuple):
            if mode == ALL:
                self._others.append(Other(name, _kind_of(node)))
            return
        if id(node) in self._open or (
            id(node) in self._seen and not self._repeats(name, node, mode)
        ):
            return
        if mode == DEFERRED and depth > limits.NESTING.most:
            self._others.append(Other(name, "object nested too deeply to search"))
            return
        limits.NESTING.check(depth)

        before = len(self._entries), len(self._values), len(self._others)
        doubted, unshown = len(self._doubts), self._unshown
        prefix = "" if path is None else f"{path}."
        self._open.add(id(node))
        for key, child, least in self._children.of(node, mode):
            child_path = path if key is None else prefix + key
            if least == DEFERRED and mode != DEFERRED:
                self._plain.charge(_NODE_COST + len(child_path or ""))
                self._deferred.append((child_path, child))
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
            del self._values[before[1] :], self._others[before[2] :], self._doubts[doubted:]
            self._others.append(Other(name, _kind_of(node)))
            return
        if (has_tensors or mode == ALL) and self._is_unknown(node):
            has_bulk = has_tensors or self._unshown > unshown
            if doubt := doubts.taken_apart(name, node, has_bulk):
                self._doubts[doubted:] = [doubt]  # which covers the objects within it

    def _is_unknown(self, node: Any) -> bool:
        """Return whether a container is an object whose class gives its parts their meaning."""
        if type(node) is not Call:
            return False
        return not (doubts.is_container(node) or self._children.is_module(node))

    def _repeats(self, name: str, node: Any, mode: int) -> bool:
        """Return whether a container that was seen before gives its tensors again, as tied ones."""
        first = self._seen[id(node)]
        if first is None or mode == DEFERRED:
            return False
        if type(node) is not Call or node.name in MAPPINGS or self._children.is_module(node):
            return True
        # Objects tend to refer to one another, and every path through them would be a name.
        self._plain.charge(len(first))
        self._others.append(Other(name, f'the same object as "{first}"'))
        return False

    def _is_model(self, node: Any) -> bool:
        """Return whether a container with tensors in it is a module or a state dict."""
        if type(node) is not Call:
            return False
        return self._children.is_module(node) or any(
            map(self._builder.tensor_in, fields(node, 16).values())
        )

    def _add_tensor(self, name: str, tensor: Tensor, mode: int) -> None:
        if mode == DEFERRED:
            if not self._builder.has_built(tensor) and id(tensor.core) not in self._seen:
                self._seen[id(tensor.core)] = None
                self._others.append(Other(name, "tensor that is not in the state dict"))
            return
        with located(name=name):
            made = self._builder.build(tensor, name)
        if isinstance(made, Opaque):
            self._others.append(Other(name, made.kind))
            return
        if tensor.maker == QUANTIZED:
            made = replace(made, attributes={"quantized": Attribute("read as float32")})
        self._entries.append((name, made))
        limits.TENSORS.check(len(self._entries))
        self._tensor_limit.check(len(self._entries))
        if tensor.attributes is not None and tensor.maker != WRAPPER_SUBCLASS:
            self._deferred.append((name, tensor.attributes))
        if type(tensor.core) is Call and tensor.core.name.startswith("numpy."):
            self._add_meaning(name, tensor.core)

    def _add_meaning(self, name: str, array: Call) -> None:
        """Add the mask of a numpy array, and note what else its class holds."""
        if kind := numpy_objects.subclass_of(array):
            self._doubts.append(doubts.subclassed(name, kind))
            self._deferred.append((name, array.state))
        if array.name in numpy_objects.MASKED:
            self._doubts.append(doubts.masked(name))
            with located(name=name):
                self._add_tensor(f"{name}.mask", self._builder.mask_of(array), TENSORS)


def _is_long(node: Any) -> bool:
    return type(node) is Long or (type(node) in (list, tuple, bytes) and len(node) > _MOST_ITEMS)


def _is_empty(node: Any) -> bool:
    return type(node) is Call and node.name in MAPPINGS and next(node.pairs(), None) is None


def _kind_of(node: Any) -> str:
    match node:
        case list() | tuple():
            return f"list of {pluralize(len(node), 'item')}"
        case Call(name) if name in MAPPINGS:
            return f"dict of {pluralize(len(node.items or ()) // 2, 'item')}"
        case Call("_codecs.encode" | "builtins.bytes" | "builtins.bytearray") | bytes():
            return "bytes"
        case Call():
            return f"object made by {doubts.class_of(node)}"
        case Long(kind):
            return kind
    return "text"


def _with_unique_names(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Make the names unique. `{"a.b": x, "a": {"b": y}}` gives `a.b` and `a.b#2`."""
    wanted = {name for name, _ in named}
    if len(wanted) == len(named):
        return named
    names = DistinctNames(wanted)
    return [(names.claim(name), value) for name, value in named]
