"""Parses an array's codecs into a `ChunkPipeline`, which says how a chunk became bytes.

In both versions the axes may be permuted, the values are laid out in some byte order, and steps
such as compression follow. In version 3 the layout may instead be a shard: smaller chunks, each
encoded by itself, and an index of their offsets and lengths. A filter, such as delta, is a step
too. Whatever follows one acts on its result and not on the values, so it is also a step.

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
from dltensor.formats.builtin.zarr.items import TEXT, VLEN
from dltensor.formats.builtin.zarr.nodes import chunk_shape, dtype_of, field, invalid, named
from dltensor.formats.builtin.zarr.packbits import Packing
from dltensor.kernels.bits import swap_bytes
from dltensor.model.dtype import DTYPES, DType
from dltensor.model.errors import DamagedError, DltError, UnsupportedError
from dltensor.model.info import Shape
from dltensor.model.lazy import np
from dltensor.model.limits import Limit

Undo: TypeAlias = Callable[[Config, memoryview, memoryview], memoryview]
# The size of what a codec makes of so many bytes; for a compressor, the most.
Growth: TypeAlias = Callable[[Config, int], int]

_LOSSY_WHEN_WRITING = "bitround"  # decoding it does nothing
_MOST_TEXT_BYTES = 2 << 30  # in a chunk of strings, whose shape does not bound it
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


def _type_names(config: Config) -> list[Any]:
    plain = config.get("dtype", config.get("decode_dtype"))
    return [plain, config.get("astype") or config.get("encode_dtype") or plain]


def _filter_types(config: Config) -> tuple[DType, DType]:
    """Return the dtypes before and after a filter. Refuse types that are not numbers."""
    before, after = map(dtype_of, names := _type_names(config))
    if isinstance(before, Opaque) or isinstance(after, Opaque):
        raise invalid("a filter's types", names)
    return before, after


def _retyped(config: Config, nbytes: int) -> int:
    before, after = _filter_types(config)
    return nbytes // before.itemsize * after.itemsize


def _undo_transpose(config: Config, data: memoryview, out: memoryview) -> memoryview:
    streams.check_size(len(data), len(out))
    stored = np.frombuffer(data, f"V{len(out) // math.prod(config['stored'])}")
    values = stored.reshape(config["stored"]).transpose(np.argsort(config["order"]))
    np.frombuffer(out, stored.dtype).reshape(values.shape)[...] = values
    return out


def _undo_big_endian(config: Config, data: memoryview, out: memoryview) -> memoryview:
    streams.check_size(len(data), len(out))
    out[:] = data
    swap_bytes(np.frombuffer(out, config["type"].carrier), config["type"])
    return out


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
    codec: Codec
    config: Config
    nbytes: int
    encoded_nbytes: int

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
        return (
            _MOST_TEXT_BYTES if self.dtype is TEXT else math.prod(self.shape) * self.dtype.itemsize
        )

    @property
    def is_big_endian(self) -> bool:
        return self.shard.inner.is_big_endian if self.shard else self.big_endian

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
        return not (self.steps or self.shard or self.is_permuted or self.dtype is TEXT)

    def steps_on_values(self) -> Iterator[CodecStep]:
        """Yield every step but those of a shard's index."""
        yield from self.steps
        if self.shard:
            yield from self.shard.inner.steps_on_values()

    def then(self, name: str, config: Config) -> ChunkPipeline:
        if name == _LOSSY_WHEN_WRITING:
            return self
        if name not in _CODECS or (self.dtype is TEXT and _CODECS[name].on_values):
            why = "would run code from the store" if name == "pickle" else "is not supported"
            raise UnsupportedError(f'the codec "{name[:80]}" {why}')
        return self.with_step(name, _CODECS[name], config)

    def with_step(self, name: str, codec: Codec, config: Config) -> ChunkPipeline:
        _STEPS.check(len(self.steps) + 1)
        nbytes = self.encoded_nbytes
        step = CodecStep(name, codec, config, nbytes, codec.growth(config, nbytes))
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
    filters = [] if dtype is TEXT else field(document, "filters", list, [])
    for config in filters + ([compressor] if compressor else []):
        if not isinstance(config, dict):
            raise invalid("a codec", config)
        pipeline = pipeline.then(field(config, "id", str), config)
    return pipeline


