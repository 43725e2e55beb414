"""Names the axes of a file's arrays after their dimension scales, as the NetCDF library does."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5r, h5s

from dltensor.arrays.derived import concatenate
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.opaque import joined_items
from dltensor.arrays.stored import MemoryArray
from dltensor.formats.base import Contents
from dltensor.formats.shared.groups import dims_of
from dltensor.formats.shared.hdf5 import library
from dltensor.formats.shared.hdf5.scales import NOT_A_COORDINATE, PLACEHOLDER
from dltensor.model import limits
from dltensor.model.box import Box, box_shape
from dltensor.model.info import Other, Shape

_PADDING = limits.Limit("the number of values that a NetCDF variable is padded with", 1 << 36)


class _Scale(NamedTuple):
    path: str
    length: int
    is_unlimited: bool


class _Variable(NamedTuple):
    """`scales` has a key of `Dimensions._scales` for each axis, or None."""

    scales: list[Hashable]
    shape: Shape
    fill: Any


class Dimensions:
    """Gathers the scales during a walk, since a variable may come before its own."""

    def __init__(self, file: library.File) -> None:
        self._file = file
        self._scales: dict[Hashable, _Scale] = {}  # by address, and by NetCDF's number
        self._variables: dict[str, _Variable] = {}
        self._placeholders: list[_Scale] = []
        self.is_netcdf = h5a.exists(file.root, b"_NCProperties")

    @property
    def are_used(self) -> bool:
        return bool(self.is_netcdf or self._variables)

    def note(self, dataset: Any, path: str) -> bool:
        """Return whether a dataset is only the placeholder of a dimension."""
        is_scale = h5a.exists(dataset, b"CLASS") and library.is_scale(dataset)
        if not dataset.shape or not (is_scale or h5a.exists(dataset, b"DIMENSION_LIST")):
            return False
        attributes, rank = h5py.HLObject(dataset).attrs, len(dataset.shape)
        grows = [most == h5s.UNLIMITED for most in dataset.get_space().get_simple_extent_dims(True)]
        keys: list[Hashable] = []
        try:
            if not is_scale:
                listed = attributes["DIMENSION_LIST"]
                keys = [self._address(refs[-1]) if len(refs) else None for refs in listed]
            else:
                scale = _Scale(path, dataset.shape[0], grows[0])
                keys = [library.address_of(dataset)]
                self._scales.setdefault(keys[0], scale)
                if "_Netcdf4Dimid" in attributes:
                    self._scales[int(attributes["_Netcdf4Dimid"])] = scale
                if library.text(attributes.get("NAME", "")).startswith(PLACEHOLDER):
                    self._placeholders.append(scale)
                    self.is_netcdf = True
                    return True
                keys = keys if rank == 1 else list(map(int, attributes["_Netcdf4Coordinates"]))
            fill = h5py.Dataset(dataset).fillvalue if any(grows) else None
        except (
            *library.LIBRARY_ERRORS,
            AttributeError,
        ):  # copying a dataset leaves dead references
            return False
        if len(keys) == rank:
            self._variables[path] = _Variable(keys, dataset.shape, fill)
        return False

    def _address(self, reference: Any) -> Hashable:
        return library.address_of(h5r.dereference(reference, self._file.root))

    def apply(self, contents: Contents) -> None:
        axes = {
            path: [self._scales.get(k) for k in v.scales] for path, v in self._variables.items()
        }
        lengths: dict[str, int] = {}
        for path, scales in axes.items():
            for scale, length in zip(scales, self._variables[path].shape, strict=True):
                if scale:
                    lengths[scale.path] = max(lengths.get(scale.path, 0), length)
        for path, scales in axes.items():
            found, (_, shape, fill) = (
                contents.entries.get(path) or contents.opaque.get(path),
                self._variables[path],
            )
            if found is None or found.shape != shape:
                continue
            names = [scale and scale.path.rpartition("/")[2] for scale in scales]
            for axis, scale in enumerate(scales):
                if scale and scale.is_unlimited:
                    contents.unlimited.add(scale.path.rpartition("/")[2])
                    if self.is_netcdf and fill is not None and shape[axis] < lengths[scale.path]:
                        found = _padded(found, axis, lengths[scale.path], fill)
            dims = dims_of(names, found.shape or ())
            if isinstance(found, Entry):
                contents.entries[path] = replace(found, dims=tuple(dims) if dims else found.dims)
            else:
                contents.opaque[path] = found._replace(dims=tuple(dims) if dims else found.dims)
        if self._placeholders:
            _restore_names(contents)
        contents.others += (
            Other(scale.path, f"NetCDF dimension of {scale.length:,}, with no values")
            for scale in self._placeholders
            if scale.path not in lengths
        )


def _padded(found: Entry | Opaque, axis: int, length: int, fill: Any) -> Entry | Opaque:
    """Return a variable as long as the longest along an unlimited dimension, as NetCDF reads it."""
    shape = found.shape or ()
    rest = (*shape[:axis], length - shape[axis], *shape[axis + 1 :])
    _PADDING.check(math.prod(rest))
    if isinstance(found, Entry):
        if not found.dtype.in_numpy:
            return found
        padding = MemoryArray(np.broadcast_to(np.array(fill, found.dtype.name), rest))
        return found.with_data(concatenate([found.data, padding], axis))
    if (items := found.items) is None:
        return found

    def blanks(box: Box) -> Any:
        return np.full(box_shape(box), "" if items.what == "strings" else 0, items.dtype)

    return joined_items(
        [found, found._replace(shape=rest, items=items._replace(read=blanks))], axis
    )


def _restore_names(contents: Contents) -> None:
    taken = {*contents.entries, *contents.opaque}

    def true(path: str) -> str:
        group, slash, name = path.rpartition("/")
        restored = group + slash + name.removeprefix(NOT_A_COORDINATE)
        return path if restored in taken else restored

    contents.entries = {true(path): e.renamed(true(path)) for path, e in contents.entries.items()}
    contents.opaque = {true(path): found for path, found in contents.opaque.items()}
    contents.others = [other._replace(name=true(other.name)) for other in contents.others]
