"""The index that makes several files one set: `{"metadata": {...}, "weight_map": {tensor: file}}`.

That much is Hugging Face's. The index of a folder with a file for each tensor also has
`"dlt": {"version": 1, "format": NAME}`, and in it for raw files `"raw": {file: "DTYPE:SHAPE"}`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from dltensor.formats.base import Input, check_nesting, parse_json
from dltensor.model import limits
from dltensor.model.errors import DamagedError, UnknownFormatError, UnsupportedError
from dltensor.model.info import Metadata

SUFFIX = ".index.json"
OF_A_FOLDER = f"tensors{SUFFIX}"
NUMBERED_SHARD = r"(.*)-(\d{5})-of-(\d{5})((?:\.\w+)*)"

_VERSION = 1
_WINDOWS_DEVICES = r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?"
_MOST_STEM_BYTES = 200


class Index(NamedTuple):
    """`homes` gives each tensor's file. `format` is set where each file is one nameless tensor."""

    homes: dict[str, str]
    metadata: Metadata
    format: str | None = None
    raw: dict[str, str] | None = None

    def to_bytes(self, prefix: str = "") -> bytes:
        record: dict[str, Any] = {"metadata": self.metadata}
        if self.format:
            record["dlt"] = {"version": _VERSION, "format": self.format}
        if self.raw:
            record["dlt"]["raw"] = {prefix + home: spec for home, spec in self.raw.items()}
        record["weight_map"] = {name: prefix + home for name, home in self.homes.items()}
        return json.dumps(record, indent=2).encode() + b"\n"


def is_index(file: Input) -> bool:
    looks_like_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', file.head) and b"\0" not in file.head
    named_so = file.name.lower().endswith(".json") and file.name != "zarr.json"
    return bool(looks_like_json) and (named_so or b'"weight_map"' in file.head)


def read_index(file: Input) -> Index:
    limits.HEADER_BYTES.check(file.source.size)
    record = parse_json(file.source.read(0, file.source.size), "the shard index")
    if not isinstance(record, dict) or (homes := record.get("weight_map")) is None:
        raise UnknownFormatError("JSON, but not a shard index: it has no weight_map")
    if not _maps_text(homes):
        raise DamagedError("damaged: weight_map must map tensor names to file names")
    metadata = record["metadata"] if isinstance(record.get("metadata"), dict) else {}
    check_nesting(metadata)
    match record.get("dlt"):
        case None:
            return Index(homes, metadata)
        case {
            "version": 1,
            "format": str(name),
        } if _maps_text(raw := record["dlt"].get("raw", {})):
            return Index(homes, metadata, name, raw)
    raise UnsupportedError('its "dlt" record is damaged, or from a newer dlt')


def _maps_text(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def shard_name(stem: str, number: int, count: int, suffix: str) -> str:
    return f"{stem}-{number:05}-of-{count:05}{suffix}"


def file_names(tensor_names: Iterable[str], suffix: str) -> dict[str, str]:
    """Give each tensor a file name that any system takes, distinct even ignoring case."""
    homes: dict[str, str] = {}
    uses: dict[str, int] = {}
    for name in tensor_names:
        stem = re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", name)[:_MOST_STEM_BYTES] or "_"
        stem = f"_{stem}" if re.fullmatch(_WINDOWS_DEVICES, stem) else stem
        count = uses[stem.lower()] = uses.get(stem.lower(), 0) + 1
        homes[name] = f"{stem}{suffix}" if count == 1 else f"{stem}~{count}{suffix}"
    return homes
