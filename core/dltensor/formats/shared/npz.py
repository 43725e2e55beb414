"""A zip of `NAME.npy` members: the container of both NumPy's archives and SciPy's matrices."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dltensor.arrays.base import Array, Move, Transfer
from dltensor.arrays.entry import Opaque
from dltensor.arrays.sinks import MemberSink
from dltensor.arrays.stored import StoredArray, Zeros
from dltensor.files.output import DiskFile
from dltensor.files.source import Source
from dltensor.files.zip import writer
from dltensor.formats.base import Contents, Input, Writer
from dltensor.formats.shared import npy
from dltensor.model import limits
from dltensor.model.dtype import INT64, UINT8
from dltensor.model.errors import DamagedError, UnknownFormatError, located, wrong_format
from dltensor.model.info import Other, Shape, checked_shape

END_NBYTES = 128  # at most, for the records that close a zip
_NOTHING = Zeros(UINT8, (0,))


def open_members(
    file: Input, contents: Contents, skips: Callable[[str], bool] = lambda _: False
) -> list[tuple[str, Source]]:
    """Return the `.npy` members, named without that suffix. Add the rest to `contents.others`."""
    if file.archive is None:
        raise wrong_format("an npz archive", file.head)
    members = []
    for info in file.archive.members:
        if skips(name := info.filename.removesuffix(".npy")):
            contents.skipped.append(name)
            continue
        member = file.archive.open(info) if info.filename.endswith(".npy") else None
        if member and not _is_resource_fork(info.filename, member):
            members.append((name, member))
        else:
            file.archive.locate(info)  # which tells a damaged name from a file of another kind
            contents.others.append(Other(info.filename, "file"))
    del file.archive  # its directory takes more memory than all that is kept of it
    return members


def _is_resource_fork(name: str, member: Source) -> bool:
    """Return whether this is the metadata that macOS's Finder adds to a zip for each member."""
    if not name.startswith("__MACOSX/"):
        return False
    return member.read(0, min(member.size, len(npy.MAGIC))) != npy.MAGIC


def parse(member: Source) -> Array | Opaque:
    try:
        return npy.parse(member)[0]
    except UnknownFormatError as error:
        raise DamagedError(f"damaged: {error.detail}") from None
    finally:
        member.drop_cache()


def add_member(contents: Contents, name: str, member: Source, objects: npy.ObjectArrays) -> None:
    """Add a member's array to `contents`, or to `objects` if it is pickled."""
    with located(name=name):
        found = parse(member)
        if isinstance(found, Opaque) and not found.items and (start := npy.pickle_start(member)):
            objects.parse(name, found.kind, member, start)
        else:
            contents.add_named(name, found)


def read_word(member: Source) -> str:
    """Return the short string that a member holds, or "" if it cannot be one.

    MXNet 2 garbles the header of such a member, so only the header's length is used.
    """
    if member.size > 4096 or member.read(0, min(member.size, 6)) != npy.MAGIC:
        member.drop_cache()
        return ""
    _, start = npy.data_start(member)
    word = member.read(start, max(member.size - start, 0))
    member.verify()
    return word.replace(b"\0", b"").decode("latin-1")


def read_shape(array: Array) -> Shape:
    """Return the array's values as a shape. Little-endian int64 is read without numpy."""
    limits.RANK.check(array.size)
    if not isinstance(array, StoredArray) or array.dtype != INT64 or array.big_endian:
        return checked_shape(array.read_all().reshape(-1).tolist())
    dims = struct.unpack(f"<{array.size}q", array.source.read(array.offset, array.nbytes))
    array.verify()
    return checked_shape(dims)


class Member(NamedTuple):
    """A member to write: its name without the suffix, its first bytes, and the values after."""

    name: str
    preamble: bytes
    array: Array = _NOTHING

    @staticmethod
    def of_array(name: str, array: Array) -> Member:
        return Member(name, npy.header_for(array.dtype, array.shape), array)

    @staticmethod
    def of_shape(name: str, shape: Shape) -> Member:
        dims = struct.pack(f"<{len(shape)}q", *shape)
        return Member(name, npy.header_for(INT64, (len(shape),)) + dims)

    @staticmethod
    def of_word(name: str, word: str) -> Member:
        return Member(name, npy.header(f"|S{len(word)}", ()) + word.encode())

    @property
    def file_name(self) -> str:
        return f"{self.name}.npy"

    @property
    def nbytes(self) -> int:
        """The most that it adds to an archive that is not compressed."""
        overhead = writer.most_overhead(self.file_name)
        return overhead + len(self.preamble) + self.array.memory_nbytes


class ArchiveWriter(Writer):
    """The writer of a format that is a zip of `.npy` members."""

    @abstractmethod
    def members(self) -> Iterable[tuple[str, Member]]:
        """Return the members in order, each with the name of its tensor."""

    def write(self, file: DiskFile, move: Move) -> None:
        archive = writer.ZipWriter(file, self.compression.level if self.compression else None)
        move(
            Transfer(name, member.array, MemberSink(archive, member.file_name, member.preamble))
            for name, member in self.members()
        )
        archive.close()
