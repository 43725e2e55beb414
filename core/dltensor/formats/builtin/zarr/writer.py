"""Where each tensor goes in a store. A name is its own path, unless Zarr or a disk forbids it.

Writes a version 3 group, with a file for every chunk.

The attribute `dltensor` says what the format cannot. On the root, `arrays` lists the arrays in
order, and `names` gives the tensor at each path that had to be escaped. On an array, `chunks`
counts the files, so that a lost one is not mistaken for the fill value.
"""

from __future__ import annotations

import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dltensor.arrays.base import Array, Grid, Sink, Transfer
from dltensor.arrays.chunked import choose_chunk, full_chunks
from dltensor.arrays.entry import DIMS_ATTRIBUTE
from dltensor.codecs.compressors import numcodecs_for
from dltensor.codecs.deflate import GZIP, Deflater
from dltensor.files.atomic import Staging
from dltensor.formats import base
from dltensor.formats.base import as_text, is_unicode
from dltensor.formats.builtin.zarr.nodes import DOCUMENTS, OURS, zarr_name
from dltensor.formats.shared import groups
from dltensor.kernels.bits import as_bytes
from dltensor.model import limits
from dltensor.model.box import Box, tile_count
from dltensor.model.dtype import COMPLEX_HALVES, DType
from dltensor.model.errors import CollisionError, UnsupportedError, located
from dltensor.model.info import Change, Shape
from dltensor.model.lazy import NDArray
from dltensor.model.storage import DENSE
from dltensor.model.units import abbreviate

_STEP_BYTES = 255
# Zarr reserves leading underscores, and takes a backslash for a slash. "C:" would be a drive.
_FORBIDDEN = re.compile(r"[\0-\x1f\x7f\\]|^_(?=_)|^\.(?=\.*\Z)|(?<=^.):\Z")
_NOT_ON_WINDOWS = re.compile(
    r'(?i)[<>:"|?*]|[. ](/|\Z)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|\Z)'
)


def _escaped(step: str) -> str:
    if step.lower() in DOCUMENTS:
        return f"%{ord(step[0]):02X}{step[1:]}"
    return _FORBIDDEN.sub(lambda match: f"%{ord(match[0]):02X}", step) or "%"


def _fault(path: str) -> str | None:
    if any(len(step.encode()) > _STEP_BYTES for step in path.split("/")):
        return f"the name of a folder cannot pass {_STEP_BYTES} bytes"
    if sys.platform == "win32" and _NOT_ON_WINDOWS.search(path):
        return "Windows does not allow it as the name of a folder"
    return None


def is_plain(name: str) -> bool:
    steps = name.split("/")
    is_kept = len(steps) <= limits.NESTING.most and all(_escaped(step) == step for step in steps)
    return is_kept and is_unicode(name) and not _fault(name)


def paths_for(names: Iterable[str], changes: list[Change]) -> dict[str, str]:
    """The same on every system, so that any machine can write any chunk."""
    paths = {name: "/".join(map(_escaped, name.split("/"))) for name in names}
    owners = {path: name for name, path in paths.items()}
    spellings: dict[str, str] = {}
    for name, path in paths.items():
        with located(name=name):
            limits.NESTING.check(path.count("/") + 1)
            groups.check_not_inside(path, owners, "Zarr")
            if fault := _fault(path):
                raise UnsupportedError(f"{fault}; use --rename")
            if owners[path] != name:
                raise CollisionError(f'it and "{owners[path]}" both need {path}; use --rename')
            if twin := _twin(path, spellings):
                message = f'"{twin}" differs only in case or accents, which some disks ignore'
                if sys.platform in ("darwin", "win32"):
                    raise CollisionError(f"{message}; use --rename")
                changes.append(Change("compatibility", message, name))
        if path != name:
            message = f"Zarr cannot hold this name, so other readers see it as {path}"
            changes.append(Change("compatibility", message, name))
    return paths


