"""Gives a caller's tensors the form of an opened file, for `save` and `diff`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from dltensor.arrays.base import Array, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import FileSink
from dltensor.arrays.stored import MemoryArray, StoredArray
from dltensor.engine.mover import Mover
from dltensor.files.output import temporary_file
from dltensor.formats.base import Contents
from dltensor.model.errors import CollisionError, UsageError, located
from dltensor.model.lazy import np
from dltensor.ops.lazy import LazyTensor
from dltensor.ops.open import TensorFile
from dltensor.ops.placement import entry_of_tensor
from dltensor.tensor.mxtensor import MXTensor

NOT_NAMED = 'tensors must map names to tensors, as in {"weight": array}'


def files_behind(tensors: Iterable[Any]) -> list[Contents]:
    """Return the open files that lazy tensors come from, each once."""
    lazy = (tensor for tensor in tensors if isinstance(tensor, LazyTensor))
    return list({id(file): file._contents for t in lazy for file, _ in t._stored()}.values())


def contents_of(tensors: Mapping[str, Any]) -> Contents:
    if isinstance(tensors, TensorFile):
        return tensors._contents
    contents = Contents()
    for name, tensor in tensors.items():
        contents.add(entry_of(name, tensor))
    contents.sources = [each for file in files_behind(tensors.values()) for each in file.sources]
    return contents


def entry_of(name: str, tensor: Any) -> Entry:
    if not isinstance(name, str):
        raise UsageError(NOT_NAMED)
    if isinstance(tensor, LazyTensor):
        return tensor._entry.renamed(name)
    with located(name=name):
        if isinstance(tensor, Mapping) and not hasattr(tensor, "tocoo"):  # as SciPy's dok has
            raise UsageError('it is a mapping; flatten it into names such as "model.weight"')
        if type(tensor) in (np.ndarray, np.memmap):  # directly, so that no byte order needs a copy
            return Entry.dense(name, MemoryArray(tensor))
        return entry_of_tensor(name, MXTensor(tensor))


def spooled(
    pairs: Iterable[Any], folder: str | None, threads: int | None, resources: ExitStack
) -> tuple[Contents, Contents | None]:
    """Copy each tensor to a temporary file as it comes, since a header needs them all.

    Return them, and the first open file that any came from.
    """
    contents, origin = Contents(), None
    file, mover = (
        resources.enter_context(temporary_file(folder, 0)),
        Mover(threads, None, 0, folder),
    )

    def stored(name: str, array: Array) -> Array:
        file.truncate((offset := file.size + -file.size % 64) + array.memory_nbytes)
        mover([Transfer(name, array, FileSink(file, offset, array))])
        return StoredArray(file, offset, array.dtype, array.shape)

    def add(pair: Any) -> Contents | None:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"{NOT_NAMED}, or be pairs of a name and a tensor")
        entry, files = entry_of(*pair), files_behind(pair[1:])
        if entry.name in contents.entries:
            raise CollisionError("two tensors have this name", name=entry.name)
        parts = {role: stored(entry.name, part) for role, part in entry.parts.items()}
        contents.add(entry.with_parts(entry.stype, entry.shape, parts))
        for each in files:
            each.check_unchanged()
        return files[0] if files else None

    # A loop's own variable would hold a tensor while the next is made.
    for found in map(add, pairs):
        origin = origin or found
    return contents, origin
