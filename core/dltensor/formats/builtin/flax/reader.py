"""Parses msgpack into a tree whose arrays stay in the file, and flattens it to dotted names.

Arrays become tensors, and the other leaves become metadata.
"""

from __future__ import annotations

import contextlib
import math
import struct
from typing import Any, NamedTuple

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Opaque
from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Cursor, Source
from dltensor.formats.base import Contents, DistinctNames, Input
from dltensor.formats.builtin.flax import markers
from dltensor.formats.builtin.flax.markers import MARKERS, ChunkIndex
from dltensor.model import limits
from dltensor.model.dtype import DTYPES, NUMERIC
from dltensor.model.errors import (
    DamagedError,
    DltError,
    LimitError,
    TruncatedError,
    located,
    wrong_format,
)
from dltensor.model.info import Other, checked_shape, shape_text

_VALUES = limits.Limit("the number of values in the tree", 2 * limits.TENSORS.most)
_VALUES_LOOKED_AT = limits.Limit("the number of values before the first array", 10_000)
_WHAT = "the tree"

# What Orbax leaves in the tree for an array that it keeps in a folder of its own.
_PLACEHOLDER = "PLACEHOLDER://"
# The `struct` codes of the scalars that can be read without numpy.
_STRUCT_CODES = {
    "bool": "?",
    **{f"int{8 << at}": letter for at, letter in enumerate("bhiq")},
    **{f"uint{8 << at}": letter for at, letter in enumerate("BHIQ")},
    **{f"float{16 << at}": letter for at, letter in enumerate("efd")},
}


class Scalar(NamedTuple):
    """A numpy scalar, which Flax keeps apart from a 0-d array."""

    array: StoredArray


