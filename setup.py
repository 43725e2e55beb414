"""Builds the optional C kernels. Everything else is declared in pyproject.toml."""

import glob
import sys
import sysconfig

from setuptools import Extension, setup

# One wheel serves every CPython from 3.11, except free-threaded ones, which lack this ABI.
stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "dltensor.kernels._native",
    sources=["core/dltensor/kernels/_native.c"],
    depends=sorted(glob.glob("core/dltensor/kernels/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable_abi else [],
    # Fused multiply-adds would give other bits than numpy. MSVC makes none unless asked.
    extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"],
    py_limited_api=stable_abi,
    optional=True,  # without a compiler the numpy kernels take over
)

setup(
    ext_modules=[kernels],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable_abi else {},
)