def version_3(codecs: list[Any], pipeline: ChunkPipeline) -> ChunkPipeline:
    """Return `pipeline` extended by a version 3 list of codecs."""
    listed, is_laid_out = [named(codec, "a codec") for codec in codecs], False
    has_bytes = any(_LAYOUTS.get(name) is _bytes for name, _ in listed)
    for given, config in listed:
        name = given.removeprefix("numcodecs.")
        if name in ("bytes", "endian", VLEN) and (name == VLEN) != (pipeline.dtype is TEXT):
            raise invalid(f"for {pipeline.dtype}, a codec", name)
        if name not in _LAYOUTS or (name == "packbits" and (name != given or has_bytes)):
            pipeline = pipeline.then(name, config)
            if name != _LOSSY_WHEN_WRITING and pipeline.steps[-1].codec.on_values == is_laid_out:
                raise invalid("at that place in the list, a codec", name)
            # The bytes codec sets the order, and numcodecs would take it to be the filter's.
            if not is_laid_out and any(str(each).startswith(">") for each in _type_names(config)):
                raise UnsupportedError(f"{name} with a big-endian type is not supported")
        elif is_laid_out:
            raise invalid("after the values became bytes, a codec", name)
        else:
            pipeline, is_laid_out = _LAYOUTS[name](pipeline, config), name != "transpose"
    if not is_laid_out:
        raise invalid("the list of codecs", codecs)
    return pipeline


def _filtered(pipeline: ChunkPipeline) -> tuple[DType, Shape]:
    """Return the dtype and the shape of what the filters and permutations so far have made."""
    dtype, shape = pipeline.dtype, tuple(pipeline.shape[axis] for axis in pipeline.axes)
    for step in pipeline.steps:
        if step.name == "transpose":
            shape = step.config["stored"]
        else:
            dtype = DTYPES["uint8"] if step.name == "packbits" else _filter_types(step.config)[1]
            if (count := step.encoded_nbytes // dtype.itemsize) != math.prod(shape):
                shape = (count,)
    return dtype, shape


def _transposed(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    _, shape = _filtered(pipeline)
    unmoved, order = list(range(len(shape))), config.get("order")
    if order in ("C", "F"):  # from before the specification was final
        order = unmoved if order == "C" else unmoved[::-1]
    else:
        order = field(config, "order", list)
    if any(type(axis) is not int for axis in order) or sorted(order) != unmoved:
        raise invalid("the order of the axes", order)
    if not pipeline.steps:
        return pipeline._replace(axes=tuple(pipeline.axes[axis] for axis in order))
    if order == unmoved:
        return pipeline
    settings = {"order": order, "stored": tuple(shape[axis] for axis in order)}
    return pipeline.with_step("transpose", Codec(_undo_transpose, _same), settings)


def _bytes(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    endian = field(config, "endian", str, "little")
    if endian not in ("little", "big"):
        raise invalid("endian", endian)
    if not pipeline.steps:
        return pipeline._replace(big_endian=endian == "big")
    dtype, _ = _filtered(pipeline)
    if endian == "little" or dtype.itemsize == 1:
        return pipeline
    return pipeline.with_step("bytes", Codec(_undo_big_endian, _same), {"type": dtype})


def _packed(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    packing = Packing.of(config, _filtered(pipeline)[0], pipeline.encoded_nbytes)
    return pipeline.with_step("packbits", Codec(packing.undo, packing.packed_nbytes), config)


def _sharded(pipeline: ChunkPipeline, config: Config) -> ChunkPipeline:
    """Add sharding. A permutation before it is applied to each chunk and the index instead."""
    if pipeline.steps:
        name = pipeline.steps[0].name
        raise UnsupportedError(f"{name} is supported inside shards, but not before sharding")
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


_LAYOUTS = {"transpose": _transposed, "bytes": _bytes, "endian": _bytes, VLEN: _bytes}
_LAYOUTS |= {"packbits": _packed, "sharding_indexed": _sharded}
