"""HDF5 datatypes to ours and back.

bfloat16 and float8_e5m2 are written as true HDF5 floats, which any reader widens correctly. HDF5
would misread the largest values of the other small floats as inf or NaN, so they and the other
types that numpy lacks are opaque bytes with a `dtype` attribute, as Keras stores them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from h5py import h5t

from dltensor.arrays.entry import Opaque
from dltensor.model.dtype import DTYPES, NUMERIC, DType
from dltensor.model.info import Shape

LABEL = "dtype"

# name: (exponent bits, mantissa bits)
_FLOATS = {
    "float64": (11, 52),
    "float32": (8, 23),
    "float16": (5, 10),
    "bfloat16": (8, 7),
    "float8_e5m2": (5, 2),
    # HDF5 2 predefines these, one to a byte. They are read, but never written.
    "float8_e4m3fn": (4, 3),
    "float6_e2m3fn": (2, 3),
    "float6_e3m2fn": (3, 2),
    "float4_e2m1fn": (2, 1),
}
_WRITTEN_AS_FLOATS = ("bfloat16", "float8_e5m2")
_COMPLEX_FIELDS = ([b"r", b"i"], [b"real", b"imag"], [b"re", b"im"])
_NOT_TENSORS = {
    h5t.STRING: "strings",
    h5t.COMPOUND: "records",
    h5t.VLEN: "variable-length rows",
    h5t.REFERENCE: "references",
    h5t.OPAQUE: "raw bytes of no stated type",
    h5t.FLOAT: "long doubles, whose layout depends on the machine",
}


class Element(NamedTuple):
    """How a dataset's elements become our values.

    Where `verbatim`, the stored bytes are the values. Otherwise the library has to convert them,
    as for 12-bit integers. `axes` are those that an array type adds to the dataset's.
    """

    dtype: DType
    verbatim: bool = True
    big_endian: bool = False
    axes: Shape = ()


def element_of(h5type: Any, label: object) -> Element | Opaque:
    """Return the element, or what the dataset holds instead of numbers."""
    kind, size = h5type.get_class(), h5type.get_size()
    found: Element | None = None
    if kind == h5t.ARRAY:
        inner = element_of(h5type.get_super(), label)
        if isinstance(inner, Opaque) or not inner.verbatim:
            return Opaque("arrays of values that are not plain numbers")
        return inner._replace(axes=(*h5type.get_array_dims(), *inner.axes))
    if kind == h5t.ENUM:
        pair = range(2) if (size, h5type.get_nmembers()) == (1, 2) else ()
        members = {h5type.get_member_name(i): h5type.get_member_value(i) for i in pair}
        if members != {b"FALSE": 0, b"TRUE": 1}:
            return element_of(h5type.get_super(), label)
        found = Element(DTYPES["bool"])
    elif kind in (h5t.INTEGER, h5t.BITFIELD):
        found = _integer(h5type, kind == h5t.BITFIELD)
    elif kind == h5t.FLOAT:
        found = _float(h5type)
    elif kind == h5t.COMPOUND:
        found = _complex(h5type)
    elif kind == getattr(h5t, "COMPLEX", None) and size in (8, 16):
        found = Element(DTYPES[f"complex{size * 8}"], big_endian=h5type.dtype.byteorder == ">")
    elif kind == h5t.OPAQUE and isinstance(label, str):
        named = DTYPES.get(label)
        found = Element(named) if named and named in NUMERIC and named.itemsize == size else None
    return found or Opaque(_NOT_TENSORS.get(kind, "values of an unusual type"))


def _integer(h5type: Any, is_bitfield: bool) -> Element | None:
    size = h5type.get_size()
    sign = "uint" if is_bitfield or h5type.get_sign() == h5t.SGN_NONE else "int"
    bits = next((bits for bits in (8, 16, 32, 64) if size * 8 <= bits), None)
    if bits is None:
        return None
    verbatim = size * 8 == bits and (is_bitfield or h5type.get_precision() == bits)
    return Element(DTYPES[f"{sign}{bits}"], verbatim, h5type.get_order() == h5t.ORDER_BE)


def _float(h5type: Any) -> Element | None:
    fields, bias, order = h5type.get_fields(), h5type.get_ebias(), h5type.get_order()
    for name, (exponent, mantissa) in _FLOATS.items():
        same = (fields, bias) == _float_layout(exponent, mantissa)
        if same and h5type.get_size() == DTYPES[name].itemsize and order != h5t.ORDER_VAX:
            return Element(DTYPES[name], big_endian=order == h5t.ORDER_BE)
    fits_a_double = fields[2] <= 11 and fields[4] <= 52
    return Element(DTYPES["float64"], verbatim=False) if fits_a_double else None


def _float_layout(exponent: int, mantissa: int) -> tuple[tuple[int, ...], int]:
    return (exponent + mantissa, mantissa, exponent, 0, mantissa), (1 << exponent - 1) - 1


def _complex(h5type: Any) -> Element | None:
    """Return the element of a compound type that is a complex number, as in h5py and MATLAB."""
    members = range(h5type.get_nmembers())
    if [h5type.get_member_name(i).lower() for i in members] not in _COMPLEX_FIELDS:
        return None
    real, imag = (element_of(h5type.get_member_type(i), None) for i in members)
    if isinstance(real, Opaque) or real != imag or real.axes or not real.verbatim:
        return None
    name = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}
    width = real.dtype.itemsize
    layout = (h5type.get_member_offset(0), h5type.get_member_offset(1), h5type.get_size())
    if real.dtype.name not in name or layout != (0, width, 2 * width):
        return None
    return real._replace(dtype=DTYPES[name[real.dtype.name]])


def is_labelled(dtype: DType) -> bool:
    return not dtype.in_numpy and dtype.name not in _WRITTEN_AS_FLOATS


def h5type_for(dtype: DType) -> Any:
    if dtype.name not in _WRITTEN_AS_FLOATS:
        plain = f"V{dtype.itemsize}" if is_labelled(dtype) else dtype.name
        return h5t.py_create(np.dtype(plain), logical=True)
    fields, bias = _float_layout(*_FLOATS[dtype.name])
    h5type = h5t.IEEE_F32LE.copy()
    h5type.set_fields(*fields)  # each step must fit inside what the one before left
    h5type.set_precision(dtype.bits)
    h5type.set_size(dtype.itemsize)
    h5type.set_ebias(bias)
    return h5type