def _twin(path: str, spellings: dict[str, str]) -> str | None:
    """An earlier path that is this one, or one of its parents, to macOS or Windows."""
    for each in (*groups.parents_of(path), path):
        first = spellings.setdefault(unicodedata.normalize("NFD", each).casefold(), each)
        if first != each:
            return first
    return None


# Large enough that an object store's delay for each request is small beside the transfer.
_CHUNK_BYTES = 4 << 20
_CHUNK_LIMIT = limits.Limit("the size in bytes of a chunk, set by --chunks,", 2_000_000_000)
_BYTES_PER_DOCUMENT = 512
_BLOSC_SHUFFLE = 1


class _Compressor(NamedTuple):
    """Both take the level first; `settings` then takes the size of a value."""

    settings: Callable[[int, int], dict[str, Any]]
    compress: Callable[[int, NDArray], bytes]
    needs_numcodecs: bool = True


def _blosc_settings(level: int, width: int) -> dict[str, Any]:
    return {
        "cname": "lz4",
        "clevel": level,
        "shuffle": "shuffle",
        "typesize": width,
        "blocksize": 0,
    }


def _blosc(level: int, chunk: NDArray) -> bytes:
    packed: bytes = numcodecs_for("blosc").Blosc("lz4", level, _BLOSC_SHUFFLE).encode(chunk)
    return packed


def _zstd(level: int, chunk: NDArray) -> bytes:
    packed: bytes = numcodecs_for("zstd").Zstd(level, checksum=True).encode(as_bytes(chunk))
    return packed


_COMPRESSORS = {
    "zstd": _Compressor(lambda level, _: {"level": level, "checksum": True}, _zstd),
    "blosc": _Compressor(_blosc_settings, _blosc),
    "gzip": _Compressor(
        lambda level, _: {"level": level},
        lambda level, chunk: Deflater(GZIP, level).whole([as_bytes(chunk).data]),
        needs_numcodecs=False,
    ),
}


class _ChunkSink(Sink):
    def __init__(self, writer: Writer, staging: Staging, path: str, chunk: Shape) -> None:
        self.grid = Grid(chunk=chunk)
        self._compression, self._staging = writer.compression, staging
        self._path, self._chunk = path, chunk

    def write(self, box: Box, encoded: NDArray) -> None:
        for position, values in full_chunks(box, encoded, self._chunk):
            data: bytes | memoryview = as_bytes(values).data
            if self._compression:
                codec, level = self._compression
                data = _COMPRESSORS[codec].compress(level, values.reshape(-1))
            self._staging.put("/".join([self._path, "c", *map(str, position)]), data)


class _StoreArray(NamedTuple):
    """One array of the store. `name` is the tensor that it is, or is a part of."""

    name: str
    array: Array
    chunk: Shape

    @property
    def chunk_count(self) -> int:
        return tile_count(self.array.shape, self.chunk)


