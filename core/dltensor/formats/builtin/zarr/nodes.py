"""Finds the groups and arrays of a store, in a folder or a zip, and validates their JSON.

Folders are listed wherever they can be, since consolidated metadata goes stale. Over plain HTTP
they cannot, and that copy, or our own list of arrays, is all there is.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar

from dltensor.arrays.entry import Opaque
from dltensor.files.filesystem import FileSystem, Folder, first_found
from dltensor.files.source import Source
from dltensor.files.watch import FolderWatch
from dltensor.files.zip.reader import Member, ZipArchive
from dltensor.formats.base import check_nesting, parse_json
from dltensor.formats.shared import groups
from dltensor.model import errors, limits
from dltensor.model.dtype import COMPLEX_HALVES, DTYPES, NUMERIC, DType
from dltensor.model.info import Shape, checked_shape
from dltensor.model.lazy import NDArray, np

Kind = TypeVar("Kind")

# Where our writer records what Zarr has no field for; see `writer`. Version 0.1.0 kept it all in
# the attribute `OLD_NOTES`.
NOTES_FILE, ROOT_NOTES, OLD_NOTES, NOTES_VERSION = "dltensor.json", "_nc_dltensor", "dltensor", 1
NOTE_KEYS = (ROOT_NOTES, OLD_NOTES)
_ZARR_NAMES = {"complex32": "complex_float16", "bcomplex32": "complex_bfloat16"}
_BY_NAME = {dtype.name: dtype for dtype in NUMERIC}
_BY_NAME |= {theirs: DTYPES[ours] for ours, theirs in _ZARR_NAMES.items()}
_BY_NAME |= {"complex_float32": DTYPES["complex64"], "complex_float64": DTYPES["complex128"]}
_NUMPY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_NOT_NUMBERS = {
    r".[US]\d*|.*(string|utf32|terminated).*": "strings",
    r".O\d*": "Python objects or strings",
    r".[mM]8.*|numpy\.(datetime|timedelta)64": "dates or durations",
    r".V\d*|r\d+|.*bytes": "raw bytes of no stated type",
    r"struct.*": "records",
    r".(f16|c32)": "long doubles, whose layout depends on the machine",
}
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
CHUNK_STEP = re.compile(r"(c|\d+)(\.\d+)*")

_FREE_JSON_BYTES, _JSON_FOR_EACH_BYTE = 16 << 20, 16


def invalid(what: str, value: object) -> errors.DamagedError:
    return errors.DamagedError(f"damaged: {what} cannot be {json.dumps(value)[:80]}")


def field(document: dict[str, Any], key: str, kind: type[Kind], absent: Kind | None = None) -> Kind:
    """Return a field, which must be a `kind`. `absent` is the default if it is missing or null."""
    value = document.get(key)
    found = absent if value is None else value
    if not isinstance(found, kind):
        raise invalid(key, value)
    return found


def named(value: object, what: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the configuration of a version 3 extension, such as a codec."""
    if isinstance(value, str):
        return value, {}
    if not isinstance(value, dict):
        raise invalid(what, value)
    return field(value, "name", str), field(value, "configuration", dict, {})


def chunk_shape(document: dict[str, Any], key: str, shape: Shape) -> Shape:
    """Return the chunk shape in a field. Only an empty array may have a side of 0."""
    chunk = checked_shape(field(document, key, list))
    if len(chunk) != len(shape) or (0 in chunk and 0 not in shape):
        raise invalid(f"for the shape {list(shape)}, {key}", chunk)
    return tuple(side or 1 for side in chunk)


def zarr_name(dtype: DType) -> str:
    return _ZARR_NAMES.get(dtype.name, dtype.name)


def dtype_of(spec: object) -> DType | Opaque:
    """Return a type by its name or numpy's code, or what it is instead of a number."""
    if isinstance(spec, list):
        return Opaque("records")
    name, _ = named(spec, "the data type")
    if code := re.fullmatch(r"[<>|]?([iufc])(\d\d?)", name):
        found = _BY_NAME.get(f"{_NUMPY_KINDS[code[1]]}{int(code[2]) * 8}")
    else:
        found = _BY_NAME.get("bool" if name[1:] == "b1" else name)
    words = (words for pattern, words in _NOT_NUMBERS.items() if re.fullmatch(pattern, name))
    return found or Opaque(next(words, f'values of the unknown type "{name[:80]}"'))


