"""Every scheme, as one row, and the search of a file's tensors for them all."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import NamedTuple

from dltensor.arrays.entry import Entry
from dltensor.encodings.base import Encoded, Hints


class Scheme(NamedTuple):
    """What is known of a scheme without importing its module, `encodings/MODULE`.

    A job that changes the parts of a scheme that `is_quantization` decodes them unasked.
    """

    name: str
    module: str
    is_quantization: bool = True


SCHEMES: dict[str, Scheme] = {
    "cf": Scheme("cf", "cf", False),
    "fields": Scheme("fields", "fields", False),
}


def may_need_config(entries: Mapping[str, Entry]) -> bool:
    """Return whether any tensor could hold codes, so that the config is worth a request."""
    return any(entry.dtype.bits <= 8 or entry.dtype.is_integer for entry in entries.values())


def find_encodings(entries: Mapping[str, Entry], hints: Hints) -> list[Encoded]:
    """Return the encodings among the entries.

    Raise `UnsupportedError` if the config names a method that is not known.
    """
    modules = (importlib.import_module(f"dltensor.encodings.{s.module}") for s in SCHEMES.values())
    return [encoded for module in modules for encoded in module.find(entries, hints)]
