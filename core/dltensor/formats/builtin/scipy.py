"""What `scipy.sparse.save_npz` writes: an npz of one nameless matrix.

Its members are `format`, `shape`, and the parts that `formats/shared/scipy_layouts.py` describes.
`_is_array` chooses SciPy's array classes over its matrix classes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry, Opaque
from dltensor.arrays.formulas import cast_lossless
from dltensor.arrays.views import Sliced
from dltensor.files.source import Source
from dltensor.formats.base import Contents, Input
from dltensor.formats.shared import npy, npz
from dltensor.formats.shared.npz import Member
from dltensor.formats.shared.scipy_layouts import layout_of
from dltensor.kernels import sparse
from dltensor.model.dtype import BOOL, DTYPES, INT64
from dltensor.model.errors import DamagedError, UnknownFormatError, located
from dltensor.model.info import Other
from dltensor.model.storage import COO


def recognizes(file: Input) -> bool:
    assert file.archive
    infos = {info.filename: info for info in file.archive.members}
    word = npz.read_word(file.archive.open(infos["format.npy"]))
    return layout_of(word, lambda role: f"{role}.npy" in infos) is not None


def read(file: Input) -> Contents:
    contents, name = Contents(), file.stem
    members = dict(npz.open_members(file, contents))
    word = npz.read_word(members.pop("format")) if "format" in members else ""
    if (layout := layout_of(word, members.__contains__)) is None:
        raise UnknownFormatError("an npz, but without the members of a SciPy matrix; drop --from")
    with located(name=name):
        data = npz.parse(data_member := members.pop("data"))
        parts = {role: _integers(role, members.pop(role)) for role in ("shape", *layout.roles)}
        shape = npz.read_shape(parts.pop("shape"))
        if isinstance(data, Opaque):
            contents.others.append(Other(name, f"sparse matrix of {data.kind}"))
            if npy.pickle_start(data_member):
                members[f"{name}/data"] = data_member
        else:
            contents.add(layout.entry(name, shape, {"data": data, **parts}))
    members.pop("_is_array", None)
    objects = npy.ObjectArrays(file)
    for extra, member in members.items():  # people add labels, which SciPy ignores
        npz.add_member(contents, f"{name}/{extra}" if extra == name else extra, member, objects)
    objects.add_to(contents)
    contents.nameless = len(contents.entries) == 1
    return contents


def _integers(role: str, member: Source) -> Array:
    array = npz.parse(member)
    if isinstance(array, Opaque):
        raise DamagedError(f"damaged: its {role} holds {array.kind}, not integers")
    sparse.check_index_type(role, array.dtype)
    return array


def _members(entry: Entry) -> Iterator[Member]:
    # SciPy would narrow the indices in the same way on loading them.
    index_type = DTYPES["int32"] if max(*entry.shape, entry.data.size) < 1 << 31 else INT64
    for role in entry.stype.parts[1:]:
        part = cast_lossless(entry.parts[role], index_type)
        if entry.stype == COO and len(entry.shape) == 2:  # older SciPy knows no `coords`
            yield Member.of_array("row", Sliced(part, 0))
            yield Member.of_array("col", Sliced(part, 1))
        else:
            yield Member.of_array("coords" if entry.stype == COO else role, part)
    yield Member.of_word("format", entry.stype.value)
    yield Member.of_shape("shape", entry.shape)
    yield Member.of_array("data", entry.data)
    yield Member("_is_array", npy.header_for(BOOL, ()) + b"\1")


class Writer(npz.ArchiveWriter):
    def lay_out(self) -> int:
        return npz.END_NBYTES + sum(member.nbytes for _, member in self.members())

    def members(self) -> Iterable[tuple[str, Member]]:
        (entry,) = self.contents.entries.values()
        return ((entry.name, member) for member in _members(entry))
