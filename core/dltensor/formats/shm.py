"""A model kept in shared memory: its arena exactly as loaded, then a directory.

    arena, JSON, u64 length of the JSON, the magic `dltshm01`

The JSON is `{"metadata": {...}, "tensors": [{"name", "stype", "shape", "parts"}]}`, where `parts`
maps each role to `{"dtype", "shape", "offset"}`. Parts are in C order, with sub-byte values one to
a byte. The magic's digits are the version of this layout.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import sparse_entry
from dltensor.arrays.stored import StoredArray
from dltensor.files.shm import Segment
from dltensor.formats.base import Contents, parse_json
from dltensor.model import limits
from dltensor.model.dtype import DTYPES
from dltensor.model.errors import DamagedError, DltError, UnknownFormatError
from dltensor.model.info import Metadata, checked_shape
from dltensor.model.storage import DENSE, StorageType

NAME = "shm"

_MAGIC = b"dltshm01"


def read(segment: Segment) -> Contents:
    end = max(segment.size - 16, 0)
    trailer = segment.read(end, segment.size - end)
    length = int.from_bytes(trailer[:8], "little")
    if trailer[8:] != _MAGIC or length > end:
        raise UnknownFormatError("this was not kept by this version of dlt; `dlt free` drops it")
    limits.HEADER_BYTES.check(length)
    directory = parse_json(segment.read(end - length, length), "the directory")
    contents = Contents(NAME, file_nbytes=segment.size)
    try:
        contents.add_metadata(dict(directory["metadata"]))
        for record in directory["tensors"]:
            contents.add(_entry(segment, record))
    except DltError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedError(f"damaged directory: {error!r}") from error
    return contents


def _entry(segment: Segment, record: dict[str, Any]) -> Entry:
    name, stype = str(record["name"]), StorageType(record["stype"])
    parts = {}
    for role, part in record["parts"].items():
        (offset,), shape = checked_shape([part["offset"]]), checked_shape(part["shape"])
        parts[role] = StoredArray(segment, offset, DTYPES[part["dtype"]], shape)
    if stype == DENSE:
        return Entry.dense(name, parts["data"])
    return sparse_entry(name, stype, checked_shape(record["shape"]), {**parts})


def directory_for(
    entries: list[Entry], offsets: Mapping[str, Mapping[str, int]], metadata: Metadata
) -> bytes:
    """Return the bytes that follow the arena. `offsets` are by name, then by role."""
    tensors = [
        {
            "name": entry.name,
            "stype": entry.stype.value,
            "shape": entry.shape,
            "parts": {
                role: {
                    "dtype": part.dtype.name,
                    "shape": part.shape,
                    "offset": offsets[entry.name][role],
                }
                for role, part in entry.parts.items()
            },
        }
        for entry in entries
    ]
    text = json.dumps({"metadata": metadata, "tensors": tensors}).encode()
    return text + len(text).to_bytes(8, "little") + _MAGIC
