"""A named tensor whose values have not been read, with its labels."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from dltensor.arrays.base import Array
from dltensor.model.box import Box
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError
from dltensor.model.info import Shape, TensorInfo
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE, StorageType

# The attribute in which xarray keeps `dims`, where a format has no field for them.
DIMS_ATTRIBUTE = "_ARRAY_DIMENSIONS"
# Other attributes that hold a label for each axis. This one is HDF5's.
_PER_AXIS_ATTRIBUTES = ("DIMENSION_LABELS",)


class Attribute(NamedTuple):
    """A value as JSON would hold it, with the numeric type that it had in its file, if any."""

    value: Any
    dtype: str | None = None
    is_default: bool = False  # a `_FillValue` that fills unwritten chunks, and marks nothing

    @property
    def plain(self) -> Any:
        """The value as NetCDF's readers give it. Its files keep a lone number in a list."""
        is_lone = self.dtype and isinstance(self.value, list) and len(self.value) == 1
        return self.value[0] if is_lone and not isinstance(self.value[0], list) else self.value


NO_ATTRIBUTES: Mapping[str, Attribute] = {}  # shared, since a model has very many entries
Carried: TypeAlias = Literal["strings", "records", "cells", "null"]


class Items(NamedTuple):
    """The values of an array that is not numeric. `read(box)` gives a numpy array of `dtype`.

    Strings are of the dtype `S`, `U`, or object for `str` of any length. Records are structured,
    and their fields may be strings. Cells are objects, each a numpy array. A null is AnnData's
    None, and has no values to read. Threads may read at once. `cells` has each cell as a lazy
    array, in column-major order.
    """

    what: Carried
    dtype: Any
    read: Callable[[Box], NDArray]
    cells: Sequence[Array] = ()


class Opaque(NamedTuple):
    """Something in a file that is not a numeric tensor. `kind` says what, in a listing's words.

    One that has `items` has a `shape`, and is carried to any format whose row lists `items.what`.
    """

    kind: str
    shape: Shape | None = None
    items: Items | None = None
    dims: tuple[str | None, ...] | None = None
    attributes: Mapping[str, Attribute] = NO_ATTRIBUTES

    @property
    def stored_attributes(self) -> Mapping[str, Attribute]:
        """The attributes, with `dims` among them."""
        return _with_dims(self.attributes, self.dims)


def _with_dims(
    attributes: Mapping[str, Attribute], dims: tuple[str | None, ...] | None
) -> Mapping[str, Attribute]:
    return attributes if dims is None else {**attributes, DIMS_ATTRIBUTE: Attribute(list(dims))}


@dataclass(frozen=True, slots=True)
class Entry:
    """A dense tensor is its `data`. A sparse one is the parts that `StorageType` describes.

    `dims` names the axes. `source_format` is the format that stores the values in this dtype, for
    a writer whose metadata describes that. `final_dtype` is what values that were computed in a
    wider type are rounded to, if no other is asked. `markers` are the values that stand for missing
    ones. Make an edited entry with `with_data` or `with_parts`, which keep these labels true.
    """

    name: str
    shape: Shape
    data: Array
    stype: StorageType = DENSE
    indices: Array | None = None
    indptr: Array | None = None
    dims: tuple[str | None, ...] | None = None
    attributes: Mapping[str, Attribute] = field(default_factory=lambda: NO_ATTRIBUTES)
    source_format: str | None = None
    final_dtype: DType | None = None
    markers: tuple[float, ...] = ()

    @staticmethod
    def dense(name: str, data: Array) -> Entry:
        return Entry(name, data.dtype.values_in(data.shape), data)

    def renamed(self, name: str) -> Entry:
        return self if name == self.name else replace(self, name=name)

    def with_data(self, data: Array, axes: Sequence[int | None] | None = None) -> Entry:
        """Return a dense entry of these values, with this one's name and labels.

        If the axes have changed, `axes` says which old one each new one was, or None for a new one.
        """
        return self.with_parts(DENSE, data.dtype.values_in(data.shape), {"data": data}, axes)

    def with_parts(
        self,
        stype: StorageType,
        shape: Shape,
        parts: Mapping[str, Array],
        axes: Sequence[int | None] | None = None,
    ) -> Entry:
        """Return an entry of any storage type, as `with_data` does."""
        data, indices, indptr = parts["data"], parts.get("indices"), parts.get("indptr")
        labels = (self.dims, self.attributes) if axes is None else self._labels_along(axes)
        is_alike = data.dtype == self.dtype
        of_dtype = (self.source_format, self.final_dtype, self.markers) if is_alike else ()
        return Entry(self.name, shape, data, stype, indices, indptr, *labels, *of_dtype)

    def _labels_along(
        self, axes: Sequence[int | None]
    ) -> tuple[tuple[str | None, ...] | None, Mapping[str, Attribute]]:
        """Return `dims` and `attributes` for new axes. Labels go if every axis is new."""

        def along(labels: Sequence[Any], unnamed: Any) -> list[Any]:
            return [unnamed if axis is None else labels[axis] for axis in axes]

        are_lost, attributes = set(axes) == {None}, dict(self.attributes)
        for name in attributes.keys() & _PER_AXIS_ATTRIBUTES:
            if self._has_one_for_each_axis(labels := attributes[name].value):
                attributes[name] = attributes[name]._replace(value=along(labels, ""))
                if are_lost:
                    del attributes[name]
        dims = None if self.dims is None or are_lost else tuple(along(self.dims, None))
        return dims, attributes or NO_ATTRIBUTES

    def _has_one_for_each_axis(self, value: Any) -> bool:
        return isinstance(value, list) and len(value) == len(self.shape)

    def with_attributes(self, attributes: Mapping[str, Attribute]) -> Entry:
        """Return the entry with a file's attributes, of which `_ARRAY_DIMENSIONS` gives `dims`."""
        rest, dims = dict(attributes), None
        names = rest.get(DIMS_ATTRIBUTE, Attribute(None)).value
        if self._has_one_for_each_axis(names) and all(isinstance(n, str | None) for n in names):
            dims = tuple(rest.pop(DIMS_ATTRIBUTE).value)
        is_labelled = attributes or self.attributes or self.dims is not None
        return replace(self, dims=dims, attributes=rest) if is_labelled else self

    @property
    def stored_attributes(self) -> Mapping[str, Attribute]:
        """The reverse of `with_attributes`: the attributes, with `dims` among them."""
        return _with_dims(self.attributes, self.dims)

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
            read_error.detail += "" if read_error.detail.endswith("-x") else "; -x leaves it out"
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
    """Map each tensor that shares its stored values with an earlier one to that one's name."""
    first: dict[Hashable, str] = {}
    ties = {}
    for entry in entries:
        identity = entry.data.identity if entry.stype == DENSE else None
        if identity is not None and first.setdefault(identity, entry.name) != entry.name:
            ties[entry.name] = first[identity]
    return ties
