"""The nodes that are values for metadata, or keys for names: numbers, short text, small lists."""

from __future__ import annotations

from typing import Any

from dltensor.formats.builtin.torch import names, numpy_objects
from dltensor.formats.builtin.torch.nodes import Call, Global, Long

NOT_PLAIN: Any = object()
_MOST_ITEMS, _MOST_TEXT_BYTES = 64, 1 << 16


class Plain:
    """`cost` grows with the work done and the characters given, for the caller to bound."""

    def __init__(self) -> None:
        self.cost = 0

    def value(self, node: Any) -> Any:
        """What JSON can hold, or `NOT_PLAIN`."""
        self._items_left = _MOST_ITEMS
        return self._value(node)

    def key(self, node: Any, position: int) -> str:
        """A key as Python prints it; an enum goes by its value, and an object by its position."""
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

    def _list(self, nodes: list[Any] | tuple[Any, ...]) -> Any:
        self._items_left -= len(nodes)
        if self._items_left < 0:
            return NOT_PLAIN
        values = []
        for node in nodes:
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
            case "torch.device" | "torch.torch_version.TorchVersion" | names.GET_LAYOUT, (
                str(text),
            ):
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
