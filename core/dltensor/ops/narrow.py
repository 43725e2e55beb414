"""Lists only what `-i` needs of a remote file, in which each tensor's header costs a request."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from dltensor.encodings.registry import may_be_parts
from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.model.urls import is_url
from dltensor.transforms.select import matching


def open_included(
    path: str,
    options: ReadOptions,
    resources: ExitStack,
    include: Iterable[str],
    exclude: Iterable[str],
) -> Contents:
    """Open a file, letting its reader skip the rest where that cannot change the result.

    What it skips could hold the coordinates or scales of what is wanted, or the nearest name to a
    wrong one. The file is then listed again, whole.
    """
    wanted = tuple(include) if is_url(path) and not exclude else ()
    contents = open_contents(path, options._replace(wanted=wanted), resources)
    if not contents.skipped:
        return contents
    names = dict(contents.arrays())
    is_enough = (
        all(matching(glob, names, required=False) for glob in wanted)
        and not any(found.dims or "coordinates" in found.attributes for found in names.values())
        and not contents.has_scales
        and not may_be_parts([*names, *contents.skipped])
    )
    return contents if is_enough else open_contents(path, options, resources)
