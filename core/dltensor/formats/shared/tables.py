"""What Parquet and Arrow share: columns as tensors, read and written in batches by pyarrow.

A column of numbers has rank 1. Lists of equal length, and fixed-shape tensors, add axes.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from dltensor.arrays.base import STREAM, Array, Grid, Move, Scratch, Transfer
from dltensor.arrays.entry import Entry, Items, Opaque
from dltensor.arrays.sinks import MemorySink
from dltensor.arrays.views import Sliced, Transposed
from dltensor.codecs.text import decode_label
from dltensor.files.output import DiskFile
from dltensor.files.syscalls import os_errors
from dltensor.formats import base
from dltensor.formats.base import Contents, DistinctNames, as_text, is_unicode
from dltensor.model.box import Box, box_shape, view_of, whole
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, DltError, UnsupportedError, located
from dltensor.model.info import Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray, np, require
from dltensor.threads import new_lock

# Given a column's number, a row and the values in a row, yields that column's batches from that
# row or an earlier one, each with the number of its first row.
Batches: TypeAlias = Callable[[int, int, int], Iterator[tuple[int, Any]]]

_GROUP_BYTES, _MOST_GROUP_ROWS, _TEXT_BYTES = 16 << 20, 1 << 20, 256
# These describe the columns as they once were, and their libraries trust them.
_OF_OLD_COLUMNS = ("pandas", "huggingface")


def pyarrow(module: str = "") -> Any:
    return require(f"pyarrow.{module}".rstrip("."), "Parquet or Arrow")


@contextmanager
def explaining() -> Iterator[None]:
    """Turn what pyarrow raises for a file that it cannot read into one of our errors."""
    try:
        yield
    except DltError:
        raise
    except pyarrow().ArrowNotImplementedError as error:
        raise UnsupportedError(f"pyarrow cannot read it: {error}") from error
    except (pyarrow().ArrowException, OSError, ValueError) as error:
        raise DamagedError(f"damaged: {' '.join(str(error).split())}") from error


def add_columns(contents: Contents, schema: Any, rows: int, batches: Batches) -> None:
    names = DistinctNames(schema.names)
    for number, field in enumerate(schema):
        with located(name=(name := names.claim(field.name))):
            contents.add_named(name, _column(name, number, field.type, rows, batches))
    pairs = (schema.metadata or {}).items()
    contents.add_metadata({decode_label(key): decode_label(value) for key, value in pairs})


def _is_list(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _column(name: str, number: int, kind: Any, rows: int, batches: Batches) -> Entry | Opaque:
    pa, sides = pyarrow(), list[int | None]()
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    item = getattr(kind, "storage_type", kind)
    while _is_list(item) or pa.types.is_dictionary(item):
        sides += [getattr(item, "list_size", None)] if _is_list(item) else []
        item = getattr(item.value_type, "storage_type", item.value_type)
    is_text = item in (pa.string(), pa.large_string(), pa.string_view())
    if not (
        is_text or pa.types.is_integer(item) or pa.types.is_floating(item) or item == pa.bool_()
    ):
        return Opaque(f"column of {kind}")
    if None in sides and rows:  # the first rows give the lengths, and reading checks the rest
        try:
            sides = list(_flattened(next(batches(number, 0, 0))[1].drop_null(), sides)[1])
        except UnsupportedError:
            return Opaque("column of lists of unequal length, or with nulls")
    shape = checked_shape((rows, *(kind.shape if is_tensor else (n or 0 for n in sides))))
    reader = _ColumnReader(batches, number, sides, shape)
    if is_text:
        return Opaque("strings", shape, Items("strings", np.dtype(object), reader.read))
    array: Array = _Column(reader, DType.parse(item.to_pandas_dtype()), shape)
    axes = (0, *(axis + 1 for axis in kind.permutation or ())) if is_tensor else (0,)
    dims = (None, *kind.dim_names) if is_tensor and kind.dim_names else None
    entry = Entry(name, shape, array, dims=dims)
    return entry if list(axes) == sorted(axes) else entry.with_data(Transposed(array, axes), axes)


def _flattened(batch: Any, sides: list[int | None]) -> tuple[Any, list[int]]:
    """Return a batch's items, and the length of its lists at each depth, which `sides` may fix."""
    pa, found = pyarrow(), list[int]()
    while True:
        batch = getattr(batch, "storage", batch)
        if batch.null_count:
            raise UnsupportedError(
                "it has nulls, which are not values; fill them, or leave it out with -x"
            )
        if pa.types.is_dictionary(batch.type):
            batch = batch.dictionary_decode()
        elif _is_list(batch.type):
            side = sides[len(found)]
            if not pa.types.is_fixed_size_list(batch.type) and len(batch):
                lengths = np.diff(batch.offsets.to_numpy())
                if (lengths != (side := int(lengths[0]) if side is None else side)).any():
                    raise UnsupportedError("its lists are of unequal length; leave it out with -x")
            found.append(side or 0)
            batch = batch.flatten()
        else:
            return batch, found


