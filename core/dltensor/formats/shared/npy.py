"""One array in NumPy's layout, as both `.npy` files and `.npz` members hold it.

The magic, a version, the header's length, a Python dict literal with `descr`, `fortran_order` and
`shape`, then the data. Specification: the documentation of `numpy.lib.format`.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Carried, Opaque
from dltensor.arrays.fixed_width import MOST_ITEM_BYTES, FixedWidth, bytes_dtype, items_of
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import Transposed
from dltensor.files.source import Source
from dltensor.model import limits
from dltensor.model.dtype import BFLOAT16, DTYPES, NUMERIC, DType
from dltensor.model.errors import DamagedError, UnsupportedError, located, wrong_format
from dltensor.model.info import Change, Shape, checked_shape
from dltensor.model.lazy import np
from dltensor.model.units import abbreviate

if TYPE_CHECKING:
    from dltensor.formats.base import Contents, Input
    from dltensor.formats.shared.pickles.members import PickledMembers

MAGIC = b"\x93NUMPY"

_HEADER = limits.Limit("the npy header's size in bytes", 1 << 20)
# Python's parser is slow, and only the header of an array of records can be longer than this.
_MOST_PARSED, _RECORDS = 512, r"""["']descr["'] ?: ?\["""
# Records with a longer header are only listed. `np.load` refuses them too, by default.
_MOST_PARSED_RECORDS = 10_000
# The dtype of Python objects, as the array's or a field's. The data is then a pickle.
_OBJECTS = rb"""[:,]\s*["'][<>|=]?O\d*["']"""
# Python 2's shapes, such as (2L,). Quoted text is matched so that it is kept.
_LONG_SUFFIX = re.compile(r"""('[^']*'|"[^"]*")|(?<=\d)L(?= ?[,)])""")
_LETTERS = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}
_CODES = {t: f"{_LETTERS[t.kind]}{t.itemsize}" for t in NUMERIC if t.in_numpy}
_DTYPE_OF = {code: dtype for dtype, code in _CODES.items()} | {t.name: t for t in NUMERIC}
# What np.save and MXNet 2 write for types that numpy lacks. A true void starts with "|".
_STAND_INS = {
    "<V2": BFLOAT16,
    "<b2": BFLOAT16,
    "[('bfloat16', '<u2')]": BFLOAT16,
    "<f1": DTYPES["float8_e5m2"],
}
_NOT_TENSORS = {
    "O": "pickled objects",
    "U": "strings",
    "S": "strings",
    "M": "dates",
    "m": "time spans",
    "V": "raw bytes of no stated type",
    "f": "long doubles, whose layout depends on the machine",
    "c": "long doubles, whose layout depends on the machine",
}


def data_start(source: Source, start: int = 0) -> tuple[int, int]:
    """Return the offsets at which the header's text and the data begin."""
    lead = source.read(start, 10)
    if not lead.startswith(MAGIC):
        raise wrong_format("an npy array", lead)
    if lead[6] not in (1, 2, 3):
        raise UnsupportedError(f"npy version {lead[6]}.{lead[7]} is unknown")
    field = lead[8:] if lead[6] == 1 else source.read(start + 8, 4)
    length = int.from_bytes(field, "little")
    _HEADER.check(length)
    return start + 8 + len(field), start + 8 + len(field) + length


def parse(source: Source, start: int = 0) -> tuple[Array | Opaque, int]:
    """Return the array at `start` and the offset of its end, or 0 if that is not known."""
    text_at, data_at = data_start(source, start)
    raw = source.read(start, data_at - start)
    descr, fortran_order, shape = _fields(raw[text_at - start :], is_utf8=raw[6] == 3)
    code = str(descr).lstrip("<>|=")
    dtype = _STAND_INS.get(str(descr)) or _DTYPE_OF.get(code)
    layout, nbytes = (None, 0) if dtype else _item_layout(descr)
    if dtype is None and not 0 < nbytes <= MOST_ITEM_BYTES:
        kind = _NOT_TENSORS.get(code[:1], f"unknown dtype {code[:40]}")
        return Opaque("records" if isinstance(descr, list) else kind, shape if descr else None), 0
    transposed = fortran_order and len(shape) > 1
    stored_shape = shape[::-1] if transposed else shape
    is_swapped = dtype is not None and str(descr)[0] == ">"
    carried = dtype or bytes_dtype(nbytes)
    stored = StoredArray(source, data_at, carried, stored_shape, big_endian=is_swapped)
    array, end = Transposed(stored) if transposed else stored, data_at + stored.stored_nbytes
    what: Carried = "records" if isinstance(descr, list) else "strings"
    return array if dtype else Opaque(what, shape, items_of(what, array, layout)), end


