"""A `.npz` archive: a zip of `NAME.npy` members, stored or deflated.

A sparse tensor is a folder, as MXNet 2 writes it: `NAME/format.npy` (the storage type, as bytes),
`NAME/shape.npy`, and one member for each part.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from dltensor.arrays.base import STREAM, Array, Move, Sink, Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry
from dltensor.arrays.stored import Zeros
from dltensor.files import zip_writer
from dltensor.files.output import DiskFile
from dltensor.files.source import Source
from dltensor.files.zip_writer import Piece, ZipWriter
from dltensor.formats import base, npy_layout
from dltensor.formats.base import Contents, Input
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.box import Box
from dltensor.model.dtype import INT64, UINT8
from dltensor.model.errors import (
    CollisionError,
    DamagedError,
    UnknownFormatError,
    UnsupportedError,
    located,
)
from dltensor.model.info import Change, Other, checked_shape
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE, StorageType

_SPARSE_WORDS = {stype.value.encode(): stype for stype in StorageType if stype != DENSE}


def read(file: Input) -> Contents:
    if file.archive is None:
        raise UnknownFormatError(f"not an npz archive: it starts with {file.head[:12]!r}")
    contents = Contents()
    members: list[tuple[str, Source]] = []
    for info in file.archive.members:
        member = file.archive.open(info) if info.filename.endswith(".npy") else None
        if member and not _is_resource_fork(info.filename, member):
            members.append((info.filename.removesuffix(".npy"), member))
        else:
            file.archive.locate(info)  # which tells a damaged name from a file of another kind
            contents.others.append(Other(info.filename, "file"))
    del file.archive  # its directory takes more memory than all that is kept of it

    sparse = _sparse_tensors(dict(members))
    for name, member in members:
        folder, _, role = name.rpartition("/")
        with located(name=name):
            if "/" not in name or (entry := sparse.get(folder)) is None:
                _add_member(contents, name, member)
            elif role == "data":
                contents.add(entry)
            elif role not in ("format", "shape", *entry.parts):
                _add_member(contents, name, member)
    return contents


def _is_resource_fork(name: str, member: Source) -> bool:
    """A zip made by macOS's Finder has one named after each member."""
    if not name.startswith("__MACOSX/"):
        return False
    return member.read(0, min(member.size, len(npy_layout.MAGIC))) != npy_layout.MAGIC


def _parse(member: Source) -> npy_layout.Parsed:
    try:
        return npy_layout.parse(member)
    except UnknownFormatError as error:
        raise DamagedError(f"damaged: {error.detail}") from None
    finally:
        member.rest()


def _add_member(contents: Contents, name: str, member: Source) -> None:
    array, _, kind = _parse(member)
    if array:
        contents.add(Entry.dense(name, array))
    else:
        contents.others.append(Other(name, kind))


def _sparse_tensors(members: dict[str, Source]) -> dict[str, Entry]:
    found = {}
    for folder in (name.removesuffix("/format") for name in members if name.endswith("/format")):
        with located(name=folder):
            stype = _storage_type(members[f"{folder}/format"])
            roles = ("shape", *stype.parts) if stype else ()
            if not stype or not all(f"{folder}/{role}" in members for role in roles):
                continue
            arrays = {role: _parse(members[f"{folder}/{role}"]).array for role in roles}
            parts = {role: array for role, array in arrays.items() if array}
            if len(parts) == len(arrays):
                limits.RANK.check(parts["shape"].size)
                shape = checked_shape(parts.pop("shape").read_all().reshape(-1).tolist())
                found[folder] = sparse_entry(folder, stype, shape, parts)
    return found


def _storage_type(member: Source) -> StorageType | None:
    """MXNet 2 garbles the header of this member, so only its length is used."""
    _, start = npy_layout.data_start(member)
    word = member.read(start, member.size - start) if 0 < member.size - start < 64 else b""
    member.rest()
    return _SPARSE_WORDS.get(word.replace(b"\0", b""))


class _MemberSink(Sink):
    grid = STREAM
    takes_turns = True

    def __init__(self, archive: ZipWriter, name: str, preamble: bytes) -> None:
        self._archive, self._name, self._preamble = archive, name, preamble

    def encode(self, box: Box, values: NDArray) -> Piece:
        return self._archive.prepare(as_bytes(values).data)

    def write(self, box: Box, encoded: Piece) -> None:
        self._begin()
        self._archive.append(encoded)

    def finish(self) -> None:
        self._begin()
        self._archive.end()

    def _begin(self) -> None:
        if self._preamble:
            self._archive.begin(self._name)
            self._archive.append(self._archive.prepare(self._preamble))
            self._preamble = b""


def _members(entry: Entry) -> Iterator[tuple[str, bytes, Array]]:
    """Each member's name, its first bytes, and the array that follows them."""
    for role, part in entry.parts.items():
        name = entry.name if entry.stype == DENSE else f"{entry.name}/{role}"
        yield f"{name}.npy", npy_layout.header_for(part.dtype, part.shape), part
    if entry.stype != DENSE:
        nothing, rank, word = Zeros(UINT8, (0,)), len(entry.shape), entry.stype.value.encode()
        shape = npy_layout.header_for(INT64, (rank,)) + struct.pack(f"<{rank}q", *entry.shape)
        yield f"{entry.name}/shape.npy", shape, nothing
        yield f"{entry.name}/format.npy", npy_layout.header(f"|S{len(word)}", ()) + word, nothing


class Writer(base.Writer):
    def lay_out(self) -> int:
        nbytes, owners = 128, dict[str, str]()
        for entry in self.contents.entries.values():
            for name, preamble, array in _members(entry):
                if "\0" in name or len(name.encode()) > zip_writer.MAX_NAME_BYTES:
                    raise UnsupportedError(
                        "a zip member's name cannot hold NUL or pass 65,535 bytes; use --rename",
                        name=entry.name,
                    )
                if owners.setdefault(name, entry.name) != entry.name:
                    raise CollisionError(
                        f'it and "{owners[name]}" both need the member {name}; use --rename',
                        name=entry.name,
                    )
                nbytes += zip_writer.most_overhead(name) + len(preamble)
                nbytes += array.memory_nbytes
        for name in self.contents.entries.keys() & owners.keys():
            message = f'np.load gives "{owners[name]}" under this name; ask it for "{name}.npy"'
            self.changes.append(Change("compatibility", message, name))
        self.changes.sort()
        return nbytes

    def write(self, file: DiskFile, move: Move) -> None:
        archive = ZipWriter(file, self.compression.level if self.compression else None)
        move(
            Transfer(entry.name, array, _MemberSink(archive, name, preamble))
            for entry in self.contents.entries.values()
            for name, preamble, array in _members(entry)
        )
        archive.close()
