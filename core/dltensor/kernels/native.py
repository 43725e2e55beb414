"""Chooses between the C extension and numpy. `DLT_KERNELS` overrides the choice."""

from __future__ import annotations

import functools
import os

from dltensor.model.errors import UsageError


@functools.cache
def available() -> tuple[str, ...]:
    """Return the kernel sets that this installation and processor can run, fastest first."""
    try:
        from dltensor.kernels import _native
    except ImportError:
        return ("numpy",)
    return tuple(filter(None, (_native.SIMD, "portable", "numpy")))


def chosen() -> str:
    wanted = os.environ.get("DLT_KERNELS") or available()[0]
    if wanted not in available():
        raise UsageError(f'DLT_KERNELS is "{wanted}"; here it can be {", ".join(available())}')
    return wanted
