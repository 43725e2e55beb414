"""NumPy's arrays and scalars, as a pickle spells them, and the bytes that they are made of.

_reconstruct(...) with the state (1, shape, dtype, is_fortran, bytes)
_mareconstruct(...) with that state, a mask's bytes and a fill value
_frombuffer(bytes, dtype, shape, order[, axes])        from protocol 5 on
scalar(dtype, bytes)
dtype("f4", ...) with (version, byte order, subarray, names, fields, size, alignment, flags)

A subclass of ndarray usually adds its own items to the state, or nests the state in another tuple.
"""

from __future__ import annotations

import contextlib
import math
import re
import struct
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Opaque
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Transposed
from dltensor.files.source import MemorySource
from dltensor.formats.shared.pickles.nodes import Call, Global, Long, counts
from dltensor.formats.shared.pickles.storages import Latin1, Storage
from dltensor.model.dtype import NUMERIC
from dltensor.model.errors import DamagedError
from dltensor.model.info import checked_shape, shape_text

_DTYPE_OF = {f"{t.kind[0]}{t.itemsize}" if t.in_numpy else t.name: t for t in NUMERIC}
_NOT_TENSORS = {"O": "objects", "U": "strings", "S": "strings", "M": "dates", "V": "records"}
_STRUCT_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d"} | {
    f"{'u' if code.isupper() else 'i'}{struct.calcsize('<' + code)}": code for code in "bBhHiIqQ"
}
_MOST_SHORT_BYTES, _MOST_STATE_ITEMS = 4096, 16
_HAS_OBJECTS = 1  # among a dtype's flags
_BOOL = Call("numpy.dtype", ("b1",), (3, "|"))
# Classes that add nothing to the meaning of an array's values.
_PLAIN_CLASS = re.compile(r"numpy\.([\w.]+\.)?(ndarray|matrix|memmap|MaskedArray)")


def _either_numpy(name: str) -> tuple[str, str]:
    return f"numpy.core.{name}", f"numpy._core.{name}"


ARRAYS = (*_either_numpy("multiarray._reconstruct"), *_either_numpy("numeric._frombuffer"))
MASKED = ("numpy.ma.core._mareconstruct", "numpy.ma.mrecords._mrreconstruct")
SCALARS = _either_numpy("multiarray.scalar")


def _payload(node: Any) -> tuple[Any, bool]:
    """Return the node that holds the bytes, and whether they are text, as up to protocol 2."""
    match node:
        case Call("_codecs.encode", (text, "latin1" | "latin-1")):
            return text, True
        case Call("builtins.bytes", ()):
            return b"", False
    return node, False


def _decoded(payload: Any, is_text: bool) -> bytes:
    if type(payload) is bytes and not is_text:
        return payload
    if type(payload) is str:  # unless it is text, it is Python 2's bytes
        with contextlib.suppress(UnicodeError):
            return (
                payload.encode("latin-1") if is_text else payload.encode(errors="surrogateescape")
            )
    raise DamagedError("damaged: its data is not bytes")


def short_bytes(node: Any) -> bytes | None:
    """Return the bytes that a node stands for, or None unless it is a few bytes."""
    payload, is_text = _payload(node)
    if type(payload) in (bytes, str) and len(payload) <= _MOST_SHORT_BYTES:
        with contextlib.suppress(DamagedError):
            return _decoded(payload, is_text)
    return None


class Buffers:
    """Makes storages of a pickle's bytes, once each however many arrays name them."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._made: dict[int, tuple[Any, Storage]] = {}

    def storage_of(self, node: Any, nbytes: int | None = None) -> Storage:
        """Return a storage of the node's bytes. `nbytes` is their expected size, if known."""
        payload, is_text = _payload(node)
        if id(payload) not in self._made:
            if type(payload) is Long and payload.kind == ("text" if is_text else "bytes"):
                storage = payload.storage.part(payload.start, payload.nbytes)
                storage = Storage(Latin1(storage, nbytes)) if is_text else storage
            else:
                storage = Storage(MemorySource(memoryview(_decoded(payload, is_text)), self._path))
            self._made[id(payload)] = payload, storage
        return self._made[id(payload)][1]


def _descr(node: Any) -> str:
    """Return a dtype's byte order and code, as in `>f4`. ml_dtypes' types go by name."""
    match node:
        case Call("numpy.dtype", (str(code), *_), (_, str(order), *_)):
            return (order if order == ">" else "|") + code[:40]
        case Call("numpy.dtype", _, (_, _, _, tuple(), *_)):  # it has the names of fields
            return "|V"
        case Call("numpy.dtype", (Global(name), *_), (_, "<" | "|" | "=", *_)):
            return "|" + name.removeprefix("ml_dtypes.")
    return "|?"


