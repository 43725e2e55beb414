"""Copies between used buffers: across devices, transposed, by DLPack, and sparse."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from dltensor.bench.records import BenchCase, Result, Settings, verified
from dltensor.bench.timing import Operation, Timer
from dltensor.memory.backend import Backend, Buffer
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import StridedBuffer, copy_bytes, copy_values
from dltensor.model.device import CPU
from dltensor.model.dtype import DTYPES
from dltensor.model.lazy import NDArray
from dltensor.model.storage import CSR, DENSE, ROW_SPARSE
from dltensor.model.units import size_text
from dltensor.tensor.mxtensor import MXTensor, from_dlpack

_ON_CPU = {"source": "cpu", "target": "cpu", "stype": DENSE.value}
_STEP = 1 << 22


def sizes(settings: Settings) -> list[int]:
    largest = 64 << 20 if settings.brief else 256 << 20
    return settings.sizes_or(4 << 10, 64 << 10, 1 << 20, 16 << 20, largest)


def steps(settings: Settings) -> Iterator[BenchCase]:
    sweep = sizes(settings)
    for source, target in itertools.product(settings.backends, repeat=2):
        is_main = source.device == target.device == CPU
        # Between kinds of host memory, small copies would only repeat the figures of `cpu`.
        is_swept = (
            is_main or settings.sizes or not ((source.is_cpu and target.is_cpu) or settings.brief)
        )
        threads = settings.threads if is_main or not settings.brief else settings.threads[-1:]
        run = partial(
            between, settings.timer, source, target, sweep if is_swept else sweep[-1:], threads
        )
        yield BenchCase("copy", f"{source.device} to {target.device}", run)
    for nbytes in sweep[-1:] if settings.brief else sweep:
        yield BenchCase(
            "copy", f"{size_text(nbytes)} transposed", partial(_transposed, settings, nbytes)
        )
        yield BenchCase(
            "copy", f"{size_text(nbytes)} by DLPack", partial(_hand_over, settings, nbytes)
        )
    yield BenchCase("copy", "sparse tensors", partial(_sparse, settings, sweep[-1]))


def _pattern(start: int, nbytes: int) -> NDArray:
    """Each word holds its own number, so that a misplaced piece shows."""
    return np.arange(start // 4, -(-(start + nbytes) // 4), dtype=np.uint32).view(np.uint8)[:nbytes]


def _pieces(buffer: Buffer) -> Iterator[tuple[Buffer, NDArray]]:
    for start in range(0, buffer.nbytes, _STEP):
        piece = buffer.part(start, min(_STEP, buffer.nbytes - start))
        yield piece, _pattern(start, piece.nbytes)


def _patterned(backend: Backend, nbytes: int) -> Buffer:
    buffer = backend.allocate(nbytes)
    for piece, values in _pieces(buffer):
        backend.upload(piece, values)
    return buffer


def _holds_pattern(buffer: Buffer) -> bool:
    room = np.empty(_STEP, np.uint8)
    for piece, values in _pieces(buffer):
        buffer.backend.download(piece, found := room[: piece.nbytes])
        if not np.array_equal(found, values):
            return False
    return True


def between(
    timer: Timer, source: Backend, target: Backend, sweep: list[int], threads: list[int]
) -> Iterator[Result]:
    """The plain copy, as `MXTensor.to` and `copy_from` make it."""
    whole_source, whole_target = _patterned(source, sweep[-1]), target.allocate(sweep[-1])
    details = {"source": str(source.device), "target": str(target.device), "stype": DENSE.value}
    for count, nbytes in itertools.product(threads, sweep):
        into, out_of = whole_target.part(0, nbytes), whole_source.part(0, nbytes)
        target.clear(into)
        timing = timer.measure(
            Operation(partial(copy_bytes, into, out_of, count), target.synchronize)
        )
        verified(_holds_pattern(into), f"a copy from {source.device} to {target.device}")
        yield Result("copy", "contiguous", nbytes, count, timing, details)


def _matrix_shape(nbytes: int) -> tuple[int, int]:
    """Nearly square, of four-byte values, and exactly `nbytes` when that is a power of two."""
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
        timing = settings.timer.measure(Operation(partial(copy_values, target, source, count)))
        first_row = np.arange(shape[0], dtype=np.uint32) * np.uint32(shape[1])
        is_right = all(
            np.array_equal(row, first_row + np.uint32(at))
            for at, row in enumerate(target.on_host())
        )
        verified(is_right, "a transposed copy")
        yield Result("copy", "transposed", values.nbytes, count, timing, _ON_CPU)


def _hand_over(settings: Settings, nbytes: int) -> Iterator[Result]:
    tensor = MXTensor(np.asarray(backend_for(CPU).allocate(nbytes)))
    timing = settings.timer.measure(Operation(partial(np.from_dlpack, tensor)))
    verified(from_dlpack(tensor).data_ptr == tensor.data_ptr, "a DLPack hand-over")
    yield Result("copy", "dlpack", nbytes, 1, timing, _ON_CPU, is_latency=True)


def _sparse(settings: Settings, nbytes: int) -> Iterator[Result]:
    """The stored values fill whole rows, so that csr and row_sparse hold the same matrix."""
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
        timing = settings.timer.measure(Operation(partial(_copy_parts, pairs)))
        verified(all(np.array_equal(a.on_host(), b.on_host()) for a, b in pairs), f"a {stype} copy")
        details = _ON_CPU | {"stype": stype.value}
        yield Result("copy", "sparse", forms[stype].nbytes, 1, timing, details)

    for old, new in [(DENSE, CSR)] if settings.brief else itertools.permutations(forms, 2):
        convert = partial(forms[old].tostype, new)
        timing = settings.timer.measure(Operation(convert))
        verified(np.array_equal(convert(), dense), f"converting {old} to {new}")
        details = _ON_CPU | {"stype": new.value, "source_stype": old.value}
        yield Result("copy", "convert", dense.nbytes, 1, timing, details)


def _copy_parts(pairs: list[tuple[StridedBuffer, StridedBuffer]]) -> None:
    for target, source in pairs:
        copy_bytes(target.buffer, source.buffer, 1)
