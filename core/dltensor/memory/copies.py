"""Copies bytes between buffers on any two devices, on several threads where that is faster."""

from __future__ import annotations

from dltensor.memory.backend import Buffer
from dltensor.model.lazy import np
from dltensor.threads import share_out, thread_count

# A thread takes about as long to start as a megabyte takes to copy.
LEAST_BYTES_A_THREAD = 4 << 20
STAGE_BYTES = 16 << 20


def copy_bytes(target: Buffer, source: Buffer, threads: int | None = None) -> None:
    """Copy between buffers of one size that do not overlap, on any two devices."""
    into, out_of = target.backend, source.backend
    # Where a DMA engine does all the work, threads add nothing.
    by_dma = not (into.is_cpu and out_of.is_cpu) and not (into.is_pageable or out_of.is_pageable)
    if target.nbytes < 2 * LEAST_BYTES_A_THREAD or threads == 1 or by_dma:
        _copy_bytes(target, source)
        return

    def share(start: int, stop: int) -> None:
        _copy_bytes(target.part(start, stop - start), source.part(start, stop - start))

    share_out(target.nbytes, LEAST_BYTES_A_THREAD, thread_count(threads), share)


def _copy_bytes(target: Buffer, source: Buffer) -> None:
    into, out_of = target.backend, source.backend
    if into is out_of or (into.device.is_host and out_of.device.is_host):
        into.copy(target, source)
    elif out_of.device.is_host:
        into.upload(target, np.asarray(source))
    elif into.device.is_host:
        out_of.download(source, np.asarray(target))
    else:
        stage = np.empty(min(STAGE_BYTES, target.nbytes), np.uint8)
        for start in range(0, target.nbytes, STAGE_BYTES):
            piece = stage[: target.nbytes - start]
            out_of.download(source.part(start, len(piece)), piece)
            into.upload(target.part(start, len(piece)), piece)


def overlap(first: Buffer, second: Buffer) -> bool:
    a, b = first.backend.device, second.backend.device
    if not (a.is_host and b.is_host) and a != b:
        return False
    if a.kind == "opencl" and first.root.owner != second.root.owner:
        return False
    return (
        first.address < second.address + second.nbytes
        and second.address < first.address + first.nbytes
    )
