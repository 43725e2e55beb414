"""Writes a lone `TensorProto`, byte for byte as `onnx.numpy_helper.from_array` makes it."""

from __future__ import annotations

from dltensor.formats.base import ContiguousWriter, is_unicode
from dltensor.formats.builtin.onnx import schema
from dltensor.formats.shared.protobuf import encode_varint
from dltensor.model.errors import UnsupportedError
from dltensor.model.info import Change

_PROTOBUF_BYTES = (1 << 31) - 1


class Writer(ContiguousWriter):
    def lay_out(self) -> int:
        (entry,) = self.contents.entries.values()
        if self.options.file_name.lower().endswith(".onnx"):
            raise UnsupportedError(
                "a .onnx file is a model, which needs a graph; only a lone tensor can be written, "
                "so name the output .pb"
            )
        if not is_unicode(entry.name):
            raise UnsupportedError("its name is not valid UTF-8; use --rename", name=entry.name)
        if not (name := entry.name.encode()):
            message = "a tensor with an empty name is read under its file's name"
            self.changes.append(Change("renamed", message, entry.name))
        numbers = [number for dim in entry.shape for number in (schema.DIMS, dim)]
        numbers += [schema.DATA_TYPE, schema.CODE_OF[entry.dtype]]
        numbers += [schema.NAME, len(name)] if name else []
        self.header = b"".join(map(encode_varint, numbers)) + name
        self.header += encode_varint(schema.RAW_DATA) + encode_varint(entry.data.nbytes)
        nbytes = len(self.header) + entry.data.nbytes
        if nbytes > _PROTOBUF_BYTES:
            raise UnsupportedError(
                f"protobuf holds {_PROTOBUF_BYTES:,} bytes (2 GiB) at most, and this needs "
                f"{nbytes:,}; make it smaller with --slice or --cast, or write .npy",
                name=entry.name,
            )
        return nbytes
