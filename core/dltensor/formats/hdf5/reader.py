"""Walks an HDF5 file's links, listing its datasets and attributes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import h5py

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry
from dltensor.formats.base import Contents, Input, Origin
from dltensor.formats.h5 import File, address_of, array_of, open_file
from dltensor.formats.h5.attributes import Attribute, read_attributes, text
from dltensor.formats.h5.types import ENCODINGS, LABEL
from dltensor.model import limits
from dltensor.model.errors import DamagedError, located
from dltensor.model.info import Other, checked_shape

# Groups that each link twice to the next would otherwise be walked an exponential number of times.
_REVISITS = limits.Limit("the number of links in groups that were already listed", 100_000)
_STYPE_OF = {encoding: stype for stype, encoding in ENCODINGS.items()}

Attributes = dict[str, Attribute | None]


def read(file: Input) -> Contents:
    opened = open_file(file.source, file.resources)
    walker = _Walker(opened)
    with opened.explaining():
        walker.walk()
    return walker.contents


class _Walker:
    def __init__(self, file: File) -> None:
        self._file, self._root = file, file.root
        self.contents = Contents()
        self._seen: set[Hashable] = set()
        self._revisits = 0

    def walk(self) -> None:
        self._keep(None, dict(read_attributes(self._root)))
        self._enter(self._root, b"", (address_of(self._root),))

    def _enter(
        self, group: Any, path: bytes, ancestors: tuple[Hashable, ...], skip: tuple[str, ...] = ()
    ) -> None:
        limits.NESTING.check(len(ancestors) - 1)
        if ancestors[-1] in self._seen:
            self._revisits += len(group)
            _REVISITS.check(self._revisits)
        self._seen.add(ancestors[-1])
        for link in group:
            if text(link) not in skip:
                self._visit(self._file.follow(group, link), path + link, ancestors)

    def _visit(self, target: Any, path: bytes, ancestors: tuple[Hashable, ...]) -> None:
        name = text(path)
        if isinstance(target, str):
            self.contents.others.append(Other(name, target))
        elif isinstance(target, h5py.h5d.DatasetID):
            attributes = dict(read_attributes(target))
            with located(name=name):
                found = self._array(target, path, attributes)
            if isinstance(found, str):
                self.contents.others.append(Other(name, found))
            else:
                self.contents.add(Entry.dense(name, found))
                self._keep(name, attributes)
                if found.dtype != "bool" and target.get_type().get_class() == h5py.h5t.ENUM:
                    self.contents.others.append(
                        Other(f"{name}@labels", "names of an enum's values")
                    )
        elif isinstance(target, h5py.h5g.GroupID) and address_of(target) not in ancestors:
            attributes = dict(read_attributes(target))
            with located(name=name):
                parts = self._add_if_sparse(target, path, attributes)
            self._keep(name, attributes)
            self._enter(target, path + b"/", (*ancestors, address_of(target)), parts)

    def _array(self, dataset: Any, path: bytes, attributes: Attributes) -> Array | str:
        label = attributes.get(LABEL)
        found = array_of(dataset, self._file, label and label.value)
        if label and not isinstance(found, str) and not found.dtype.in_numpy:
            del attributes[LABEL]  # it has become the dtype, and a cast would make it false
        return found

    def _add_if_sparse(self, group: Any, path: bytes, attributes: Attributes) -> tuple[str, ...]:
        """Add the sparse tensor that a group stands for, and return the links that this used."""
        encoding, shape = attributes.get("encoding-type"), attributes.get("shape")
        stype = _STYPE_OF.get(str(encoding and encoding.value))
        if stype is None or shape is None or not isinstance(shape.value, list):
            return ()
        parts = {}
        for role in stype.parts:
            dataset = self._file.follow(group, role.encode())
            if not isinstance(dataset, h5py.h5d.DatasetID):
                raise DamagedError(f"damaged: this {stype} group has no dataset {role}")
            part = self._array(dataset, path + b"/" + role.encode(), dict(read_attributes(dataset)))
            if isinstance(part, str):
                return ()
            parts[role] = part
        self.contents.add(sparse_entry(text(path), stype, checked_shape(shape.value), parts))
        for key in ("encoding-type", "encoding-version", "shape"):
            attributes.pop(key, None)
        return stype.parts

    def _keep(self, owner: str | None, attributes: Attributes) -> None:
        for name, attribute in attributes.items():
            key = name if owner is None else f"{owner}@{name}"
            if attribute is None:
                self.contents.others.append(Other(key, "attribute that is not numbers or text"))
            elif key in self.contents.metadata:
                self.contents.others.append(Other(key, "attribute hidden by another of this name"))
            else:
                self.contents.metadata[key] = attribute.value
                self.contents.origins[key] = Origin(attribute.dtype, owner)
