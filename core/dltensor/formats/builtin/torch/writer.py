"""Writes a flat state dict in the zip layout, within what `weights_only=True` and `mmap=True` take.

That means protocol 2, torch's own globals only, and storages that are aligned and not deflated.
`.format_version` is left out: it would tell torch to compute offsets as its own writer lays them.
"""

from __future__ import annotations

import functools
import struct

from dltensor.arrays.base import Array, Move, Transfer
from dltensor.arrays.derived import Map
from dltensor.arrays.entry import Entry, find_ties
from dltensor.arrays.formulas import unpacked_region
from dltensor.arrays.sinks import MemberSink
from dltensor.arrays.sparse import is_canonical, with_int64_indices
from dltensor.files.output import DiskFile
from dltensor.files.zip.writer import ZipWriter, most_overhead
from dltensor.formats import base
from dltensor.formats.shared.pickles import nodes
from dltensor.formats.shared.pickles.nodes import FLOAT4, ORDERED_DICT, REBUILD
from dltensor.kernels.bits import pack
from dltensor.model.box import Box, c_strides
from dltensor.model.dtype import UINT8, DType
from dltensor.model.errors import UnsupportedError, located
from dltensor.model.info import Shape, shape_text
from dltensor.model.lazy import NDArray
from dltensor.model.storage import COO, DENSE

_FOLDER = "archive"
_SMALL_MEMBERS = {"byteorder": b"little", "version": b"3\n"}
_END_NBYTES = 128
# To learn that coordinates are sorted takes them all in memory.
_MOST_SORTED_BYTES = 16 << 20

_PROTOCOL_2, _STOP, _MARK, _TUPLE, _REDUCE = b"\x80\x02", b".", b"(", b"t", b"R"
_EMPTY_DICT, _SET_ITEM, _PERSISTENT_ID, _TRUE, _FALSE = b"}", b"s", b"Q", b"\x88", b"\x89"


