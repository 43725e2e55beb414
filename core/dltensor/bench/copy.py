"""Copies between buffers already touched: across devices, transposed, by DLPack, and sparse."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from dltensor.bench.records import BenchCase, Result, Settings, verify
from dltensor.bench.timing import measure
from dltensor.memory.backend import Backend, Buffer
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import StridedBuffer, copy_bytes, copy_values
from dltensor.model.device import CPU
from dltensor.model.dtype import DTYPES
from dltensor.model.lazy import NDArray
from dltensor.model.storage import CSR, DENSE, ROW_SPARSE
from dltensor.model.units import size_text
from dltensor.tensor.mxtensor import MXTensor, from_dlpack
from dltensor.threads import share_out

_ON_CPU = {"source": "cpu", "target": "cpu", "stype": DENSE.value}
_PIECE_BYTES = 1 << 22


def sizes(settings: Settings) -> list[int]:
    largest = 64 << 20 if settings.brief else 256 << 20
    return settings.sizes_or(4 << 10, 64 << 10, 1 << 20, 16 << 20, largest)


def cases(settings: Settings) -> Iterator[BenchCase]:
    sweep = sizes(settings)
    for source, target in itertools.product(settings.backends, repeat=2):
        if not settings.is_chosen and (
            _repeats_cpu(source, target) or _repeats_cpu(target, source)
        ):
            continue
        is_main = source.device == target.device == CPU
        # Where no bus lies between, small copies would only repeat the figures of `cpu`.
        is_swept = (
            is_main or settings.sizes or not ((source.is_cpu and target.is_cpu) or settings.brief)
        )
        threads = settings.threads if is_main or not settings.brief else settings.threads[-1:]
        run = partial(between, source, target, sweep if is_swept else sweep[-1:], threads)
        yield BenchCase("copy", f"{source.device} to {target.device}", run)
    yield BenchCase("copy", "reading and writing alone", partial(_one_way, settings, sweep[-1]))
    for nbytes in sweep[-1:] if settings.brief else sweep:
        size = size_text(nbytes)
        yield BenchCase("copy", f"{size} transposed", partial(_transposed, settings, nbytes))
        yield BenchCase("copy", f"{size} by DLPack", partial(_hand_over, nbytes))
    yield BenchCase("copy", "sparse tensors", partial(_sparse, settings, sweep[-1]))


def _repeats_cpu(host: Backend, other: Backend) -> bool:
    """Return whether `cpu` in place of `host` would make the same copy to or from `other`."""
    is_by_dma = not (host.is_pageable or other.is_cpu)
    return host.device.is_host and host.device != CPU and not is_by_dma


def _one_way(settings: Settings, nbytes: int) -> Iterator[Result]:
    """Time reading memory, by finding its largest byte, and writing it, by filling it.

    The fill is not zero, which some processors store faster than any other value.
    """
    cpu = backend_for(CPU)
    buffer, found = _patterned(cpu, nbytes), set[int]()
    values = np.asarray(buffer)
    values[-1] = 255

    def read(start: int, stop: int) -> None:
        found.add(int(values[start:stop].max()))

    def write(start: int, stop: int) -> None:
        values[start:stop].fill(1)

    for case, work in (("read", read), ("write", write)):
        for count in settings.threads[-1:] if settings.brief else settings.threads:
            timing = measure(partial(share_out, nbytes, _PIECE_BYTES, count, work))
            verify(
                255 in found if work is read else values.min() == values.max() == 1,
                f"a {case} of memory",
            )
            yield Result("copy", case, nbytes, count, timing, _ON_CPU)


def _pattern(start: int, nbytes: int) -> NDArray:
    """Return bytes in which each 32-bit word holds its own index, so that misplaced ones show."""
    return np.arange(start // 4, -(-(start + nbytes) // 4), dtype=np.uint32).view(np.uint8)[:nbytes]


def _pieces(buffer: Buffer) -> Iterator[tuple[Buffer, NDArray]]:
    for start in range(0, buffer.nbytes, _PIECE_BYTES):
        piece = buffer.part(start, min(_PIECE_BYTES, buffer.nbytes - start))
        yield piece, _pattern(start, piece.nbytes)


def _patterned(backend: Backend, nbytes: int) -> Buffer:
    buffer = backend.allocate(nbytes)
    for piece, values in _pieces(buffer):
        backend.upload(piece, values)
    return buffer


def _holds_pattern(buffer: Buffer) -> bool:
    room = np.empty(_PIECE_BYTES, np.uint8)
    for piece, values in _pieces(buffer):
        buffer.backend.download(piece, found := room[: piece.nbytes])
        if not np.array_equal(found, values):
            return False
    return True


def between(
    source: Backend, target: Backend, sweep: list[int], threads: list[int]
) -> Iterator[Result]:
    """Time the contiguous copy that `MXTensor.to` and `copy_from` make."""
    whole_source, whole_target = _patterned(source, sweep[-1]), target.allocate(sweep[-1])
    details = {"source": str(source.device), "target": str(target.device), "stype": DENSE.value}
    for count, nbytes in itertools.product(threads, sweep):
        into, out_of = whole_target.part(0, nbytes), whole_source.part(0, nbytes)
        target.clear(into)
        timing = measure(partial(copy_bytes, into, out_of, count), target.synchronize)
        verify(_holds_pattern(into), f"a copy from {source.device} to {target.device}")
        yield Result("copy", "contiguous", nbytes, count, timing, details)


def _matrix_shape(nbytes: int) -> tuple[int, int]:
    """Return a nearly square shape for `nbytes` of 4-byte values, exact for a power of two."""
    count = max(nbytes // 4, 1)
    columns = 1 << count.bit_length() // 2
    return max(count // columns, 1), columns


def _transposed(settings: Settings, nbytes: int) -> Iterator[Result]:
    shape, dtype = _matrix_shape(nbytes), DTYPES["uint32"]
    values = np.asarray(_patterned(backend_for(CPU), 4 * math.prod(shape))).view(np.uint32)
    source = StridedBuffer.of_array(values.reshape(shape).T, dtype)
    target = StridedBuffer.empty(CPU, dtype, source.shape)
    for count in settings.threads[-1:] if settings.brief else settings.threads:
        target.buffer.backend.clear(target.buffer)
        timing = measure(partial(copy_values, target, source, count))
        first_row = np.arange(shape[0], dtype=np.uint32) * np.uint32(shape[1])
        is_right = all(
            np.array_equal(row, first_row + np.uint32(at))
            for at, row in enumerate(target.on_host())
        )
        verify(is_right, "a transposed copy")
        yield Result("copy", "transposed", values.nbytes, count, timing, _ON_CPU)


def _hand_over(nbytes: int) -> Iterator[Result]:
    tensor = MXTensor(np.asarray(backend_for(CPU).allocate(nbytes)))
    timing = measure(partial(np.from_dlpack, tensor))
    verify(from_dlpack(tensor).data_ptr == tensor.data_ptr, "a DLPack hand-over")
    yield Result("copy", "dlpack", nbytes, 1, timing, _ON_CPU, is_latency=True)


def _sparse(settings: Settings, nbytes: int) -> Iterator[Result]:
    """Time sparse copies and conversions. Rows are full or empty, to suit csr and row_sparse."""
    rows, columns = _matrix_shape(nbytes)
    dense = np.asarray(backend_for(CPU).allocate(4 * rows * columns)).view(np.float32)
    dense = dense.reshape(rows, columns)
    dense.fill(0)
    stored = np.linspace(0, rows - 1, max(round(rows * settings.density), 1)).astype(np.int64)
    dense[stored] = np.arange(1, columns + 1)
    forms = {stype: MXTensor(dense).tostype(stype) for stype in (DENSE, CSR, ROW_SPARSE)}

    for stype in (CSR, ROW_SPARSE):
        parts = list(forms[stype]._parts().values())
        copies = [StridedBuffer.empty(CPU, part.dtype, part.shape) for part in parts]
        pairs = list(zip(copies, parts, strict=True))
        timing = measure(partial(_copy_parts, pairs))
        verify(all(np.array_equal(a.on_host(), b.on_host()) for a, b in pairs), f"a {stype} copy")
        details = _ON_CPU | {"stype": stype.value}
        yield Result("copy", "sparse", forms[stype].nbytes, 1, timing, details)

    for old, new in [(DENSE, CSR)] if settings.brief else itertools.permutations(forms, 2):
        convert = partial(forms[old].tostype, new)
        timing = measure(convert)
        verify(np.array_equal(convert(), dense), f"converting {old} to {new}")
        details = _ON_CPU | {"stype": new.value, "source_stype": old.value}
        yield Result("copy", "convert", dense.nbytes, 1, timing, details)


def _copy_parts(pairs: list[tuple[StridedBuffer, StridedBuffer]]) -> None:
    for target, source in pairs:
        copy_bytes(target.buffer, source.buffer, 1)
