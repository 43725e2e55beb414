"""Chooses the folder for each name, escaping what Zarr or a disk forbids."""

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


def _path_problem(path: str) -> str | None:
    if not is_unicode(path):
        return "its name is not valid UTF-8"
    if any(len(step.encode()) > _STEP_BYTES for step in path.split("/")):
        return f"the name of a folder cannot pass {_STEP_BYTES} bytes"
    if sys.platform == "win32" and _NOT_ON_WINDOWS.search(path):
        return "Windows does not allow it as the name of a folder"
    return None


def needs_no_escape(name: str) -> bool:
    steps = name.split("/")
    is_kept = len(steps) <= limits.NESTING.most and all(_escaped(step) == step for step in steps)
    return is_kept and not _path_problem(name)


def paths_for(names: Iterable[str], changes: list[Change]) -> dict[str, str]:
    """Return each tensor's path. It is the same on every system, so any may write any chunk."""
    paths = {name: "/".join(map(_escaped, name.split("/"))) for name in names}
    owners = {path: name for name, path in paths.items()}
    spellings: dict[str, str] = {}
    for name, path in paths.items():
        with located(name=name):
            limits.NESTING.check(path.count("/") + 1)
            groups.check_not_inside(path, owners, "Zarr")
            if problem := _path_problem(path):
                raise UnsupportedError(f"{problem}; use --rename")
            if owners[path] != name:
                raise CollisionError(f'it and "{owners[path]}" both need {path}; use --rename')
            if lookalike := _lookalike(path, spellings):
                message = f'"{lookalike}" differs only in case or accents, which some disks ignore'
                if sys.platform in ("darwin", "win32"):
                    raise CollisionError(f"{message}; use --rename")
                changes.append(Change("compatibility", message, name))
        if path != name:
            message = f"Zarr cannot hold this name, so other readers see it as {path}"
            changes.append(Change("compatibility", message, name))
    return paths


def _lookalike(path: str, spellings: dict[str, str]) -> str | None:
    """Return an earlier path that macOS or Windows would confuse with this one or a parent."""
    for each in (*groups.parents_of(path), path):
        first = spellings.setdefault(unicodedata.normalize("NFD", each).casefold(), each)
        if first != each:
            return first
    return None
