"""Maps files into memory."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from typing import Any


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    region = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*region, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_void_p, region
    return libc


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Pages:
    """A writable range of a file, mapped for as long as anything refers to this object.

    Writes to `private` pages reach neither the file nor another mapping. Unlike Python's `mmap`,
    this holds no descriptor, so the limit on open files does not bound the number of tensors.
    """

    _unmap: Any = None

    def __init__(self, fd: int, offset: int, nbytes: int, *, private: bool) -> None:
        lead = offset % mmap.ALLOCATIONGRANULARITY
        length = max(lead + nbytes, 1)
        if sys.platform == "win32":
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
            self._held = mmap.mmap(fd, length, access=access, offset=offset - lead)
            start = address_of(self._held)
        else:
            # Without NORESERVE, Linux refuses a private mapping that is larger than its memory.
            no_reserve = 0x4000 if sys.platform == "linux" else 0
            flags = mmap.MAP_PRIVATE | no_reserve if private else mmap.MAP_SHARED
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            start = _libc().mmap(None, length, protection, flags, fd, offset - lead)
            if start == ctypes.c_void_p(-1).value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self._unmap = functools.partial(_libc().munmap, start, length)
        self.address, self.nbytes = start + lead, nbytes

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "data": data, "shape": (self.nbytes,), "typestr": "|u1"}

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self._unmap and not is_finalizing():
            self._unmap()
