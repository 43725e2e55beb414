"""Writes a version 3 group as xarray would, with a file for every chunk.

What Zarr has no field for is in two notes, each a JSON object with `"version": 1`:

- The file `dltensor.json` in each array's folder has `chunks`, the number of chunk files, so that
  a lost one is not mistaken for the fill value.
- The root's attribute `_nc_dltensor`, which xarray hides, is there only if consolidated metadata
  cannot list the arrays in order and by name. `arrays` has their paths, and `names` gives the name
  at each path that was escaped.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dltensor.arrays.base import Array, Grid, Transfer
from dltensor.arrays.chunked import choose_chunk, chunk_slices, full_chunks
from dltensor.arrays.entry import DIMS_ATTRIBUTE, Attribute, Items, Opaque
from dltensor.arrays.fixed_width import FixedWidth, bytes_dtype
from dltensor.arrays.sinks import CallbackSink
from dltensor.arrays.stored import Zeros
from dltensor.codecs.compressors import numcodecs_for
from dltensor.codecs.deflate import GZIP, Deflater
from dltensor.files.atomic import Staging
from dltensor.formats import base
from dltensor.formats.base import Compression, as_text, is_unicode
from dltensor.formats.builtin.zarr import conventions, items, nodes
from dltensor.formats.builtin.zarr.conventions import MARKER, finite
from dltensor.formats.builtin.zarr.paths import needs_no_escape, paths_for
from dltensor.formats.shared import groups
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.box import Box, slabs, tile_count, view_of
from dltensor.model.dtype import BOOL, COMPLEX_HALVES, DType
from dltensor.model.errors import LimitError, UnsupportedError, located
from dltensor.model.info import Change, Shape
from dltensor.model.lazy import NDArray, np
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate

# Large enough that an object store's delay for each request is small beside the transfer.
_CHUNK_BYTES = 4 << 20
_CHUNK_LIMIT = limits.Limit("the size in bytes of a chunk, set by --chunks,", 2_000_000_000)
# For each node: its document, that document's copy in the root, and its notes.
_BYTES_PER_NODE = 1024
_BLOSC_SHUFFLE = 1
# How many strings give their usual length, and what Python adds to each.
_SAMPLED_STRINGS, _STRING_OVERHEAD = 256, 64
_NULL_ATTRIBUTES = {"encoding-type": "null", "encoding-version": "0.1.0"}


class _StoreArray(NamedTuple):
    """One array of the store. `name` is the tensor that it is, or is a part of.

    Strings of any length cannot travel as bytes. They are read from `text`, and `array` is zeros
    of about their size, by which the work is divided.
    """

    name: str
    array: Array
    data_type: Any
    fill_value: Any
    dims: tuple[str | None, ...] | None = None
    text: Items | None = None
    chunk: Shape = ()

    @staticmethod
    def of_numbers(name: str, array: Array) -> _StoreArray:
        return _StoreArray(name, array, nodes.zarr_name(array.dtype), _zero_fill_value(array.dtype))


class Writer(base.StoreWriter):
    def lay_out(self) -> int:
        if self.compression and self.compression.codec != "gzip":
            numcodecs_for(self.compression.codec)
        self._drop_unfit_records()
        entries, opaque = self.contents.entries, self.contents.opaque
        self._paths = paths_for([*entries, *opaque], self.changes)
        self._taken = set(self._paths.values())
        self._arrays: dict[str, _StoreArray] = {}
        # The attributes of every node, the root's under "". Those that are not arrays are groups.
        self._nodes: dict[str, dict[str, Any]] = {"": {}}
        for name, entry in entries.items():
            if entry.stype != DENSE:
                self._node(self._paths[name]).update(groups.sparse_attributes(entry))
            dims = entry.dims if entry.stype == DENSE else None
            for path, array in groups.arrays_of(entry, self._paths[name]):
                self._add(path, _StoreArray.of_numbers(name, array)._replace(dims=dims))
        for name, found in opaque.items():
            with located(name=name):
                self._add(self._paths[name], _carried(name, found)._replace(dims=found.dims))
        self._place_metadata()
        self._follow_ome()
        self._note_unequal_dims()
        self._list_arrays()
        nbytes = len(self._nodes) * _BYTES_PER_NODE + 2 * len(as_text(self._nodes))
        limits.HEADER_BYTES.check(nbytes // 2 if self._copied else len(as_text(self._nodes[""])))
        for stored in self._arrays.values():
            count = tile_count(stored.array.shape, stored.chunk)
            nbytes += count * math.prod(stored.chunk) * stored.array.dtype.itemsize
        return nbytes

    def _drop_unfit_records(self) -> None:
        for name, found in list(self.contents.opaque.items()):
            if found.items and (unfit := items.unfit_field(found.items)):
                why = f'Zarr\'s records cannot hold the field "{unfit}"; --decode parts the fields'
                del self.contents.opaque[name]
                if not self.contents.opaque and not self.contents.entries:
                    raise UnsupportedError(why, name=name)
                self.changes.append(Change("dropped_entry", f"left out: {why}", name))

    def _add(self, path: str, stored: _StoreArray) -> None:
        chunk = choose_chunk(stored.array, self.options.chunks, _CHUNK_BYTES)
        with located(name=stored.name):
            _CHUNK_LIMIT.check(math.prod(chunk) * stored.array.dtype.itemsize)
        self._arrays[path] = stored._replace(chunk=chunk)
        self._node(path)

    def _node(self, path: str) -> dict[str, Any]:
        for each in (*groups.parents_of(path), path):
            self._nodes.setdefault(each, {})
        return self._nodes[path]

    def _place_metadata(self) -> None:
        for group in filter(None, self.contents.groups):
            self._attributes_of(group)
        # xarray reads NaN back only as Python's JSON spells it, which strict parsers refuse.
        is_for_xarray = any(stored.dims for stored in self._arrays.values())
        non_finite = []
        for key, (owner, name, attribute) in self.contents.flat_attributes().items():
            path = self._paths.get(owner) if owner is not None else None
            value = attribute.plain if is_for_xarray else attribute.value
            stored = None if path is None else self._arrays.get(path)
            if stored and name == DIMS_ATTRIBUTE and stored.dims is not None:
                continue
            if path is not None and stored and name == MARKER:
                self._place_marker(key, path, attribute)
                continue
            if key in nodes.NOTE_KEYS or not _fits_json(key, value):
                self.drop_metadata(key, "a Zarr attribute cannot hold it")
                continue
            if (plain := finite(value)) != value:
                non_finite.append(key)
            own = None if owner is None else self._attributes_of(owner)
            if own is None or name in own or name in nodes.NOTE_KEYS:
                own, name = self._nodes[""], key
            own[name] = value if is_for_xarray else plain
        for name, found in self.contents.opaque.items():
            if found.items and found.items.what == "null":
                self._nodes[self._paths[name]] |= _NULL_ATTRIBUTES
        if non_finite:
            form = (
                "in a form that only Python reads, as xarray writes them,"
                if is_for_xarray
                else "text"
            )
            self.warn(
                f"JSON has no NaN or infinity, so they are {form} in {abbreviate(non_finite)}"
            )

    def _place_marker(self, key: str, path: str, marker: Attribute) -> None:
        """Write the marker of missing values. It is the fill value too, where that is exact."""
        stored = self._arrays[path]
        if (number := conventions.marker_number(marker, dtype := stored.array.dtype)) is None:
            self.drop_metadata(key, "xarray takes only a number of the array's own type for it")
            return
        self._nodes[path][MARKER] = conventions.marker_attribute(number, dtype)
        if dtype.in_numpy:
            self._arrays[path] = stored._replace(fill_value=finite(number))

    def _attributes_of(self, owner: str) -> dict[str, Any] | None:
        """Return the attributes of a tensor or group, or None if the group cannot be made."""
        if owner in self._paths:
            return self._nodes[self._paths[owner]]
        is_free = not any(at in self._taken for at in (*groups.parents_of(owner), owner))
        return self._node(owner) if is_free and needs_no_escape(owner) else None

    def _follow_ome(self) -> None:
        """Lay OME-Zarr's attributes out as they must be in a version 3 store."""
        group_attributes = [own for path, own in self._nodes.items() if path not in self._arrays]
        for attributes in group_attributes:
            conventions.restore_ome(attributes)
        versions = set(filter(None, map(conventions.ome_version, group_attributes)))
        if versions == {"0.4"}:
            for attributes in group_attributes:
                conventions.upgrade_ome(attributes)
            self.warn('OME-Zarr 0.4 became 0.5, as Zarr 3 needs: its attributes are under "ome"')
        elif versions:
            version = min(versions)
            self.warn(f"OME-Zarr {version:.20} is not valid in Zarr 3; only 0.4 can be upgraded")

    def _note_unequal_dims(self) -> None:
        lengths: dict[tuple[str, str], int] = {}
        for path, stored in self._arrays.items():
            group = path.rpartition("/")[0]
            if "ome" in self._nodes[group]:
                continue  # the levels of a pyramid share names and not lengths
            for dim, length in zip(stored.dims or (), stored.array.shape, strict=False):
                if dim and lengths.setdefault((group, dim), length) != length:
                    self.warn(
                        f'xarray will not open this group: "{dim}" has two lengths', stored.name
                    )
                    return

    def _list_arrays(self) -> None:
        """Choose the nodes of the consolidated metadata, and note what that cannot say."""
        dtypes = {stored.array.dtype for stored in self._arrays.values()}
        unusual = sorted(
            nodes.zarr_name(t) for t in dtypes if not t.in_numpy and t.kind != "opaque"
        )
        for name in unusual:
            self.warn(f"{name} is an extension of Zarr, whose arrays zarr-python 3.1 cannot open")
        # zarr-python would refuse the whole store for one such array in the consolidated metadata.
        self._copied = [] if unusual else list(filter(None, self._nodes))
        if not _keeps_siblings_together(self._copied):  # it would lose some of a group's children
            self._copied.sort(key=lambda path: path.split("/"))
        escaped = {path: name for name, path in self._paths.items() if path != name}
        if escaped or [at for at in self._copied if at in self._arrays] != list(self._arrays):
            notes = {"version": nodes.NOTES_VERSION, "arrays": list(self._arrays), "names": escaped}
            self._nodes[""][nodes.ROOT_NOTES] = notes

    def transfers(self, staging: Staging) -> Iterator[Transfer]:
        for path, stored in self._arrays.items():
            put = functools.partial(self._put_chunks, staging, path)
            yield Transfer(stored.name, stored.array, CallbackSink(put, Grid(chunk=stored.chunk)))

    def _put_chunks(self, staging: Staging, path: str, box: Box, values: NDArray) -> None:
        stored = self._arrays[path]
        if stored.text:
            chunks = _text_chunks(box, stored.text, stored.chunk)
        else:
            chunks = full_chunks(box, values, stored.chunk)
        for position, chunk in chunks:
            chunk = as_bytes(chunk) if stored.array.dtype.kind == "opaque" else chunk
            data = _compress(self.compression, chunk) if self.compression else as_bytes(chunk).data
            staging.put("/".join([path, "c", *map(str, position)]), data)

    def documents(self) -> Iterator[tuple[str, bytes]]:
        for path, stored in self._arrays.items():
            count = tile_count(stored.array.shape, stored.chunk)
            notes = {"version": nodes.NOTES_VERSION, "chunks": count}
            yield f"{path}/{nodes.NOTES_FILE}", json.dumps(notes).encode()
        for path in reversed(self._nodes):
            document = self._document(path)
            if not path and self._copied:
                copies = {at: self._document(at) for at in self._copied}
                consolidated = {"kind": "inline", "must_understand": False, "metadata": copies}
                document["consolidated_metadata"] = consolidated
            text = json.dumps(document, ensure_ascii=False, indent=2 if path else None)
            yield f"{path}/zarr.json".removeprefix("/"), text.encode()

    def _document(self, path: str) -> dict[str, Any]:
        document = {"zarr_format": 3, "node_type": "group", "attributes": self._nodes[path]}
        if (stored := self._arrays.get(path)) is None:
            return document
        layout = (items.VLEN, {}) if stored.text else ("bytes", {"endian": "little"})
        codecs, dtype = [layout], stored.array.dtype
        if self.compression:
            width = 1 if dtype.kind == "opaque" else dtype.itemsize
            codecs.append((self.compression.codec, _codec_settings(self.compression, width)))
        if names := groups.dimension_names(stored.dims, stored.array.shape):
            document["dimension_names"] = names
        return document | {
            "node_type": "array",
            "shape": stored.array.shape,
            "data_type": stored.data_type,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": stored.chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": stored.fill_value,
            "codecs": [{"name": name, "configuration": settings} for name, settings in codecs],
        }