def _item_layout(descr: Any) -> tuple[Any, int]:
    """Return the numpy dtype or code of strings or records, and their size. It is 0 for others."""
    if isinstance(descr, str):
        code = re.fullmatch(r"[<>|=]?([SU])(\d{1,9})", descr)
        return descr, int(code[2]) * (4 if code[1] == "U" else 1) if code else 0
    try:
        layout = np.lib.format.descr_to_dtype(descr)
    except (TypeError, ValueError, LookupError, OverflowError, SyntaxError):
        return None, 0
    return layout, 0 if layout.hasobject or not layout.names else layout.itemsize


def pickle_start(source: Source, start: int = 0) -> int | None:
    """Return where the pickle of the array at `start` begins, or None if it holds no objects."""
    text_at, data_at = data_start(source, start)
    return data_at if re.search(_OBJECTS, source.read(text_at, data_at - text_at)) else None


class ObjectArrays:
    """The arrays of Python objects in one file. The pickle parser is imported for the first."""

    def __init__(self, file: Input) -> None:
        self._file = file
        self._members: PickledMembers | None = None

    def parse(self, name: str, kind: str, source: Source, start: int) -> int:
        """Parse the pickle at `start`, and return its end, or 0 if that was not reached."""
        from dltensor.formats.shared.pickles.members import PickledMembers

        self._members = self._members or PickledMembers(self._file)
        return self._members.parse(name, kind, source, start)

    def add_to(self, contents: Contents, is_whole_file: bool = False) -> None:
        """Add the tensors in the pickles. An array that has none is listed by its kind."""
        if self._members:
            self._members.add_to(contents, is_whole_file)


def _fields(raw: bytes, is_utf8: bool) -> tuple[Any, bool, Shape]:
    whole = raw.decode("utf-8" if is_utf8 else "latin-1", "replace").strip()
    text, most = " ".join(whole.split(None, _MOST_PARSED)), _MOST_PARSED
    if are_records := re.search(_RECORDS, text[:_MOST_PARSED]):
        text, most = whole, _MOST_PARSED_RECORDS  # the spaces in a field's name count
    if len(text) > most:
        if are_records:
            return [], False, ()
        header = None
    else:
        try:
            header = ast.literal_eval(_LONG_SUFFIX.sub(r"\1", text))
        except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
            header = None
    match header:
        case {"descr": str() | list() as descr, "fortran_order": bool(order), "shape": [*dims]}:
            return descr, order, checked_shape(dims)
    raise DamagedError(f"damaged npy header: {text[:80]!r}")


def caveats(dtypes: Iterable[DType]) -> list[Change]:
    """Return a warning if `np.load` needs ml_dtypes for any of these dtypes."""
    foreign = {dtype for dtype in dtypes if not dtype.in_numpy}
    names = abbreviate(sorted(dtype.name for dtype in foreign))
    are_floats = all(dtype.kind == "float" for dtype in foreign)
    way = "--dtype f32" if are_floats else "a --cast of each to a dtype of numpy's"
    message = f"np.load reads {names} only after `import ml_dtypes`; {way} avoids that"
    return [Change("compatibility", message)] if foreign else []


def header_for(dtype: DType, shape: Shape) -> bytes:
    """Return an array's header. A dtype that numpy lacks goes by its name in ml_dtypes."""
    order = "|" if dtype.itemsize == 1 else "<"
    return header(order + _CODES[dtype] if dtype.in_numpy else dtype.name, shape)


def header_and_values(name: str, found: Opaque) -> tuple[bytes, Array]:
    """Return the header of strings or records, and the values to put after it."""
    assert found.items
    assert found.shape is not None
    with located(name=name):
        array = FixedWidth(found.items, found.shape)
        return header(np.lib.format.dtype_to_descr(array.layout), array.shape), array


def header(descr: object, shape: Shape) -> bytes:
    text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape!r}, }}"
    version, width = (1, 2) if len(text) < 65_000 else (2, 4)
    text += " " * (-(len(text) + 9 + width) % 64) + "\n"
    return MAGIC + bytes([version, 0]) + len(text).to_bytes(width, "little") + text.encode()
