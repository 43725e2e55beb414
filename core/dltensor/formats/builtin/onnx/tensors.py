"""Parses `TensorProto` and `SparseTensorProto`, without reading their values.

The values may be in external files: one for all of a model's tensors, or one for each.
"""

from __future__ import annotations

import math
import re

from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry
from dltensor.arrays.stored import StoredArray, Unreadable, Zeros
from dltensor.arrays.views import Transposed
from dltensor.files.source import Source
from dltensor.formats.base import Input
from dltensor.formats.builtin.onnx import schema
from dltensor.formats.builtin.onnx.numbers import Numbers
from dltensor.formats.shared.protobuf import VARINT, Span, Wire, tag
from dltensor.kernels import sparse
from dltensor.model import errors, limits
from dltensor.model.box import Box, c_strides
from dltensor.model.dtype import INT64, DType
from dltensor.model.info import Other, Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO

_SEGMENT, _EXTERNAL_DATA, _DATA_LOCATION = tag(3), tag(13), tag(14, VARINT)
_TYPED_FIELD_OF = {form: key for key in schema.TYPED for form in (key, tag(key >> 3))}
_DIMS = (schema.DIMS, tag(1))
_SPARSE_VALUES, _SPARSE_INDICES, _SPARSE_DIMS = tag(1), tag(2), (tag(3, VARINT), tag(3))


class _ExternalFiles:
    def __init__(self, model: Input) -> None:
        self._model = model
        self._found: dict[str, Source | errors.DltError] = {}

    def array(self, keys: dict[str, str], dtype: DType, shape: Shape) -> Array:
        """Return a tensor's external values, which are `Unreadable` if their file is missing."""
        if not (location := keys.get("location")):
            raise errors.DamagedError("damaged: its data is external, but it names no file")
        offset, length = (_number(keys, key) for key in ("offset", "length"))
        if length:
            _check_length(dtype, shape, length)
        if location not in self._found:
            self._found[location] = self._open(location)
        found = self._found[location]
        if isinstance(found, errors.DltError):
            return Unreadable(dtype, shape, found)
        return StoredArray(found, offset, dtype, shape, packed=True)

    def _open(self, location: str) -> Source | errors.DltError:
        what = f'its external data file "{location}"'
        try:
            file = self._model.neighbour(location)
        except errors.NotFoundError as error:
            detail = f"{what} is missing ({error.detail}); it belongs beside the model"
            return errors.NotFoundError(detail, self._model.path)
        if file.head.startswith(b"version https://git-lfs"):
            detail = f"{what} is a Git LFS pointer; run `git lfs pull`"
            return errors.UnknownFormatError(detail, self._model.path)
        return file.source


def _number(keys: dict[str, str], key: str) -> int:
    text = keys.get(key, "0")
    if not re.fullmatch("[0-9]{1,20}", text):
        raise errors.DamagedError(f'damaged: the {key} of its external data is "{text[:40]}"')
    return int(text)


def _check_length(dtype: DType, shape: Shape, length: int) -> None:
    """Raise unless `length` bytes of raw data suit the dtype and shape."""
    if (needed := dtype.nbytes(math.prod(shape))) != length:
        raise errors.DamagedError(
            f"damaged: {shape_text(shape)} of {dtype} needs {needed:,} bytes, but it has {length:,}"
        )


