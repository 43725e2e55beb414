"""Parses an array's codecs into a `ChunkPipeline`, which says how a chunk became bytes.

In both versions the axes may be permuted, the values are laid out in some byte order, and steps
such as compression follow. In version 3 the layout may instead be a shard: smaller chunks, each
encoded by itself, and an index of their offsets and lengths.

`_CODECS` is an allow-list. numcodecs would run any codec that a store names, pickle included.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from dltensor.arrays.entry import Opaque
from dltensor.codecs import checksums, compressors, streams
from dltensor.codecs.compressors import Config, numcodecs_for
from dltensor.formats.builtin.zarr.nodes import chunk_shape, dtype_of, field, invalid, named
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import DamagedError, DltError, UnsupportedError
from dltensor.model.info import Shape
from dltensor.model.lazy import np
from dltensor.model.limits import Limit

Undo: TypeAlias = Callable[[Config, memoryview, memoryview], memoryview]
# The size of what a codec makes of so many bytes; for a compressor, the most.
Growth: TypeAlias = Callable[[Config, int], int]

_LOSSY_WHEN_WRITING = "bitround"  # decoding it does nothing
_STEPS = Limit("the number of codecs in a list", 16)


class Codec(NamedTuple):
    """How to decode one codec. `undo` may use the buffer given; if None, numcodecs decodes."""

    undo: Undo | None
    growth: Growth
    checksum: str | None = None
    needs_numcodecs: bool = False
    on_values: bool = False

    @property
    def is_checksum(self) -> bool:
        return self.growth is _with_checksum


def _compressed(config: Config, nbytes: int) -> int:
    return nbytes + nbytes // 8 + 4096


def _same(config: Config, nbytes: int) -> int:
    return nbytes


def _with_checksum(config: Config, nbytes: int) -> int:
    return nbytes + 4


def _retyped(config: Config, nbytes: int) -> int:
    """Return the size after a filter changes the dtype. Refuse types that are not numbers."""
    plain = config.get("dtype", config.get("decode_dtype"))
    stored = config.get("astype") or config.get("encode_dtype") or plain
    before, after = dtype_of(plain), dtype_of(stored)
    if isinstance(before, Opaque) or isinstance(after, Opaque):
        raise invalid("a filter's types", [plain, stored])
    return nbytes // before.itemsize * after.itemsize


def _checksum_codec(name: str, total: Callable[[memoryview], int], default_location: str) -> Codec:
    def undo(config: Config, data: memoryview, out: memoryview) -> memoryview:
        is_first = (config.get("location") or default_location) == "start"
        recorded, rest = (data[:4], data[4:]) if is_first else (data[-4:], data[:-4])
        streams.compare_sums(name, total(rest), int.from_bytes(recorded, "little"))
        return rest

    return Codec(undo, _with_checksum, name)


def _fletcher32(data: memoryview) -> int:
    total = checksums.Fletcher32()
    total.update(data)
    return total.digest()


_VALUE_FILTER = Codec(None, _retyped, needs_numcodecs=True, on_values=True)
_CODECS = {
    "gzip": Codec(compressors.inflate, _compressed, "crc32"),
    "zlib": Codec(compressors.inflate, _compressed, "adler32"),
    "bz2": Codec(compressors.bz2, _compressed, "crc32"),
    "lzma": Codec(compressors.lzma, _compressed),
    "zstd": Codec(compressors.zstd, _compressed, needs_numcodecs=True),
    "blosc": Codec(compressors.blosc, _compressed, needs_numcodecs=True),
    "lz4": Codec(compressors.lz4, _compressed, needs_numcodecs=True),
    "crc32c": _checksum_codec("crc32c", checksums.crc32c, "end"),
    "crc32": _checksum_codec("crc32", zlib.crc32, "start"),
    "adler32": _checksum_codec("adler32", zlib.adler32, "start"),
    "fletcher32": _checksum_codec("fletcher32", _fletcher32, "end"),
    "jenkins_lookup3": Codec(None, _with_checksum, "lookup3", needs_numcodecs=True),
    "shuffle": Codec(None, _same, needs_numcodecs=True),
    "packbits": _VALUE_FILTER._replace(growth=lambda config, nbytes: 1 + (nbytes + 7) // 8),
    **dict.fromkeys(("astype", "delta", "fixedscaleoffset", "quantize"), _VALUE_FILTER),
}


class CodecStep(NamedTuple):
    """One use of a codec, with upper bounds on its size before and after encoding."""

    name: str
    config: Config
    nbytes: int
    encoded_nbytes: int

    @property
    def codec(self) -> Codec:
        return _CODECS[self.name]

    @property
    def checksum(self) -> str | None:
        is_summed_zstd = self.name == "zstd" and self.config.get("checksum")
        return "xxh64" if is_summed_zstd else self.codec.checksum

    def undo(self, data: memoryview, out: memoryview | None) -> memoryview:
        try:
            if self.codec.undo is None:
                return self._undo_with_numcodecs(data)
            room = np.empty(self.nbytes, np.uint8).data if out is None else out
            return self.codec.undo(self.config, data, room)
        except (DltError, MemoryError):
            raise
        except Exception as error:  # numcodecs raises whatever a bad setting leads to
            raise DamagedError(f"damaged: {self.name} cannot decode it ({error})") from error

    def _undo_with_numcodecs(self, data: memoryview) -> memoryview:
        streams.check_size(len(data), self.encoded_nbytes, exactly=False)
        codec = numcodecs_for(self.name).get_codec(self.config | {"id": self.name})
        with np.errstate(all="ignore"):
            decoded = np.asarray(memoryview(codec.decode(np.frombuffer(data, np.uint8))))
        return decoded.reshape(-1).view(np.uint8).data


class ChunkPipeline(NamedTuple):
    """A chunk's encoding. Stored axis `i` is axis `axes[i]`; `steps` are in encoding order."""

    dtype: DType
    shape: Shape
    axes: tuple[int, ...]
    big_endian: bool = False
    steps: tuple[CodecStep, ...] = ()
    shard: Shard | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def encoded_nbytes(self) -> int:
        """An upper bound, which is exact without compression or shards."""
        if self.steps:
            return self.steps[-1].encoded_nbytes
        if self.shard:
            inner, index, _ = self.shard
            return index.encoded_nbytes + math.prod(index.shape[:-1]) * inner.encoded_nbytes
        return self.nbytes

    @property
    def is_permuted(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    @property
    def is_plain(self) -> bool:
        """Whether any part of a chunk can be read by itself."""
        return not (self.steps or self.shard or self.is_permuted)

    def steps_on_values(self) -> Iterator[CodecStep]:
        """Yield every step but those of a shard's index."""
        yield from self.steps
        if self.shard:
            yield from self.shard.inner.steps_on_values()

    def then(self, name: str, config: Config) -> ChunkPipeline:
        if name == _LOSSY_WHEN_WRITING:
            return self
        _STEPS.check(len(self.steps) + 1)
        if name not in _CODECS:
            why = "would run code from the store" if name == "pickle" else "is not supported"
            raise UnsupportedError(f'the codec "{name[:80]}" {why}')
        nbytes = self.encoded_nbytes
        step = CodecStep(name, config, nbytes, _CODECS[name].growth(config, nbytes))
        return self._replace(steps=(*self.steps, step))


class Shard(NamedTuple):
    """The encodings in a shard. `spans` is that of its index of offsets and lengths."""

    inner: ChunkPipeline
    spans: ChunkPipeline
    index_is_first: bool


def version_2(document: dict[str, Any], dtype: DType, chunk: Shape) -> ChunkPipeline:
    order, axes = document.get("order"), tuple(range(len(chunk)))
    if order not in ("C", "F"):
        raise invalid("order", order)
    big_endian = str(document["dtype"]).startswith(">")
    pipeline = ChunkPipeline(dtype, chunk, axes if order == "C" else axes[::-1], big_endian)
    compressor = document.get("compressor")
    for config in field(document, "filters", list, []) + ([compressor] if compressor else []):
        if not isinstance(config, dict):
            raise invalid("a codec", config)
        pipeline = pipeline.then(field(config, "id", str), config)
    return pipeline


def version_3(codecs: list[Any], pipeline: ChunkPipeline) -> ChunkPipeline:
    """Return `pipeline` extended by a version 3 list of codecs."""
    is_laid_out = False
    for name, config in (named(codec, "a codec") for codec in codecs):
        name = name.removeprefix("numcodecs.")
        if name not in _LAYOUTS:
            pipeline = pipeline.then(name, config)
            if name != _LOSSY_WHEN_WRITING and pipeline.steps[-1].codec.on_values == is_laid_out:
                raise invalid("at that place in the list, a codec", name)
        elif is_laid_out:
            raise invalid("after the values became bytes, a codec", name)
        else:
            pipeline, is_laid_out = _LAYOUTS[name](pipeline, config), name != "transpose"
            if pipeline.steps and (pipeline.is_permuted or pipeline.big_endian or pipeline.shard):
                filtered = pipeline.steps[0].name
                raise UnsupportedError(f"{filtered} is supported only before little-endian bytes")
    if not is_laid_out:
        raise invalid("the list of codecs", codecs)
    return pipeline


def _transposed(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    axes, order = pipeline.axes, config.get("order")
    if order in ("C", "F"):  # from before the specification was final
        return pipeline._replace(axes=axes if order == "C" else axes[::-1])
    order = field(config, "order", list)
    if any(type(axis) is not int for axis in order) or sorted(order) != sorted(axes):
        raise invalid("the order of the axes", order)
    return pipeline._replace(axes=tuple(axes[axis] for axis in order))


def _bytes(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    endian = field(config, "endian", str, "little")
    if endian not in ("little", "big"):
        raise invalid("endian", endian)
    return pipeline._replace(big_endian=endian == "big")


def _sharded(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    """Add sharding. A permutation before it is applied to each chunk and the index instead."""
    dtype, shape, axes, *_ = pipeline
    stored = chunk_shape(config, "chunk_shape", shape)
    chunk = tuple(stored[axes.index(axis)] for axis in range(len(axes)))
    if any(dim % side for dim, side in zip(shape, chunk, strict=True)):
        raise invalid(f"in shards of {list(shape)}, the shape of a chunk", chunk)
    counts = (dim // side for dim, side in zip(shape, chunk, strict=True))
    pairs = ChunkPipeline(DTYPES["uint64"], (*counts, 2), (*axes, len(axes)))
    index = version_3(field(config, "index_codecs", list), pairs)
    location = field(config, "index_location", str, "end")
    if index.shard or not all(step.codec.is_checksum for step in index.steps):
        raise invalid("the codecs of a shard's index", config["index_codecs"])
    if location not in ("start", "end"):
        raise invalid("index_location", location)
    inner = version_3(field(config, "codecs", list), ChunkPipeline(dtype, chunk, axes))
    return pipeline._replace(
        axes=tuple(sorted(axes)), shard=Shard(inner, index, location == "start")
    )


_LAYOUTS = {"transpose": _transposed, "bytes": _bytes, "endian": _bytes}
_LAYOUTS |= {"sharding_indexed": _sharded}