class Unpacker:
    """A msgpack parser. `path` has the keys down to the current value, even after an error."""

    def __init__(self, source: Source, most_values: limits.Limit = _VALUES) -> None:
        self.cursor = Cursor(source)
        self.path: list[str] = []
        # The top of the tree as far as it has been read, with lists still keyed by number.
        self.partial_tree: dict[str, Any] = {}
        self._open = [self.partial_tree]
        self._most_values = most_values
        self._values = self._text_nbytes = 0

    def tree(self) -> Any:
        root = self._value()
        self.cursor.source.require_end(self.cursor.position, "the tree")
        return root

    def _head(self) -> tuple[str, Any]:
        """Return the next value's family and length, or "plain" and a number or constant."""
        marker = self.cursor.take(1, _WHAT)[0]
        if marker < 0x80 or marker >= 0xE0:
            return "plain", marker if marker < 0x80 else marker - 256
        if marker in markers.CONSTANTS:
            return "plain", markers.CONSTANTS[marker]
        if marker in markers.NUMBERS:
            return "plain", self.cursor.unpack(markers.NUMBERS[marker], _WHAT)[0]
        if marker not in MARKERS:
            raise self._damage("a msgpack value")
        family, length = MARKERS[marker]
        return family, length if isinstance(length, int) else self.cursor.integer(length, _WHAT)

    def _value(self) -> Any:
        self._values += 1
        self._most_values.check(self._values)
        family, found = self._head()
        if family in ("map", "list"):
            return self._children(family, found)
        if family == "text":
            return self._text(found)
        if family == "bytes":
            self.cursor.skip(found, _WHAT)
            return Opaque("bytes")
        return self._extension(found) if family == "extension" else found

    def _children(self, family: str, count: int) -> Any:
        limits.NESTING.check(len(self.path) + 1)
        children: dict[str, Any] = {} if self.path else self.partial_tree
        if self.path:
            self._open[-1][self.path[-1]] = children
        self._open.append(children)
        for number in range(count):
            key = self._key() if family == "map" else str(number)
            self.path.append(key)
            if key in children:
                raise DamagedError("damaged: its key comes twice in one map")
            children[key] = self._value()
            self.path.pop()
        self._open.pop()
        return children if family == "map" else list(children.values())

    def _key(self) -> str:
        family, found = self._head()
        if family not in ("text", "bytes", "plain"):
            raise self._damage("a key")
        return str(found) if family == "plain" else self._text(found)

    def _text(self, nbytes: int) -> str:
        self.cursor.source.require(self.cursor.position + nbytes, _WHAT)
        self._text_nbytes += nbytes
        limits.HEADER_BYTES.check(self._text_nbytes)
        return self.cursor.take(nbytes, _WHAT).decode(errors="surrogateescape")

    def _extension(self, nbytes: int) -> Any:
        code = self.cursor.integer("b", _WHAT)
        end = self.cursor.position + nbytes
        if code in (markers.ARRAY, markers.SCALAR):
            array = self._array(end)
            is_scalar = (
                code == markers.SCALAR and isinstance(array, StoredArray) and not array.shape
            )
            return Scalar(array) if is_scalar else array
        start = self.cursor.skip(nbytes, _WHAT)
        if code == markers.COMPLEX and nbytes == struct.calcsize(layout := ">xxdxd"):
            return complex(*struct.unpack(layout, self.cursor.source.read(start, nbytes)))
        return Opaque(f"msgpack extension {code}")

    def _array(self, end: int) -> Any:
        if self._expect("an array", "list") != 3:
            raise self._damage("an array")
        limits.RANK.check(rank := self._expect("a shape", "list"))
        shape = checked_shape([self._expect("a shape", "plain") for _ in range(rank)])
        name = self._text(self._expect("a dtype", "text", "bytes"))
        self._found_array(name)
        nbytes = self._expect("an array's values", "text", "bytes")
        if self.cursor.position + nbytes != end:
            raise DamagedError(
                f"damaged: its values end at byte {self.cursor.position + nbytes:,}, "
                f"but the record that holds them ends at {end:,}"
            )
        offset = self.cursor.skip(nbytes, "the data")
        if (dtype := DTYPES.get(name)) is None or dtype not in NUMERIC:
            return Opaque(f"array of {name}")
        if (needed := math.prod(shape) * dtype.itemsize) != nbytes:
            raise DamagedError(
                f"damaged: {shape_text(shape)} of {dtype} needs {needed:,} bytes, not {nbytes:,}"
            )
        return StoredArray(self.cursor.source, offset, dtype, shape)

    def _found_array(self, dtype_name: str) -> None:
        """Do nothing. A subclass can stop here, before the values of an array."""

    def _expect(self, what: str, *families: str) -> Any:
        family, found = self._head()
        if family not in families:
            raise self._damage(what)
        return found

    def _damage(self, expected: str) -> DamagedError:
        return DamagedError(f"damaged: expected {expected} before byte {self.cursor.position:,}")


class _ArrayFoundError(Exception):
    """Stops the sniffer at the first array, which only Flax encodes in this way."""


class _Sniffer(Unpacker):
    has_named_key = False

    def _key(self) -> str:
        start = self.cursor.position
        key = super()._key()
        # Any ASCII byte is a number and so a possible key, but it takes no length before it.
        is_text = self.cursor.position - start > len(key) > 0
        self.has_named_key |= is_text and key.isprintable()
        return key

    def _found_array(self, dtype_name: str) -> None:
        raise _ArrayFoundError


def recognizes(file: Input) -> bool:
    """Return whether it is msgpack up to its first array, or else to its end with named keys."""
    sniffer = _Sniffer(file.source, _VALUES_LOOKED_AT)
    try:
        sniffer.tree()
    except _ArrayFoundError:
        return True
    except DamagedError:
        return False
    except (TruncatedError, LimitError):
        pass
    return sniffer.has_named_key


def read(file: Input) -> Contents:
    if MARKERS.get(file.head[0], ("", 0))[0] not in ("map", "list", "extension"):
        raise wrong_format("a Flax file", file.head)
    unpacker = Unpacker(file.source)
    try:
        root = unpacker.tree()
    except DltError as error:
        with contextlib.suppress(DltError):
            _Flattener(file.contents).branch(unpacker.partial_tree, ())
        raise error.locate(name=".".join(unpacker.path)[:200] or None) from None
    flattener = _Flattener(Contents(nameless=not _is_branch(root) or isinstance(root, list)))
    if _is_branch(root):
        flattener.branch(root, ())
    else:
        flattener.node(root, (file.stem,))
    return flattener.contents


