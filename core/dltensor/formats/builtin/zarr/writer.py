"""Writes a version 3 group, with a file for every chunk.

A tensor's name is its path, escaped where Zarr or a disk forbids it. The attribute `dltensor`
records what Zarr has no field for. On the root, `arrays` lists the arrays in order, and `names`
gives the tensor at each escaped path. On an array, `chunks` counts the files, so that a lost one
is not mistaken for the fill value.
"""

from __future__ import annotations

import functools
import json
import math
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dltensor.arrays.base import Array, Grid, Transfer
from dltensor.arrays.chunked import choose_chunk, full_chunks
from dltensor.arrays.entry import DIMS_ATTRIBUTE
from dltensor.arrays.sinks import CallbackSink
from dltensor.codecs.compressors import numcodecs_for
from dltensor.codecs.deflate import GZIP, Deflater
from dltensor.files.atomic import Staging
from dltensor.formats import base
from dltensor.formats.base import Compression, as_text, is_unicode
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

# Large enough that an object store's delay for each request is small beside the transfer.
_CHUNK_BYTES = 4 << 20
_CHUNK_LIMIT = limits.Limit("the size in bytes of a chunk, set by --chunks,", 2_000_000_000)
_BYTES_PER_DOCUMENT = 512
_BLOSC_SHUFFLE = 1


class _StoreArray(NamedTuple):
    """One array of the store. `name` is the tensor that it is, or is a part of."""

    name: str
    array: Array
    chunk: Shape


class Writer(base.StoreWriter):
    def lay_out(self) -> int:
        if self.compression and self.compression.codec != "gzip":
            numcodecs_for(self.compression.codec)
        self._paths = _paths_for(self.contents.entries, self.changes)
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
                self._arrays[path] = _StoreArray(name, array, chunk)
                count = tile_count(array.shape, chunk)
                self._node(path)[OURS] = {"chunks": count}
                nbytes += count * chunk_nbytes
        self._nodes[""][OURS] = {"arrays": list(self._arrays)}
        if escaped := {path: name for name, path in self._paths.items() if path != name}:
            self._nodes[""][OURS]["names"] = escaped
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
            self.warn(f"JSON has no NaN or infinity, so they are text in {abbreviate(non_finite)}")

    def _attributes_of(self, owner: str) -> dict[str, Any] | None:
        """Return the attributes of a tensor or group, or None if the group cannot be made."""
        if owner in self._paths:
            return self._nodes[self._paths[owner]]
        is_free = not any(at in self._taken for at in (*groups.parents_of(owner), owner))
        return self._node(owner) if is_free and _needs_no_escape(owner) else None

    def _note_unusual_dtypes(self) -> None:
        dtypes = {stored.array.dtype for stored in self._arrays.values()}
        for name in sorted(zarr_name(dtype) for dtype in dtypes if not dtype.in_numpy):
            self.warn(f"{name} is an extension of Zarr, whose arrays zarr-python 3.1 cannot open")

    def transfers(self, staging: Staging) -> Iterator[Transfer]:
        for path, (name, array, chunk) in self._arrays.items():
            put = functools.partial(self._put_chunks, staging, path)
            yield Transfer(name, array, CallbackSink(put, Grid(chunk=chunk)))

    def _put_chunks(self, staging: Staging, path: str, box: Box, values: NDArray) -> None:
        for position, chunk in full_chunks(box, values, self._arrays[path].chunk):
            data = _compress(self.compression, chunk) if self.compression else as_bytes(chunk).data
            staging.put("/".join([path, "c", *map(str, position)]), data)

    def documents(self) -> Iterator[tuple[str, bytes]]:
        for path, attributes in reversed(self._nodes.items()):
            document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
            if path in self._arrays:
                document |= self._array_fields(self._arrays[path], attributes)
            text = json.dumps(document, ensure_ascii=False, allow_nan=False, indent=2)
            yield f"{path}/zarr.json".removeprefix("/"), text.encode()

    def _array_fields(self, stored: _StoreArray, attributes: dict[str, Any]) -> dict[str, Any]:
        name, array, chunk = stored
        codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        if self.compression:
            settings = _codec_settings(self.compression, array.dtype.itemsize)
            codecs.append({"name": self.compression.codec, "configuration": settings})
        fields = {
            "node_type": "array",
            "shape": array.shape,
            "data_type": zarr_name(array.dtype),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": _zero_fill_value(array.dtype),
            "codecs": codecs,
        }
        if self.contents.entries[name].dims is not None and DIMS_ATTRIBUTE in attributes:
            rest = dict(attributes)
            fields |= {"dimension_names": rest.pop(DIMS_ATTRIBUTE), "attributes": rest}
        return fields