def _keeps_siblings_together(paths: Iterable[str]) -> bool:
    parents = (path.rpartition("/")[0] for path in sorted(paths, key=lambda at: at.count("/")))
    runs = [parent for parent, _ in itertools.groupby(parents)]
    return len(runs) == len(set(runs))


def _fits_json(key: str, value: Any) -> bool:
    try:
        base.check_nesting([[[[[value]]]]])  # as deep as it lies in consolidated metadata
    except LimitError:
        return False
    return is_unicode(key + as_text(value))


def _carried(name: str, found: Opaque) -> _StoreArray:
    """Return the array for strings, records or a null."""
    assert found.items
    assert found.shape is not None
    if found.items.what == "null":
        return _StoreArray.of_numbers(name, Zeros(BOOL, ()))
    if found.items.dtype.kind != "O":
        array = FixedWidth(found.items, found.shape)
        fill_value = items.empty_fill_value(array.layout)
        return _StoreArray(name, array, items.data_type(array.layout), fill_value)
    width = _STRING_OVERHEAD
    for box in itertools.islice(slabs(found.shape, _SAMPLED_STRINGS), 1):
        sample = found.items.read(box)
        width += len(items.encode_text(sample)) // sample.size
    return _StoreArray(name, Zeros(bytes_dtype(width), found.shape), "string", "", text=found.items)