def _is_branch(node: Any) -> bool:
    return isinstance(node, list) or (isinstance(node, dict) and markers.CHUNKED not in node)


def _is_plain(node: Any) -> bool:
    if isinstance(node, str):
        return not node.startswith(_PLACEHOLDER)
    return node is None or isinstance(node, int | float)


class _Flattener:
    def __init__(self, contents: Contents) -> None:
        self.contents, self._names = contents, DistinctNames()

    def branch(self, node: Any, path: tuple[str, ...]) -> None:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            self.node(child, (*path, str(key)))

    def node(self, node: Any, path: tuple[str, ...]) -> None:
        is_value = node == {} or (isinstance(node, list) and all(map(_is_plain, node)))
        if _is_branch(node) and not is_value:
            self.branch(node, path)
            return
        contents, name = self.contents, self._names.claim(".".join(path))
        if is_value or _is_plain(node):
            contents.add_metadata({name: node})
            return
        if isinstance(node, dict):
            with located(name=name):
                node = _join_chunks(node)
        if isinstance(node, Array | Opaque):
            contents.add_named(name, node)
        elif isinstance(node, str):
            contents.others.append(Other(name, "placeholder for an array kept outside this file"))
        else:
            value = _value_of(node.array) if isinstance(node, Scalar) else node
            contents.add_metadata({name: str(value) if isinstance(value, complex) else value})


def _value_of(scalar: StoredArray) -> Any:
    if letter := _STRUCT_CODES.get(scalar.dtype.name):
        return struct.unpack(f"<{letter}", scalar.source.read(scalar.offset, scalar.nbytes))[0]
    return scalar.dtype.show(scalar.read_all()).item()


def _join_chunks(node: dict[str, Any]) -> StoredArray | Opaque:
    shape, chunks = checked_shape(_numbered(node, "shape")), _numbered(node, "chunks")
    if chunks and all(isinstance(chunk, Opaque) for chunk in chunks):
        return Opaque(chunks[0].kind)
    if not chunks or not all(isinstance(chunk, StoredArray) for chunk in chunks):
        raise DamagedError("damaged: its chunks are not arrays")
    if len({chunk.dtype for chunk in chunks}) > 1:
        raise DamagedError("damaged: its chunks differ in dtype")
    if (size := sum(chunk.size for chunk in chunks)) != math.prod(shape):
        raise DamagedError(
            f"damaged: {shape_text(shape)} needs {math.prod(shape):,} values, "
            f"but its chunks have {size:,}"
        )
    return StoredArray(_ChunkedSource(chunks), 0, chunks[0].dtype, shape)


def _numbered(node: dict[str, Any], key: str) -> list[Any]:
    """Return the tuple under `key`, which Flax stores as a map with keys "0", "1" and so on."""
    items = node.get(key)
    if not isinstance(items, dict) or items.keys() != set(map(str, range(len(items)))):
        raise DamagedError(f'damaged: "{key}" of this chunked array is not numbered from 0')
    return [items[str(number)] for number in range(len(items))]


class _ChunkedSource(Source):
    """The bytes of several arrays, end to end."""

    def __init__(self, chunks: list[StoredArray]) -> None:
        self._source = chunks[0].source
        self._index = ChunkIndex([(chunk.offset, chunk.memory_nbytes) for chunk in chunks])
        self.name, self.sequential = self._source.name, self._source.sequential
        self.size = sum(chunk.memory_nbytes for chunk in chunks)

    def prefetch(self, offset: int, nbytes: int) -> bool:
        parts = self._index.split(offset, nbytes)
        return sum(self._source.prefetch(at, part.stop - part.start) for at, part in parts) > 0

    def read_into(self, offset: int, out: memoryview) -> None:
        for at, part in self._index.split(offset, len(out)):
            self._source.read_into(at, out[part])
