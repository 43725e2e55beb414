"""`LazyTensor`, and the edits of it that read nothing until the result is indexed or saved."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dltensor.arrays import derived
from dltensor.arrays.base import Array, DiskLayout, Scratch, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sinks import MemorySink
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.stored import MemoryArray
from dltensor.arrays.views import Sliced, astype
from dltensor.engine.mover import Mover
from dltensor.files.shm import Segment
from dltensor.formats.base import Contents
from dltensor.kernels.bits import as_bytes
from dltensor.kernels.cast import Overflow
from dltensor.model.box import Box, c_strides, whole
from dltensor.model.dtype import NUMERIC, DType, DTypeLike
from dltensor.model.errors import DltError, UsageError, located
from dltensor.model.indexing import axis_order, integers, parse_basic_index
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE, StorageType
from dltensor.threads import cached_property
from dltensor.transforms import geometry
from dltensor.transforms.edits import Edits, PlanContext
from dltensor.transforms.stages import plan_tensors

if TYPE_CHECKING:
    from dltensor.ops.open import TensorFile

_QUICK_BYTES = 1 << 20
# Linux allows a process 65,530 by default. Past our share of them, parts are read.
_MOST_MAPPINGS = 10_000


class LazyTensor:
    """A tensor in a file, or an edit of such tensors. Indexing it reads just that part.

    `lazy[...]`, `T`, `transpose`, `reshape` and `astype` give lazy tensors, which `save` streams.
    `dims` names the axes, or is None. `attributes` are the tensor's own metadata.
    """

    def __init__(self, make: Callable[..., Entry], *operands: Any) -> None:
        # A pickle holds this recipe and not the entry, whose files are open in this process alone.
        self._make, self._operands = make, operands
        self._made: Entry | None = None
        entry = self._entry
        self.name: str = entry.name
        self.dtype: DType = entry.dtype
        self.shape: Shape = entry.shape
        self.ndim: int = len(entry.shape)
        self.stype: StorageType = entry.stype
        self.size: int = math.prod(entry.shape)
        self.nbytes: int = entry.nbytes
        self.dims: tuple[str | None, ...] | None = entry.dims
        self.attributes: Mapping[str, Any] = {k: v.plain for k, v in entry.attributes.items()}

    @property
    def _entry(self) -> Entry:
        if self._made is None:
            operands = (x._entry if isinstance(x, LazyTensor) else x for x in self._operands)
            self._made = self._make(*operands)
        return self._made

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_plain_rows"} | {"_made": None}

    @cached_property
    def _plain_rows(self) -> _PlainRows | None:
        if self._make is not in_file or self.stype != DENSE or self.dtype not in NUMERIC:
            return None
        array, found = self._entry.data, self._entry.data.on_disk()
        if not (found and self.size and self.shape) or found.strides != c_strides(self.shape):
            return None
        return None if isinstance(found.file, Segment) else _PlainRows(array, found)

    def _stored(self) -> Iterator[tuple[TensorFile, str]]:
        """Yield the file and the name of each stored tensor that this one is made from."""
        if self._make is in_file:
            yield self._operands[0], self._operands[1]
        for operand in self._operands:
            yield from operand._stored() if isinstance(operand, LazyTensor) else ()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with ExitStack() as stack:
            for file, name in self._stored():
                stack.enter_context(located(file.path))
                stack.enter_context(file._contents.watching(name))
            yield

    def __getitem__(self, index: Any) -> NDArray:
        """Read a part, as a dense numpy array. The first index may be a list of rows."""
        if self._plain_rows and (rows := self._plain_rows.read(index)) is not None:
            return rows
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if isinstance(first, list | range) or (getattr(first, "shape", None) and self.shape):
            return self._rows(np.asarray(first), rest)
        array = dense_array(self._entry)
        part = array if index is Ellipsis else Sliced(array, index)
        if (kept := _kept_values(array)) is not None:
            return np.asarray(kept[index])
        with self._reading():
            return array.dtype.show(Mover().read(self.name, part))

    def _rows(self, rows: NDArray, rest: list[Any]) -> NDArray:
        """Gather rows. Each is read once, in the file's order, and neighbours together."""
        count = len(self)
        if rows.dtype == bool and rows.shape == (count,):
            rows = np.flatnonzero(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise IndexError("rows are chosen by integers, or by one bool for each")
        if len(strays := rows[(rows < -count) | (rows >= count)]):
            raise IndexError(f"index {strays[0]} is out of range for axis 0 of size {count}")
        wanted, places = np.unique(rows.astype(np.int64) % max(count, 1), return_inverse=True)
        array = Sliced(dense_array(self._entry), (slice(None), *rest))
        out = np.empty((len(wanted), *array.shape[1:]), array.dtype.carrier)
        starts = [*np.flatnonzero(np.diff(wanted, prepend=-2) != 1).tolist(), len(wanted)]
        runs = (
            (Sliced(array, slice(int(wanted[a]), int(wanted[a]) + b - a)), MemorySink(out[a:b]))
            for a, b in itertools.pairwise(starts)
        )
        with self._reading():
            Mover()(Transfer(self.name, *run) for run in runs)
        return array.dtype.show(out[places.reshape(rows.shape)])

    @property
    def lazy(self) -> _Slicer:
        """Index this to take a part without reading it, as in `t.lazy[:32000]`."""
        return _Slicer(self)

    @property
    def T(self) -> LazyTensor:
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> LazyTensor:
        """Reorder the `axes`, as numpy does. With none, reverse them."""
        return LazyTensor(_transposed, self, integers(axes) or tuple(range(self.ndim))[::-1])

    def reshape(self, *shape: int | Sequence[int]) -> LazyTensor:
        """Give the same values in C order another `shape`, of which one side may be -1."""
        return LazyTensor(_reshaped, self, integers(shape))

    def astype(self, dtype: DTypeLike, overflow: Overflow = "error") -> LazyTensor:
        """Cast to `dtype`. `overflow` says what becomes of a value that does not fit."""
        return LazyTensor(_cast, self, DType.parse(dtype), overflow)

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

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Read the whole tensor into new memory on the CPU, and export that."""
        from dltensor.tensor.mxtensor import MXTensor

        if copy is False:
            raise BufferError("a tensor in a file cannot be exported without being read")
        values = self[...]
        return MXTensor(values if values.flags.writeable else values.copy()).__dlpack__(**options)

    def __repr__(self) -> str:
        shape = shape_text(self.shape, self.dims)
        return f"<LazyTensor {self.name!r} {self.dtype} {shape} {self.stype}>"


class _PlainRows:
    """Reads a few rows of a plain local tensor with one call, sparing the planner's cost."""

    def __init__(self, array: Array, found: DiskLayout) -> None:
        self._file, self._offset, self._dtype = found.file, found.offset, array.dtype.to_numpy()
        self._rows, self._row = range(array.shape[0]), array.shape[1:]
        self._row_nbytes = array.memory_nbytes // array.shape[0]
        # From half of a tensor on, the general path compares its checksum.
        self._most = min(_QUICK_BYTES // self._row_nbytes, (array.shape[0] - 1) // 2)

    def read(self, index: Any) -> NDArray | None:
        """Return None for any index that this does not serve."""
        if isinstance(index, slice):
            rows = self._rows[index]
            if rows.step != 1 or not 0 < len(rows) <= self._most:
                return None
            first, out = rows.start, np.empty((len(rows), *self._row), self._dtype)
        elif isinstance(index, int | np.integer) and not isinstance(index, bool):
            if not self._most or not -len(self._rows) <= index < len(self._rows):
                return None
            first, out = self._rows[index], np.empty(self._row, self._dtype)
        else:
            return None
        try:
            self._file.read_into(self._offset + first * self._row_nbytes, as_bytes(out).data)
            self._file.check_unchanged()
        except DltError:
            return None  # the general path says what is wrong
        return out


_kept_mappings: weakref.WeakSet[object] = weakref.WeakSet()


def _kept_values(array: Array) -> NDArray | None:
    """Map a kept model's tensor anew, so that a write to the result reaches nothing else."""
    found = array.on_disk()
    if not (found and array.size and isinstance(found.file, Segment)):
        return None
    if len(_kept_mappings) >= _MOST_MAPPINGS:
        return None
    _kept_mappings.add(pages := found.file.mapped(found.offset, array.memory_nbytes))
    strides = [stride * array.dtype.itemsize for stride in found.strides]
    values: NDArray = np.ndarray(array.shape, array.dtype.carrier, np.asarray(pages), 0, strides)
    return array.dtype.show(values)


class _Slicer:
    def __init__(self, tensor: LazyTensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> LazyTensor:
        return LazyTensor(_sliced, self._tensor, index if isinstance(index, tuple) else (index,))


def in_file(file: TensorFile, name: str) -> Entry:
    return file._contents.entries[name]


def _sliced(entry: Entry, index: geometry.Index) -> Entry:
    entry = geometry.unpacked(entry)
    _, axes, shape = parse_basic_index(index, entry.shape)
    if entry.stype == DENSE or 0 in shape:
        return entry.with_data(Sliced(dense_array(entry), index), axes)
    return geometry.sliced(entry, index)


def _transposed(entry: Entry, axes: Shape) -> Entry:
    return geometry.transposed(geometry.unpacked(entry), axis_order(axes, entry.shape))


def _reshaped(entry: Entry, shape: Shape) -> Entry:
    return geometry.reshaped(geometry.unpacked(entry), shape)


def _cast(entry: Entry, dtype: DType, overflow: str) -> Entry:
    edits = Edits.parse(None, (), (), dtype, None, overflow, None)
    (plan,) = plan_tensors(PlanContext(edits, NUMERIC, Contents(entries={entry.name: entry})))
    return plan.result


def _entry_of(operand: Entry | NDArray) -> Entry:
    if not isinstance(operand, Entry):
        return Entry.dense("array", MemoryArray(np.asarray(operand)))
    return operand.with_data(dense_array(operand))


def _joined(axis: int, is_new: bool, *operands: Entry | NDArray) -> Entry:
    if not (entries := list(map(_entry_of, operands))):
        raise UsageError("there are no tensors to join")
    first, rank = entries[0], len(entries[0].shape) + is_new
    if not -rank <= axis < rank:
        raise UsageError(f"there is no axis {axis} to join {shape_text(first.shape)} along")
    axis %= rank

    def others(entry: Entry) -> tuple[DType, int, list[int]]:
        return (
            entry.dtype,
            len(entry.shape),
            [n for at, n in enumerate(entry.shape) if is_new or at != axis],
        )

    for entry in (entry for entry in entries if others(entry) != others(first)):
        a, b = (f'"{e.name}" is {e.dtype} {shape_text(e.shape)}' for e in (first, entry))
        raise UsageError(f"cannot join along axis {axis}: {a}, and {b}")
    if is_new:
        entries = [_sliced(entry, (*[slice(None)] * axis, None)) for entry in entries]
    return entries[0].with_data(derived.concatenate([entry.data for entry in entries], axis))


def concatenate(tensors: Iterable[LazyTensor | NDArray], axis: int = 0) -> LazyTensor:
    """Join `tensors` of one dtype along an `axis` that they have, without reading them."""
    return LazyTensor(partial(_joined, axis, False), *tensors)


def stack(tensors: Iterable[LazyTensor | NDArray], axis: int = 0) -> LazyTensor:
    """Join `tensors` of one dtype and shape along a new `axis`, without reading them."""
    return LazyTensor(partial(_joined, axis, True), *tensors)


def _mapped(fn: Callable[..., Any], dtype: DType | None, *operands: Entry | NDArray) -> Entry:
    if not (entries := list(map(_entry_of, operands))):
        raise UsageError("map_blocks needs a tensor")
    first = entries[0]
    for entry in (entry for entry in entries if entry.shape != first.shape):
        a, b = (f'"{e.name}" is {shape_text(e.shape)}' for e in (first, entry))
        raise UsageError(f"map_blocks needs tensors of one shape: {a}, and {b}")
    if dtype is None:
        with np.errstate(all="ignore"):
            samples = (np.ones((1,) * len(e.shape), e.dtype.to_numpy()) for e in entries)
            dtype = DType.parse(np.asarray(fn(*samples)).dtype)
    wanted = dtype

    def compute(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        result = np.asarray(fn(*(e.dtype.show(b) for e, b in zip(entries, blocks, strict=True))))
        if result.shape != out.shape:
            raise UsageError(
                f"map_blocks is elementwise, and the function turned a block of "
                f"{shape_text(out.shape)} into {shape_text(result.shape)}"
            )
        astype(MemoryArray(result), wanted).read(whole(out.shape), out, Scratch())

    inputs = [entry.data for entry in entries]
    values = derived.Map(compute, inputs, dtype, first.shape, temporaries=4 * dtype.itemsize)
    return replace(first.with_data(values), source_format=None)


def map_blocks(
    fn: Callable[..., NDArray], *tensors: LazyTensor | NDArray, dtype: DTypeLike | None = None
) -> LazyTensor:
    """Apply an elementwise `fn` to numpy blocks of `tensors` of one shape, as they are read.

    Blocks come in any order and size, on any thread. The result is cast to `dtype`; by default that
    is the dtype that `fn` gives for a block of ones.
    """
    return LazyTensor(partial(_mapped, fn, None if dtype is None else DType.parse(dtype)), *tensors)
