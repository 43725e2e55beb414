"""Datasets as arrays: read from the source where possible, and through the library otherwise."""

from __future__ import annotations

import math
from typing import Any

from h5py import Dataset, h5d

from dltensor.arrays.base import Array
from dltensor.arrays.chunked import CHUNK_BYTES
from dltensor.arrays.stored import StoredArray
from dltensor.formats.shared.hdf5.chunks import ChunkedDataset, can_index
from dltensor.formats.shared.hdf5.converted import LibraryArray
from dltensor.formats.shared.hdf5.filters import can_undo
from dltensor.formats.shared.hdf5.library import File
from dltensor.formats.shared.hdf5.types import element_of
from dltensor.model.info import checked_shape


def is_elsewhere(settings: Any) -> bool:
    return bool(settings.get_layout() == h5d.VIRTUAL or settings.get_external_count())


def array_of(dataset: Any, file: File, label: object = None) -> Array | str:
    """The values of an `h5py.Dataset` or its id, or words for why it is not a numeric tensor.

    `label` names the dtype of opaque bytes. Call this within `file.explaining()`.
    """
    dataset = dataset.id if isinstance(dataset, Dataset) else dataset
    element, settings = element_of(dataset.get_type(), label), dataset.get_create_plist()
    if is_elsewhere(settings):  # first, since even a virtual dataset's shape comes from them
        return "dataset stored in other files, which are not followed"
    if dataset.shape is None:
        return "dataset with no dataspace"
    if isinstance(element, str):
        return element
    layout = settings.get_layout()
    shape = checked_shape(dataset.shape + element.axes)
    nbytes = math.prod(shape) * element.dtype.itemsize
    # After a user block, a dataset that was never written claims an offset all the same.
    is_written = layout == h5d.CONTIGUOUS and 0 < nbytes == dataset.get_storage_size()
    if is_written and element.verbatim and (offset := dataset.get_offset()) is not None:
        return StoredArray(file.source, offset, element.dtype, shape, big_endian=element.big_endian)
    chunk = settings.get_chunk() + element.axes if layout == h5d.CHUNKED else None
    array = LibraryArray(file, dataset, element, shape, chunk)
    is_ours = element.verbatim and can_undo(array.filters) and can_index(dataset, file.user_block)
    if chunk and is_ours and math.prod(chunk) * element.dtype.itemsize <= CHUNK_BYTES.most:
        return ChunkedDataset(array, chunk)
    return array
