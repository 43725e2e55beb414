"""Builds the optional C kernels. Everything else is declared in pyproject.toml."""

import glob
import sys

from setuptools import Extension, setup

kernels = Extension(
    "dltensor.kernels._native",
    sources=["core/dltensor/kernels/_native.c"],
    depends=sorted(glob.glob("core/dltensor/kernels/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # Fused multiply-adds would give other bits than numpy. MSVC makes none unless asked.
    extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"],
    py_limited_api=True,
    optional=True,  # without a compiler the numpy kernels take over
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