def holds_objects(dtype: Any) -> bool:
    """Return whether a dtype's items are, or have fields that are, Python objects."""
    match dtype:
        case Call("numpy.dtype", _, (_, _, _, _, _, _, _, int(flags), *_)):
            return bool(flags & _HAS_OBJECTS)
    return False


def itemsize_of(dtype: Any) -> int | None:
    """Return the bytes in each item of any dtype, or None if the node is not one."""
    match dtype:
        case Call("numpy.dtype", _, (_, _, _, _, _, int(nbytes), *_)) if nbytes >= 0:
            return nbytes
    code = _descr(dtype)[1:]
    if known := _DTYPE_OF.get(code):
        return known.itemsize
    return int(code[1:]) if code[1:].isdecimal() else None


def _state_of(node: Call) -> tuple[Any, ...]:
    """Return the state from the shape on: dtype, order, data and any more; or else ()."""
    outer = node.state[:_MOST_STATE_ITEMS] if type(node.state) is tuple else ()
    for state in (outer, *(item[:_MOST_STATE_ITEMS] for item in outer if type(item) is tuple)):
        for at in range(len(state) - 3):
            if type(state[at]) in (tuple, list) and type(state[at + 1]) is Call:
                return state[at:]
    return ()


def subclass_of(node: Call) -> str | None:
    """Return the name of an array's class, if that may add to the meaning of its values."""
    match node.args:
        case (Global(name), *_) if node.name in (*ARRAYS, *MASKED):
            return None if _PLAIN_CLASS.fullmatch(name) else name
    return None


def objects_in(node: Call) -> list[Any] | None:
    """Return the items of an object array, or None for any other node."""
    match _state_of(node) if node.name in ARRAYS else ():
        case (_, _, _, list() as items, *_):
            return items
    return None


def has_records(node: Call) -> bool:
    return any(_descr(dtype)[1] == "V" for dtype in _state_of(node)[1:2])


def unboxed(node: Any) -> Any:
    """Return the one object in an object array of rank 0, and any other node as it is."""
    if type(node) is Call and len(items := objects_in(node) or []) == 1 and not has_records(node):
        return node if _state_of(node)[0] else items[0]
    return node


def mask_of(node: Call) -> Call:
    """Return a masked array's mask as a plain array's node."""
    match _state_of(node):
        case (dims, _, fortran_order, _, mask, *_):
            return Call(ARRAYS[0], (), (dims, _BOOL, fortran_order, mask))
    raise DamagedError("damaged: a masked array without its mask")


def array_of(node: Call, buffers: Buffers) -> Array | Opaque:
    """Return the array's values, or what it holds instead of numbers."""
    match _state_of(node), node.args:
        case (dims, element, fortran_order, data, *_), _:
            order, axes = "F" if fortran_order else "C", None
        case _, (data, element, dims, "C" | "F" | "K" as order, *_):
            axes = counts(node.args[4]) if len(node.args) > 4 and order == "K" else None
        case _ if kind := subclass_of(node):
            return Opaque(f"array of the class {kind}, which pickles its values in its own way")
        case _:
            raise DamagedError("damaged: a numpy array without its shape, dtype and data")
    descr = _descr(element)
    if (dtype := _DTYPE_OF.get(descr[1:])) is None:
        return Opaque(f"numpy array of {_NOT_TENSORS.get(descr[1:2], descr[1:])}")
    if (shape := counts(dims)) is None or (axes and sorted(axes) != list(range(len(shape)))):
        raise DamagedError("damaged: its shape is not a shape")
    nbytes = math.prod(checked_shape(shape)) * dtype.itemsize
    storage = buffers.storage_of(data, nbytes)
    if storage.nbytes != nbytes:
        raise DamagedError(
            f"damaged: {shape_text(shape)} of {dtype} needs {nbytes:,} bytes, "
            f"but it has {storage.nbytes:,}"
        )
    if order == "F" and len(shape) > 1:
        shape, axes = shape[::-1], tuple(reversed(range(len(shape))))
    stored = StoredArray(storage.source, storage.start, dtype, shape, big_endian=descr[0] == ">")
    return Transposed(stored, axes) if axes else stored


def scalar_of(node: Call) -> bool | int | float | str | None:
    """Return a numpy scalar's value, or None if metadata cannot hold its type."""
    if len(node.args) != 2 or (data := short_bytes(node.args[1])) is None:
        return None
    descr = _descr(node.args[0])
    big, code = descr[0] == ">", _STRUCT_CODES.get(descr[1:])
    if descr[1:2] == "U":
        return data.decode("utf-32-be" if big else "utf-32-le", "replace").rstrip("\0")
    if code and struct.calcsize(f"<{code}") == len(data):
        number: bool | int | float = struct.unpack((">" if big else "<") + code, data)[0]
        return number
    return None
