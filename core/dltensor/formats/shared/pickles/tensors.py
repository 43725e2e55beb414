"""Gives meaning to the calls that rebuild tensors. Offsets and strides count elements.

_rebuild_tensor(storage, offset, shape, strides)
_rebuild_tensor_v2(those four, requires_grad, hooks[, flags])
_rebuild_tensor_v3(those four, requires_grad, hooks, dtype[, flags])
_rebuild_qtensor(those four, (scheme, scale, zero point[, axis]), ...)
_rebuild_sparse_tensor(layout, (indices, values, shape, ...) or (indptr, indices, values, shape))
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dltensor.arrays import unwritten
from dltensor.arrays.base import Array
from dltensor.arrays.derived import Map, Region
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.formulas import can_negate, negate
from dltensor.arrays.sparse import sparse_entry
from dltensor.arrays.stored import Unreadable
from dltensor.arrays.views import Sliced, astype, span_of, strided_view
from dltensor.formats.shared.pickles import nodes, numpy_objects, scipy_objects
from dltensor.formats.shared.pickles.nodes import REBUILD, Call, Global, Stored
from dltensor.formats.shared.pickles.storages import Storage
from dltensor.model import limits, urls
from dltensor.model.box import Box
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.errors import DamagedError, DltError, LimitError, UnsupportedError
from dltensor.model.info import Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import COO, ROW_SPARSE
from dltensor.model.units import size_text

_PARAMETERS = (
    f"{REBUILD}parameter",
    f"{REBUILD}parameter_with_state",
    "torch.nn.parameter.Parameter",
    "torch.autograd.variable.Variable",
)
_SUBCLASSES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_OLD_CLASS = re.compile(r"torch\.(cuda\.)?[A-Z]\w+Tensor")
_INTEGER = frozenset([int])
_STYPE_OF = {layout: stype for stype, layout in nodes.LAYOUTS.items()}

WRAPPER_SUBCLASS = f"{REBUILD}wrapper_subclass"
QUANTIZED = f"{REBUILD}qtensor"

_FROM_BYTES = "torch.storage._load_from_bytes"


class Tensor(NamedTuple):
    """The node that holds the values, and the Python attributes that came with them."""

    core: Call | Stored
    attributes: Any = None

    @property
    def maker(self) -> str | None:
        """The name of the function that rebuilds it. A bare storage has none."""
        return self.core.name if isinstance(self.core, Call) else None


class Builder:
    """Makes entries, once for each node. `read_inner` parses a storage saved as bytes."""

    def __init__(self, path: str, big_endian: bool, read_inner: Callable[[Storage], Any]) -> None:
        self._big_endian, self._read_inner = big_endian, read_inner
        self._buffers = numpy_objects.Buffers(path)
        self._folder = os.path.dirname(urls.shown(path)) or "."
        self._repeated_nbytes = 0
        # By `id`, so each keeps its node alive.
        self._built: dict[int, tuple[Any, Entry | Opaque]] = {}
        self._substitutes: dict[int, tuple[Any, Any]] = {}

    def tensor_in(self, node: Any) -> Tensor | None:
        """Return the tensor or array in a node, unwrapping parameters and subclasses, or None."""
        attributes = None
        for _ in range(limits.NESTING.most):
            if type(node) is not Call:
                return Tensor(node) if type(node) is Stored else None
            if node.name in _MAKERS and numpy_objects.objects_in(node) is None:
                return Tensor(node, attributes)
            match node:
                case Call(name, (inner, *_)) | Call(name, (), (inner, *_)) if name in _PARAMETERS:
                    attributes = node.args[3] if len(node.args) > 3 else attributes
                    node = inner
                case Call(name, (Global(maker), _, tuple() as args, state)) if name in _SUBCLASSES:
                    node, attributes = self._substitute(node, Call(maker, args)), state
                case Call("jax._src.array._reconstruct_array", (Global(maker), _, state, _)):
                    node = self._substitute(node, Call(maker, (), state))
                case Call(name, (), (Stored(), *_) as state) if _OLD_CLASS.fullmatch(name):
                    node = self._substitute(node, Call(f"{REBUILD}tensor", tuple(state[:4])))
                case Call("copyreg._reconstructor", (Global(kind), *_), state) if (
                    kind in scipy_objects.CLASSES
                ):
                    node = self._substitute(node, Call(kind, (), state))
                case _:
                    return None
        return None

    def _substitute(self, node: Any, other: Any) -> Any:
        return self._substitutes.setdefault(id(node), (node, other))[1]

    def as_object(self, tensor: Tensor) -> Any:
        """Return a node that has only the tensor's attributes, to walk like any object."""
        return self._substitute(tensor.core, Call(nodes.TENSOR_SUBCLASS, (), tensor.attributes))

    def mask_of(self, masked: Call) -> Tensor:
        return Tensor(self._substitute(masked, numpy_objects.mask_of(masked)))

    def has_built(self, tensor: Tensor) -> bool:
        return id(tensor.core) in self._built

    def build(self, tensor: Tensor, name: str = "") -> Entry | Opaque:
        """Return the tensor's entry, or what it holds instead. A repeat keeps its first name."""
        core = tensor.core
        if (built := self._built.get(id(core))) is None:
            made = self._whole(core) if isinstance(core, Stored) else _MAKERS[core.name](self, core)
            entry = made if isinstance(made, (Entry, Opaque)) else Entry.dense(name, made)
            built = self._built[id(core)] = core, entry
        return built[1]

    def plain(self, node: Any) -> Array | None:
        """Return the values of a plain tensor of numbers, or None for any other node."""
        tensor = self.tensor_in(node)
        made = self.build(tensor) if tensor and tensor.maker in _PLAIN_MAKERS else None
        return made.data if isinstance(made, Entry) else None

    def _part(self, node: Any, role: str) -> Array:
        """Return a plain tensor that is a part of another, such as its scales or indices."""
        if (part := self.plain(node)) is None:
            raise DamagedError(f"damaged: its {role} is not a plain tensor")
        return part

    def _stored(self, node: Any) -> Stored:
        if type(node) is Call and node.name == _FROM_BYTES and node.args:
            storage = self._buffers.storage_of(node.args[0])
            if id(storage) not in self._substitutes:
                self._substitute(storage, self._read_inner(storage))
                storage.source.drop_cache()
            node = self._substitutes[id(storage)][1]
        if type(node) is not Stored:
            raise DamagedError("damaged: it has no storage")
        return node

    def _whole(self, node: Any) -> Array | Opaque:
        stored = self._stored(node)
        return self._view(Call("", (stored, 0, (stored.count,), (1,))))

    def _view(self, call: Call, element: Any = None) -> Array | Opaque:
        """Build a view from the first four arguments. `element` is an untyped storage's dtype."""
        if len(call.args) < 4 or not nodes.is_count(offset := call.args[1]):
            raise DamagedError("damaged: it needs a storage, an offset, a shape and strides")
        stored = self._stored(call.args[0])
        shape, strides, span, size = _geometry(call.args[2], call.args[3])
        unit = nodes.ELEMENT_OF.get(stored.kind)
        dtype = unit if element is None else _dtype(element)
        if unit is None or dtype is None:
            return _unknown(element or Global(stored.kind))
        storage, width = stored.find(stored.key), dtype.itemsize
        if (needed := (stored.first + stored.count) * unit.itemsize) > storage.nbytes:
            raise DamagedError(
                f'damaged: its storage "{stored.key}" is too short: it has {storage.nbytes:,} '
                f"bytes of {needed:,}"
            )
        if span and (offset + span) * width > stored.count * unit.itemsize:
            raise DamagedError(
                f"damaged: the view ends at element {offset + span:,}, past its storage "
                f'"{stored.key}", which has {stored.count * unit.itemsize // width:,}'
            )
        if dtype is nodes.FLOAT4:
            was_packed_along_rows = not shape or shape[-1] == 1 or strides[-1] == 1 or not size
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
            strides = (*(2 * stride for stride in strides[:-1]), 1)
            if not was_packed_along_rows:
                return _unreadable(dtype, shape, "its pairs of values do not run along its rows")
        # The allowance is the file's, since each further view costs it only a few bytes.
        if size > span:
            if (repeated := self._repeated_nbytes + (size - span) * width) > unwritten.MOST_BYTES:
                most = size_text(unwritten.MOST_BYTES)
                error = LimitError(f"it repeats {span:,} stored values to over the limit of {most}")
                return Unreadable(dtype, shape, error)
            self._repeated_nbytes = repeated
        start = stored.first * unit.itemsize + offset * width if span else 0
        source, start = storage.view(start, span * width, min(size, span) * width)
        return strided_view(source, start, dtype, shape, strides, big_endian=self._big_endian)

    def _dense(self, call: Call) -> Array | Opaque:
        more = list(call.args[6:8])
        is_untyped = call.name.endswith("v3")
        if is_untyped and not (more and type(more[0]) is Global):
            raise DamagedError("damaged: it has no dtype")
        array = self._view(call, more.pop(0) if is_untyped else None)
        if isinstance(array, Opaque) or not more:
            return array
        flags = {flag for flag, is_set in nodes.fields(more[0], 16).items() if is_set}
        if flags - {"conj", "neg"} or ("neg" in flags and not can_negate(array.dtype)):
            return _unreadable(array.dtype, array.shape, f"it has the flags {sorted(flags)}")
        neg, conj = "neg" in flags, "conj" in flags and array.dtype.kind == "complex"
        return negate(array, real=neg, imaginary=neg != conj) if neg or conj else array

    def _quantized(self, call: Call) -> Array | Opaque:
        if len(call.args) < 5:
            raise DamagedError("damaged: it is quantized, but has no scale")
        shape, kind = _shape(call.args[2]), self._stored(call.args[0]).kind
        if kind not in nodes.QUANTIZED_STORAGES:
            return _unreadable(FLOAT32, shape, f"it is quantized in a {kind}")
        stored = self._view(call)
        assert isinstance(stored, Array)
        match call.args[4]:
            case (Global("torch.per_tensor_affine"), float(scale), int(zero)) if abs(zero) < 2**32:
                return _dequantize_per_tensor(stored, scale, zero)
            case (Global(scheme), Call() as scales, Call() as zeros, int(axis)) if (
                scheme.startswith("torch.per_channel_affine") and 0 <= axis < len(shape)
            ):
                terms = self._part(scales, "scales"), self._part(zeros, "zero points")
                if any(term.shape != (shape[axis],) for term in terms):
                    raise DamagedError(f"damaged: it needs {shape[axis]:,} scales and zero points")
                usual = ("float32", "float64", "int32", "int64")
                if terms[0].dtype in usual[:2] and terms[1].dtype in usual:
                    return _dequantize_per_channel(stored, *terms, axis)
        return _unreadable(FLOAT32, shape, "its quantization scheme is unknown")

    def _sparse(self, call: Call) -> Entry | Array:
        match call.args:
            case (Call(nodes.GET_LAYOUT, (str(layout),)) | Global(layout), tuple(data)):
                stype = _STYPE_OF.get(layout)
            case _:
                raise DamagedError("damaged: it is sparse, but has no layout")
        roles = ("indices", "data") if stype == COO else ("indptr", "indices", "data")
        if len(data) <= len(roles):
            raise DamagedError(f"damaged: it needs {', '.join(roles)} and a shape")
        parts = {role: self._part(node, role) for role, node in zip(roles, data, strict=False)}
        shape, values = _shape(data[len(roles)]), parts["data"]
        for role, most in unwritten.MOST_INDEX_BYTES.items():
            if role in parts and _repeated_nbytes(parts[role]) > most:
                detail = f"its {role} repeat stored values to over the limit of {size_text(most)}"
                return Unreadable(values.dtype, shape, LimitError(detail))
        if stype == COO and len(shape) > 1 and parts["indices"].shape[:-1] == (1,):
            stype, parts["indices"] = ROW_SPARSE, Sliced(parts["indices"], 0)
        elif not stype or not shape or len(values.shape) > 1:
            reason = f"it is {layout} with blocks, batches or dense axes; save it with to_dense()"
            return _unreadable(values.dtype, shape, reason)
        with _unnamed():
            return sparse_entry("", stype, shape, parts)

    def _without_values(self, call: Call) -> Array | Opaque:
        reason = "it is a meta tensor, which has no values"
        args = call.args[:3]
        if call.name == WRAPPER_SUBCLASS:
            reason, args = "only its class can make its values from its attributes", args[1:]
            if call.args and getattr(call.args[0], "name", "").startswith("torch.distributed."):
                reason = f"the ranks each have a piece of it, so name their folder, {self._folder}"
        if len(args) < 2:
            raise DamagedError("damaged: it needs a dtype and a shape")
        dtype = _dtype(args[0])
        return _unreadable(dtype, _shape(args[1]), reason) if dtype else _unknown(args[0])

    def _from_device(self, call: Call) -> Array | Opaque:
        """Read the CPU copy that a device without storages saves, perhaps in a wider dtype."""
        if len(call.args) < 2:
            raise DamagedError("damaged: it needs values and a dtype")
        array, dtype = self._part(call.args[0], "data"), _dtype(call.args[1])
        return astype(array, dtype) if dtype else _unknown(call.args[1])

    def _numpy(self, call: Call) -> Array | Opaque:
        return numpy_objects.array_of(call, self._buffers)

    def _scipy(self, call: Call) -> Entry | Opaque:
        with _unnamed():
            return scipy_objects.matrix_of(call, self.plain)


