"""Walks an HDF5 file's links, listing its datasets and attributes."""

from __future__ import annotations

import re
import weakref
from collections.abc import Hashable
from typing import Any

import h5py
from h5py import h5l, h5o

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry
from dltensor.files.source import Source, SourceFile
from dltensor.formats.base import Contents, Input, Origin
from dltensor.formats.hdf5.attributes import Attribute, read_attributes, text
from dltensor.formats.hdf5.datasets import Datasets, address_of
from dltensor.formats.hdf5.library import LIBRARY_ERRORS, limit_cache
from dltensor.formats.hdf5.types import ENCODINGS, LABEL
from dltensor.model import limits
from dltensor.model.errors import DamagedError, DltError, UnknownFormatError, located
from dltensor.model.info import Other, checked_shape

_MOST_SOFT_LINKS = 16  # the library's own limit
# Groups that each link twice to the next would otherwise be walked an exponential number of times.
_REVISITS = limits.Limit("the number of links in groups that were already listed", 100_000)
_STYPE_OF = {encoding: stype for stype, encoding in ENCODINGS.items()}

Attributes = dict[str, Attribute | None]


def read(file: Input) -> Contents:
    try:
        # A file object takes no lock, so a file that a writer still has open can be read.
        handle = h5py.File(SourceFile(file.source), "r")
        walker = _Walker(handle["/"].id, file.source)
        # The library would otherwise close the file after Python has gone, and call into it.
        file.resources.callback(weakref.finalize(walker.datasets, handle.close))
        limit_cache(handle)
        walker.walk()
    except DltError:
        raise
    except LIBRARY_ERRORS as error:
        if size := re.search(r"stored_eof = (\d+)", str(error)):
            file.source.require(int(size[1]), "the HDF5 data")
        if "signature not found" in str(error):
            raise UnknownFormatError(
                f"not an HDF5 file: it starts with {file.head[:12]!r}"
            ) from None
        raise DamagedError(f"damaged HDF5 file: {error}") from error
    return walker.contents


class _Walker:
    def __init__(self, root: Any, source: Source) -> None:
        self._root = root
        self.datasets = Datasets(root, source)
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
                self._visit(self._follow(group, link), path + link, ancestors)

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
        found = self.datasets.array(dataset, path, label and label.value)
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
            dataset = self._follow(group, role.encode())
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

    def _follow(self, group: Any, path: bytes) -> Any:
        """The object at a path, or words for why there is none.

        Soft links are resolved here, since the library would follow one on into another file.
        """
        steps, hops = [path], 0
        while steps:
            step = steps.pop()
            if not isinstance(group, h5py.h5g.GroupID) or not group.links.exists(step):
                return "dead link"
            kind = group.links.get_info(step).type
            if kind == h5l.TYPE_HARD:
                group = h5o.open(group, step)
            elif kind != h5l.TYPE_SOFT:
                return "link to another file, which is not followed"
            elif (hops := hops + 1) > _MOST_SOFT_LINKS:
                return "loop of links"
            else:
                target = group.links.get_val(step)
                group = self._root if target.startswith(b"/") else group
                steps += [part for part in reversed(target.split(b"/")) if part not in (b"", b".")]
        return group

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