class Writer(base.StoreWriter):
    def lay_out(self) -> int:
        if self.compression and _COMPRESSORS[self.compression.codec].needs_numcodecs:
            numcodecs_for(self.compression.codec)
        self._paths = paths_for(self.contents.entries, self.changes)
        self._taken = set(self._paths.values())
        self._arrays: dict[str, _StoreArray] = {}
        # The attributes of every node, the root's under "". Those that are not arrays are groups.
        self._nodes: dict[str, dict[str, Any]] = {"": {}}
        nbytes = 0
        for name, entry in self.contents.entries.items():
            if entry.stype != DENSE:
                self._node(self._paths[name]).update(groups.sparse_attributes(entry))
            for path, array in groups.arrays_of(entry, self._paths[name]):
                chunk = choose_chunk(array, self.options.chunks, _CHUNK_BYTES)
                with located(name=name):
                    _CHUNK_LIMIT.check(chunk_nbytes := math.prod(chunk) * array.dtype.itemsize)
                placed = self._arrays[path] = _StoreArray(name, array, chunk)
                self._node(path)[OURS] = {"chunks": placed.chunk_count}
                nbytes += placed.chunk_count * chunk_nbytes
        escaped = {path: name for name, path in self._paths.items() if path != name}
        self._nodes[""][OURS] = {"arrays": list(self._arrays)} | (
            {"names": escaped} if escaped else {}
        )
        self._place_metadata()
        self._note_unusual_dtypes()
        limits.HEADER_BYTES.check(len(as_text(self._nodes[""])))
        return nbytes + len(self._nodes) * _BYTES_PER_DOCUMENT + len(as_text(self._nodes))

    def _node(self, path: str) -> dict[str, Any]:
        for each in (*groups.parents_of(path), path):
            self._nodes.setdefault(each, {})
        return self._nodes[path]

    def _place_metadata(self) -> None:
        non_finite = []
        for key, (owner, name, (value, _)) in self.contents.flat_attributes().items():
            if key == OURS or not is_unicode(key + as_text(value)):
                self.drop_metadata(key, "a Zarr attribute cannot hold it")
                continue
            if (plain := _finite(value)) != value:
                non_finite.append(key)
            own = None if owner is None else self._attributes_of(owner)
            if own is None or name in own or name == OURS:
                own, name = self._nodes[""], key
            own[name] = plain
        if non_finite:
            message = f"JSON has no NaN or infinity, so they are text in {abbreviate(non_finite)}"
            self.warn(message)

    def _attributes_of(self, owner: str) -> dict[str, Any] | None:
        """None for a group that cannot be made. Its attributes then go on the root."""
        if owner in self._paths:
            return self._nodes[self._paths[owner]]
        is_free = not any(at in self._taken for at in (*groups.parents_of(owner), owner))
        return self._node(owner) if is_free and is_plain(owner) else None

    def _note_unusual_dtypes(self) -> None:
        dtypes = {placed.array.dtype for placed in self._arrays.values()}
        for name in sorted(zarr_name(dtype) for dtype in dtypes if not dtype.in_numpy):
            message = f"{name} is an extension of Zarr, whose arrays zarr-python 3.1 cannot open"
            self.warn(message)

    def transfers(self, staging: Staging) -> Iterator[Transfer]:
        for path, (name, array, chunk) in self._arrays.items():
            yield Transfer(name, array, _ChunkSink(self, staging, path, chunk))

    def documents(self) -> Iterator[tuple[str, bytes]]:
        for path, attributes in reversed(self._nodes.items()):
            document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
            if path in self._arrays:
                document |= self._array_fields(self._arrays[path], attributes)
            text = json.dumps(document, ensure_ascii=False, allow_nan=False, indent=2)
            yield f"{path}/zarr.json".removeprefix("/"), text.encode()

    def _array_fields(self, placed: _StoreArray, attributes: dict[str, Any]) -> dict[str, Any]:
        name, array, chunk = placed
        codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.compression:
            codec, level = self.compression
            settings = _COMPRESSORS[codec].settings(level, array.dtype.itemsize)
            codecs.append({"name": codec, "configuration": settings})
        fields = {
            "node_type": "array",
            "shape": array.shape,
            "data_type": zarr_name(array.dtype),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": _zero_bits(array.dtype),
            "codecs": codecs,
        }
        if self.contents.entries[name].dims is not None and DIMS_ATTRIBUTE in attributes:
            rest = dict(attributes)
            fields |= {"dimension_names": rest.pop(DIMS_ATTRIBUTE), "attributes": rest}
        return fields


def _zero_bits(dtype: DType) -> Any:
    if dtype in COMPLEX_HALVES:
        return [0.0, 0.0]
    if dtype == "float8_e8m0fnu":  # which has no zero
        return "0x00"
    return {"bool": False, "float": 0.0}.get(dtype.kind, 0)


def _finite(value: Any) -> Any:
    """Non-finite numbers spelled as Zarr spells them in a fill value."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
