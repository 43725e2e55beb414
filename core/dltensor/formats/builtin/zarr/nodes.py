"""Finds the groups and arrays of a store.

Folders are listed wherever they can be, since consolidated metadata goes stale. Over plain HTTP
they cannot, and that copy, or our own list of arrays, is all there is.
"""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from dltensor.files.filesystem import DISKS, Folder
from dltensor.formats.base import check_nesting, parse_json
from dltensor.formats.builtin.zarr.fields import OURS, field, invalid
from dltensor.formats.shared import groups
from dltensor.model import limits
from dltensor.model.errors import (
    DamagedError,
    DltError,
    TruncatedError,
    UnsupportedError,
    located,
)

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
CHUNK_STEP = re.compile(r"(c|\d+)(\.\d+)*")


class Node(NamedTuple):
    folder: Folder
    version: int
    is_array: bool
    document: dict[str, Any]
    attributes: dict[str, Any]

    @property
    def ours(self) -> dict[str, Any]:
        notes = self.attributes.get(OURS)
        return notes if isinstance(notes, dict) else {}

    @property
    def listed_arrays(self) -> list[str]:
        """The paths of the arrays, in order, where our writer made the store."""
        paths = self.ours.get("arrays")
        return [path for path in paths if isinstance(path, str)] if isinstance(paths, list) else []


# At each path: a node, why it cannot be read, or words for something else that is there.
Found: TypeAlias = Node | DltError | str


def _load(folder: Folder, name: str) -> dict[str, Any] | None:
    if (source := folder.open(name)) is None:
        return None
    with source, located(source.name):
        limits.HEADER_BYTES.check(source.size)
        text = source.read(0, source.size)
        source.verify()
        if not text.rstrip().endswith(b"}") and text.lstrip()[:1] in (b"", b"{"):
            raise TruncatedError(f"truncated: {name} ends after {len(text):,} bytes, unfinished")
        return _object(parse_json(text, name), name)


def _object(document: Any, name: str) -> dict[str, Any]:
    check_nesting(document)
    if not isinstance(document, dict):
        raise invalid(name, document)
    return document


def _node(folder: Folder, document: dict[str, Any], is_array: bool, attributes: Any) -> Node:
    if (version := document.get("zarr_format")) not in (2, 3):
        raise UnsupportedError(f"zarr_format is {str(version)[:20]}; versions 2 and 3 are read")
    return Node(folder, int(version), is_array, document, _object(attributes or {}, "attributes"))


def _node_3(folder: Folder, document: dict[str, Any]) -> Node:
    if (kind := document.get("node_type")) not in ("array", "group"):
        raise invalid("node_type", kind)
    return _node(folder, document, kind == "array", document.get("attributes"))


def node_in(folder: Folder) -> Node | None:
    if (document := _load(folder, "zarr.json")) is not None:
        return _node_3(folder, document)
    for name in (".zarray", ".zgroup"):
        if (document := _load(folder, name)) is not None:
            return _node(folder, document, name == ".zarray", _load(folder, ".zattrs"))
    return None


def _tried(folder: Folder) -> Node | DltError | None:
    try:
        return node_in(folder)
    except (DamagedError, TruncatedError, UnsupportedError) as error:
        return error


def nodes_below(folder: Folder, root: Node | None) -> dict[str, Found]:
    """By path, parents first."""
    try:
        names = folder.names()
    except UnsupportedError:
        return dict(_unlisted(folder, root))
    return dict(_listed(folder, names, "", (_identity(folder),), groups.Visits()))


def _identity(folder: Folder) -> Hashable:
    return os.path.realpath(folder.path) if folder.place is DISKS else folder.path


def _inner(folder: Folder, name: str) -> Folder | None:
    """`Folder.child` for a name that came from a listing, and so may hold any character."""
    path = folder.place.join(folder.path, name)
    return Folder(folder.place, path) if folder.place.is_folder(path) else None


def _listed(
    folder: Folder,
    names: list[str],
    prefix: str,
    ancestors: tuple[Hashable, ...],
    visits: groups.Visits,
) -> Iterator[tuple[str, Found]]:
    visits.note(ancestors, len(names))
    for name in (name for name in names if name not in DOCUMENTS):
        path, at = prefix + name, folder.place.join(folder.path, name)
        is_link = folder.place is DISKS and os.path.islink(at)
        if (inner := _inner(folder, name)) is None:
            if not name.startswith("."):
                yield path, "dead link" if is_link and not os.path.exists(at) else "file"
            continue
        if (identity := _identity(inner)) in ancestors:
            continue
        found = _tried(inner)
        if found is None and is_link:
            yield path, "link to a folder that is neither a group nor an array"
        elif found is None and name.startswith("."):
            continue  # such as a version control system's
        elif found is None and _holds_chunks(inner):
            yield path, _lost(inner)
        else:  # a folder with no JSON is a group all the same to some writers
            if found:
                yield path, found
            if not found or (isinstance(found, Node) and not found.is_array):
                yield from _listed(inner, inner.names(), f"{path}/", (*ancestors, identity), visits)


def _holds_chunks(folder: Folder) -> bool:
    """Whether names like those of chunks lead to a file, with no group or array on the way."""
    for _ in range(limits.RANK.most + 1):
        names = folder.names()
        step = next(filter(CHUNK_STEP.fullmatch, names), None)
        if step is None or set(names) & set(DOCUMENTS[:3]):
            return False
        if (inner := _inner(folder, step)) is None:
            return True
        folder = inner
    return False


def _lost(folder: Folder) -> DltError:
    return DamagedError("damaged: the array's zarr.json or .zarray is missing", folder.path)


def _at(folder: Folder, path: str) -> Folder:
    return Folder(folder.place, folder.path_of(path))


def node_at(folder: Folder, path: str) -> Found:
    """For a path at which the store says that there is an array."""
    return _tried(_at(folder, path)) or _lost(_at(folder, path))


def _unlisted(folder: Folder, root: Node | None) -> Iterator[tuple[str, Found]]:
    if root and root.document.get("consolidated_metadata"):
        copies = field(field(root.document, "consolidated_metadata", dict), "metadata", dict)
        for path in sorted(copies):
            yield path, _node_3(_at(folder, path), field(copies, path, dict))
    elif root and root.listed_arrays:
        parents = {parent for path in root.listed_arrays for parent in groups.parents_of(path)}
        for path in sorted(parents.union(root.listed_arrays)):
            yield path, node_at(folder, path)
    elif (consolidated := _load(folder, ".zmetadata")) is not None:
        copies = field(consolidated, "metadata", dict)
        for path, _, name in sorted(key.rpartition("/") for key in copies):
            if path and name in (".zarray", ".zgroup"):
                document, attributes = field(copies, f"{path}/{name}", dict), f"{path}/.zattrs"
                inner = _at(folder, path)
                yield path, _node(inner, document, name == ".zarray", copies.get(attributes))
    else:
        raise UnsupportedError(
            "this server cannot list a group's arrays, and the store has no consolidated "
            "metadata; give one array's URL, ending in /, or run zarr.consolidate_metadata"
        )
