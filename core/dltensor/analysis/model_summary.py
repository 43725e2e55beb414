"""Describes a model from its headers and config: what it is, and how large it is as meant."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dltensor.arrays.entry import Entry, find_ties
from dltensor.encodings.base import Encoded
from dltensor.formats.base import Contents
from dltensor.model.dtype import DType
from dltensor.model.errors import DltError
from dltensor.model.info import Shape
from dltensor.transforms.decode import read_config


class EncodingInfo(NamedTuple):
    """A tensor that is meant, and the stored `parts` that stand for it.

    `dtype` is None for records and cells, which stand for several. `problem` says why it cannot be
    decoded, where the headers show that.
    """

    name: str
    scheme: str
    dtype: DType | None
    shape: Shape
    parts: tuple[str, ...]
    problem: str | None = None

    def to_json(self) -> dict[str, Any]:
        record = self._asdict() | {"dtype": self.dtype and self.dtype.name}
        return {key: value for key, value in record.items() if key != "problem" or value}


class ModelSummary(NamedTuple):
    """`parameters` counts values as meant, and `nbytes` as stored. Tied tensors count once.

    `decode_error` says why no encoding could be looked for, as with an unknown method.
    """

    architecture: str | None
    parameters: int
    nbytes: int
    encodings: list[EncodingInfo]
    decode_error: str | None

    @property
    def bits_per_parameter(self) -> float | None:
        return 8 * self.nbytes / self.parameters if self.parameters else None

    def to_json(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture,
            "parameters": self.parameters,
            "bits_per_parameter": self.bits_per_parameter,
            "encodings": map(EncodingInfo.to_json, self.encodings),
            "decode_error": self.decode_error,
        }


def summarize(contents: Contents, stored: Contents, entries: list[Entry]) -> ModelSummary:
    """Describe these entries of `contents`, which is `stored` with its encodings found."""
    names = {entry.name for entry in entries}
    is_whole = len(names) == len(contents.entries)
    encodings = [
        each
        for each in contents.encodings
        if is_whole or not names.isdisjoint((*each.parts, *(r.name for r in each.results)))
    ]
    parts = {name for each in encodings for name in (*each.parts, *each.unused)}
    results = {result.name: result for each in encodings for result in each.results}
    plain = [entry for entry in entries if entry.name not in parts and entry.name not in results]
    held = [*plain, *(stored.entries[name] for name in parts if name in stored.entries)]
    return ModelSummary(
        _architecture(contents),
        sum(math.prod(entry.shape) for entry in _untied([*plain, *results.values()])),
        sum(entry.nbytes for entry in _untied(held)),
        [_info(each, stored) for each in encodings],
        contents.decode_error.detail if contents.decode_error else None,
    )


def _untied(entries: list[Entry]) -> list[Entry]:
    ties = find_ties(entries)
    return [entry for entry in entries if entry.name not in ties]


def _info(encoded: Encoded, stored: Contents) -> EncodingInfo:
    name, scheme, parts = encoded.name, encoded.scheme, encoded.parts
    if name in stored.opaque:
        return EncodingInfo(name, scheme, None, stored.opaque[name].shape or (), parts)
    (result,) = encoded.results
    problem = result.read_error.detail if result.read_error else None
    return EncodingInfo(name, scheme, result.dtype, result.shape, parts, problem)


def _architecture(contents: Contents) -> str | None:
    """Return the class that the config names. It is read only if a folder was asked about."""
    config: Mapping[str, Any] = contents.config
    if not config and contents.folder and contents.path not in contents.files:
        with suppress(DltError):
            config = read_config(contents.folder)
    classes = config.get("architectures")
    in_gguf = contents.groups[""].get("general.architecture")
    candidates = (
        classes[0] if isinstance(classes, list) and classes else None,
        config.get("_class_name"),
        config.get("model_type"),
        in_gguf and in_gguf.value,
    )
    return next((name for name in candidates if isinstance(name, str)), None)
