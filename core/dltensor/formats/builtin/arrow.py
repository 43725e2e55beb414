"""Arrow's file format, which is Feather 2, and its stream format, through pyarrow.

Neither records the number of rows, so listing steps through the batches.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from dltensor.files.source import LocalFile, SourceFile
from dltensor.formats.base import Contents, Input
from dltensor.formats.shared.tables import TableWriter, add_columns, explaining, pyarrow
from dltensor.model.errors import TruncatedError

_MAGIC, _END_OF_STREAM = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"


def read(file: Input) -> Contents:
    source, pa, is_stream = file.source, pyarrow(), not file.head.startswith(_MAGIC)
    if not source.read(max(source.size - 8, 0), min(source.size, 8)).endswith(_MAGIC):
        if not is_stream or source.size < 24:
            raise TruncatedError("truncated: the footer is missing; the copy may be incomplete")
        if source.read(source.size - 8, 8) != _END_OF_STREAM:
            file.contents.warnings.append("the stream has no end mark, and so may lack rows")

    def opened(data: Any, column: int | None) -> Any:
        fields = None if column is None else [column]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(data, options=options)

    def from_batch(reader: Any, first: int) -> Iterator[Any]:
        if is_stream:
            return itertools.islice(reader, first, None)
        return map(reader.get_batch, range(first, reader.num_record_batches))

    def batches(column: int, row: int, _: int) -> Iterator[tuple[int, Any]]:
        first = bisect.bisect_right(starts, row) - 1
        found = from_batch(opened(SourceFile(source), column), first)
        for start, batch in zip(starts[first:], found, strict=False):
            batch.validate(full=True)  # pyarrow trusts the offsets of a file's lists
            yield start, batch.column(0)

    with explaining():
        schema = opened(SourceFile(source), None).schema
        # Mapped pages that are never touched cost nothing, so a local file lists quickly.
        is_local = isinstance(source, LocalFile) and file.folder.has(file.name)
        with pa.memory_map(file.path) if is_local else SourceFile(source) as data:
            counts = map(len, from_batch(opened(data, 0), 0)) if schema.names else ()
            starts = [0, *itertools.accumulate(counts)]
        add_columns(file.contents, schema, starts[-1], batches)
    return file.contents


class Writer(TableWriter):
    def opened(self, file: Any, schema: Any) -> Any:
        pa = pyarrow()
        codec = self.compression and pa.Codec(self.compression.codec, self.compression.level)
        return pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression=codec))