class _ColumnReader:
    """Holds one batch at a time. Going forward is cheap, and going back starts again."""

    def __init__(
        self, batches: Batches, number: int, sides: list[int | None], shape: Shape
    ) -> None:
        self._batches, self._number, self._sides, self._shape = batches, number, sides, shape
        self._lock = new_lock()
        self.close()

    def close(self) -> None:
        self._rest: Iterator[tuple[int, Any]] = iter(())
        self._start, self._held = 0, None

    def _from(self, row: int, stop: int) -> Any:
        """Return the rows from `row` that one batch has, up to `stop`."""
        if self._held is None or not self._start <= row <= self._start + 2 * len(self._held):
            self.close()
            self._rest = self._batches(self._number, row, math.prod(self._shape[1:]))
        while self._held is None or row >= self._start + len(self._held):
            self._start, self._held = next(self._rest, (0, None))
            if self._held is None:
                raise DamagedError(f"damaged: it ends before row {row:,} of {self._shape[0]:,}")
        return self._held.slice(row - self._start, stop - row)

    def read(self, box: Box, out: NDArray | None = None) -> NDArray:
        out = np.empty(box_shape(box), object) if out is None else out
        row, stop = box[0].start, box[0].stop
        with self._lock, explaining():
            while row < stop:
                batch = self._from(row, stop)
                values = _flattened(batch, self._sides)[0].to_numpy(zero_copy_only=False)
                rows = values.reshape(len(batch), *self._shape[1:])
                out[row - box[0].start :][: len(batch)] = view_of(rows, box, skip=1)
                row += len(batch)
            if stop == self._shape[0] and box[-1].stop == self._shape[-1]:
                self.close()
        return out


class _Column(Array):
    __slots__ = ("_reader",)

    def __init__(self, reader: _ColumnReader, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._reader = reader

    @property
    def grid(self) -> Grid:
        return STREAM

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self._reader.read(box, out)


class TableWriter(base.Writer):
    """Writes each tensor as a column, with its further axes as lists of a fixed size."""

    @abstractmethod
    def opened(self, file: Any, schema: Any) -> AbstractContextManager[Any]:
        """Return pyarrow's writer, which has `write_batch`."""

    def lay_out(self) -> int:
        pa, contents = pyarrow(), self.contents
        first, lead = next(contents.arrays())
        self._rows = (lead.shape or (0,))[0]
        for name, found in list(contents.arrays()):
            shape = found.shape or ()
            if shape and shape[0] == self._rows and 0 not in shape[1:]:
                continue
            why = f"it is {shape_text(shape)}, and a column needs rows that are not empty"
            if shape and shape[0] != self._rows:
                why = f'it has {shape[0]:,} rows, and "{first}" has {self._rows:,}'
            raise UnsupportedError(f"{why}; leave it out with -x", name=name)
        metadata = {}
        for key, value in contents.flat_metadata().items():
            if key in _OF_OLD_COLUMNS or not is_unicode(key + as_text(value)):
                self.drop_metadata(key, "it would not be true of these columns")
            else:
                metadata[key] = as_text(value)
        fields, self._row_nbytes = [], 0
        for name, found in contents.arrays():
            dtype = (
                found.dtype.name if isinstance(found, Entry) else found.items and found.items.dtype
            )
            kind = pa.from_numpy_dtype(dtype) if isinstance(found, Entry) else pa.string()
            kind = pa.binary() if np.dtype(dtype).kind == "S" else kind
            for side in reversed((found.shape or ())[1:]):
                kind = pa.list_(kind, side)
            fields.append((name, kind))
            width = found.dtype.itemsize if isinstance(found, Entry) else _TEXT_BYTES
            self._row_nbytes += width * math.prod((found.shape or ())[1:])
        self._schema = pa.schema(fields, metadata or None)
        return sum(entry.nbytes for entry in contents.entries.values()) + 4096

    def write(self, file: DiskFile, move: Move) -> None:
        step = max(1, min(_MOST_GROUP_ROWS, _GROUP_BYTES // self._row_nbytes))
        with (
            os_errors("write", file.name),
            file.as_file() as out,
            self.opened(out, self._schema) as writer,
        ):
            for start in range(0, self._rows, step):
                writer.write_batch(self._batch(slice(start, min(start + step, self._rows)), move))
        for name, entry in self.contents.entries.items():
            with located(name=name):
                entry.data.verify()

    def _batch(self, rows: slice, move: Move) -> Any:
        pa, entries = pyarrow(), self.contents.entries
        parts = {name: Sliced(entry.data, rows) for name, entry in entries.items()}
        values = {name: np.empty(part.shape, part.dtype.carrier) for name, part in parts.items()}
        move(Transfer(name, part, MemorySink(values[name])) for name, part in parts.items())
        columns = []
        for (name, found), kind in zip(self.contents.arrays(), self._schema.types, strict=True):
            shape = found.shape or ()
            if isinstance(found, Opaque) and found.items:
                with located(name=name):
                    values[name] = found.items.read((rows, *whole(shape[1:]))).astype(object)
            for _ in shape[1:]:
                kind = kind.value_type
            column = pa.array(values[name].reshape(-1), kind)
            for side in reversed(shape[1:]):
                column = pa.FixedSizeListArray.from_arrays(column, side)
            columns.append(column)
        return pa.record_batch(columns, schema=self._schema)
