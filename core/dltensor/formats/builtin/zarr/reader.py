"""Lists a store's tensors and attributes, from its JSON alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import DIMS_ATTRIBUTE, Attribute, Carried, Entry, Opaque
from dltensor.arrays.fixed_width import items_of
from dltensor.arrays.stored import Unreadable
from dltensor.files.filesystem import Folder
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.zarr import codecs, conventions, items, nodes
from dltensor.formats.builtin.zarr.chunks import Chunks, Files, Shards
from dltensor.formats.builtin.zarr.codecs import ChunkPipeline
from dltensor.formats.builtin.zarr.conventions import MARKER
from dltensor.formats.shared import groups
from dltensor.model import limits
from dltensor.model.box import tile_count
from dltensor.model.dtype import DType
from dltensor.model.errors import (
    DltError,
    MissingPartError,
    UnknownFormatError,
    UnsupportedError,
    located,
    wrong_format,
)
from dltensor.model.info import Other, Shape, checked_shape
from dltensor.model.lazy import NDArray, np

_FIELDS = {"zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"}
_FIELDS |= {"fill_value", "codecs", "attributes", "dimension_names", "storage_transformers"}


def open_array(node: nodes.Node) -> Array | Opaque:
    """Return the array's values, or what it holds instead of numbers."""
    if node.attributes.get("encoding-type") == "null":
        return groups.NULL
    document = node.document
    shape = checked_shape(nodes.field(document, "shape", list))
    dtype = nodes.dtype_of(document.get("dtype" if node.version == 2 else "data_type"))
    if isinstance(dtype, Opaque):
        return _with_items(node, dtype._replace(shape=shape), shape)
    fill = functools.partial(nodes.fill_value, document.get("fill_value"), dtype)
    try:
        return _chunks(node, dtype, shape, fill)[0]
    except DltError as error:
        return Unreadable(dtype, shape, error.locate(node.folder.path))


def _with_items(node: nodes.Node, found: Opaque, shape: Shape) -> Opaque:
    """Give strings and records their values. Any that cannot be decoded are only listed."""
    is_known = found.kind == "records" or found.kind.endswith("strings")
    if not is_known or not (kind := items.item_type(node.document, node.version)):
        return found
    fill = functools.partial(items.fill_value, node.document.get("fill_value"), kind)
    try:
        array, pipeline = _chunks(node, kind.carried, shape, fill)
    except DltError:
        return found
    is_swapped = node.version == 3 and pipeline.is_big_endian
    stored = np.dtype(kind.stored).newbyteorder(">") if is_swapped else kind.stored
    what: Carried = "records" if found.kind == "records" else "strings"
    return found._replace(items=items_of(what, array, stored))


def _chunks(
    node: nodes.Node, dtype: DType, shape: Shape, fill: Callable[[], NDArray]
) -> tuple[Array, ChunkPipeline]:
    pipeline, files = (_version_2 if node.version == 2 else _version_3)(node, dtype, shape)

    @functools.cache
    def complete_by() -> str | None:
        # A count that no longer fits shows that another program has reshaped the array.
        count = tile_count(shape, pipeline.shape)
        if node.ours.get("chunks") == count:
            return f'the attribute "{nodes.OLD_NOTES}"'
        is_complete = node.version == 3 and nodes.notes_in(files.anchored).get("chunks") == count
        return f"the file {nodes.NOTES_FILE}" if is_complete else None

    files = files._replace(complete_by=complete_by, watch=node.watch)
    if node.is_copy:
        files = files._replace(check_exists=functools.cache(lambda: nodes.check_exists(node)))
    fs = node.folder.fs
    if pipeline.shard and not pipeline.steps and fs.seeks_cheaply:
        return Shards(shape, pipeline, fill, files), pipeline
    return Chunks(shape, pipeline, fill, files, fs.checksum), pipeline


def _separator(settings: dict[str, Any], key: str, usual: str) -> str:
    if (separator := nodes.field(settings, key, str, usual)) not in (".", "/"):
        raise nodes.invalid(key, separator)
    return separator


def _version_2(node: nodes.Node, dtype: DType, shape: Shape) -> tuple[ChunkPipeline, Files]:
    document = node.document
    pipeline = codecs.version_2(document, dtype, nodes.chunk_shape(document, "chunks", shape))
    if document.get("dimension_separator") is None and len(shape) > 1 and node.folder.child("0"):
        return pipeline, Files(node.folder, (), "/")  # nested before the field existed
    return pipeline, Files(node.folder, (), _separator(document, "dimension_separator", "."))


def _version_3(node: nodes.Node, dtype: DType, shape: Shape) -> tuple[ChunkPipeline, Files]:
    document = node.document
    if document.get("storage_transformers"):
        raise UnsupportedError("storage transformers are not supported")
    for key, value in document.items():
        is_optional = isinstance(value, dict) and value.get("must_understand") is False
        if key not in _FIELDS and not is_optional:
            raise UnsupportedError(f'the extension "{key[:80]}" is not supported')
    grid, settings = nodes.named(document.get("chunk_grid"), "chunk_grid")
    if grid != "regular":
        raise UnsupportedError(f'the chunk grid "{grid[:80]}" is not supported, only "regular"')
    chunk = nodes.chunk_shape(settings, "chunk_shape", shape)
    plain = ChunkPipeline(dtype, chunk, tuple(range(len(shape))))
    pipeline = codecs.version_3(nodes.field(document, "codecs", list), plain)
    keys, settings = nodes.named(document.get("chunk_key_encoding"), "chunk_key_encoding")
    if keys not in ("default", "v2"):
        raise UnsupportedError(f'the chunk key encoding "{keys[:80]}" is not supported')
    prefix, usual = (("c",), "/") if keys == "default" else ((), ".")
    return pipeline, Files(node.folder, prefix, _separator(settings, "separator", usual))