def _zero_fill_value(dtype: DType) -> Any:
    if dtype in COMPLEX_HALVES:
        return [0.0, 0.0]
    if dtype == "float8_e8m0fnu":  # which has no zero
        return "0x00"
    return {"bool": False, "float": 0.0}.get(dtype.kind, 0)


def _finite(value: Any) -> Any:
    """Return `value` with NaN and infinities as text, as Zarr spells them in a fill value."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _codec_settings(compression: Compression, width: int) -> dict[str, Any]:
    """Return the JSON that describes what `_compress` does to values of `width` bytes."""
    codec, level = compression
    if codec == "blosc":
        shuffle = {"shuffle": "shuffle", "typesize": width}
        return {"cname": "lz4", "clevel": level, **shuffle, "blocksize": 0}
    return {"level": level, "checksum": True} if codec == "zstd" else {"level": level}


def _compress(compression: Compression, chunk: NDArray) -> Any:
    codec, level = compression
    if codec == "blosc":
        return numcodecs_for(codec).Blosc("lz4", level, _BLOSC_SHUFFLE).encode(chunk.reshape(-1))
    if codec == "zstd":
        return numcodecs_for(codec).Zstd(level, checksum=True).encode(as_bytes(chunk))
    return Deflater(GZIP, level).whole([as_bytes(chunk).data])


def _escaped(step: str) -> str:
    if step.lower() in DOCUMENTS:
        return f"%{ord(step[0]):02X}{step[1:]}"
    return _FORBIDDEN.sub(lambda match: f"%{ord(match[0]):02X}", step) or "%"


def _path_problem(path: str) -> str | None:
    if any(len(step.encode()) > _STEP_BYTES for step in path.split("/")):
        return f"the name of a folder cannot pass {_STEP_BYTES} bytes"
    if sys.platform == "win32" and _NOT_ON_WINDOWS.search(path):
        return "Windows does not allow it as the name of a folder"
    return None


def _needs_no_escape(name: str) -> bool:
    steps = name.split("/")
    is_kept = len(steps) <= limits.NESTING.most and all(_escaped(step) == step for step in steps)
    return is_kept and is_unicode(name) and not _path_problem(name)


def _paths_for(names: Iterable[str], changes: list[Change]) -> dict[str, str]:
    """Return each tensor's path. It is the same on every system, so any may write any chunk."""
    paths = {name: "/".join(map(_escaped, name.split("/"))) for name in names}
    owners = {path: name for name, path in paths.items()}
    spellings: dict[str, str] = {}
    for name, path in paths.items():
        with located(name=name):
            limits.NESTING.check(path.count("/") + 1)
            groups.check_not_inside(path, owners, "Zarr")
            if problem := _path_problem(path):
                raise UnsupportedError(f"{problem}; use --rename")
            if owners[path] != name:
                raise CollisionError(f'it and "{owners[path]}" both need {path}; use --rename')
            if lookalike := _lookalike(path, spellings):
                message = f'"{lookalike}" differs only in case or accents, which some disks ignore'
                if sys.platform in ("darwin", "win32"):
                    raise CollisionError(f"{message}; use --rename")
                changes.append(Change("compatibility", message, name))
        if path != name:
            message = f"Zarr cannot hold this name, so other readers see it as {path}"
            changes.append(Change("compatibility", message, name))
    return paths


def _lookalike(path: str, spellings: dict[str, str]) -> str | None:
    """Return an earlier path that macOS or Windows would confuse with this one or a parent."""
    for each in (*groups.parents_of(path), path):
        first = spellings.setdefault(unicodedata.normalize("NFD", each).casefold(), each)
        if first != each:
            return first
    return None
