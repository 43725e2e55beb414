"""NumPy's arrays and scalars, as a pickle spells them, and the bytes that they are made of.

_reconstruct(...) with the state (1, shape, dtype, is_fortran, bytes)
_frombuffer(bytes, dtype, shape, order[, axes])        from protocol 5 on
scalar(dtype, bytes)
dtype("f4", ...) with the state (version, byte order, ...)
"""

from __future__ import annotations

import contextlib
import math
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
_MOST_SHORT_BYTES = 4096


def _either_numpy(name: str) -> tuple[str, str]:
    return f"numpy.core.{name}", f"numpy._core.{name}"


ARRAYS = (*_either_numpy("multiarray._reconstruct"), *_either_numpy("numeric._frombuffer"))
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
        case Call("numpy.dtype", (Global(name), *_), (_, "<" | "|" | "=", *_)):
            return "|" + name.removeprefix("ml_dtypes.")
    return "|?"


def objects_in(node: Call) -> list[Any] | None:
    """Return the items of an object array, or None for any other node."""
    match node.state:
        case (*_, list() as items) if node.name in ARRAYS:
            return items
    return None


def array_of(node: Call, buffers: Buffers) -> Array | Opaque:
    """Return the array's values, or what it holds instead of numbers."""
    match node:
        case Call(state=(*_, dims, element, fortran_order, data)):
            order, axes = "F" if fortran_order else "C", None
        case Call(args=(data, element, dims, "C" | "F" | "K" as order, *_)):
            axes = counts(node.args[4]) if len(node.args) > 4 and order == "K" else None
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