def _text_chunks(box: Box, text: Items, chunk: Shape) -> Iterator[tuple[Shape, NDArray]]:
    """Yield the position and the bytes of each chunk of strings in a box of whole chunks."""
    for position, in_chunk, in_box in chunk_slices(box, chunk):
        axes = zip(box, in_box, strict=True)
        strings = np.full(chunk, "", object)
        part = tuple(slice(a.start + b.start, a.start + b.stop) for a, b in axes)
        view_of(strings, in_chunk)[...] = text.read(part)
        yield position, items.encode_text(strings)


def _zero_fill_value(dtype: DType) -> Any:
    if dtype in COMPLEX_HALVES:
        return [0.0, 0.0]
    if dtype == "float8_e8m0fnu":  # which has no zero
        return "0x00"
    return {"bool": False, "float": 0.0}.get(dtype.kind, 0)


def _codec_settings(compression: Compression, width: int) -> dict[str, Any]:
    """Return the JSON that describes what `_compress` does to values of `width` bytes."""
    codec, level = compression
    if codec == "blosc":
        shuffle = {"shuffle": "shuffle", "typesize": width}
        return {"cname": "lz4", "clevel": level, **shuffle, "blocksize": 0}
    return {"level": level, "checksum": True} if codec == "zstd" else {"level": level}


def _compress(compression: Compression, chunk: NDArray) -> Any:
    codec, level = compression
    if codec == "blosc":
        return numcodecs_for(codec).Blosc("lz4", level, _BLOSC_SHUFFLE).encode(chunk.reshape(-1))
    if codec == "zstd":
        return numcodecs_for(codec).Zstd(level, checksum=True).encode(as_bytes(chunk))
    return Deflater(GZIP, level).whole([as_bytes(chunk).data])
