"""The codecs that we undo, as steps from bytes to bytes.

The table is an allow-list. numcodecs would run any codec that a store names, pickle included.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dltensor.codecs import checksums, compressors, streams
from dltensor.codecs.compressors import Config, numcodecs_for
from dltensor.formats.builtin.zarr.fields import dtype_of, invalid
from dltensor.model.errors import DamagedError, DltError, UnsupportedError
from dltensor.model.lazy import np

Undo: TypeAlias = Callable[[Config, memoryview, memoryview], memoryview]
# The size of what a codec makes of so many bytes; for a compressor, the most.
Growth: TypeAlias = Callable[[Config, int], int]


class Codec(NamedTuple):
    """`undo` is given room for its result, which it may use. None means that numcodecs does it."""

    undo: Undo | None
    growth: Growth
    checksum: str | None = None
    needs_numcodecs: bool = False
    on_values: bool = False

    @property
    def is_sum(self) -> bool:
        return self.growth is _with_sum


def _compressed(config: Config, nbytes: int) -> int:
    return nbytes + nbytes // 8 + 4096


def _same(config: Config, nbytes: int) -> int:
    return nbytes


def _with_sum(config: Config, nbytes: int) -> int:
    return nbytes + 4


def _retyped(config: Config, nbytes: int) -> int:
    """Also keeps object types from numcodecs."""
    plain = config.get("dtype", config.get("decode_dtype"))
    stored = config.get("astype") or config.get("encode_dtype") or plain
    before, after = dtype_of(plain), dtype_of(stored)
    if isinstance(before, str) or isinstance(after, str):
        raise invalid("a filter's types", [plain, stored])
    return nbytes // before.itemsize * after.itemsize


def _summed(name: str, total: Callable[[memoryview], int], usual_place: str) -> Codec:
    def undo(config: Config, data: memoryview, out: memoryview) -> memoryview:
        is_first = (config.get("location") or usual_place) == "start"
        recorded, rest = (data[:4], data[4:]) if is_first else (data[-4:], data[:-4])
        streams.compare_sums(name, total(rest), int.from_bytes(recorded, "little"))
        return rest

    return Codec(undo, _with_sum, name)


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
    "crc32c": _summed("crc32c", checksums.crc32c, "end"),
    "crc32": _summed("crc32", zlib.crc32, "start"),
    "adler32": _summed("adler32", zlib.adler32, "start"),
    "fletcher32": _summed("fletcher32", _fletcher32, "end"),
    "jenkins_lookup3": Codec(None, _with_sum, "lookup3", needs_numcodecs=True),
    "shuffle": Codec(None, _same, needs_numcodecs=True),
    "packbits": _VALUE_FILTER._replace(growth=lambda config, nbytes: 1 + (nbytes + 7) // 8),
    **dict.fromkeys(("astype", "delta", "fixedscaleoffset", "quantize"), _VALUE_FILTER),
}


class Step(NamedTuple):
    """One use of a codec, with the most bytes that it took and gave."""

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


def step_for(name: str, config: Config, nbytes: int) -> Step:
    """Raises if the codec is not allowed."""
    if name not in _CODECS:
        why = "would run code from the store" if name == "pickle" else "is not supported"
        raise UnsupportedError(f'the codec "{name[:80]}" {why}')
    return Step(name, config, nbytes, _CODECS[name].growth(config, nbytes))
