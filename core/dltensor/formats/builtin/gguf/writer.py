"""Writes one little-endian file of version 3, within the limits of ggml's own loader."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import Any

from dltensor.arrays.base import Transfer
from dltensor.arrays.entry import Entry
from dltensor.arrays.quantized import Quantized
from dltensor.arrays.sinks import FileSink
from dltensor.files.output import DiskFile
from dltensor.formats.base import as_text
from dltensor.formats.builtin.gguf import file_type, spec, values
from dltensor.formats.end_to_end import EndToEnd
from dltensor.model import limits
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Metadata, shape_text

_VERSION = 3
_LONGEST_NAME, _LONGEST_KEY = 63, 65_535
# Every tensor is padded to it, so a larger one could fill a disk from a tiny input.
_LARGEST_ALIGNMENT = 1 << 21
_LAYOUT_KEY, _LAYOUT_VERSION = "general.quantization_version", 2


class Writer(EndToEnd):
    def lay_out(self) -> int:
        entries = self.contents.entries.values()
        metadata = {k: v for k, v in self.contents.metadata.items() if k not in spec.SPLIT_KEYS}
        self._types = {key: origin.dtype for key, origin in self.contents.origins.items()}
        self._alignment = self._settle_alignment(metadata)
        self._settle_file_type(metadata)
        if any(isinstance(entry.data, Quantized) for entry in entries):
            metadata.setdefault(_LAYOUT_KEY, _LAYOUT_VERSION)  # the specification requires it
        pairs = [pair for key, value in metadata.items() if (pair := self._pair(key, value))]
        spec.ARRAYS.check(len(pairs))
        spec.VALUES.check(sum(1 + len(v) if isinstance(v, list) else 1 for v in metadata.values()))

        header = bytearray(spec.MAGIC + struct.pack("<IQQ", _VERSION, len(entries), len(pairs)))
        header += b"".join(pairs)
        end = 0
        for entry in entries:
            _check_loadable(entry)
            rank, type_id = len(entry.shape), spec.ID_OF[entry.dtype]
            header += values.string(entry.name)
            header += struct.pack(f"<I{rank}QIQ", rank, *entry.shape[::-1], type_id, end)
            end += spec.padded(entry.data.nbytes, self._alignment)
        limits.HEADER_BYTES.check(len(header))
        self.header = header
        return spec.padded(len(header), self._alignment) + end

    def _settle_alignment(self, metadata: Metadata) -> int:
        if spec.ALIGNMENT_KEY not in metadata:
            return spec.USUAL_ALIGNMENT
        given = metadata[spec.ALIGNMENT_KEY]
        if (
            alignment := _count_in(given) or 0
        ).bit_count() == 1 and alignment <= _LARGEST_ALIGNMENT:
            metadata[spec.ALIGNMENT_KEY], self._types[spec.ALIGNMENT_KEY] = alignment, "uint32"
            return alignment
        del metadata[spec.ALIGNMENT_KEY]
        why = f"{as_text(given)[:40]} is not a power of two up to {_LARGEST_ALIGNMENT:,}"
        self.drop_metadata(spec.ALIGNMENT_KEY, why)
        return spec.USUAL_ALIGNMENT

    def _settle_file_type(self, metadata: Metadata) -> None:
        if (key := file_type.KEY) not in metadata:
            return
        declared = _count_in(metadata[key])
        number = file_type.current(declared, self.contents.entries.values())
        if number is None:
            del metadata[key]
            self.drop_metadata(key, "it has no number for the dtype of these tensors")
            return
        if number != declared:
            message = f'changed metadata "{key}" from {as_text(metadata[key])[:40]} to {number}'
            self.warn(f"{message}, to match the tensors")
        metadata[key] = number

    def _pair(self, key: str, value: Any) -> bytes | None:
        try:
            name = values.string(key)
            if not 0 < len(name) - 8 <= _LONGEST_KEY or "\0" in key:
                self.drop_metadata(
                    key[:100], f"a key needs 1 to {_LONGEST_KEY:,} bytes, none of them NUL"
                )
                return None
            if typed := values.typed(value, self._types.get(key)):
                return name + typed
            pair = name + struct.pack("<I", spec.STRING) + values.string(as_text(value))
        except UnicodeEncodeError:
            self.drop_metadata(key, "it is not valid Unicode")
            return None
        message = f'metadata "{key}" is written as JSON text: ggml has no type for it'
        self.warn(message)
        return pair

    def transfers(self, file: DiskFile) -> Iterator[Transfer]:
        offset = len(self.header)
        for entry in self.contents.entries.values():
            offset = spec.padded(offset, self._alignment)
            yield Transfer(entry.name, entry.data, FileSink(file, offset, entry.data))
            offset += entry.data.nbytes


def _count_in(value: Any) -> int | None:
    """Text counts too, since `--meta` and safetensors give nothing else."""
    is_count = type(value) in (int, str) and re.fullmatch("[0-9]{1,9}", str(value))
    return int(value) if is_count else None


def _check_loadable(entry: Entry) -> None:
    if (length := len(entry.name.encode())) > _LONGEST_NAME:
        problem = f"ggml allows a name {_LONGEST_NAME} bytes, and this has {length:,}; use --rename"
    elif "\0" in entry.name:
        problem = "ggml would end the name at its NUL; use --rename"
    elif 0 in entry.shape[:-1]:
        problem = (
            f"ggml cannot load the shape {shape_text(entry.shape)}, as only the last axis may be "
            "empty; leave it out with -x"
        )
    else:
        return
    raise UnsupportedError(problem, name=entry.name)
