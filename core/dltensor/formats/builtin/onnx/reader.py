"""Walks a model for its tensors, wherever they are, and gives each a unique name.

model      graph, training graphs, functions
graph      nodes, initializers, sparse initializers
function   nodes, attributes with default values
node       attributes, which hold tensors or further graphs

Neither a model nor a lone tensor has a magic number, so `kind_of` judges by the first fields.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import Zeros
from dltensor.encodings.base import Node
from dltensor.formats.base import Contents, DistinctNames, Input
from dltensor.formats.builtin.onnx.numbers import Numbers
from dltensor.formats.builtin.onnx.schema import TYPED
from dltensor.formats.builtin.onnx.tensors import Tensors
from dltensor.formats.shared.protobuf import FIXED32, FIXED64, VARINT, Field, Span, Wire, tag
from dltensor.model import limits
from dltensor.model.dtype import FLOAT32, INT64
from dltensor.model.errors import DamagedError, TruncatedError, located, wrong_format
from dltensor.model.info import Metadata, Other

_FIELDS_LOOKED_AT = 100
_FIRST_NUMBER, _DATA_TYPE, _PRODUCER, _GRAPH = tag(1, VARINT), tag(2, VARINT), tag(2), tag(7)
_IN_MODEL = {_FIRST_NUMBER, tag(5, VARINT), *map(tag, (2, 3, 4, 6, 7, 8, 14, 20, 25, 26))}
_IN_GRAPH = set(map(tag, (1, 2, 5, 10, 11, 12, 13, 14, 15, 16)))
# Field 3 is left out: what has one is a sequence or an optional, whose field 2 is a number too.
_IN_TENSOR = {
    *(tag(number, VARINT) for number in (1, 2, 5, 7, 11, 14)),
    *map(tag, (1, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16)),
    tag(4, FIXED32),
    tag(10, FIXED64),
}
_LAST_IN_TENSOR = 16
_TEXT = rb"[^\0-\x08\x0e-\x1f]*"

# A `stub` is the first few bytes of either, which might also be something else.
Kind = Literal["model", "tensor", "stub"]

# Fields of a model.
_OPSET, _TRAINING, _FUNCTION = tag(8), tag(20), tag(25)
_MODEL_METADATA = {
    tag(1, VARINT): "ir_version",
    tag(2): "producer_name",
    tag(3): "producer_version",
    tag(4): "domain",
    tag(5, VARINT): "model_version",
    tag(6): "doc_string",
    tag(14): "metadata_props",
}
_TENSOR_METADATA = {tag(12): "doc_string", tag(16): "metadata_props"}
_TRAINING_GRAPHS = {tag(1): "initialization", tag(2): "algorithm"}
# Fields of a graph, a function and a node. The name of an attribute or a function is field 1.
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = tag(1), tag(5), tag(15)
_NAME, _FUNCTION_NODE, _FUNCTION_DEFAULT = tag(1), tag(7), tag(11)
_OUTPUT, _NODE_NAME, _OP_TYPE, _ATTRIBUTE = tag(2), tag(3), tag(4), tag(5)
_INPUT, _INT = tag(1), tag(3, VARINT)
# The operators that say how a weight is quantized. `encodings/onnx.py` has what they mean.
_QUANTIZED = {
    *(b"DequantizeLinear", b"MatMulInteger", b"ConvInteger", b"QLinearMatMul", b"QLinearConv"),
    *(b"MatMulNBits", b"GatherBlockQuantized", b"MatMulBnb4"),
}
# Fields of an attribute: each holds one, or is repeated.
_DENSE, _GRAPHS, _SPARSE = (tag(5), tag(10)), (tag(6), tag(11)), (tag(22), tag(23))
_TENSOR_OR_GRAPH, _REPEATED = {*_DENSE, *_GRAPHS, *_SPARSE}, (_DENSE[1], _GRAPHS[1], _SPARSE[1])
_FLOATS, _INTS, _REFERENCE = tag(7, FIXED32), tag(8, VARINT), tag(21)
_ABOUT_AN_ATTRIBUTE = (_NAME, tag(13), tag(20, VARINT))
_RUN_TAGS = {_FLOATS, _INTS, tag(2, FIXED32), tag(3, VARINT)}
# The attributes of a Constant that hold bare numbers: their dtype, field and rank.
_LITERALS = {
    "value_float": (FLOAT32, tag(2, FIXED32), 0),
    "value_floats": (FLOAT32, _FLOATS, 1),
    "value_int": (INT64, tag(3, VARINT), 0),
    "value_ints": (INT64, _INTS, 1),
}
_SHORT_BYTES, _MOST_SKIPPABLE = 256, 4096
_GRAPH_COUNT = limits.Limit("the number of graphs", limits.TENSORS.most)


def recognizes(file: Input) -> bool:
    return kind_of(file) in ("model", "tensor")


def kind_of(file: Input) -> Kind | None:
    if re.fullmatch(_TEXT, file.head):
        return None
    wire = Wire(file.source)
    fields, ending = _first_fields(wire)
    keys = [key for key, _, _ in fields]
    if _DATA_TYPE in keys:
        # Fields newer than ours are believed only of a file that is sound to its end.
        known = [key for key in keys if ending != "whole" or key >> 3 <= _LAST_IN_TENSOR]
        _, start, end = fields[keys.index(_DATA_TYPE)]
        is_sound = ending != "damaged" or (len(keys) > 2 and keys[0] == _FIRST_NUMBER)
        return "tensor" if is_sound and end - start == 1 and set(known) <= _IN_TENSOR else None
    if _GRAPH in keys:
        at = keys.index(_GRAPH)
        _, start, end = fields[at]
        inner = wire.take(start, min(end, start + 1))
        if keys[0] == _FIRST_NUMBER or ending == "whole":
            return "model" if keys[0] in _IN_MODEL and set(inner) <= _IN_GRAPH else None
    if ending == "damaged" or file.head[0] not in (_FIRST_NUMBER, _DATA_TYPE):
        return None
    texts = [wire.take(a, min(b, a + 256)) for key, a, b in fields if key == _PRODUCER]
    if not set(keys) <= _IN_MODEL or not all(re.fullmatch(_TEXT, text) for text in texts):
        return None  # such as TensorFlow's saved_model.pb, whose field 2 is a message
    return "model" if texts and len(texts[0]) > 3 and texts[0].isascii() else "stub"


def _first_fields(wire: Wire) -> tuple[list[Field], Literal["whole", "cut", "damaged"]]:
    fields: list[Field] = []
    try:
        for field in itertools.islice(wire.fields(*wire.whole, cut=True), _FIELDS_LOOKED_AT):
            fields.append(field)
    except TruncatedError:
        return fields, "cut"
    except DamagedError:
        return fields, "damaged"
    return fields, "cut" if fields[-1][2] > wire.source.size else "whole"


class _Scope(NamedTuple):
    """The path to a nested graph. Its `steps` prefix only those names that would collide."""

    steps: tuple[str, ...] = ()
    depth: int = 0


class _Found(NamedTuple):
    scope: _Scope
    steps: tuple[str, ...]
    item: Entry | Other


def read(file: Input) -> Contents:
    kind = kind_of(file)
    if kind is None:
        advice = "; TensorFlow's .pb files are another format" * file.name.lower().endswith(".pb")
        raise wrong_format("an ONNX model or tensor", file.head, advice)
    tensors, contents = Tensors(file), file.contents
    if kind == "tensor":
        item = tensors.dense(tensors.wire.whole)
        contents.nameless = not item.name
        _add(contents, item.name or file.stem, item)
    else:
        walk = _Walk(tensors)
        try:
            walk.model()
        finally:  # for `check`, which wants to know what came before a cut
            _name_all(walk.found, contents)
        contents.nodes = walk.nodes
    contents.add_metadata(_metadata(tensors.wire, is_model=kind != "tensor"))
    return contents


def _add(contents: Contents, name: str, item: Entry | Other) -> None:
    if isinstance(item, Other):
        contents.others.append(Other(name, item.kind))
    else:
        contents.add(item.renamed(name))


def _name_all(found: list[_Found], contents: Contents) -> None:
    """Add the tensors under unique names. The main graph comes first, and so keeps its own."""
    uses, names = Counter(each.steps for each in found), DistinctNames()
    for scope, steps, item in found:
        name = ".".join(steps if uses[steps] == 1 else scope.steps + steps)
        _add(contents, names.claim(name), item)


def _metadata(wire: Wire, is_model: bool) -> Metadata:
    names = _MODEL_METADATA if is_model else _TENSOR_METADATA
    metadata: Metadata = {}
    properties = []
    for key, start, end in wire.fields(*wire.whole, () if is_model else TYPED):
        if key == _OPSET and is_model:
            last = wire.last(Span(start, end), _NAME, version := tag(2, VARINT))
            domain = wire.text(*last[_NAME]) if _NAME in last else ""
            number = wire.integer(*last[version]) if version in last else 0
            metadata.setdefault("opset_import", {})[domain or "ai.onnx"] = number
        elif names.get(key) == "metadata_props":
            properties.append(wire.pair(start, end))
        elif key in names and end > start:
            metadata[names[key]] = (wire.integer if key & 7 == VARINT else wire.text)(start, end)
    return metadata | {f"metadata_props.{k}" if k in metadata else k: v for k, v in properties}


class _Walk:
    """One traversal of a model. Nested graphs wait in a queue, so that they cost no stack."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._wire = tensors, tensors.wire
        self.found: list[_Found] = []
        self.nodes: list[Node] = []
        self._graphs: deque[tuple[Span, _Scope]] = deque()
        # Attributes that are known to hold no tensor. A big graph repeats the same few.
        self._skippable: set[bytes] = set()

    def model(self) -> None:
        wire, has_graph = self._wire, False
        for key, start, end in wire.fields(*wire.whole, cut=True):
            wire.source.require(end, "the graph" if key == _GRAPH else "the model")
            if key == _GRAPH:
                has_graph = True
                self._graph(Span(start, end), _Scope())
        if not has_graph:
            raise TruncatedError(
                f"truncated: the file ends at byte {wire.source.size:,}, before any graph or "
                "tensor; the download or copy may be incomplete"
            )
        for key, start, end in wire.fields(*wire.whole):
            if key == _FUNCTION:
                self._function(Span(start, end))
            elif key == _TRAINING:
                for inner, span in wire.last(Span(start, end), *_TRAINING_GRAPHS).items():
                    self._queue(span, _Scope(("training_info", _TRAINING_GRAPHS[inner])))
        while self._graphs:
            self._graph(*self._graphs.popleft())

    def _queue(self, span: Span, scope: _Scope) -> None:
        limits.NESTING.check(scope.depth)
        self._graphs.append((span, scope))
        _GRAPH_COUNT.check(len(self._graphs))

    def _keep(self, scope: _Scope, steps: tuple[str, ...], item: Entry | Other) -> None:
        self.found.append(_Found(scope, steps, item))
        limits.TENSORS.check(len(self.found))

    def _graph(self, span: Span, scope: _Scope) -> None:
        """Collect a graph's tensors. Initializers go first, though the file has them last."""
        before = len(self.found)
        initializers: list[_Found] = []
        try:
            for key, start, end in self._wire.fields(*span):
                if key == _NODE:
                    self._node(start, end, scope)
                elif key in (_INITIALIZER, _SPARSE_INITIALIZER):
                    read = self._tensors.dense if key == _INITIALIZER else self._tensors.sparse
                    item = read(Span(start, end))
                    initializers.append(_Found(scope, (item.name or "initializer",), item))
                    limits.TENSORS.check(len(self.found) + len(initializers))
        finally:
            self.found[before:before] = initializers

    def _function(self, span: Span) -> None:
        scope = _Scope((name := self._name_in(span),))
        for key, start, end in self._wire.fields(*span):
            if key == _FUNCTION_NODE:
                self._node(start, end, scope)
            elif key == _FUNCTION_DEFAULT:
                self._attribute(Span(start, end), _Scope(), name, is_constant=False)

    def _name_in(self, span: Span) -> str:
        found = self._wire.last(span, _NAME, runs=_RUN_TAGS)
        return self._wire.text(*found[_NAME]) if found else ""

    def _node(self, start: int, end: int, scope: _Scope) -> None:
        wire = self._wire
        labels: dict[int, tuple[int, int]] = {}
        attributes = []
        for key, first, after in wire.fields(start, end):
            if key == _ATTRIBUTE:
                if not self._is_skippable(first, after):
                    attributes.append(Span(first, after))
                    limits.TENSORS.check(len(attributes))
            elif _OUTPUT <= key <= _OP_TYPE and after > first and key not in labels:
                labels[key] = first, after
                if key == _OP_TYPE and after - first > 9 and wire.take(first, after) in _QUANTIZED:
                    self.nodes.append(self._described(start, end, wire.text(first, after)))
                    limits.TENSORS.check(len(self.nodes))
        if attributes:
            texts = {key: wire.text(*span) for key, span in labels.items()}
            label = texts.get(_OUTPUT) or texts.get(_NODE_NAME) or texts.get(_OP_TYPE, "node")
            for span in attributes:
                self._attribute(span, scope, label, texts.get(_OP_TYPE) == "Constant")

    def _described(self, start: int, end: int, op_type: str) -> Node:
        wire, inputs, numbers = self._wire, [], {}
        for key, first, after in wire.fields(start, end):
            if key == _INPUT:
                inputs.append(wire.text(first, after))
            elif key == _ATTRIBUTE and (found := wire.last(span := Span(first, after), _INT)):
                numbers[self._name_in(span)] = wire.integer(*found[_INT])
            elif key == _ATTRIBUTE:  # writers that follow proto3 leave out a zero
                numbers[self._name_in(span)] = 0
        return Node(op_type, tuple(inputs), numbers)

    def _is_skippable(self, start: int, end: int) -> bool:
        """Return whether an attribute is short and holds no tensor, whatever its node is."""
        if end - start > _SHORT_BYTES:
            return False
        if (data := self._wire.take(start, end)) in self._skippable:
            return True
        fields = self._wire.fields(start, end, _RUN_TAGS)
        if b"value_" in data or any(key in _TENSOR_OR_GRAPH for key, _, _ in fields):
            return False
        if len(self._skippable) < _MOST_SKIPPABLE:
            self._skippable.add(data)
        return True

    def _attribute(self, span: Span, scope: _Scope, label: str, is_constant: bool) -> None:
        name = self._name_in(span)
        if is_constant and name.startswith("value_"):
            with located(name=label):
                for item in self._literal(span, name):
                    self._keep(scope, (label,), item)
            return
        count = 0
        for key, start, end in self._wire.fields(*span, _RUN_TAGS):
            if key not in _TENSOR_OR_GRAPH:
                continue
            steps = (label, name, str(count)) if key in _REPEATED else (label, name)
            count += 1
            if key in _GRAPHS:
                self._queue(Span(start, end), _Scope(steps, scope.depth + 1))
            else:
                read = self._tensors.dense if key in _DENSE else self._tensors.sparse
                self._keep(scope, (label,) if is_constant else steps, read(Span(start, end)))

    def _literal(self, span: Span, name: str) -> Iterator[Entry | Other]:
        if self._wire.last(span, _REFERENCE, runs=_RUN_TAGS):
            return  # in a function, whose callers give the value
        if name not in _LITERALS:
            yield Other("", "string tensor" if "string" in name else f"constant with {name}")
            return
        dtype, key, rank = _LITERALS[name]
        numbers = Numbers(self._wire.source, key)
        for field in self._wire.fields(*span, _RUN_TAGS):
            if field[0] in (key, tag(key >> 3)):
                numbers.add(field)
            elif field[0] not in _ABOUT_AN_ATTRIBUTE:
                raise DamagedError(f"damaged: its {name} holds another kind of value")
        if (count := numbers.count()) or rank:
            yield Entry.dense("", numbers.array(dtype, (count,) * rank))
        else:  # writers that follow proto3 leave out a lone number that is zero
            yield Entry.dense("", Zeros(dtype, ()))