def fill_value(value: Any, dtype: DType) -> NDArray:
    """Return a fill value as a 0-d array of the carrier. Null, from version 2, means zero."""
    try:
        return np.frombuffer(_fill_bytes(value, dtype), dtype.carrier).reshape(())
    except (KeyError, OverflowError, TypeError, ValueError):
        raise invalid(f"for {dtype}, the fill value", value) from None


def _fill_bytes(value: Any, dtype: DType) -> bytes:
    if value is None:
        return bytes(dtype.itemsize)
    if half := COMPLEX_HALVES.get(dtype):
        real, imag = value if isinstance(value, list) else (value, 0)
        return _fill_bytes(real, half) + _fill_bytes(imag, half)
    if dtype.kind != "float":
        if (number := int(value)) != value and str(number) != value:
            raise ValueError
        bits = 1 if dtype.kind == "bool" else dtype.bits
        least = -(1 << bits - 1) if dtype.kind == "int" else 0
        if not least <= number < least + (1 << bits):
            raise OverflowError
        return (number % (1 << bits)).to_bytes(dtype.itemsize, "little")
    if isinstance(value, str) and value.startswith("0x"):
        return int(value, 16).to_bytes(dtype.itemsize, "little")
    real = NON_FINITE[value] if isinstance(value, str) else float(value)
    with np.errstate(all="ignore"):
        return np.array(real).astype(dtype.to_numpy()).tobytes()


class Node(NamedTuple):
    """A group or an array. If `is_copy`, only consolidated metadata says that it exists."""

    folder: Folder
    version: int
    is_array: bool
    document: dict[str, Any]
    attributes: dict[str, Any]
    watch: FolderWatch | None = None
    is_copy: bool = False

    @property
    def ours(self) -> dict[str, Any]:
        """The notes that our writer left among the attributes."""
        notes = _if_understood(self.attributes.get(ROOT_NOTES)) or self.attributes.get(OLD_NOTES)
        return notes if isinstance(notes, dict) else {}

    @property
    def listed_arrays(self) -> list[str]:
        """The paths of the arrays, in order, where our notes list them."""
        paths = self.ours.get("arrays")
        return [path for path in paths if isinstance(path, str)] if isinstance(paths, list) else []


# At each path: a node, why it cannot be read, or something else that is there.
Found: TypeAlias = Node | errors.DltError | Opaque
LOST = Opaque("array that was written with the store, but is gone")
_FAULTS = (errors.DamagedError, errors.TruncatedError, errors.UnsupportedError)


def _load(folder: Folder, name: str) -> dict[str, Any] | None:
    if (source := folder.open(name)) is None:
        return None
    with source, errors.located(source.name):
        limits.HEADER_BYTES.check(source.size)
        text = source.read(0, source.size)
        source.verify()
        if not text.rstrip().endswith(b"}") and text.lstrip()[:1] in (b"", b"{"):
            raise errors.TruncatedError(
                f"truncated: {name} ends after {len(text):,} bytes, unfinished"
            )
        return _object(parse_json(text, name), name)


def _if_understood(notes: object) -> dict[str, Any]:
    return notes if isinstance(notes, dict) and notes.get("version") == NOTES_VERSION else {}


def notes_in(folder: Folder) -> dict[str, Any]:
    """Return the notes that our writer left in an array's folder, if it did."""
    try:
        return _if_understood(_load(folder, NOTES_FILE))
    except errors.DeniedError:  # which is how some servers say that there is no such file
        return {}


def written_order(root: Node, below: dict[str, Found]) -> list[str]:
    """Return the paths of the arrays in the order written, if our writer made the store."""
    if root.listed_arrays:
        return root.listed_arrays
    with suppress(*_FAULTS, errors.LimitError):
        listed = field(field(root.document, "consolidated_metadata", dict), "metadata", dict)
        found = ((path, below.get(path)) for path in listed)
        arrays = {path: at for path, at in found if isinstance(at, Node) and at.is_array}
        if arrays and notes_in(next(iter(arrays.values())).folder):
            return list(arrays)
    return []


def _object(document: Any, name: str) -> dict[str, Any]:
    check_nesting(document)
    if not isinstance(document, dict):
        raise invalid(name, document)
    return document


