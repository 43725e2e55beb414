"""Words the advice for a missing package, with a command that suits this installation.

The command names the extra's packages and never `dltensor[EXTRA]`, which no index has.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

# The optional dependencies of pyproject.toml.
EXTRAS = {
    "opencl": ("pyopencl",),
    "cuda": ("cuda-bindings",),
    "browse": ("textual",),
    "plot": ("matplotlib",),
    "hdf5": ("hdf5plugin",),
    "zarr": ("numcodecs",),
    "gguf": ("gguf",),
    "remote": ("fsspec", "huggingface_hub", "requests", "s3fs"),
    "arrow": ("pyarrow",),
    "tiff": ("tifffile",),
    "orbax": ("tensorstore",),
    "dask": ("distributed",),
}


def install_hint(purpose: str, package: str, upgrade: bool = False) -> str:
    """Say that `purpose` needs `package`, and how to install it with the rest of its extra."""
    if upgrade:
        return f"{purpose} needs a newer {package}: {_command('-U', package)}"
    for extra, packages in EXTRAS.items():
        if package in packages:
            return f'{purpose} needs {package}, from the extra "{extra}": {_command(*packages)}'
    return f"{purpose} needs {package}: {_command(package)}"


def _command(*arguments: str) -> str:
    """Return the shell command that installs into the running interpreter's environment."""
    import shlex
    import subprocess

    words = [*_installer(), *arguments]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def _installer() -> list[str]:
    if os.path.exists(os.path.join(sys.prefix, "pipx_metadata.json")):
        # Unlike `pipx inject`, this can upgrade, and accepts packages that are there already.
        return ["pipx", "runpip", os.path.basename(sys.prefix), "install"]
    if PathFinder.find_spec("pip"):  # not through import hooks: setuptools' acts on this name
        return [sys.executable, "-m", "pip", "install"]
    # `uv tool` and `uv venv` put no pip in an environment.
    return ["uv", "pip", "install", "--python", sys.executable]
