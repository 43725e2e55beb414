"""Walks an HDF5 file's links, listing its datasets and attributes.

A `.keras` archive is a zip of `model.weights.h5`, `config.json`, `metadata.json` and assets.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

from h5py import h5d, h5g, h5t

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Attribute, Entry, Opaque
from dltensor.files.output import temporary_file
from dltensor.files.source import Source, steps_of
from dltensor.files.zip.reader import ZipArchive
from dltensor.formats.base import Contents, Input, ReadOptions, check_nesting, parse_json
from dltensor.formats.builtin.hdf5.dimensions import Dimensions
from dltensor.formats.shared import groups
from dltensor.formats.shared.hdf5 import library
from dltensor.formats.shared.hdf5.datasets import open_dataset
from dltensor.formats.shared.hdf5.items import with_items
from dltensor.formats.shared.hdf5.types import LABEL
from dltensor.model import limits
from dltensor.model.errors import DamagedError, TruncatedError, UnknownFormatError, located
from dltensor.model.info import Other

_WEIGHTS = re.compile(r"(?!__MACOSX/)(.*/)?model\.weights(?:_\d+)?\.h5", re.DOTALL)
_OCTAVE_MARK = "OCTAVE_NEW_FORMAT"
_METADATA_BYTES = limits.Limit("the size in bytes of metadata.json", 1 << 20)

Attributes = dict[str, Attribute | None]


def read(file: Input) -> Contents:
    contents, sources = file.contents, [("", file.source)]
    if file.archive:
        sources = _open_weights(file.archive, contents, file.resources)
    for prefix, source in sources:
        _Walker(library.open_file(source, file.resources), contents, file.options).walk(prefix)
    if any(_OCTAVE_MARK in attributes for attributes in contents.groups.values()):
        contents.warnings.append(
            "Octave wrote this file, and it is read as stored: each NAME/value has its axes "
            "reversed, text is int8, a sparse matrix is its parts, and an empty one is its shape; "
            "for the variables themselves, write it again in Octave with `save -v7`"
        )
    return contents


def _open_weights(
    archive: ZipArchive, contents: Contents, resources: ExitStack
) -> list[tuple[str, Source]]:
    """Return each HDF5 member with a prefix for its names, and add the others to `contents`.

    The prefix is empty unless several folders hold weights, as for a model made of models.
    """
    found = []
    for info in archive.members:
        if match := _WEIGHTS.fullmatch(info.filename):
            found.append((match[1] or "", _seekable(archive.open(info), resources)))
        elif info.filename in ("config.json", "metadata.json"):
            _keep_document(contents, info.filename, archive.open(info))
        else:
            archive.locate(info)  # which tells a damaged name from a file of another kind
            contents.others.append(Other(info.filename, "file"))
    if not found:
        raise UnknownFormatError("not a Keras archive: this zip holds no model.weights.h5")
    several = len({folder for folder, _ in found}) > 1
    return [(folder if several else "", source) for folder, source in found]


def _seekable(member: Source, resources: ExitStack) -> Source:
    """Return a member, spilled to a temporary file if it is deflated, since HDF5 seeks often."""
    if not member.sequential:
        return member
    file = resources.enter_context(temporary_file(None, 0))
    for piece in steps_of(member):
        file.append(piece)
    file.name = member.name
    return file


def _keep_document(contents: Contents, name: str, member: Source) -> None:
    # Parsed JSON takes tens of times its size. Keras's own metadata is one line.
    (limits.HEADER_BYTES if name == "config.json" else _METADATA_BYTES).check(member.size)
    text = member.read(0, member.size)
    member.verify()
    if name == "config.json":  # as text, like the `model_config` of the older layout
        contents.add_metadata({"config": text.decode(errors="replace")})
    elif isinstance(document := parse_json(text, name), dict):
        check_nesting(document)
        contents.add_metadata(document)


class _Walker:
    def __init__(self, file: library.File, contents: Contents, options: ReadOptions) -> None:
        self._file, self._contents, self._visits = file, contents, groups.Visits()
        self._names, self._options = limits.NameLedger(), options
        with file.explaining():
            self._dimensions = Dimensions(file)

    def walk(self, prefix: str) -> None:
        root = self._file.root
        with self._file.explaining():
            self._add(prefix.removesuffix("/"), None, self._attributes_of(root))
            self._enter(root, prefix, (library.address_of(root),))
        self._contents.has_scales |= self._dimensions.are_used
        self._dimensions.apply(self._contents)

    def _attributes_of(self, target: Any) -> Attributes:
        attributes = dict(library.read_attributes(target))
        for name, found in attributes.items() if self._dimensions.is_netcdf else ():
            # NetCDF keeps text that is not ASCII in a list of one.
            if (
                found
                and not found.dtype
                and isinstance(found.value, list)
                and len(found.value) == 1
            ):
                attributes[name] = Attribute(found.value[0])
        return attributes

    def _enter(
        self, group: Any, prefix: str, ancestors: tuple[Hashable, ...], skip: tuple[str, ...] = ()
    ) -> None:
        self._visits.note(ancestors, len(links := library.links_of(group)))
        for link in links:
            if (step := library.text(link)) in skip:
                continue
            name = prefix + step
            self._names.charge(len(name))
            if self._options.skips(name):
                self._contents.skipped.append(name)
                continue
            try:
                with self._file.explaining():
                    self._visit(self._file.follow(group, link), name, ancestors)
            except (DamagedError, TruncatedError) as error:
                self._contents.add(Entry.dense(name, groups.undescribed(error)))

    def _visit(self, target: Any, name: str, ancestors: tuple[Hashable, ...]) -> None:
        if isinstance(target, Opaque):
            self._contents.others.append(Other(name, target.kind))
        elif isinstance(target, h5d.DatasetID):
            with located(name=name):
                self._add_dataset(target, name)
        elif isinstance(target, h5g.GroupID) and library.address_of(target) not in ancestors:
            attributes = self._attributes_of(target)
            with located(name=name):
                sparse = self._sparse(target, name, attributes)
            self._add(name, sparse, attributes)
            if not sparse and not len(target):
                self._contents.groups.setdefault(name, {})
            parts = sparse.stype.parts if sparse else ()
            self._enter(target, f"{name}/", (*ancestors, library.address_of(target)), parts)

    def _add_dataset(self, dataset: Any, name: str) -> None:
        attributes, others = self._attributes_of(dataset), self._contents.others
        if self._dimensions.note(dataset, name):
            return
        if isinstance(found := self._array(dataset, attributes), Opaque):
            is_null = attributes.get("encoding-type") == Attribute("null")
            found = groups.NULL if is_null else with_items(found, dataset, self._file)
            self._names.charge(len(name) * len(attributes), len(attributes))
            kept = {key: attribute for key, attribute in attributes.items() if attribute}
            self._contents.add_named(name, groups.labelled(found, kept))
        else:
            self._add(name, Entry.dense(name, found), attributes)
            if found.dtype != "bool" and dataset.get_type().get_class() == h5t.ENUM:
                others.append(Other(f"{name}@labels", "names of an enum's values"))

    def _array(self, dataset: Any, attributes: Attributes) -> Array | Opaque:
        label = attributes.get(LABEL)
        found = open_dataset(dataset, self._file, label and label.value)
        if label and isinstance(found, Array) and not found.dtype.in_numpy:
            del attributes[LABEL]  # it has become the dtype, and a cast would make it false
        return found

    def _sparse(self, group: Any, name: str, attributes: Attributes) -> Entry | None:
        def part_named(role: str) -> Array | Opaque | None:
            dataset = self._file.follow(group, role.encode())
            if not isinstance(dataset, h5d.DatasetID):
                return None
            return self._array(dataset, self._attributes_of(dataset))

        values = {key: attribute.value for key, attribute in attributes.items() if attribute}
        return groups.sparse_group(name, values, part_named)

    def _add(self, path: str, tensor: Entry | None, attributes: Attributes) -> None:
        self._names.charge(len(path) * len(attributes), len(attributes))
        kept = {name: found for name, found in attributes.items() if found}
        groups.add_node(self._contents, path, tensor, kept)
        self._contents.others += (
            Other(f"{path}@{name}" if path else name, "attribute that is not numbers or text")
            for name in attributes
            if name not in kept
        )
