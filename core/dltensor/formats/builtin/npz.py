"""A `.npz` archive: a zip of `NAME.npy` members, stored or deflated.

A sparse tensor is a folder, as MXNet 2 writes it: `NAME/format.npy` (the storage type, as bytes),
`NAME/shape.npy`, and one member for each part.
"""

from __future__ import annotations

from collections.abc import Iterator

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry
from dltensor.files.source import Source
from dltensor.files.zip import writer
from dltensor.formats.base import Contents, Input, is_unicode
from dltensor.formats.shared import npy, npz
from dltensor.formats.shared.npz import Member
from dltensor.model.errors import CollisionError, UnsupportedError, located
from dltensor.model.storage import DENSE, StorageType

_SPARSE_WORDS = {stype.value: stype for stype in StorageType if stype != DENSE}


def read(file: Input) -> Contents:
    contents, objects = file.contents, npy.ObjectArrays(file)
    members = npz.open_members(file, contents, file.options.skips)
    sparse = _sparse_tensors(dict(members))
    for name, member in members:
        folder, _, role = name.rpartition("/")
        entry = sparse.get(folder) if "/" in name else None
        if entry is None or role not in ("format", "shape", *entry.parts):
            npz.add_member(contents, name, member, objects)
        elif role == "data":
            contents.add(entry)
    objects.add_to(contents)
    return contents


def _sparse_tensors(members: dict[str, Source]) -> dict[str, Entry]:
    found = {}
    for folder in (name.removesuffix("/format") for name in members if name.endswith("/format")):
        with located(name=folder):
            stype = _SPARSE_WORDS.get(npz.read_word(members[f"{folder}/format"]))
            roles = ("shape", *stype.parts) if stype else ()
            if not stype or not all(f"{folder}/{role}" in members for role in roles):
                continue
            arrays = {role: npz.parse(members[f"{folder}/{role}"]) for role in roles}
            parts = {role: array for role, array in arrays.items() if isinstance(array, Array)}
            if len(parts) == len(arrays):
                shape = npz.read_shape(parts.pop("shape"))
                found[folder] = sparse_entry(folder, stype, shape, parts)
    return found


class Writer(npz.ArchiveWriter):
    def lay_out(self) -> int:
        self._carried = {
            name: Member(name, *npy.header_and_values(name, found))
            for name, found in self.contents.opaque.items()
        }
        nbytes, owners = npz.END_NBYTES, dict[str, str]()
        for tensor, member in self.members():
            name = member.file_name
            if not is_unicode(name):
                raise UnsupportedError("its name is not valid UTF-8; use --rename", name=tensor)
            if "\0" in name or len(name.encode()) > writer.MAX_NAME_BYTES:
                raise UnsupportedError(
                    "a zip member's name cannot hold NUL or pass 65,535 bytes; use --rename",
                    name=tensor,
                )
            if name in owners:
                raise CollisionError(
                    f'it and "{owners[name]}" both need the member {name}; use --rename',
                    name=tensor,
                )
            owners[name] = tensor
            nbytes += member.nbytes
        for name in sorted(self.contents.entries.keys() & owners.keys()):
            message = f'np.load gives "{owners[name]}" under this name; ask it for "{name}.npy"'
            self.warn(message, name)
        self.changes += npy.caveats(e.dtype for e in self.contents.entries.values())
        return nbytes

    def members(self) -> Iterator[tuple[str, Member]]:
        for name, entry in self.contents.entries.items():
            if entry.stype == DENSE:
                yield name, Member.of_array(name, entry.data)
                continue
            for role, part in entry.parts.items():
                yield name, Member.of_array(f"{name}/{role}", part)
            yield name, Member.of_shape(f"{name}/shape", entry.shape)
            yield name, Member.of_word(f"{name}/format", entry.stype.value)
        yield from self._carried.items()
