"""torch.distributed.checkpoint, in its own form and as sharded safetensors.

`.metadata` is a pickle that lists each tensor's chunks, and where in a `.distcp` each lies as a
whole `torch.save` zip. In the other form, each safetensors file has its pieces' offsets.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dltensor.arrays.base import PLAIN, STREAM, Array, Grid, Scratch
from dltensor.arrays.entry import Entry
from dltensor.files.filesystem import Folder
from dltensor.files.source import Source
from dltensor.formats.base import Contents, Input, OpenFile, as_text, parse_json
from dltensor.formats.builtin import safetensors
from dltensor.formats.distributed.pickled import (
    Saved,
    attributes,
    class_name,
    count,
    items,
    malformed,
    shape_of,
)
from dltensor.formats.shared.pickles import nodes
from dltensor.formats.shared.pickles.nodes import Call
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.storages import Storage
from dltensor.formats.shared.ranks import assembled, box_at, data_files, require_files
from dltensor.formats.signatures import DCP_INDEX, DCP_SHARD, SHARDING_KEY
from dltensor.model import limits
from dltensor.model.box import Box, dense_span
from dltensor.model.dtype import DType
from dltensor.model.errors import (
    DamagedError,
    MissingPartError,
    UnsupportedError,
    UsageError,
    located,
)
from dltensor.model.info import Other, Shape, checked_shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.threads import new_lock


class _Place(NamedTuple):
    file: str
    offset: int
    nbytes: int


class _Chunk(Array):
    """One chunk, whose zip is parsed at the first read and forgotten at `verify`."""

    __slots__ = ("_file", "_parsed", "_place")
    _lock = new_lock()

    def __init__(self, dtype: DType, shape: Shape, file: Source, place: _Place) -> None:
        super().__init__(dtype, shape)
        self._file, self._place = file, place
        self._parsed: Array | None = None

    def _array(self) -> Array:
        if parsed := self._parsed:
            return parsed
        with located(self._file.name):
            view = self._file.view(self._place.offset, self._place.nbytes, "a chunk")
            if view.read(0, 9, "a chunk")[8:] == b"{":
                raise UnsupportedError("its chunks were saved as safetensors, which is not read")
            saved = Saved.load(view)
            array = saved.builder.plain(saved.root)
            if array is None or (array.dtype, array.shape) != (self.dtype, self.shape):
                raise DamagedError(
                    f"damaged: the chunk at byte {self._place.offset:,} is not the "
                    f"{self.dtype} {shape_text(self.shape)} that the metadata lists"
                )
        with self._lock:  # threads must share one, since it adds up the checksum
            self._parsed = self._parsed or array
            return self._parsed

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        self._array().read(box, out, scratch)

    def verify(self) -> None:
        self._array().verify()
        self._parsed = None

    def prefetch(self, box: Box) -> bool:
        span = self._file.sequential and dense_span(box, self.shape)
        is_most = span and 2 * len(span) > self.size
        return bool(is_most) and self._file.prefetch(self._place.offset, self._place.nbytes)

    @property
    def checksum(self) -> str:
        return "crc32"

    @property
    def grid(self) -> Grid:
        return STREAM if self._file.sequential else PLAIN


def read(file: Input) -> Contents:
    raise UsageError(
        "this is one file of a distributed checkpoint, and means nothing alone; name its folder: "
        f"{file.folder.path or '.'}"
    )


def read_folder(folder: Folder, names: list[str], open_file: OpenFile) -> Contents:
    if indexes := [name for name in names if re.fullmatch(DCP_INDEX, name)]:
        return _of_distcp(folder, [".metadata"] if ".metadata" in names else indexes, open_file)
    if shards := list(filter(None, (re.fullmatch(DCP_SHARD, name) for name in names))):
        return _of_safetensors(folder, shards, open_file)
    raise MissingPartError(
        ".metadata is missing; the save may be unfinished, or a copy left it out"
    )


def _of_distcp(folder: Folder, indexes: list[str], open_file: OpenFile) -> Contents:
    contents, described = Contents(), dict[str, list[Any]]()
    places: dict[tuple[str, Shape], _Place] = {}
    if indexes != [".metadata"]:  # each rank has saved its own
        last = max(int(name[2 : -len(".metadata")]) for name in indexes)
        limits.TENSORS.check(last)
        require_files(folder, indexes := [f"__{rank}.metadata" for rank in range(last + 1)])
    for file in map(open_file, map(folder.path_of, indexes)):
        with located(file.path):
            ledger = Ledger(file.source.size)
            metadata = attributes(Unpickler(Storage(file.source), ledger, is_the_file=True).load())
            if not (listed := nodes.fields(metadata.get("state_dict_metadata"))):
                raise malformed("state_dict_metadata")
            for name, node in listed.items():
                described.setdefault(name, []).append(node)
            places.update(_places(metadata.get("storage_data")))
        contents.add_file(file)
        contents.foreign_globals = ledger.foreign_globals()
    sizes: dict[str, int] = {}
    for home, offset, nbytes in places.values():
        sizes[home] = max(sizes.get(home, 0), offset + nbytes)
    files = data_files(folder, sizes, contents, file.resources)
    contents.ranks = len({home.rpartition("_")[0] for home in sizes})
    for name, versions in described.items():
        if class_name(versions[0]) != "TensorStorageMetadata":
            contents.others.append(Other(name, "pickled value"))
            continue
        with located(name=name):
            contents.add(Entry.dense(name, _tensor(name, versions, places, files)))
    return contents


def _places(storage_data: Any) -> Iterator[tuple[tuple[str, Shape], _Place]]:
    if type(storage_data) is not Call:
        raise malformed("storage_data")
    for key, value in storage_data.pairs():
        index, info = attributes(key), attributes(value)
        name, home = index.get("fqn"), info.get("relative_path")
        if type(name) is not str or type(home) is not str:
            raise malformed("storage_data")
        if info.get("transform_descriptors"):
            raise UnsupportedError(
                "its chunks are compressed or wrapped by an extension", name=name
            )
        place = _Place(
            home, count(info.get("offset"), "offset"), count(info.get("length"), "length")
        )
        yield (name, nodes.counts(index.get("offset")) or ()), place


def _tensor(
    name: str,
    versions: list[Any],
    places: dict[tuple[str, Shape], _Place],
    files: dict[str, Source],
) -> Array:
    first = attributes(versions[0])
    shape, state = (
        shape_of(first.get("size"), "size"),
        getattr(first.get("properties"), "state", None),
    )
    named = state[0] if type(state) is tuple and state else attributes(state).get("dtype")
    dtype = nodes.DTYPE_OF.get(getattr(named, "name", ""))
    if dtype is None or dtype is nodes.FLOAT4:
        raise UnsupportedError(
            f"its dtype is {getattr(named, 'name', 'missing')}, which is not read"
        )
    tiles: dict[Shape, tuple[Box, Array]] = {}
    for node in (
        node for each in versions for node in items(attributes(each).get("chunks"), "chunks")
    ):
        chunk = attributes(node)
        offsets, sizes = (shape_of(chunk.get(key), key) for key in ("offsets", "sizes"))
        if 0 in sizes:
            continue
        if (place := places.get((name, offsets))) is None:
            raise DamagedError(f"damaged: no file holds its chunk at {list(offsets)}")
        tiles[offsets] = box_at(offsets, sizes), _Chunk(dtype, sizes, files[place.file], place)
    return assembled(dtype, shape, list(tiles.values()))


def _of_safetensors(folder: Folder, shards: list[re.Match[str]], open_file: OpenFile) -> Contents:
    """The whole shape is stored nowhere, so the loss of the last ranks cannot be seen."""
    contents = Contents(ranks=max(int(shard[1]) for shard in shards))
    for rank in sorted(set(range(1, contents.ranks or 0)) - {int(shard[1]) for shard in shards}):
        raise MissingPartError(f"the files of one rank are missing: shard-{rank:05}-*.safetensors")
    pieces: dict[str, dict[Shape, Array]] = {}
    for file in (open_file(folder.path_of(shard[0])) for shard in shards):
        with located(file.path):
            own = safetensors.read(file)
            stated = own.flat_metadata().get(SHARDING_KEY, "{}")
            info = parse_json(as_text(stated).encode(), SHARDING_KEY)
            for name, entry in own.entries.items():
                try:
                    offsets = checked_shape(info[name]["saved_offsets"])
                except (KeyError, TypeError):
                    raise malformed(SHARDING_KEY).locate(name=name) from None
                if entry.data.size or name not in pieces:
                    pieces.setdefault(name, {})[offsets] = entry.data
        contents.add_file(file)
    for name, own_pieces in pieces.items():
        with located(name=name):
            tiles = [(box_at(offsets, array.shape), array) for offsets, array in own_pieces.items()]
            shape = tuple(
                max(axis.stop for axis in axes)
                for axes in zip(*(box for box, _ in tiles), strict=False)
            )
            contents.add(
                Entry.dense(name, assembled(tiles[0][1].dtype, checked_shape(shape), tiles))
            )
    contents.warnings.append(
        f"{contents.ranks:,} ranks were found, and this layout does not record how many there "
        "were; if the run had more, the tensors are cut short"
    )
    return contents
