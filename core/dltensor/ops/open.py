"""`dltensor.open`: a file as a mapping of tensors that are read only when indexed."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self, Unpack

from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.views import Sliced
from dltensor.engine.mover import Mover
from dltensor.formats.base import ReadKeywords, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.model.dtype import DType
from dltensor.model.errors import located
from dltensor.model.info import Metadata, Other, Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import StorageType
from dltensor.transforms.select import no_such_tensor


class LazyTensor:
    """A tensor in a file. Indexing it reads just that part, as a dense numpy array."""

    def __init__(self, entry: Entry, path: str) -> None:
        self._entry, self._path = entry, path
        self.name: str = entry.name
        self.dtype: DType = entry.dtype
        self.shape: Shape = entry.shape
        self.stype: StorageType = entry.stype
        self.size: int = math.prod(entry.shape)
        self.nbytes: int = entry.nbytes

    def __getitem__(self, index: Any) -> NDArray:
        array = dense_array(self._entry)
        part = array if index is Ellipsis else Sliced(array, index)
        if shared := array.resident():
            pages = shared.segment.mapped_read_only()
            values = np.frombuffer(pages, array.dtype.carrier, array.size, shared.offset)
            return np.asarray(array.dtype.show(values.reshape(array.shape))[index])
        with located(self._path):
            return array.dtype.show(Mover().read(self.name, part))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("a tensor in a file cannot become an array without being read")
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<LazyTensor {self.name!r} {self.dtype} {shape_text(self.shape)} {self.stype}>"


class TensorFile(Mapping[str, LazyTensor]):
    """An open file, shard set or model folder. Threads may read from it at once."""

    def __init__(self, path: str | os.PathLike[str], **reading: Unpack[ReadKeywords]) -> None:
        with ExitStack() as resources:
            contents = open_contents(os.fspath(path), ReadOptions.of(reading), resources)
            self._resources = resources.pop_all()
        self._contents, self._entries = contents, contents.entries
        self.path: str = contents.path
        self.format: str = contents.format
        self.metadata: Metadata = contents.flat_metadata()
        self.others: list[Other] = contents.others

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self._entries:
            raise no_such_tensor(str(name), self._entries).locate(self.path)
        return LazyTensor(self._entries[name], self.path)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TensorFile {self.path!r}: {self.format}, {len(self)} tensors>"


def open(path: str | os.PathLike[str], **reading: Unpack[ReadKeywords]) -> TensorFile:
    """Read the headers of a file, shard index or model folder. No values are read yet."""
    return TensorFile(path, **reading)
