"""Opens a path as one set of tensors, whether it is a file, a shard index or a model folder.

An index is `{"metadata": {...}, "weight_map": {tensor: file}}`, as Hugging Face writes it.
"""

from __future__ import annotations

import os
import re
from contextlib import ExitStack

from dltensor.files.places import DISKS, Folder
from dltensor.formats.base import Contents, Input, check_nesting, parse_json
from dltensor.formats.detect import detect
from dltensor.formats.options import ReadOptions
from dltensor.formats.table import FORMATS, Format, format_by_suffix, format_named
from dltensor.model import limits, shared_names
from dltensor.model.errors import (
    DamagedError,
    NotFoundError,
    UnknownFormatError,
    UsageError,
    from_os_error,
    located,
)
from dltensor.model.units import few

# In a folder with several sets of weights, these are the ones that transformers would load.
_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json")
_NUMBERED_SHARD = r"(.*)-(\d{5})-of-(\d{5})(\.\w+)"
# Sums over the shards, which no longer hold once tensors are cast or left out.
_INDEX_BOOKKEEPING = ("total_size", "total_parameters")


def open_contents(path: str, options: ReadOptions, resources: ExitStack) -> Contents:
    """Read the headers. The entries stay readable until `resources` is closed."""
    if path.startswith(shared_names.SCHEME):
        return _open_kept(path, resources)
    forced = None if options.format_name is None else format_named(options.format_name)
    if os.path.isdir(path):
        for row in FORMATS.values():
            if any(map(Folder(DISKS, path).has, row.store_marks)):
                with located(path):
                    return row.read_store(Folder(DISKS, path))
        paths = _weights_in(path)
        if len(paths) > 1:
            return _join_shards(path, paths, forced, resources, options)
        path = paths[0]
    with located(path):
        file = Input(path, resources, options)
        return _read_index(file, forced) if _is_index(file) else detect(file, forced).read(file)


def _open_kept(url: str, resources: ExitStack) -> Contents:
    from dltensor.files.shared import Segment
    from dltensor.formats import shm

    with located(url):
        segment = Segment(url)
        resources.callback(segment.close)
        return shm.read(segment)


def _weights_in(folder: str) -> list[str]:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise from_os_error(error, "read", folder) from error
    indexes = [name for name in names if name.endswith(".index.json")]
    found = (
        [name for name in _USUAL_NAMES if name in names][:1]
        or [name for name in indexes if "safetensors" in name]
        or indexes
        or [name for name in names if format_by_suffix(name)]
    )
    if not found:
        raise UnknownFormatError(
            "this is a folder with no shard index or tensor file in it", folder
        )
    matches = [re.fullmatch(_NUMBERED_SHARD, name) for name in found]
    if all(matches) and len(sets := {match.group(1, 3, 4) for match in matches if match}) == 1:
        stem, count, suffix = sets.pop()
        first = 0 if found[0].startswith(f"{stem}-00000-") else 1
        numbers = range(first, max(first + int(count), len(found)))
        found = [f"{stem}-{number:05}-of-{count}{suffix}" for number in numbers]
    elif len(found) > 1:
        raise UsageError(
            f"this is a folder with several tensor files; name one: {few(found)}", folder
        )
    return [os.path.join(folder, name) for name in found]


def _is_index(file: Input) -> bool:
    looks_like_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', file.head) and b"\0" not in file.head
    named_so = file.path.lower().endswith(".json")
    return bool(looks_like_json) and (named_so or b'"weight_map"' in file.head)


def _read_index(file: Input, forced: Format | None) -> Contents:
    limits.HEADER_BYTES.check(file.source.size)
    index = parse_json(file.source.read(0, file.source.size), "the shard index")
    homes = index.get("weight_map")
    if homes is None:
        raise UnknownFormatError("JSON, but not a shard index: it has no weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise DamagedError("damaged: weight_map must map tensor names to file names")
    paths = {home: file.folder.path_of(home) for home in sorted(set(homes.values()))}
    wanted = {name: paths[home] for name, home in homes.items()}
    contents = _join_shards(
        file.path, list(paths.values()), forced, file.resources, file.options, wanted
    )
    if isinstance(metadata := index.get("metadata"), dict):
        check_nesting(metadata)
        contents.metadata |= {k: v for k, v in metadata.items() if k not in _INDEX_BOOKKEEPING}
    return contents


def _join_shards(
    owner: str,
    paths: list[str],
    forced: Format | None,
    resources: ExitStack,
    options: ReadOptions,
    homes: dict[str, str] | None = None,
) -> Contents:
    """`homes` gives the shard of each tensor, where an index says so."""
    if missing := [os.path.basename(path) for path in paths if not os.path.exists(path)]:
        raise NotFoundError(f"{len(missing)} of {len(paths)} shards missing: {few(missing)}", owner)
    joined = Contents("safetensors", files=paths)
    unseen = dict(homes or {})
    for path in paths:
        with located(path):
            file = Input(path, resources, options)
            shard = detect(file, forced).read(file)
        for name, entry in shard.entries.items():
            if unseen.get(name) == path:
                del unseen[name]
            elif homes and name in homes:
                continue  # a spare copy; the index says which one counts
            joined.add(entry)
        joined.format = shard.format
        joined.file_nbytes += shard.file_nbytes
        joined.metadata = shard.metadata | joined.metadata
        joined.origins = shard.origins | joined.origins
        joined.others += shard.others
    for name, path in unseen.items():
        shard_name = os.path.basename(path)
        raise DamagedError(f"missing from {shard_name}, where the index puts it", owner, name)
    return joined
