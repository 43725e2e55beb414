"""A named tensor whose values have not been read."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from dltensor.arrays.base import Array
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError
from dltensor.model.info import Shape, TensorInfo
from dltensor.model.storage import DENSE, StorageType


@dataclass(frozen=True, slots=True)
class Entry:
    """A dense tensor is its `data`; a sparse one is the parts that `StorageType` describes."""

    name: str
    shape: Shape
    data: Array
    stype: StorageType = DENSE
    indices: Array | None = None
    indptr: Array | None = None

    @staticmethod
    def dense(name: str, data: Array) -> Entry:
        return Entry(name, data.dtype.values_in(data.shape), data)

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def parts(self) -> dict[str, Array]:
        parts = {"data": self.data, "indices": self.indices, "indptr": self.indptr}
        return {role: part for role, part in parts.items() if part is not None}

    @property
    def read_error(self) -> DltError | None:
        if self.indices is None:
            return self.data.read_error
        return next(filter(None, (part.read_error for part in self.parts.values())), None)

    def check_readable(self) -> None:
        if read_error := self.read_error:
            read_error.detail += "; -x leaves it out"
            raise read_error.locate(name=self.name)

    @property
    def nbytes(self) -> int:
        indices, indptr = self.indices, self.indptr
        return (
            self.data.nbytes + (indices.nbytes if indices else 0) + (indptr.nbytes if indptr else 0)
        )

    @property
    def dense_nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    @property
    def info(self) -> TensorInfo:
        stored = None if self.stype == DENSE else self.data.size
        return TensorInfo(self.name, self.dtype, self.shape, self.nbytes, self.stype, stored)


def find_ties(entries: Iterable[Entry]) -> dict[str, str]:
    """For each tensor that shares its stored values with an earlier one, that one's name."""
    first: dict[Hashable, str] = {}
    ties = {}
    for entry in entries:
        identity = entry.data.identity if entry.stype == DENSE else None
        if identity is not None and first.setdefault(identity, entry.name) != entry.name:
            ties[entry.name] = first[identity]
    return ties