class Writer(base.Writer):
    def lay_out(self) -> int:
        self._storages: list[tuple[str, Array, DType]] = []
        self._memo: dict[str, int] = {}
        ties, keys = find_ties(self.contents.entries.values()), dict[str, int]()
        pickle = bytearray(_PROTOCOL_2 + _EMPTY_DICT)
        for name, entry in self.contents.entries.items():
            with located(name=name):
                if entry.stype == DENSE:
                    keys[name] = (
                        keys[ties[name]] if name in ties else self._add_storage(name, entry.data)
                    )
                    value = self._tensor(keys[name])
                else:
                    value = self._sparse(self._normalize_sparse(entry))
            pickle += _text(name) + value + _SET_ITEM
        self._documents = {"data.pkl": bytes(pickle + _STOP), **_SMALL_MEMBERS}

        sizes = [*map(len, self._documents.values()), *(a.nbytes for _, a, _ in self._storages)]
        overhead = most_overhead(f"{_FOLDER}/data/{len(sizes):04}")
        return sum(sizes) + overhead * len(sizes) + _END_NBYTES

    def write(self, file: DiskFile, move: Move) -> None:
        archive = ZipWriter(file, None)
        for name, data in self._documents.items():
            MemberSink(archive, f"{_FOLDER}/{name}", data).finish()
        move(
            Transfer(name, array, MemberSink(archive, f"{_FOLDER}/data/{key}"))
            for key, (name, array, _) in enumerate(self._storages)
        )
        archive.close()

    def _normalize_sparse(self, entry: Entry) -> Entry:
        """Return a sparse entry with indices of one type, and canonical unless it is COO."""
        if entry.dtype == FLOAT4:
            raise UnsupportedError(f"torch has no sparse {FLOAT4}; use --stype dense or --cast")
        if entry.stype != COO and not entry.read_error:
            entry = self.canonical(entry, "torch")
        if entry.indices and entry.indptr and entry.indices.dtype == entry.indptr.dtype == "int32":
            return entry
        return with_int64_indices(entry)

    def _add_storage(self, name: str, array: Array) -> int:
        """Give an array a storage of its own, and return the key."""
        stored = _in_pairs(array) if array.dtype == FLOAT4 else array
        self._storages.append((name, stored, array.dtype))
        return len(self._storages) - 1

    def _global(self, name: str) -> bytes:
        """Return the opcodes for a global. They are memoized, so emit them in the order made."""
        if name in self._memo:
            return b"h%c" % self._memo[name]
        self._memo[name] = len(self._memo)
        return b"c%s\nq%c" % ("\n".join(name.rsplit(".", 1)).encode(), self._memo[name])

    def _tensor(self, key: int) -> bytes:
        _, array, dtype = self._storages[key]
        typed = nodes.STORAGE_OF.get(dtype)
        rebuild = self._global(f"{REBUILD}tensor_v{2 if typed else 3}")
        kind, count = self._global(typed or nodes.UNTYPED), array.size if typed else array.nbytes
        storage = _tuple(_STORAGE, kind, _text(str(key)), _CPU, _integer(count))
        hooks = self._global(ORDERED_DICT) + _EMPTY_TUPLE + _REDUCE
        element = b"" if typed else self._global(nodes.GLOBAL_OF[dtype])
        view = _contiguous_view(array.shape)
        return rebuild + _tuple(storage, _PERSISTENT_ID, view, _FALSE, hooks, element) + _REDUCE

    def _sparse(self, entry: Entry) -> bytes:
        rebuild = self._global(f"{REBUILD}sparse_tensor")
        layout = (
            self._global(nodes.GET_LAYOUT) + _tuple(_text(nodes.LAYOUTS[entry.stype])) + _REDUCE
        )
        data = [
            self._tensor(self._add_storage(entry.name, p)) for p in reversed(entry.parts.values())
        ]
        data.append(self._global("torch.Size") + _tuple(_counts(entry.shape)) + _REDUCE)
        is_small = entry.parts["indices"].nbytes <= _MOST_SORTED_BYTES
        if entry.stype == COO and is_small and not entry.read_error and is_canonical(entry):
            data.append(_TRUE)  # coalesced
        return rebuild + _tuple(layout, _tuple(*data)) + _REDUCE


def _tuple(*items: bytes) -> bytes:
    return _MARK + b"".join(items) + _TUPLE


@functools.lru_cache(256)
def _contiguous_view(shape: Shape) -> bytes:
    return _integer(0) + _counts(shape) + _counts(c_strides(shape))


def _counts(shape: Shape) -> bytes:
    return _tuple(*map(_integer, shape))


def _integer(value: int) -> bytes:
    if value < 1 << 8:
        return b"K%c" % value
    if value < 1 << 31:
        return struct.pack("<ci", b"J", value)
    return struct.pack("<2Bq", 0x8A, 8, value)


def _text(text: str) -> bytes:
    raw = text.encode()
    return struct.pack("<cI", b"X", len(raw)) + raw


_STORAGE, _CPU, _EMPTY_TUPLE = _text("storage"), _text("cpu"), _tuple()


def _in_pairs(array: Array) -> Array:
    """Return four-bit values as bytes, paired along the last axis."""
    if not array.shape or array.shape[-1] % 2:
        raise UnsupportedError(
            f"torch holds {array.dtype} in pairs along the last axis, which the shape "
            f"{shape_text(array.shape)} does not allow; use --reshape, or widen it with --cast"
        )

    def pair(_: Box, blocks: list[NDArray], out: NDArray) -> None:
        out[...] = pack(blocks[0].reshape(-1), array.dtype.bits).reshape(out.shape)

    shape = (*array.shape[:-1], array.shape[-1] // 2)
    return Map(pair, [array], UINT8, shape, regions=[unpacked_region(2)], temporaries=3)
