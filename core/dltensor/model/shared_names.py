"""Where a model kept under `shm://NAME` lives: one file, private to the user, in memory."""

from __future__ import annotations

import os
import re

from dltensor.model.errors import UsageError

SCHEME = "shm://"

_NAME = r"\w[\w.\-]{0,99}"


def folder() -> str:
    """Return /dev/shm, or else the temporary folder, whose cached pages are shared as well."""
    if os.path.isdir("/dev/shm"):
        return "/dev/shm"
    import tempfile

    return tempfile.gettempdir()


def _prefix() -> str:
    return f"dlt-{os.getuid()}-" if hasattr(os, "getuid") else "dlt-"


def path_of(name: str) -> str:
    name = name.removeprefix(SCHEME)
    if not re.fullmatch(_NAME, name, re.ASCII):
        raise UsageError(f'"{name}" cannot name shared memory: use 1 to 100 of A-Z a-z 0-9 _ . -')
    return os.path.join(folder(), _prefix() + name)


def names() -> list[str]:
    found = (re.fullmatch(f"{_prefix()}({_NAME})", file, re.ASCII) for file in os.listdir(folder()))
    return sorted(match[1] for match in found if match)
