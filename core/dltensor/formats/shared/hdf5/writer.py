"""Writes HDF5: the library makes the structure, and our threads write or compress the data.

The file format is left at its oldest version that can do the job, so that old readers open it.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5r, h5s

from dltensor.arrays.base import Array, Grid, Move, Sink, Transfer
from dltensor.arrays.chunked import choose_chunk, full_chunks
from dltensor.arrays.entry import DIMS_ATTRIBUTE, Attribute, Entry, find_ties
from dltensor.arrays.sinks import FileSink
from dltensor.codecs.deflate import zlib_stream
from dltensor.encodings.cf import MARKERS, numbers_in
from dltensor.files.output import DiskFile
from dltensor.files.source import SeekableFile
from dltensor.formats import base
from dltensor.formats.base import FlatAttribute, as_text, is_unicode
from dltensor.formats.shared import groups
from dltensor.formats.shared.hdf5 import library
from dltensor.formats.shared.hdf5.items import h5type_of, write_items
from dltensor.formats.shared.hdf5.scales import PLACEHOLDER, Scales
from dltensor.formats.shared.hdf5.types import LABEL, h5type_for, is_labelled
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.box import Box, slab
from dltensor.model.errors import DltError, UnsupportedError, located
from dltensor.model.info import Other, Shape
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE

# Fits the 1 MiB chunk cache that most readers have.
_CHUNK_BYTES, _ITEM_CHUNK_BYTES = 1 << 19, 1 << 14
_ALIGNMENT = {"alignment_threshold": 1 << 16, "alignment_interval": 4096}
_BYTES_PER_OBJECT = 600
# Larger data goes after all the headers, so that listing the file by URL takes few requests.
_AMONG_HEADERS_BYTES = 4096
# Even a chunk that grows under deflate must stay below 4 GiB.
_CHUNK_LIMIT = limits.Limit("the size in bytes of a chunk, set by --chunks,", 4_000_000_000)
_ORDERED = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED


class _GuardedFile(SeekableFile):
    """A file that defers write errors to `check`, since HDF5 cannot close a file after one."""

    def __init__(self, file: DiskFile) -> None:
        self._file, self._length = file, 0
        self._failure: DltError | None = None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def length(self) -> int:
        return self._length

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self._file.read_into(self.position, view)
        self.position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        try:
            self._file.write_at(self.position, view)
        except DltError as failure:
            self._failure = self._failure or failure
        self.position += len(view)
        self._length = max(self._length, self.position)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._length = self.position if size is None else size
        try:
            self._file.truncate(self._length)
        except DltError as failure:
            self._failure = self._failure or failure
        return self._length


class _ChunkSink(Sink):
    """Shuffles and deflates outside the library, whose one lock would allow only one thread."""

    is_ordered = True

    def __init__(self, writer: Hdf5Writer, path: str, chunk: Shape) -> None:
        self.grid = Grid(chunk=chunk)
        self._writer, self._path, self._chunk = writer, path, chunk
        self._dataset: Any = None

    def encode(self, box: Box, values: NDArray) -> list[tuple[Shape, bytes | memoryview]]:
        return [
            (tuple(map(operator.mul, position, self._chunk)), self._payload(part))
            for position, part in full_chunks(box, values, self._chunk)
        ]

    def _payload(self, chunk: NDArray) -> bytes | memoryview:
        if (compression := self._writer.compression) is None:
            return as_bytes(chunk).data
        return zlib_stream(as_bytes(chunk).reshape(-1, chunk.itemsize).T.copy(), compression.level)

    def write(self, box: Box, encoded: list[tuple[Shape, bytes | memoryview]]) -> None:
        if self._dataset is None:
            self._dataset = h5d.open(self._writer.root.id, self._path.encode())
        for corner, payload in encoded:
            self._dataset.write_direct_chunk(corner, payload)
        self._writer.guarded_file.check()

    def finish(self) -> None:
        if self._dataset is not None:
            self._dataset.close()  # now, since the moment of closing decides where the index lands


def _as_marker_of(entry: Entry, marker: Attribute) -> Attribute:
    """Give a marker that JSON left with no type that of the values, or it would mark none."""
    if marker.dtype is None and entry.dtype.in_numpy and numbers_in(marker):
        with np.errstate(all="ignore"):
            cast = np.array(marker.value).astype(entry.dtype.name)
            if np.allclose(cast, marker.value, 1e-3 * (cast.dtype.kind == "f"), 0, equal_nan=True):
                return Attribute(cast.tolist(), entry.dtype.name)
    return marker


def _fill_value(entry: Entry) -> Any:
    """Return what the rows hold that a later program adds to other variables and not to this."""
    dtype = entry.dtype
    if not dtype.in_numpy or dtype.kind not in ("int", "uint", "float") or dtype == "float16":
        return None
    marker = _as_marker_of(entry, entry.attributes.get(MARKERS[0], Attribute(None)))
    if marker.dtype == dtype.name and len(numbers := numbers_in(marker)) == 1:
        return np.array(numbers[0], dtype.name)
    # NetCDF's defaults.
    if dtype.kind == "float":
        return np.array(9.969209968386869e36, dtype.name)
    inset, ends = dtype.bits // 64, np.iinfo(dtype.name)
    return np.array(ends.min + 1 + inset if ends.min else ends.max - inset, dtype.name)


def _new_settings() -> Any:
    settings = h5p.create(h5p.DATASET_CREATE)
    settings.set_obj_track_times(False)
    settings.set_attr_creation_order(_ORDERED)
    return settings


def _space(shape: Shape | None, grows: list[bool]) -> Any:
    if not shape:
        return h5s.create(h5s.NULL if shape is None else h5s.SCALAR)
    most = tuple(h5s.UNLIMITED if can else n for n, can in zip(shape, grows, strict=False))
    return h5s.create_simple(shape, most or None)


def _new_dataset(group: Any, name: str, h5type: Any, space: Any, settings: Any) -> Any:
    link = h5p.create(h5p.LINK_CREATE)
    link.set_char_encoding(h5py.h5t.CSET_UTF8)
    return h5d.create(group.id, name.encode(), h5type, space, dcpl=settings, lcpl=link)


def _is_path(name: str) -> bool:
    return "\0" not in name and not {"", "."} & set(name.split("/"))


class Hdf5Writer(base.Writer):
    """With `is_netcdf`, every axis gets a dimension scale. Otherwise only named ones do."""

    is_netcdf = False

    def lay_out(self) -> int:
        contents, entries = self.contents, self.contents.entries
        for name, entry in entries.items():
            with located(name=name):
                self._check_name(name)
                for part in entry.parts.values():
                    _CHUNK_LIMIT.check(math.prod(self._chunk_for(part)) * part.dtype.itemsize)
        for name in list(contents.opaque):
            if not (self._is_free(name) and is_unicode(name)):
                del contents.opaque[name]
                self.changes.append(Other(name, "its name is no HDF5 path").dropped())
        self.scales = self._plan_scales()
        self._ties = find_ties(e for e in entries.values() if e.name not in self.scales.of)
        self._attributes = dict(self._attributes_that_fit())
        self._untied = [entry for entry in entries.values() if entry.name not in self._ties]
        arrays = (part for entry in self._untied for part in entry.parts.values())
        nbytes = sum(array.memory_nbytes + _BYTES_PER_OBJECT for array in arrays)
        return nbytes + len(as_text(self._attributes)) + 4096

    def _is_free(self, path: str) -> bool:
        """Return whether this is a path that passes through no dataset."""
        parents = groups.parents_of(path)
        is_inside = any(at in self.contents.entries or at in self.contents.opaque for at in parents)
        return _is_path(path) and not is_inside and len(parents) < limits.NESTING.most

    def _plan_scales(self) -> Scales:
        arrays = dict(self.contents.arrays())
        sparse = {name for name, e in self.contents.entries.items() if e.stype != DENSE}
        named = {
            name: found
            for name, found in arrays.items()
            if found.shape and name not in sparse and (self.is_netcdf or any(found.dims or ()))
        }
        if not named:
            return Scales({}, ())
        taken = {at for name in (*arrays, *self.contents.groups) for at in groups.parents_of(name)}
        scales = Scales(named, taken | sparse | self.contents.groups.keys())
        if scales.unfit and not self.is_netcdf:
            name, why = next(iter(scales.unfit.items()))
            self.warn(f"its axes are named only by the attribute {DIMS_ATTRIBUTE}: {why}", name)
        return scales

    def stored_attribute(self, key: str, attribute: Attribute) -> Any:
        return library.to_attribute(attribute.value, attribute.dtype)

    def _attributes_that_fit(self) -> Iterator[tuple[str, FlatAttribute]]:
        counts = Counter[str | None]()
        for key, (owner, name, attribute) in self.contents.flat_attributes().items():
            # A group of a Zarr store may have a path that HDF5 cannot hold.
            if not (owner and self._is_free(owner)):
                owner, name = None, key
            if name == DIMS_ATTRIBUTE and owner in self.scales.of:
                continue
            if name in MARKERS and (entry := self.contents.entries.get(owner or "")):
                attribute = _as_marker_of(entry, attribute)
            if name in library.OF_SCALES and owner in self.scales.of:
                reason = "dimension scales need that name"
            elif not library.can_hold(key, attribute.value):
                reason = "an HDF5 attribute cannot hold it"
            elif counts[owner] >= library.MOST_ON_AN_OBJECT:
                reason = f"an HDF5 object holds {library.MOST_ON_AN_OBJECT:,} attributes at most"
            else:
                counts[owner] += 1
                yield key, FlatAttribute(owner, name, attribute)
                continue
            self.drop_metadata(key, reason)

    def _check_name(self, name: str) -> None:
        if not _is_path(name):
            hint = " 's|^/||'" if name.startswith("/") else ""
            raise UnsupportedError(
                f'a step of an HDF5 path cannot be empty, be "." or hold NUL; use --rename{hint}'
            )
        limits.NESTING.check(name.count("/") + 1)
        for arrays in (self.contents.entries, self.contents.opaque):
            groups.check_not_inside(name, arrays, "HDF5")

    def write(self, file: DiskFile, move: Move) -> None:
        self.guarded_file = _GuardedFile(file)
        try:
            # Tracked order keeps the tensors' order, and lifts the 64 KiB limit on attributes.
            with h5py.File(self.guarded_file, "w", track_order=True, **_ALIGNMENT) as self.root:
                library.limit_cache(self.root)
                entries = self.contents.entries.values()
                locations = [location for entry in entries for location in self._create(entry)]
                self._create_the_rest()
                self._write_attributes()
                offsets = [at if isinstance(at, int) else self._allocate(at) for at in locations]
                self.root.flush()
                self.guarded_file.check()
                move(self._transfers(file, iter(offsets)))
        except library.LIBRARY_ERRORS:
            self.guarded_file.check()  # the library may have tripped over what could not be written
            raise
        self.guarded_file.check()

    def _group(self, path: str) -> Any:
        if path and path not in self.root:
            parent, _, name = path.rpartition("/")
            return self._group(parent).create_group(name, track_order=True)
        return self.root[path] if path else self.root

    def _create(self, entry: Entry) -> Iterator[Any]:
        """Create an entry's datasets. Yield each one's offset, or a reference to `_allocate`."""
        folder, _, name = self.scales.stored_path(entry.name).rpartition("/")
        if entry.name in self._ties:
            self._group(folder)[name] = self.root[self._ties[entry.name]]
        elif entry.stype == DENSE:
            yield self._dataset(self._group(folder), name, entry.data, entry)
        else:
            group = self._group(entry.name)
            group.attrs.update(groups.sparse_attributes(entry))
            yield from (self._dataset(group, role, part) for role, part in entry.parts.items())
        self.guarded_file.check()

    def _grows(self, path: str) -> list[bool]:
        """Return for each axis of an array or a scale whether it is unlimited."""
        scales = self.scales.of.get(path, ())
        return [scale.rpartition("/")[2] in self.contents.unlimited for scale in scales]

    def _dataset(self, group: Any, name: str, array: Array, entry: Entry | None = None) -> Any:
        settings, grows = _new_settings(), self._grows(entry.name) if entry else []
        chunk = self._chunk_for(array, any(grows))
        is_late = not chunk and array.memory_nbytes > _AMONG_HEADERS_BYTES
        if chunk:
            settings.set_chunk(chunk)
            if self.compression:
                settings.set_shuffle()
                settings.set_deflate(self.compression.level)
            if entry and any(grows) and (fill := _fill_value(entry)) is not None:
                settings.set_fill_value(fill)
        else:
            settings.set_alloc_time(h5d.ALLOC_TIME_LATE if is_late else h5d.ALLOC_TIME_EARLY)
            settings.set_fill_time(h5d.FILL_TIME_NEVER)
        space = _space(array.shape, grows)
        dataset = _new_dataset(group, name, h5type_for(array.dtype), space, settings)
        if is_labelled(array.dtype):
            h5py.Dataset(dataset).attrs[LABEL] = array.dtype.name
        return h5r.create(dataset, b".", h5r.OBJECT) if is_late else dataset.get_offset() or 0

    def _create_the_rest(self) -> None:
        """Write the strings and records, and make the empty groups and the dimension scales."""
        scales = self.scales
        for name, found in self.contents.opaque.items():
            assert found.items
            if found.items.what == "null":
                self._plain_dataset(name, h5py.h5t.IEEE_F32LE, None, [])
                continue
            path, h5type = scales.stored_path(name), h5type_of(found.items)
            with located(name=name):
                dataset = self._plain_dataset(path, h5type, found.shape, self._grows(name))
                write_items(dataset, found.items)
            self.guarded_file.check()
        for path in filter(self._is_free, self.contents.groups):
            self._group(path)
        for path in scales.placeholders:
            grows = path.rpartition("/")[2] in self.contents.unlimited
            self._plain_dataset(path, h5py.h5t.IEEE_F32BE, (scales.lengths[path],), [grows])
        made = {path: self.root[path] for own in scales.of.values() for path in own}
        for path, scale in made.items():
            is_own = scales.stored_path(path) == path
            scale.make_scale(path.rpartition("/")[2] if is_own else f"{PLACEHOLDER}{len(scale):10}")
        for path, own in scales.of.items():
            dataset = self.root[stored := scales.stored_path(path)]
            for axis, scale in enumerate(own if own != [stored] else ()):
                dataset.dims[axis].attach_scale(made[scale])

    def _plain_dataset(self, path: str, h5type: Any, shape: Shape | None, grows: list[bool]) -> Any:
        (folder, _, name), settings = path.rpartition("/"), _new_settings()
        if shape and any(grows):
            settings.set_chunk(slab(shape, max(_ITEM_CHUNK_BYTES // h5type.get_size(), 1)))
        return _new_dataset(self._group(folder), name, h5type, _space(shape, grows), settings)

    def _allocate(self, reference: Any) -> int:
        """Make the library allocate a dataset, by writing one value, and return its offset."""
        dataset = h5r.dereference(reference, self.root.id)
        space, h5type = dataset.get_space(), dataset.get_type()
        space.select_hyperslab((0,) * dataset.rank, (1,) * dataset.rank)
        dataset.write(h5s.create_simple((1,)), space, np.zeros(h5type.get_size(), "u1"), h5type)
        return int(dataset.get_offset())

    def _write_attributes(self) -> None:
        for key, (owner, name, attribute) in self._attributes.items():
            first = self.contents.entries.get(self._ties.get(owner or "", ""))
            if first and repr(first.stored_attributes.get(name)) == repr(attribute):
                continue  # a hard link shares it
            is_array = owner in self.contents.entries or owner in self.contents.opaque
            target = self._group(
                self.scales.stored_path(owner) if owner and is_array else owner or ""
            )
            if name in target.attrs:  # one of ours, or already written under a tied name
                target, name = self.root, key
            target.attrs[name] = self.stored_attribute(key, attribute)

    def _transfers(self, file: DiskFile, offsets: Iterator[int]) -> Iterator[Transfer]:
        for entry in self._untied:
            for path, part in groups.arrays_of(entry, entry.name):
                sink: Sink = FileSink(file, next(offsets), part)
                if chunk := self._chunk_for(part, any(self._grows(path))):
                    sink = _ChunkSink(self, self.scales.stored_path(path), chunk)
                yield Transfer(entry.name, part, sink)

    def _chunk_for(self, array: Array, grows: bool = False) -> Shape:
        """Return the chunk shape, or `()` where chunks are not wanted or not allowed."""
        if not grows and not (array.size and (self.compression or self.options.chunks)):
            return ()
        return choose_chunk(array, self.options.chunks, _CHUNK_BYTES)