def read(file: Input) -> Contents:
    """Read a zipped store, or the store that one of its JSON files belongs to."""
    if file.archive:
        return read_store(nodes.ZipFileSystem(file.archive, file.path).top())
    if file.name not in nodes.DOCUMENTS:
        raise wrong_format("a Zarr store, which is a folder or a zip", file.head)
    return read_store(file.folder)


def read_store(folder: Folder) -> Contents:
    root = nodes.node_in(folder)
    below = {} if root and root.is_array else nodes.nodes_below(folder, root)
    if root is None and not any(isinstance(found, nodes.Node) for found in below.values()):
        raise UnknownFormatError("not a Zarr store: it has no zarr.json, .zgroup or .zarray")
    listing = _Listing(below)
    if root:
        listing.add_root(root, folder.name.removesuffix(".zip").removesuffix(".zarr"))
    listing.add_children()
    return listing.contents


def _marker(node: nodes.Node, dtype: DType) -> dict[str, Attribute]:
    """Return the attribute that says which number stands for a missing one, if any does."""
    value, is_default = node.attributes.get(MARKER), False
    if value is None and node.version == 2:
        # Here xarray keeps its marker. To other writers, which name no dimensions, it is a value.
        value, is_default = node.document.get("fill_value"), DIMS_ATTRIBUTE not in node.attributes
    if value is None or (is_default and value in (0, 1, [0, 0], [1, 0], "NaN")):
        return {}
    return {MARKER: conventions.read_marker(value, dtype)._replace(is_default=is_default)}


class _Listing:
    def __init__(self, below: dict[str, nodes.Found]) -> None:
        self.contents, self._below = Contents(), below
        self._names: dict[str, Any] = {}
        self._ome_axes: dict[str, list[str]] = {}
        self._parts: set[str] = set()
        self._keys = limits.NameLedger()

    def add_root(self, root: nodes.Node, stem: str) -> None:
        self._add_node(stem, root, "")
        if root.watch:
            # Each array has a watch of its own, and no value depends on a group's JSON.
            root.watch.may_be_edited = not root.is_array
            self.contents.sources.append(root.watch)
        self.contents.nameless = bool(self.contents.entries)  # the root is the tensor
        if isinstance(names := root.ours.get("names"), dict):
            self._names = names
        in_order: dict[str, nodes.Found] = {}
        for path in nodes.written_order(root, self._below):
            in_order |= {at: self._below[at] for at in groups.parents_of(path) if at in self._below}
            if path in self._below:
                in_order[path] = self._below[path]
            elif root.folder.has(path):
                in_order[path] = nodes.node_at(root.folder, path)
            else:
                in_order[path] = nodes.LOST
        self._below = in_order | self._below

    def add_children(self) -> None:
        parents = {path.rpartition("/")[0] for path in self._below}
        for path, found in self._below.items():
            name = str(self._names.get(path, path))
            if found is nodes.LOST:  # a person may have meant it, so the rest can still be read
                detail = "the store lists this array, but it is gone"
                self.contents.faults.append(MissingPartError(detail, name=name))
            if path in self._parts:
                continue
            if isinstance(found, Opaque):
                self.contents.others.append(Other(name, found.kind))
            elif isinstance(found, DltError):
                self.contents.add(Entry.dense(name, groups.undescribed(found)))
            else:
                try:
                    self._add_node(name, found, f"{path}/")
                    if not found.is_array and path not in parents:
                        self.contents.groups.setdefault(name, {})
                except DltError as error:
                    error.locate(found.folder.path)
                    self.contents.add(Entry.dense(name, groups.undescribed(error)))

    def _add_node(self, name: str, node: nodes.Node, prefix: str) -> None:
        """Add a tensor, or a group's attributes. `prefix` starts the paths of its children."""
        attributes = {
            k: Attribute(v) for k, v in node.attributes.items() if k not in nodes.NOTE_KEYS
        }
        with located(name=name):
            found = open_array(node) if node.is_array else self._sparse(name, node, prefix)
        if isinstance(found, Array | Opaque):
            names = node.document.get("dimension_names") or self._ome_axes.get(prefix[:-1])
            if dims := groups.dims_of(names, found.shape or ()):
                attributes.setdefault(DIMS_ATTRIBUTE, Attribute(dims))
        elif found:
            self._parts.update(prefix + role for role in found.parts)
        else:
            levels = conventions.ome_axes(node.attributes).items()
            self._ome_axes |= {prefix + path: axes for path, axes in levels}
        self._keys.charge(len(name) * len(attributes), len(attributes))
        if isinstance(found, Opaque):
            self.contents.add_named(name, groups.labelled(found, attributes))
            return
        if isinstance(found, Array):
            attributes |= _marker(node, found.dtype)
            found = Entry.dense(name, found)
        groups.add_node(self.contents, name if prefix else "", found, attributes)

    def _sparse(self, name: str, group: nodes.Node, prefix: str) -> Entry | None:
        def part_named(role: str) -> Array | Opaque | None:
            found = self._below.get(prefix + role)
            if isinstance(found, DltError):
                return groups.undescribed(found)
            return open_array(found) if isinstance(found, nodes.Node) and found.is_array else None

        return groups.sparse_group(name, group.attributes, part_named)
