"""Version 7.3: HDF5 behind the header, with every array's axes reversed.

The attribute `MATLAB_class` says what an object is. A struct is a group; the fields of a struct
array are classless datasets of references into `#refs#`. With `MATLAB_empty`, a dataset holds only
its shape. A sparse matrix is a group of `jc`, `ir` and `data`, with its row count in
`MATLAB_sparse`; the last two are absent if it stores nothing.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import h5py
from h5py import h5d, h5g, h5r

from dltensor.arrays.base import Array, Scratch
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.sparse import read_span, sparse_entry
from dltensor.arrays.stored import Unreadable, Zeros
from dltensor.arrays.views import Sliced, Transposed
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.mat import variables
from dltensor.formats.builtin.mat.variables import Fields, of_class
from dltensor.formats.shared.hdf5 import library
from dltensor.formats.shared.hdf5.datasets import LibraryArray, is_elsewhere, open_dataset
from dltensor.formats.shared.hdf5.types import Element
from dltensor.model import limits
from dltensor.model.box import Box
from dltensor.model.dtype import BOOL, FLOAT64, INT64, DType
from dltensor.model.errors import DamagedError, UnsupportedError, located
from dltensor.model.info import checked_shape
from dltensor.model.lazy import NDArray
from dltensor.model.storage import CSC

_BOOKKEEPING = (b"#refs#", b"#subsystem#")
_NUMBERS = variables.DTYPE_OF_WORD | {"logical": BOOL, "canonical empty": FLOAT64}
_NOT_NUMBERS = {
    "char": variables.TEXT,
    "cell": variables.CELLS,
    "function_handle": variables.FUNCTION_HANDLE,
    "struct": variables.EMPTY_STRUCT,
}
_HALVES = ("real", "imag")
_USER_BLOCK = 512
# Structs that each hold the next one twice would be walked an exponential number of times.
_REVISITS = limits.Limit("the number of fields in structs that were already listed", 10_000)


def read(file: Input) -> Contents:
    file.source.require(_USER_BLOCK + 8, "the start of the HDF5 data")
    walker = _Walker(opened := library.open_file(file.source, file.resources))
    with opened.explaining():
        for link in library.links_of(opened.root):
            if link not in _BOOKKEEPING:
                walker.visit(library.text(link), opened.follow(opened.root, link), 0)
    return walker.contents


class _Walker:
    def __init__(self, file: library.File) -> None:
        self._file, self._fields, self.contents = file, Fields(file.source.size), Contents()
        self._structs: set[Hashable] = set()
        self._revisits = 0

    def visit(self, name: str, target: Any, depth: int) -> None:
        with located(name=name):
            found = target if isinstance(target, Opaque) else self._value(name, target, depth)
        if found:
            self.contents.add_named(name, found)

    def _value(self, name: str, target: Any, depth: int) -> Entry | Array | Opaque | None:
        """Return a tensor or what is there instead, or visit a struct's fields and return None."""
        attributes = {key: found.value for key, found in library.read_attributes(target) if found}
        word = str(attributes.get("MATLAB_class", ""))
        if isinstance(target, h5g.GroupID) and word in ("struct", ""):
            return self._struct(name, target, depth + 1)
        if (
            word == "cell"
            and _holds_references(target)
            and self._fields.has_room(math.prod(target.shape))
        ):
            return variables.cell_array(
                target.shape[::-1], list(map(self._cell, self._elements([target])))
            )
        if word and word not in _NUMBERS:
            return Opaque(_NOT_NUMBERS.get(word, f"{word} object"))
        if isinstance(target, h5g.GroupID):
            return self._sparse(name, target, _NUMBERS[word], attributes.get("MATLAB_sparse"))
        if not isinstance(target, h5d.DatasetID):
            return Opaque("named HDF5 type")
        return self._values(target, _NUMBERS.get(word), attributes.get("MATLAB_empty"))

    def _cell(self, target: Any) -> Array | Opaque | None:
        attributes = {key: found.value for key, found in library.read_attributes(target) if found}
        dtype = _NUMBERS.get(str(attributes.get("MATLAB_class")))
        is_dense = dtype and isinstance(target, h5d.DatasetID)
        return self._values(target, dtype, attributes.get("MATLAB_empty")) if is_dense else None

    def _values(
        self, dataset: Any, dtype: DType | None, is_empty: object = False
    ) -> Array | Opaque:
        """Return a dataset's values in MATLAB's axis order. `dtype` is None if it has no class."""
        stored = open_dataset(dataset, self._file)
        if dtype is None:
            return stored if isinstance(stored, Opaque) else Transposed(stored)
        if isinstance(stored, Opaque):
            values = self._complex_integers(dataset, dtype, stored.kind)
        elif is_empty:
            limits.RANK.check(stored.size)
            if 0 not in (shape := checked_shape(stored.read_all().reshape(-1).tolist())):
                raise DamagedError(f"damaged: it is marked as empty, but its shape is {shape}")
            return Zeros(dtype, shape)
        else:
            is_real = stored.dtype.in_numpy and stored.dtype.kind != "complex"
            values = of_class(dtype, stored) if is_real else stored
        return Transposed(values) if len(values.shape) > 1 else values

    def _complex_integers(self, dataset: Any, dtype: DType, kind: str) -> Array:
        """Return records of two parts as complex values. Any other `kind` is unreadable."""
        if _is_in_this_file(dataset) and dataset.dtype.names == _HALVES:
            return of_class(dtype, *(_Half(self._file, dataset, half) for half in _HALVES))
        error = UnsupportedError(f"its {dtype} values cannot be read: {kind}")
        return Unreadable(dtype, checked_shape(dataset.shape or ()), error)

    def _sparse(self, name: str, group: Any, dtype: DType, rows: object) -> Entry:
        indptr = self._part(group, b"jc", INT64)
        shape = checked_shape((rows, indptr.size - 1))
        count = int(read_span(indptr, shape[1], indptr.size, Scratch())[0])
        parts = {"data": Zeros(dtype, (0,)), "indices": Zeros(INT64, (0,)), "indptr": indptr}
        for role, link, wanted in (("data", b"data", dtype), ("indices", b"ir", INT64)):
            if count or group.links.exists(link):
                part = self._part(group, link, wanted)
                parts[role] = Sliced(part, slice(count)) if part.size > count >= 0 else part
        return sparse_entry(name, CSC, shape, parts)

    def _part(self, group: Any, link: bytes, dtype: DType) -> Array:
        dataset = self._file.follow(group, link)
        part = self._values(dataset, dtype) if isinstance(dataset, h5d.DatasetID) else None
        if not isinstance(part, Array) or len(part.shape) != 1:
            raise DamagedError(f"damaged: this sparse matrix has no list {link.decode()}")
        return part

    def _struct(self, name: str, group: Any, depth: int) -> Opaque | None:
        limits.NESTING.check(depth)
        links = library.links_of(group)
        members = [self._file.follow(group, link) for link in links]
        is_array = bool(members) and all(map(_is_field_of_array, members))
        shapes = {member.shape for member in members} if is_array else {()}
        if len(shapes) > 1:
            raise DamagedError("damaged: the fields of this struct array differ in shape")
        names = self._fields.names(name, shape := shapes.pop(), list(map(library.text, links)))
        if not members or 0 in shape:
            return Opaque(variables.EMPTY_STRUCT)
        if (address := library.address_of(group)) in self._structs:
            self._revisits += len(links) * math.prod(shape)
            _REVISITS.check(self._revisits)
        self._structs.add(address)
        targets = self._elements(members) if is_array else members
        for field, target in zip(names, targets, strict=True):
            self.visit(field, target, depth)
        return None

    def _elements(self, fields: list[Any]) -> Iterator[Any]:
        columns = [h5py.Dataset(field)[...].reshape(-1) for field in fields]
        for references in zip(*columns, strict=True):
            for reference in references:
                if not reference:
                    raise DamagedError("damaged: a field or a cell of it leads nowhere")
                yield h5r.dereference(reference, self._file.root)


def _is_field_of_array(member: Any) -> bool:
    return _holds_references(member) and not h5py.h5a.exists(member, b"MATLAB_class")


def _holds_references(member: Any) -> bool:
    return _is_in_this_file(member) and h5py.check_ref_dtype(member.dtype) is h5py.Reference


def _is_in_this_file(dataset: Any) -> bool:
    """Return whether h5py can read the dataset without opening other files."""
    is_here = isinstance(dataset, h5d.DatasetID) and not is_elsewhere(dataset.get_create_plist())
    return is_here and dataset.shape is not None


class _Half(LibraryArray):
    """The real or imaginary part of complex integers, which are records to HDF5."""

    def __init__(self, file: library.File, dataset: Any, half: str) -> None:
        element, shape = Element(DType.parse(dataset.dtype[half])), checked_shape(dataset.shape)
        super().__init__(file, dataset, element, shape, h5py.Dataset(dataset).chunks)
        self._half = half

    @property
    def identity(self) -> Hashable | None:
        return super().identity and (super().identity, self._half)

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        with self.opened() as dataset:
            out[...] = h5py.Dataset(dataset).fields(self._half)[box]