class Tensors:
    """Reads the tensors of one file. The caller gives them their final names."""

    def __init__(self, file: Input) -> None:
        self.wire = Wire(file.source)
        self._external = _ExternalFiles(file)

    def dense(self, span: Span) -> Entry | Other:
        wire = self.wire
        dims: list[int] = []
        last: dict[int, Span] = {}
        typed: dict[int, Numbers] = {}
        external: dict[str, str] = {}
        name = ""
        try:
            for key, start, end in wire.fields(*span, schema.TYPED):
                if key in _DIMS:
                    dims += wire.integers(start, end)
                    limits.RANK.check(len(dims))
                elif key == schema.NAME:
                    name = wire.text(start, end)
                elif field := _TYPED_FIELD_OF.get(key):
                    typed.setdefault(field, Numbers(wire.source, field)).add((key, start, end))
                elif key == _EXTERNAL_DATA:
                    external.update([wire.pair(start, end)])
                elif key in (schema.DATA_TYPE, schema.RAW_DATA, _SEGMENT, _DATA_LOCATION):
                    last[key] = Span(start, end)

            code = wire.integer(*last[schema.DATA_TYPE]) if schema.DATA_TYPE in last else 0
            if code <= 0:
                detail = f"damaged: the tensor at byte {span.start:,} has no data type"
                raise errors.DamagedError(detail)
            if code == schema.STRING:
                return Other(name, "string tensor")
            if code not in schema.DTYPE_OF:
                return Other(name, f"tensor of unknown data type {code}")
            dtype, shape = schema.DTYPE_OF[code], checked_shape(dims)
            raw, numbers = last.get(schema.RAW_DATA), typed.get(schema.FIELD_OF[dtype])
            if _SEGMENT in last:
                error = errors.UnsupportedError("this is only one segment of a tensor")
                array: Array = Unreadable(dtype, shape, error)
            elif _DATA_LOCATION in last and wire.integer(*last[_DATA_LOCATION]):
                array = self._external.array(external, dtype, shape)
            elif raw and (raw.end > raw.start or not numbers):
                _check_length(dtype, shape, raw.end - raw.start)
                array = StoredArray(wire.source, raw.start, dtype, shape, packed=True)
            elif numbers:
                array = numbers.array(dtype, shape)
            elif math.prod(shape):
                if span == wire.whole and not typed:
                    wire.source.require(span.end + dtype.nbytes(math.prod(shape)), "the data")
                detail = f"damaged: it is {shape_text(shape)} of {dtype}, but has no such values"
                array = Unreadable(dtype, shape, errors.DamagedError(detail, wire.source.name))
            else:
                array = Zeros(dtype, shape)
        except errors.DltError as error:
            raise error.locate(name=name or None) from None
        return Entry.dense(name, array)

    def sparse(self, span: Span) -> Entry | Other:
        dims: list[int] = []
        parts: dict[int, Entry | Other] = {}
        for key, start, end in self.wire.fields(*span):
            if key in _SPARSE_DIMS:
                dims += self.wire.integers(start, end)
                limits.RANK.check(len(dims))
            elif key in (_SPARSE_VALUES, _SPARSE_INDICES):
                parts[key] = self.dense(Span(start, end))
        values = parts.get(_SPARSE_VALUES)
        if isinstance(values, Other):
            return values
        indices = parts.get(_SPARSE_INDICES, Entry.dense("", Zeros(INT64, (0,))))
        if values is None or isinstance(indices, Other):
            raise errors.DamagedError(
                f"damaged: the sparse tensor at byte {span.start:,} lacks a part"
            )
        with errors.located(name=values.name):
            shape = checked_shape(dims)
            sparse.check_index_type("indices", indices.dtype)
            is_flat = len(indices.shape) == 1
            coordinates = _unravel(indices.data, shape) if is_flat else Transposed(indices.data)
            found = {"data": values.data, "indices": coordinates}
            return sparse_entry(values.name, COO, shape, found)


def _unravel(positions: Array, shape: Shape) -> Array:
    """Return flat C-order positions as coordinates, with a row for each axis."""

    def divide(box: Box, blocks: list[NDArray], out: NDArray) -> None:
        sparse.check_indices(blocks[0], (math.prod(shape),))
        for row, stride, dim in zip(out, c_strides(shape)[box[0]], shape[box[0]], strict=True):
            row[:] = blocks[0].astype(np.int64) // stride % dim

    sides = len(shape), positions.size
    return Map(divide, [positions], INT64, sides, regions=[lambda box: box[1:]], temporaries=8)
