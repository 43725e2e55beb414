"""Builds the optional C extensions. Everything else is declared in pyproject.toml."""

import glob
import sys
import sysconfig

from setuptools import Extension, setup

# One wheel serves every CPython from 3.11, except free-threaded ones, which lack this ABI.
stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")


def extension(package: str, name: str) -> Extension:
    return Extension(
        f"dltensor.{package}.{name}",
        sources=[f"core/dltensor/{package}/{name}.c"],
        depends=sorted(glob.glob(f"core/dltensor/{package}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable_abi else [],
        # Fused multiply-adds would give other bits than numpy. MSVC makes none unless asked.
        extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"],
        py_limited_api=stable_abi,
        optional=True,  # without a compiler, numpy and ctypes take over
    )


setup(
    ext_modules=[extension("kernels", "_native"), extension("tensor", "_exchange")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable_abi else {},
)
