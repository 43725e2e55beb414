"""Turns an array's JSON into an `Array`."""

from __future__ import annotations

from typing import Any

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Opaque
from dltensor.arrays.stored import Unreadable
from dltensor.formats.builtin.zarr import codecs
from dltensor.formats.builtin.zarr.chunks import Chunks, Files, Shards
from dltensor.formats.builtin.zarr.codecs import ChunkPipeline
from dltensor.formats.builtin.zarr.nodes import Node, chunk_shape, dtype_of, field, invalid, named
from dltensor.model.box import tile_count
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError, UnsupportedError
from dltensor.model.info import Shape, checked_shape

_FIELDS = {"zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"}
_FIELDS |= {"fill_value", "codecs", "attributes", "dimension_names", "storage_transformers"}


def open_array(node: Node) -> Array | Opaque:
    """Return the array's values, or what it holds instead of numbers."""
    if node.attributes.get("encoding-type") == "null":
        return Opaque("AnnData's placeholder for None")
    document = node.document
    shape = checked_shape(field(document, "shape", list))
    dtype = dtype_of(document.get("dtype" if node.version == 2 else "data_type"))
    if isinstance(dtype, Opaque):
        return dtype
    try:
        pipeline, files = (_version_2 if node.version == 2 else _version_3)(node, dtype, shape)
        # A count that no longer fits shows that another program has reshaped the array.
        is_complete = node.ours.get("chunks") == tile_count(shape, pipeline.shape)
        files, fill = files._replace(is_complete=is_complete), document.get("fill_value")
        fs = node.folder.fs
        if pipeline.shard and not pipeline.steps and fs.seeks_cheaply:
            return Shards(shape, pipeline, fill, files)
        return Chunks(shape, pipeline, fill, files, fs.checksum)
    except DltError as error:
        return Unreadable(dtype, shape, error.locate(node.folder.path))


def _separator(settings: dict[str, Any], key: str, usual: str) -> str:
    if (separator := field(settings, key, str, usual)) not in (".", "/"):
        raise invalid(key, separator)
    return separator


def _version_2(node: Node, dtype: DType, shape: Shape) -> tuple[ChunkPipeline, Files]:
    document = node.document
    pipeline = codecs.version_2(document, dtype, chunk_shape(document, "chunks", shape))
    if document.get("dimension_separator") is None and len(shape) > 1 and node.folder.child("0"):
        return pipeline, Files(node.folder, (), "/")  # nested before the field existed
    return pipeline, Files(node.folder, (), _separator(document, "dimension_separator", "."))


def _version_3(node: Node, dtype: DType, shape: Shape) -> tuple[ChunkPipeline, Files]:
    document = node.document
    if document.get("storage_transformers"):
        raise UnsupportedError("storage transformers are not supported")
    for key, value in document.items():
        is_optional = isinstance(value, dict) and value.get("must_understand") is False
        if key not in _FIELDS and not is_optional:
            raise UnsupportedError(f'the extension "{key[:80]}" is not supported')
    grid, settings = named(document.get("chunk_grid"), "chunk_grid")
    if grid != "regular":
        raise UnsupportedError(f'the chunk grid "{grid[:80]}" is not supported, only "regular"')
    chunk = chunk_shape(settings, "chunk_shape", shape)
    plain = ChunkPipeline(dtype, chunk, tuple(range(len(shape))))
    pipeline = codecs.version_3(field(document, "codecs", list), plain)
    keys, settings = named(document.get("chunk_key_encoding"), "chunk_key_encoding")
    if keys not in ("default", "v2"):
        raise UnsupportedError(f'the chunk key encoding "{keys[:80]}" is not supported')
    prefix, usual = (("c",), "/") if keys == "default" else ((), ".")
    return pipeline, Files(node.folder, prefix, _separator(settings, "separator", usual))
