"""Says what is in a file. Reads only headers, unless hashes are asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from dltensor.arrays.entry import Entry, find_ties
from dltensor.formats.opening import open_contents
from dltensor.formats.options import ReadKeywords, ReadOptions
from dltensor.model import limits
from dltensor.model.box import c_strides
from dltensor.model.device import CPU
from dltensor.model.errors import located
from dltensor.model.info import Metadata, Other, TensorInfo
from dltensor.model.units import size_text
from dltensor.ops.selection import Patterns, select

if TYPE_CHECKING:
    from dltensor.model.dlpack import DLTensor
    from dltensor.ops.mover import Progress


class Inspection(NamedTuple):
    """`ties` maps a name to the earlier tensor whose stored values it shares."""

    path: str
    format: str
    file_count: int
    file_nbytes: int
    metadata: Metadata
    tensors: list[TensorInfo]
    unselected: int
    others: list[Other]
    foreign_globals: list[str]
    ties: dict[str, str]
    hashes: dict[str, str | None] | None
    descriptors: dict[str, dict[str, DLTensor]] | None

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "format": self.format,
            "file_count": self.file_count,
            "file_nbytes": self.file_nbytes,
            "metadata": self.metadata,
            "tensors": self._tensor_records(),
            "others": [other._asdict() for other in self.others],
            "foreign_globals": self.foreign_globals,
        }

    def _tensor_records(self) -> Iterator[dict[str, Any]]:
        for info in self.tensors:
            record = info.to_json()
            if info.name in self.ties:
                record["tied_to"] = self.ties[info.name]
            if self.hashes is not None:
                record["sha256"] = self.hashes[info.name]
                if record["sha256"] is None:
                    record["note"] = NOT_HASHED
            if self.descriptors is not None:
                from dltensor.model.dlpack import parts_to_json

                record |= parts_to_json(self.descriptors[info.name])
            yield record


NOT_HASHED = f"not hashed: the dense form passes {size_text(limits.HASH_DENSE_BYTES)}"


def inspect(
    path: str,
    *,
    include: Patterns = (),
    exclude: Patterns = (),
    with_hashes: bool = False,
    with_descriptors: bool = False,
    progress: Progress | None = None,
    **reading: Unpack[ReadKeywords],
) -> Inspection:
    with ExitStack() as resources, located(path):
        contents = open_contents(path, ReadOptions(**reading), resources)
        entries = select(contents.entries, include, exclude)
        hashes = None
        if with_hashes:
            from dltensor.ops.hashing import sha256_of

            hashes = sha256_of(entries, progress)
    return Inspection(
        path=path,
        format=contents.format,
        file_count=len(contents.files) or 1,
        file_nbytes=contents.file_nbytes,
        metadata=contents.metadata,
        ties=find_ties(entries),
        tensors=[entry.info for entry in entries],
        unselected=len(contents.entries) - len(entries),
        others=contents.others,
        foreign_globals=contents.foreign_globals,
        hashes=hashes,
        descriptors={e.name: _descriptors(e) for e in entries} if with_descriptors else None,
    )


def _descriptors(entry: Entry) -> dict[str, DLTensor]:
    """What each part would be exported as once loaded on the CPU, less the address."""
    from dltensor.model.dlpack import describe

    return {
        role: describe(None, 0, CPU, part.dtype, part.shape, c_strides(part.shape))
        for role, part in entry.parts.items()
    }
