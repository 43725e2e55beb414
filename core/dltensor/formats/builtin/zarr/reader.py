"""Lists a store's tensors and attributes, from its JSON alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import DIMS_ATTRIBUTE, NO_ATTRIBUTES, Attribute, Entry, Opaque
from dltensor.files.filesystem import Folder
from dltensor.formats.base import Contents, Input
from dltensor.formats.builtin.zarr import nodes
from dltensor.formats.builtin.zarr.arrays import open_array
from dltensor.formats.builtin.zarr.nodes import OURS, Found, Node, ZipFileSystem
from dltensor.formats.shared import groups
from dltensor.model import limits
from dltensor.model.errors import DltError, UnknownFormatError, located, wrong_format
from dltensor.model.info import Other


def read(file: Input) -> Contents:
    """Read a zipped store, or the store that one of its JSON files belongs to."""
    if file.archive:
        return read_store(ZipFileSystem(file.archive, file.path).top())
    if file.name not in nodes.DOCUMENTS:
        raise wrong_format("a Zarr store, which is a folder or a zip", file.head)
    return read_store(file.folder)


def read_store(folder: Folder) -> Contents:
    root = nodes.node_in(folder)
    below = {} if root and root.is_array else nodes.nodes_below(folder, root)
    if root is None and not any(isinstance(found, Node) for found in below.values()):
        raise UnknownFormatError("not a Zarr store: it has no zarr.json, .zgroup or .zarray")
    listing = _Listing(below)
    if root:
        listing.add_root(root, folder.name.removesuffix(".zip").removesuffix(".zarr"))
    listing.add_children()
    return listing.contents


class _Listing:
    def __init__(self, below: dict[str, Found]) -> None:
        self.contents, self._below = Contents(), below
        self._names: dict[str, Any] = {}
        self._parts: set[str] = set()
        self._keys = limits.NameLedger()

    def add_root(self, root: Node, stem: str) -> None:
        self._add_node(stem, root, "")
        if self.contents.entries:  # the root is the tensor, and its attributes are the file's
            (entry,) = self.contents.entries.values()
            self.contents.entries[stem] = replace(entry, dims=None, attributes=NO_ATTRIBUTES)
            self.contents.groups[""], self.contents.nameless = dict(entry.stored_attributes), True
        if isinstance(names := root.ours.get("names"), dict):
            self._names = names
        in_order: dict[str, Found] = {}
        for path in root.listed_arrays:
            in_order |= {at: self._below[at] for at in groups.parents_of(path) if at in self._below}
            if path in self._below:
                in_order[path] = self._below[path]
            elif root.folder.has(path):
                in_order[path] = nodes.node_at(root.folder, path)
            else:  # removed whole, which a person may have meant
                in_order[path] = Opaque("array that was written with the store, but is gone")
        self._below = in_order | self._below

    def add_children(self) -> None:
        for path, found in self._below.items():
            name = str(self._names.get(path, path))
            if path in self._parts:
                continue
            if isinstance(found, Opaque):
                self.contents.others.append(Other(name, found.kind))
            elif isinstance(found, DltError):
                self.contents.add(Entry.dense(name, groups.undescribed(found)))
            else:
                try:
                    self._add_node(name, found, f"{path}/")
                except DltError as error:
                    error.locate(found.folder.path)
                    self.contents.add(Entry.dense(name, groups.undescribed(error)))

    def _add_node(self, name: str, node: Node, prefix: str) -> None:
        """Add a tensor, or a group's attributes. `prefix` starts the paths of its children."""
        values = {key: value for key, value in node.attributes.items() if key != OURS}
        with located(name=name):
            found = open_array(node) if node.is_array else self._sparse(name, node, prefix)
        if isinstance(found, Opaque):
            self.contents.others.append(Other(name, found.kind))
            return
        if isinstance(found, Array):
            found = Entry.dense(name, found)
            if isinstance(axes := node.document.get("dimension_names"), list) and any(axes):
                values.setdefault(DIMS_ATTRIBUTE, axes)
            # In version 2 this is where xarray records which number stands for a missing one.
            fill = node.document.get("fill_value") if node.version == 2 else None
            if fill not in (None, "NaN") and (fill not in (0, [0, 0]) or DIMS_ATTRIBUTE in values):
                values.setdefault("_FillValue", fill)
        elif found:
            self._parts.update(prefix + role for role in found.parts)
        self._keys.charge(len(name) * len(values), len(values))
        attributes = {key: Attribute(value) for key, value in values.items()}
        groups.add_node(self.contents, name if prefix else "", found, attributes)

    def _sparse(self, name: str, group: Node, prefix: str) -> Entry | None:
        def part_named(role: str) -> Array | Opaque | None:
            found = self._below.get(prefix + role)
            if isinstance(found, DltError):
                return groups.undescribed(found)
            return open_array(found) if isinstance(found, Node) and found.is_array else None

        return groups.sparse_group(name, group.attributes, part_named)