def _node(folder: Folder, document: dict[str, Any], is_array: bool, attributes: Any) -> Node:
    if (version := document.get("zarr_format")) not in (2, 3):
        raise errors.UnsupportedError(
            f"zarr_format is {str(version)[:20]}; versions 2 and 3 are read"
        )
    return Node(folder, int(version), is_array, document, _object(attributes or {}, "attributes"))


def _node_3(folder: Folder, document: dict[str, Any]) -> Node:
    if (kind := document.get("node_type")) not in ("array", "group"):
        raise invalid("node_type", kind)
    return _node(folder, document, kind == "array", document.get("attributes"))


def node_in(folder: Folder) -> Node | None:
    """Return the node that a folder's own JSON describes, watched from before that was read."""
    answered: list[str] = []

    def probe(name: str) -> Node | None:
        watch, document = folder.fs.watch(folder.path, name), _load(folder, name)
        answered.append(name)
        if document is None:
            return None
        if name == "zarr.json":
            return _node_3(folder, document)._replace(watch=watch)
        try:
            attributes = _load(folder, ".zattrs")
        except errors.DeniedError:
            # A denial means absence only from a server that also denied the absent zarr.json.
            if "zarr.json" in answered:
                raise
            attributes = None
        return _node(folder, document, name == ".zarray", attributes)._replace(watch=watch)

    return first_found(DOCUMENTS[:3], probe)


def _node_or_error(folder: Folder) -> Node | errors.DltError | None:
    try:
        return node_in(folder)
    except _FAULTS as error:
        return error


def nodes_below(folder: Folder, root: Node | None) -> dict[str, Found]:
    """Return all that is below a group, by path, with parents first.

    An array that consolidated metadata lists, and the folders lack, is `LOST`.
    """
    try:
        names = folder.names()
    except errors.UnsupportedError:
        return dict(_unlisted(folder, root))
    except errors.DeniedError:
        with suppress(errors.UnsupportedError):
            return dict(_unlisted(folder, root))
        raise
    below = dict(_listed(folder, names, "", (folder.fs.real_path(folder.path),), groups.Visits()))
    # Nothing else is taken from the copy, so a fault in it does not keep the store from opening.
    with suppress(*_FAULTS, errors.LimitError):
        has_copy = ".zmetadata" in names and not (root and root.version == 3)
        for path, copy in _copies(folder, root, has_copy) or ():
            if copy.is_array and isinstance(below.get(path, LOST), Opaque):
                below[path] = LOST
    return below


def _inner(folder: Folder, name: str) -> Folder | None:
    """Return `folder.child(name)` without checking the name, which came from a listing."""
    path = folder.fs.join(folder.path, name)
    return Folder(folder.fs, path) if folder.fs.is_folder(path) else None


def _listed(
    folder: Folder,
    names: list[str],
    prefix: str,
    ancestors: tuple[Hashable, ...],
    visits: groups.Visits,
) -> Iterator[tuple[str, Found]]:
    visits.note(ancestors, len(names))
    for name in (name for name in names if name not in DOCUMENTS):
        path, at = prefix + name, folder.fs.join(folder.path, name)
        is_link = folder.fs.is_link(at)
        if (inner := _inner(folder, name)) is None:
            if not name.startswith("."):
                yield path, Opaque("dead link" if is_link and not folder.fs.exists(at) else "file")
            continue
        if (identity := folder.fs.real_path(at)) in ancestors:
            continue
        found = _node_or_error(inner)
        if found is None and is_link:
            yield path, Opaque("link to a folder that is neither a group nor an array")
        elif found is None and name.startswith("."):
            continue  # such as a version control system's
        elif found is None and _holds_chunks(inner):
            yield path, _missing_document(inner)
        else:  # a folder with no JSON is a group all the same to some writers
            if found:
                yield path, found
            if not found or (isinstance(found, Node) and not found.is_array):
                yield from _listed(inner, inner.names(), f"{path}/", (*ancestors, identity), visits)


def _holds_chunks(folder: Folder) -> bool:
    """Return whether names like those of chunks lead to a file, with no node on the way."""
    for _ in range(limits.RANK.most + 1):
        names = folder.names()
        step = next(filter(CHUNK_STEP.fullmatch, names), None)
        if set(names) & set(DOCUMENTS[:3]):
            return False
        if step is None:
            return NOTES_FILE in names
        if (inner := _inner(folder, step)) is None:
            return True
        folder = inner
    return False


