"""Parquet, through pyarrow. `shared/tables.py` says how columns are tensors."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from dltensor.files.source import SourceFile
from dltensor.formats.base import Contents, Input
from dltensor.formats.shared.tables import TableWriter, add_columns, explaining, pyarrow
from dltensor.model.errors import TruncatedError, UnsupportedError

_BATCH_VALUES, _ROWS_TO_LOOK_AT, _BUFFER_BYTES = 1 << 18, 64, 1 << 20


def read(file: Input) -> Contents:
    source, parquet = file.source, pyarrow("parquet")
    if source.size < 12 or source.read(source.size - 4, 4) not in (b"PAR1", b"PARE"):
        raise TruncatedError("truncated: the footer is missing; the copy may be incomplete")

    def opened(metadata: Any = None) -> Any:
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}
        return parquet.ParquetFile(
            SourceFile(source), metadata=metadata, page_checksum_verification=True, **options
        )

    def batches(column: int, row: int, width: int) -> Iterator[tuple[int, Any]]:
        size = max(_BATCH_VALUES // width, 1) if width else _ROWS_TO_LOOK_AT
        reader, name = opened(metadata), schema.names[column]
        if schema.names.count(name) > 1:
            raise UnsupportedError("two columns have its name")
        for group in range(bisect.bisect_right(starts, row) - 1, metadata.num_row_groups):
            start = starts[group]
            for batch in reader.iter_batches(size, [group], [name], use_threads=False):
                yield start, batch[name]
                start += len(batch)

    with explaining():
        metadata, schema = (first := opened()).metadata, first.schema_arrow
        counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        starts = [0, *itertools.accumulate(counts)]
        add_columns(file.contents, schema, starts[-1], batches)
    return file.contents


class Writer(TableWriter):
    def opened(self, file: Any, schema: Any) -> Any:
        codec, level = self.compression or ("none", None)
        return pyarrow("parquet").ParquetWriter(
            file,
            schema,
            compression=codec,
            compression_level=level or None,
            # Neither helps with the items of vectors, and each costs a pass over them.
            use_dictionary=(flat := [field.name for field in schema if not field.type.num_fields]),
            write_statistics=flat,
            write_page_checksum=True,
        )
