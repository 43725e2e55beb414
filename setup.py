"""Builds the optional C kernels. Everything else is declared in pyproject.toml."""

import sys

from setuptools import Extension, setup

kernels = Extension(
    "dltensor.kernels._native",
    sources=["core/dltensor/kernels/_native.c"],
    depends=["core/dltensor/kernels/_casts.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3"],
    py_limited_api=True,
    optional=True,  # without a compiler the numpy kernels take over
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