@contextlib.contextmanager
def _unnamed() -> Iterator[None]:
    """Clear the tensor's name from errors, for a caller who knows it to fill in."""
    try:
        yield
    except DltError as error:
        error.name = None
        raise


def _affine(stored: NDArray, scale: NDArray, zero: NDArray) -> Any:
    """Return `(stored - zero) * scale`, in the terms' types, as `Tensor.dequantize` rounds it."""
    steps = np.subtract(stored, zero, dtype=zero.dtype, casting="unsafe")
    return np.multiply(steps, scale, dtype=scale.dtype, casting="unsafe")


def _dequantize_per_tensor(stored: Array, scale: float, zero: int) -> Array:
    def formula(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        with np.errstate(all="ignore"):
            out[...] = _affine(blocks[0], np.array(scale, np.float32), np.array(zero, np.int64))

    return Map(formula, [stored], FLOAT32, stored.shape, key=(scale, zero), temporaries=16)


def _dequantize_per_channel(stored: Array, scales: Array, zeros: Array, axis: int) -> Array:
    def formula(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        scale, zero = (term.reshape(-1, *[1] * (out.ndim - axis - 1)) for term in blocks[1:])
        with np.errstate(all="ignore"):
            out[...] = _affine(blocks[0], scale, zero.astype(np.float32))

    regions: list[Region] = [tuple, *[lambda box: (box[axis],)] * 2]
    inputs = stored, scales, zeros
    return Map(formula, inputs, FLOAT32, stored.shape, regions=regions, temporaries=16)


def _repeated_nbytes(view: Array) -> int:
    strides = (found := view.repetition()) and found.strides
    return view.dtype.nbytes(view.size - span_of(view.shape, strides)) if strides else 0


def _shape(node: Any) -> Shape:
    if (dims := nodes.counts(node)) is None:
        raise DamagedError("damaged: its shape is not a list of sizes")
    return checked_shape(dims)


def _geometry(shape: Any, strides: Any) -> tuple[Shape, Shape, int, int]:
    """Return a view's shape, strides, span and size. Most are cached, since they recur."""
    is_short = type(shape) is type(strides) is tuple and len(shape) == len(strides) <= 8
    if is_short and _INTEGER.issuperset(map(type, shape + strides)):  # and so can be hashed
        return _usual_geometry(shape, strides)
    return _checked_geometry(shape, strides)


def _checked_geometry(shape_node: Any, strides_node: Any) -> tuple[Shape, Shape, int, int]:
    shape, strides = _shape(shape_node), nodes.counts(strides_node)
    if strides is None or len(strides) != len(shape):
        raise DamagedError(f"damaged: its strides do not suit the shape {shape_text(shape)}")
    return shape, strides, span_of(shape, strides), math.prod(shape)


_usual_geometry = functools.lru_cache(256)(_checked_geometry)


def _dtype(node: Any) -> DType | None:
    return nodes.DTYPE_OF.get(node.name) if type(node) is Global else None


def _unknown(dtype: Any) -> Opaque:
    what = f"unknown dtype {dtype.name}" if type(dtype) is Global else "no dtype"
    return Opaque(f"tensor of {what}")


def _unreadable(dtype: DType, shape: Shape, reason: str) -> Array:
    return Unreadable(dtype, shape, UnsupportedError(f"{reason}; leave it out with -x"))


_Maker = Callable[[Builder, Call], Entry | Array | Opaque]
_PLAIN_MAKERS: dict[str, _Maker] = {
    **{f"{REBUILD}tensor{version}": Builder._dense for version in ("", "_v2", "_v3")},
    **dict.fromkeys(numpy_objects.ARRAYS, Builder._numpy),
}
_MAKERS: dict[str, _Maker] = {
    **_PLAIN_MAKERS,
    **dict.fromkeys(numpy_objects.MASKED, Builder._numpy),
    **dict.fromkeys(scipy_objects.CLASSES, Builder._scipy),
    QUANTIZED: Builder._quantized,
    f"{REBUILD}sparse_tensor": Builder._sparse,
    f"{REBUILD}sparse_csr_tensor": Builder._sparse,
    f"{REBUILD}meta_tensor_no_storage": Builder._without_values,
    WRAPPER_SUBCLASS: Builder._without_values,
    f"{REBUILD}device_tensor_from_numpy": Builder._from_device,
    f"{REBUILD}device_tensor_from_cpu_tensor": Builder._from_device,
    f"{REBUILD}xla_tensor": Builder._from_device,
    _FROM_BYTES: Builder._whole,
}
