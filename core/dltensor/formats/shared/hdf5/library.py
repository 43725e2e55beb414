"""Opens a source with the HDF5 library, works around its faults, and converts attributes."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5g, h5l, h5o, h5r

from dltensor.arrays.entry import Attribute, Opaque
from dltensor.codecs.text import decode_label
from dltensor.files.source import Source, SourceFile
from dltensor.formats.base import as_text, is_unicode
from dltensor.formats.shared.hdf5.types import element_of
from dltensor.model.errors import DamagedError, DltError, UnsupportedError, UsageError, wrong_format
from dltensor.threads import new_lock

# What h5py raises for an object that it cannot make sense of.
LIBRARY_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)

_METADATA_CACHE_BYTES = 2 << 20
_MOST_SOFT_LINKS = 16  # the library's own limit
_ONE_CHUNK_CACHED = {"rdcc_nslots": 1, "rdcc_nbytes": 1 << 40, "rdcc_w0": 1.0}

# Dimension scales point at other objects by address, which means nothing in another file.
_BOOKKEEPING = {"DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Coordinates", "_Netcdf4Dimid"}
_BOOKKEEPING |= {"_NCProperties", "_nc3_strict"}
OF_SCALES = _BOOKKEEPING | {"CLASS", "NAME"}
# An object's attributes are numbered in 16 bits; this leaves room for our own. Tests shrink it.
MOST_ON_AN_OBJECT = 65_000
_MOST_AXES = 32


def limit_cache(file: Any) -> None:
    """Shrink the metadata cache, which counts sizes on disk but takes many times that."""
    config = file.id.get_mdc_config()
    config.min_size = config.initial_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)


def address_of(object_id: Any) -> Hashable:
    """Return an identity that is the same for every link to one object."""
    address: Hashable = h5g.get_objinfo(object_id).objno
    return address


def links_of(group: Any) -> list[bytes]:
    """Return the names in a group: in order of creation where that is kept, or else sorted.

    We sort them, since HDF5 1.14 crashes if a read fails while it is gathering them to sort.
    """
    found: list[tuple[int, bytes]] = []

    def note(name: bytes, info: Any) -> None:
        found.append((info.corder if info.corder_valid else 0, name))

    group.links.iterate(note, info=True, order=h5.ITER_NATIVE)
    return [name for _, name in sorted(found)]


class _GcPause:
    """Holds off the garbage collector while any thread is inside.

    h5py keeps its one lock while it waits for a read, and needs it to free any of its objects. A
    collection on a thread that is fetching for that read would therefore wait for ever.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = new_lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = gc.isenabled()
                gc.disable()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._was_on and not self._inside:
                gc.enable()

    def after_fork(self) -> None:
        """End the pause, since the threads that were inside stayed in the parent."""
        if self._inside and self._was_on:
            gc.enable()
        self._inside = 0


_GC_PAUSE = _GcPause()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_GC_PAUSE.after_fork)


class File:
    """An open file. `handle` is h5py's, and `root` is the low-level id of its top group."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._lock = new_lock()
        self._open: tuple[Any, Any] | None = None
        with self.explaining():
            # A file object takes no lock, so a file that a writer still has open can be read.
            self.handle = h5py.File(SourceFile(source), "r", **_ONE_CHUNK_CACHED)
            # The library would otherwise close the file after Python has gone, and call into it.
            self.close = weakref.finalize(self, self.handle.close)
            self.root = self.handle["/"].id
            self.user_block: int = self.handle.userblock_size
            limit_cache(self.handle)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn whatever the library raises into one of our errors. Every use goes inside this."""
        try:
            with _GC_PAUSE if self.source.sequential else contextlib.nullcontext():
                yield
        except DltError:
            raise
        except LIBRARY_ERRORS as error:
            if size := re.search(r"stored_eof = (\d+)", str(error)):
                self.source.require(int(size[1]), "the HDF5 data")
            if "signature not found" in str(error):
                head = self.source.read(0, min(self.source.size, 12))
                raise wrong_format("an HDF5 file", head) from None
            if "driver should be used" in str(error):
                detail = "one piece of a split HDF5 file; join the pieces with h5repack"
                raise UnsupportedError(detail, self.source.name) from None
            raise DamagedError(f"damaged HDF5 file: {error}", self.source.name) from error

    @contextlib.contextmanager
    def dataset(self, reference: Any) -> Iterator[Any]:
        """Open a dataset for exclusive use. Only the latest stays open, as each has a cache."""
        with self._lock, self.explaining():
            if not self.root.valid:
                raise UsageError("the file has been closed", self.source.name)
            if self._open is None or self._open[0] is not reference:
                self._open = reference, h5r.dereference(reference, self.root)
            yield self._open[1]

    def follow(self, group: Any, path: bytes) -> Any:
        """Return the id of the object at a path from `group`, or an `Opaque` for a bad link.

        Soft links are resolved here, since the library would follow one on into another file.
        """
        steps, hops = _steps(path), 0
        while steps:
            step = steps.pop()
            if not isinstance(group, h5g.GroupID) or not group.links.exists(step):
                return Opaque("dead link")
            kind = group.links.get_info(step).type
            if kind == h5l.TYPE_HARD:
                group = h5o.open(group, step)
            elif kind != h5l.TYPE_SOFT:
                return Opaque("link to another file, which is not followed")
            elif (hops := hops + 1) > _MOST_SOFT_LINKS:
                return Opaque("loop of links")
            else:
                target = group.links.get_val(step)
                group = self.root if target.startswith(b"/") else group
                steps += _steps(target)
        return group