def _missing_document(folder: Folder) -> errors.DltError:
    return errors.DamagedError("damaged: the array's zarr.json or .zarray is missing", folder.path)


def check_exists(array: Node) -> None:
    """Raise if an array that consolidated metadata lists has no JSON of its own."""
    if not array.folder.has("zarr.json" if array.version == 3 else ".zarray"):
        raise _missing_document(array.folder)


def _at(folder: Folder, path: str) -> Folder:
    return Folder(folder.fs, folder.path_of(path))


def node_at(folder: Folder, path: str) -> Found:
    """Return the node at a path where the store lists an array, or why it cannot be read."""
    return _node_or_error(_at(folder, path)) or _missing_document(_at(folder, path))


def _copies(folder: Folder, root: Node | None, may_probe: bool) -> list[tuple[str, Node]] | None:
    """Return the nodes in consolidated metadata. `may_probe` allows a look for `.zmetadata`."""
    found = []
    if root and root.document.get("consolidated_metadata"):
        copies = field(field(root.document, "consolidated_metadata", dict), "metadata", dict)
        for path in sorted(copies):
            found.append((path, _node_3(_at(folder, path), field(copies, path, dict))))
    elif may_probe and (consolidated := _load(folder, ".zmetadata")) is not None:
        copies = field(consolidated, "metadata", dict)
        for path, _, name in sorted(key.rpartition("/") for key in copies):
            if path and name in (".zarray", ".zgroup"):
                document, attributes = field(copies, f"{path}/{name}", dict), f"{path}/.zattrs"
                node = _node(_at(folder, path), document, name == ".zarray", copies.get(attributes))
                found.append((path, node))
    else:
        return None
    return [(path, node._replace(is_copy=True)) for path, node in found]


def _unlisted(folder: Folder, root: Node | None) -> Iterator[tuple[str, Found]]:
    ours = root.listed_arrays if root else []
    if (copies := _copies(folder, root, may_probe=not ours)) is not None:
        yield from copies
    elif ours:
        parents = {parent for path in ours for parent in groups.parents_of(path)}
        for path in sorted(parents.union(ours)):
            yield path, node_at(folder, path)
    else:
        raise errors.UnsupportedError(
            "this server cannot list a group's arrays, and the store has no consolidated "
            "metadata; give one array's URL, ending in /, or run zarr.consolidate_metadata"
        )


class ZipFileSystem(FileSystem):
    """A zip's members, each at `ZIP_PATH/NAME`. Of members with one name the last counts."""

    lists_cheaply, checksum = True, "crc32"

    def __init__(self, archive: ZipArchive, path: str) -> None:
        self._archive, self._path = archive, path
        self._files: dict[str, Member] = {}
        self._folders: dict[str, set[str]] = {path: set()}
        for info in archive.members:
            steps = [step for step in info.filename.split("/") if step not in ("", ".")]
            limits.NESTING.check(len(steps) - limits.RANK.most)
            if steps and steps[0] != "__MACOSX":
                at = path
                for step in steps:
                    self._folders.setdefault(at, set()).add(step)
                    at = f"{at}/{step}"
                self._files[at] = info
        # Parsed JSON takes tens of times its size, and all of it is kept.
        documents = (info for at, info in self._files.items() if at.endswith(DOCUMENTS))
        most = _FREE_JSON_BYTES + _JSON_FOR_EACH_BYTE * archive.source.size
        json_nbytes = sum(info.file_size for info in documents)
        limits.Limit("the size in bytes of its JSON", most).check(json_nbytes)
        self.seeks_cheaply = not any(info.compress_type for info in self._files.values())

    def top(self) -> Folder:
        """Return the store's root, inside any folders that only wrap another."""
        path = self._path
        while len(names := self._folders[path] - {".DS_Store"}) == 1:
            if not self.is_folder(inner := f"{path}/{names.pop()}"):
                break
            path = inner
        return Folder(self, path)

    def open(self, path: str) -> Source:
        if path not in self._files:
            raise errors.NotFoundError("no such file", path)
        return self._archive.open(self._files[path])

    def exists(self, path: str) -> bool:
        return path in self._files or path in self._folders

    def is_folder(self, path: str) -> bool:
        return path in self._folders

    def names(self, folder: str) -> list[str]:
        return sorted(self._folders[folder])
