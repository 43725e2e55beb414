"""Flattens the tree: arrays become tensors, and the other leaves metadata."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import struct
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.stored import StoredArray
from dltensor.files.source import Source
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.flax.markers import CHUNKED, MARKERS
from dltensor.formats.builtin.flax.unpacking import Opaque, Scalar, Unpacker
from dltensor.formats.distinct_names import DistinctNames
from dltensor.model.errors import DamagedError, DltError, UnknownFormatError, located
from dltensor.model.info import Other, checked_shape, shape_text

# What Orbax leaves in the tree for an array that it keeps in a folder of its own.
_PLACEHOLDER = "PLACEHOLDER://"
# The scalars that need no numpy.
_LETTERS = {
    "bool": "?",
    **{f"int{8 << at}": letter for at, letter in enumerate("bhiq")},
    **{f"uint{8 << at}": letter for at, letter in enumerate("BHIQ")},
    **{f"float{16 << at}": letter for at, letter in enumerate("efd")},
}


def read(file: Input) -> Contents:
    if MARKERS.get(file.head[0], ("", 0))[0] not in ("map", "list", "extension"):
        raise UnknownFormatError(f"not a Flax file: it starts with {file.head[:12]!r}")
    unpacker = Unpacker(file.source)
    try:
        root = unpacker.tree()
    except DltError as error:
        with contextlib.suppress(DltError):
            _Flattener(file.contents).branch(unpacker.so_far, ())
        raise error.locate(name=".".join(unpacker.path)[:200] or None) from None
    flattener = _Flattener(Contents(nameless=not _is_branch(root) or isinstance(root, list)))
    if _is_branch(root):
        flattener.branch(root, ())
    else:
        flattener.node(root, (file.stem,))
    return flattener.contents


def _is_branch(node: Any) -> bool:
    return isinstance(node, list) or (isinstance(node, dict) and CHUNKED not in node)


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
            contents.metadata[name] = node
            return
        if isinstance(node, dict):
            with located(name=name):
                node = _joined(node)
        if isinstance(node, Array):
            contents.add(Entry.dense(name, node))
        elif isinstance(node, Opaque):
            contents.others.append(Other(name, node.kind))
        elif isinstance(node, str):
            contents.others.append(Other(name, "placeholder for an array kept outside this file"))
        else:
            value = _value_of(node.array) if isinstance(node, Scalar) else node
            contents.metadata[name] = str(value) if isinstance(value, complex) else value


def _value_of(scalar: StoredArray) -> Any:
    if letter := _LETTERS.get(scalar.dtype.name):
        return struct.unpack(f"<{letter}", scalar.source.read(scalar.offset, scalar.nbytes))[0]
    return scalar.dtype.show(scalar.read_all()).item()


def _joined(node: dict[str, Any]) -> StoredArray | Opaque:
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
    return StoredArray(_Chunks(chunks), 0, chunks[0].dtype, shape)


def _numbered(node: dict[str, Any], key: str) -> list[Any]:
    """A tuple as Flax keeps one: a map with the keys "0", "1" and so on, in any order."""
    items = node.get(key)
    if not isinstance(items, dict) or items.keys() != set(map(str, range(len(items)))):
        raise DamagedError(f'damaged: "{key}" of this chunked array is not numbered from 0')
    return [items[str(number)] for number in range(len(items))]


class _Chunks(Source):
    """The bytes of several arrays, end to end."""

    def __init__(self, chunks: list[StoredArray]) -> None:
        self._chunks, self._source = chunks, chunks[0].source
        self._starts = [0, *itertools.accumulate(chunk.memory_nbytes for chunk in chunks)]
        self.name, self.size = self._source.name, self._starts[-1]
        self.sequential = self._source.sequential

    def announce(self, offset: int, nbytes: int) -> bool:
        return sum(chunk.announce() for chunk in self._chunks) > 0

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            at = bisect.bisect_right(self._starts, offset) - 1
            part = out[: self._starts[at + 1] - offset]
            self._source.read_into(self._chunks[at].offset + offset - self._starts[at], part)
            offset, out = offset + len(part), out[len(part) :]