def _steps(path: bytes) -> list[bytes]:
    """Return the steps of a path, last first."""
    return [step for step in reversed(path.split(b"/")) if step not in (b"", b".")]


def open_file(source: Source, resources: contextlib.ExitStack) -> File:
    """Open the HDF5 file that `source` holds, after a user block or not."""
    file = File(source)
    resources.callback(file.close)
    return file


def text(raw: str | bytes) -> str:
    return decode_label(raw.encode(errors="surrogateescape") if isinstance(raw, str) else raw)


def is_scale(object_id: Any) -> bool:
    stated = h5py.HLObject(object_id).attrs.get("CLASS")
    return isinstance(stated, str | bytes) and text(stated) == "DIMENSION_SCALE"


def read_attributes(object_id: Any) -> Iterator[tuple[str, Attribute | None]]:
    """Yield each attribute by name, with None for one that metadata cannot hold."""
    if not h5py.h5a.get_num_attrs(object_id):
        return
    attributes = h5py.AttributeManager(h5py.HLObject(object_id))
    names = list(attributes)
    unwanted = OF_SCALES if "CLASS" in names and is_scale(object_id) else _BOOKKEEPING
    for name in names:
        if name not in unwanted:
            try:
                yield text(name), _plain(_value_of(attributes, name))
            except LIBRARY_ERRORS:
                yield text(name), None


def _value_of(attributes: Any, name: str) -> Any:
    """Return an attribute's value. The library takes a small float's largest for inf or NaN."""
    value = attributes[name]
    if isinstance(value, np.floating | np.ndarray) and value.dtype.kind == "f":
        stored = attributes.get_id(name)
        if (h5type := stored.get_type()).get_size() == 1:
            element = element_of(h5type, None)
            if not isinstance(element, Opaque) and element.verbatim:
                stored.read(bits := np.empty(stored.shape, np.uint8), h5type)
                return element.dtype.show(bits).astype(value.dtype)
    return value


def _plain(value: Any) -> Attribute | None:
    if isinstance(value, h5py.Empty):
        return Attribute("" if value.dtype.kind == "S" else None)  # as NetCDF writes empty text
    if isinstance(value, str | bytes):
        return Attribute(text(value))
    array = np.asarray(value)
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return Attribute(array.tolist(), array.dtype.name)
    items = array.reshape(-1).tolist()
    if array.dtype.kind in "SO" and all(isinstance(item, str | bytes) for item in items):
        return Attribute(np.array([text(i) for i in items], object).reshape(array.shape).tolist())
    return None


def can_hold(name: str, value: Any) -> bool:
    strings = [name, *(value if isinstance(value, list) else [value])]
    texts = [item for item in strings if isinstance(item, str)]
    fits = 0 < len(name) < 16_000 and not any("\0" in item for item in texts)
    return fits and is_unicode(name + as_text(value))


def to_attribute(value: Any, dtype: str | None) -> Any:
    """Return a value for h5py. What is not numbers, text or a regular list of them is JSON."""
    if value is None:
        return h5py.Empty("float32")
    if isinstance(value, str):
        return value
    if dtype:
        return np.array(value, dtype)
    if value == []:
        return np.zeros(0)
    cells = np.array(value, object)
    if cells.ndim > _MOST_AXES:
        return as_text(value)
    kinds = {type(cell) for cell in cells.reshape(-1)}
    if kinds == {str} and cells.ndim == 1:
        return cells.astype(h5py.string_dtype())
    if len(kinds) == 1 and kinds <= {bool, int, float}:
        numbers = np.array(value)
        if numbers.dtype.kind in ("f" if kinds == {float} else "biu"):
            return numbers
    return as_text(value)
