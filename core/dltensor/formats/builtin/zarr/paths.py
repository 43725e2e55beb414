"""Where each tensor goes in a store. A name is its own path, unless Zarr or a disk forbids it."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Iterable

from dltensor.formats.base import is_unicode
from dltensor.formats.builtin.zarr.nodes import DOCUMENTS
from dltensor.formats.shared import groups
from dltensor.model import limits
from dltensor.model.errors import CollisionError, UnsupportedError, located
from dltensor.model.info import Change

_STEP_BYTES = 255
# Zarr reserves leading underscores, and takes a backslash for a slash. "C:" would be a drive.
_FORBIDDEN = re.compile(r"[\0-\x1f\x7f\\]|^_(?=_)|^\.(?=\.*\Z)|(?<=^.):\Z")
_NOT_ON_WINDOWS = re.compile(
    r'(?i)[<>:"|?*]|[. ](/|\Z)|(^|/)(con|prn|aux|nul|com\d|lpt\d)([./]|\Z)'
)


def _escaped(step: str) -> str:
    if step.lower() in DOCUMENTS:
        return f"%{ord(step[0]):02X}{step[1:]}"
    return _FORBIDDEN.sub(lambda match: f"%{ord(match[0]):02X}", step) or "%"


def _fault(path: str) -> str | None:
    if any(len(step.encode()) > _STEP_BYTES for step in path.split("/")):
        return f"the name of a folder cannot pass {_STEP_BYTES} bytes"
    if sys.platform == "win32" and _NOT_ON_WINDOWS.search(path):
        return "Windows does not allow it as the name of a folder"
    return None


def is_plain(name: str) -> bool:
    steps = name.split("/")
    is_kept = len(steps) <= limits.NESTING.most and all(_escaped(step) == step for step in steps)
    return is_kept and is_unicode(name) and not _fault(name)


def paths_for(names: Iterable[str], changes: list[Change]) -> dict[str, str]:
    """The same on every system, so that any machine can write any chunk."""
    paths = {name: "/".join(map(_escaped, name.split("/"))) for name in names}
    owners = {path: name for name, path in paths.items()}
    spellings: dict[str, str] = {}
    for name, path in paths.items():
        with located(name=name):
            limits.NESTING.check(path.count("/") + 1)
            groups.check_not_inside(path, owners, "Zarr")
            if fault := _fault(path):
                raise UnsupportedError(f"{fault}; use --rename")
            if owners[path] != name:
                raise CollisionError(f'it and "{owners[path]}" both need {path}; use --rename')
            if twin := _twin(path, spellings):
                message = f'"{twin}" differs only in case or accents, which some disks ignore'
                if sys.platform in ("darwin", "win32"):
                    raise CollisionError(f"{message}; use --rename")
                changes.append(Change("compatibility", message, name))
        if path != name:
            message = f"Zarr cannot hold this name, so other readers see it as {path}"
            changes.append(Change("compatibility", message, name))
    return paths


def _twin(path: str, spellings: dict[str, str]) -> str | None:
    """An earlier path that is this one, or one of its parents, to macOS or Windows."""
    for each in (*groups.parents_of(path), path):
        first = spellings.setdefault(unicodedata.normalize("NFD", each).casefold(), each)
        if first != each:
            return first
    return None
