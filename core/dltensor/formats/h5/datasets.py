"""Datasets as arrays: plain byte ranges where possible, and through the library otherwise."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
from h5py import h5d, h5r, h5s, h5t, h5z

from dltensor.arrays.base import Array, Grid, Scratch
from dltensor.arrays.stored import StoredArray
from dltensor.formats.h5.library import LIBRARY_ERRORS, File, address_of
from dltensor.formats.h5.types import Element, element_of
from dltensor.kernels.bits import swap_bytes
from dltensor.model.box import Box, box_shape, view_of, whole
from dltensor.model.errors import DamagedError, MissingPackageError, UnsupportedError
from dltensor.model.info import Shape, checked_shape
from dltensor.model.lazy import NDArray


def array_of(dataset: Any, file: File, label: object = None) -> Array | str:
    """The values of an `h5py.Dataset` or its id, or words for why it is not a numeric tensor.

    `label` names the dtype of opaque bytes. Call this within `file.explaining()`.
    """
    dataset = getattr(dataset, "id", dataset) if not isinstance(dataset, h5d.DatasetID) else dataset
    element, settings = element_of(dataset.get_type(), label), dataset.get_create_plist()
    if dataset.shape is None:
        return "dataset with no dataspace"
    if isinstance(element, str):
        return element
    layout = settings.get_layout()
    if layout == h5d.VIRTUAL or settings.get_external_count():
        return "dataset stored in other files, which are not followed"
    shape = checked_shape(dataset.shape + element.axes)
    nbytes = math.prod(shape) * element.dtype.itemsize
    # After a user block, a dataset that was never written claims an offset all the same.
    is_written = layout == h5d.CONTIGUOUS and 0 < nbytes == dataset.get_storage_size()
    if is_written and element.verbatim and (offset := dataset.get_offset()) is not None:
        return StoredArray(file.source, offset, element.dtype, shape, big_endian=element.big_endian)
    chunk = settings.get_chunk() + element.axes if layout == h5d.CHUNKED else None
    if _missing_filters(dataset):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # which registers its filters
    reference = h5r.create(dataset, b".", h5r.OBJECT)
    return _LibraryArray(file, reference, element, shape, chunk, address_of(dataset))


class _LibraryArray(Array):
    __slots__ = ("_address", "_chunk", "_element", "_file", "_reference")

    def __init__(
        self,
        file: File,
        reference: Any,
        element: Element,
        shape: Shape,
        chunk: Shape | None,
        address: Hashable,
    ) -> None:
        super().__init__(element.dtype, shape)
        self._file, self._reference, self._element = file, reference, element
        self._chunk, self._address = chunk, address

    @property
    def grid(self) -> Grid:
        return Grid(chunk=self._chunk)

    @property
    def identity(self) -> Hashable | None:
        return (self._file, self._address) if self.size else None

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        rank = len(box) - len(self._element.axes)
        if box_shape(box[rank:]) != self._element.axes:  # the library reads only whole elements
            elements = box[:rank] + whole(self._element.axes)
            with scratch.array(box_shape(elements), self.dtype) as values:
                self.read(elements, values, scratch)
                out[...] = view_of(values, box, skip=rank)
            return
        with self._file.dataset(self._reference) as dataset:
            try:
                self._read_elements(dataset, box[:rank], out)
            except LIBRARY_ERRORS as error:
                _explain_missing_filter(dataset, self._file.source.name)
                raise DamagedError(f"damaged: {error}", self._file.source.name) from error
        if self._element.big_endian and self.dtype.itemsize > 1:
            swap_bytes(out, self.dtype)

    def _read_elements(self, dataset: Any, box: Box, out: NDArray) -> None:
        in_file = in_memory = h5s.ALL
        if box:
            in_file, in_memory = dataset.get_space(), h5s.create_simple(box_shape(box))
            in_file.select_hyperslab(tuple(axis.start for axis in box), box_shape(box))
        as_type = dataset.get_type()
        if not self._element.verbatim:
            # In the file's byte order: asked to swap too, the library forgets to extend the sign.
            plain = np.dtype(self.dtype.name)
            as_type = h5t.py_create(plain.newbyteorder(">") if self._element.big_endian else plain)
        out.fill(0)  # the library leaves unwritten parts alone when the fill time is "never"
        dataset.read(in_memory, in_file, out, as_type)


def _missing_filters(dataset: Any) -> list[int]:
    settings = dataset.get_create_plist()
    numbers = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
    return [number for number in numbers if not h5z.filter_avail(number)]


def _explain_missing_filter(dataset: Any, path: str) -> None:
    """A missing filter is no fault until a read fails, since writers may skip optional ones."""
    for number in _missing_filters(dataset):
        if sys.modules.get("hdf5plugin"):
            raise UnsupportedError(f"HDF5 filter {number} is unknown, even to hdf5plugin", path)
        raise MissingPackageError(
            f"HDF5 filter {number} is not built in; for the common ones: pip install hdf5plugin",
            path,
        )
