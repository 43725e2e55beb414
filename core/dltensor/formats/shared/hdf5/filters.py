"""HDF5's filters: the three that we decode ourselves, and errors for those not installed."""

from __future__ import annotations

import contextlib
import importlib
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from h5py import h5z

from dltensor.codecs import streams
from dltensor.codecs.checksums import Fletcher32
from dltensor.codecs.streams import Pieces
from dltensor.model.errors import DltError, MissingPackageError, UnsupportedError
from dltensor.model.install import install_hint
from dltensor.model.lazy import NDArray

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
_CHECKSUMS = {FLETCHER32: "fletcher32", DEFLATE: "adler32"}
_IN_HDF5PLUGIN = {
    307: "bzip2",
    32001: "Blosc",
    32004: "LZ4",
    32008: "bitshuffle",
    32013: "ZFP",
    32015: "Zstandard",
    32017: "SZ",
    32018: "FCIDECOMP",
    32024: "SZ3",
    32026: "Blosc2",
    32028: "SPERR",
}


class Filter(NamedTuple):
    number: int
    values: tuple[int, ...]


def filters_of(settings: Any) -> tuple[Filter, ...]:
    """Return a dataset's filters, in the order in which the writer applied them."""
    found = map(settings.get_filter, range(settings.get_nfilters()))
    return tuple(Filter(number, values) for number, _, values, _ in found)


def checksum_of(filters: Sequence[Filter]) -> str | None:
    numbers = {each.number for each in filters}
    return next((name for number, name in _CHECKSUMS.items() if number in numbers), None)


def is_available(number: int) -> bool:
    if not h5z.filter_avail(number):
        with contextlib.suppress(ImportError):
            importlib.import_module("hdf5plugin")  # which registers its filters
    return bool(h5z.filter_avail(number))


def missing_error(number: int, path: str) -> DltError:
    name = _IN_HDF5PLUGIN.get(number)
    if name and not sys.modules.get("hdf5plugin"):
        detail = install_hint(f"HDF5 filter {number} ({name})", "hdf5plugin")
        return MissingPackageError(detail, path)
    return UnsupportedError(
        f"HDF5 filter {number} is neither built in nor known from hdf5plugin; "
        "put its library in a folder named by HDF5_PLUGIN_PATH",
        path,
    )


def can_undo(filters: Sequence[Filter]) -> bool:
    numbers = [each.number for each in filters]
    widths = [each.values for each in filters if each.number == SHUFFLE]
    is_plain = len(set(numbers)) == len(numbers) and set(numbers) <= {DEFLATE, SHUFFLE, FLETCHER32}
    return is_plain and all(len(width) == 1 and width[0] > 0 for width in widths)


def undo(filters: Sequence[Filter], pieces: Pieces, out: NDArray) -> None:
    """Decode a chunk into `out`, a flat array of bytes."""
    for at, (number, values) in reversed(list(enumerate(filters))):
        if number == DEFLATE:
            pieces = streams.decompressed(pieces)
        elif number == FLETCHER32:
            pieces = _checked(pieces)
        elif not at:
            _unshuffle(pieces, values[0], out)
            return
        else:  # NetCDF takes its checksum before it shuffles
            shuffled = streams.joined(pieces, len(out) + len(out) // 8 + 1024)
            _unshuffle([shuffled], values[0], plain := np.empty(len(shuffled), np.uint8))
            pieces = [plain.data]
    streams.pour(pieces, out.data)


def _unshuffle(pieces: Pieces, width: int, out: NDArray) -> None:
    """Undo the shuffle, which stores byte 0 of every value first. Leftover bytes stay last."""
    count = len(out) // width
    columns = out[: count * width].reshape(count, width)
    for offset, piece in streams.placed(pieces, len(out)):
        data = np.frombuffer(piece, np.uint8)
        while len(data) and offset < columns.size:
            column, row = divmod(offset, count)
            taken, data = data[: count - row], data[count - row :]
            columns[row : row + len(taken), column] = taken
            offset += len(taken)
        out[offset : offset + len(data)] = data


def _checked(pieces: Pieces) -> Iterator[memoryview]:
    """Yield all but the last four bytes, and raise unless those are the Fletcher-32 of the rest."""
    total, tail = Fletcher32(), b""
    for piece in pieces:
        data = memoryview(tail + piece if tail else piece)
        total.update(data[:-4])
        yield data[:-4]
        tail = bytes(data[-4:])
    found, tail = total.digest(), tail.ljust(4)
    if struct.unpack(">HH", tail) != (found & 0xFFFF, found >> 16):  # as HDF5 wrote it until 1.6.3
        streams.compare_sums("Fletcher-32", found, int.from_bytes(tail, "little"))
