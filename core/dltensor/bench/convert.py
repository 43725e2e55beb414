"""Conversions of a user's file into each format and codec that can hold it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from dltensor.bench.load import leading_entries
from dltensor.bench.records import BenchCase, Result, Settings, Skipped
from dltensor.bench.timing import Operation, Timer
from dltensor.formats.base import ReadOptions
from dltensor.formats.open import open_contents
from dltensor.formats.registry import Format, formats_with
from dltensor.model.errors import DltError, IoError
from dltensor.model.storage import DENSE
from dltensor.model.units import size_text
from dltensor.ops.convert.api import convert
from dltensor.ops.load import load

# Each of some thirty outputs is written at least seven times, and gzip is slow.
_MOST_BYTES = 16 << 20


class ConvertSuite:
    def __init__(self, path: str, settings: Settings, resources: ExitStack) -> None:
        contents = open_contents(path, ReadOptions(), resources)
        most = settings.sizes[-1] if settings.sizes else _MOST_BYTES
        entries = leading_entries(contents, most)
        self._threads, self._path = settings.threads[-1], path
        self._options: dict[str, Any] = {"include": [entry.name for entry in entries]}
        if (first := entries[0]).nbytes > most and first.shape and first.stype == DENSE:
            self._options["slice"] = f":{max(first.shape[0] * most // first.nbytes, 1)}"
        self._folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="dlt-bench-"))
        self.nbytes = min(sum(entry.nbytes for entry in entries), most)
        self._kinds = {(entry.dtype, entry.stype) for entry in entries}
        self.warnings = []
        if len(entries) < len(contents.entries) or "slice" in self._options:
            self.warnings.append(
                f"measured the first {size_text(self.nbytes)} of the "
                f"{size_text(contents.file_nbytes)} in the file; --sizes sets how much"
            )

    def cases(self) -> Iterator[BenchCase]:
        for row in formats_with("dtypes"):
            for codec in () if row.is_headerless or row.written_as else (None, *row.codecs):
                title = f"{row.name} {codec or ''}".strip()
                yield BenchCase("convert", title, partial(self._measure, row, codec, title))

    def _measure(self, row: Format, codec: str | None, title: str) -> Iterator[Result | Skipped]:
        folder = os.path.join(self._folder, "out")
        target = os.path.join(folder, "tensors" + row.usual_suffix)
        options: dict[str, Any] = self._options | {"to_format": row.name, "threads": self._threads}
        write = partial(convert, self._path, target, compress=codec, **options)

        def clear(_: int = 0) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder)

        clear()
        try:
            planned = write(dry_run=True).tensors
            if {(info.dtype, info.stype) for info in planned} != self._kinds:
                yield Skipped("convert", title, "it would change a dtype or a storage type")
                return
            report = write(verify=True)
        except IoError:
            raise
        except DltError as error:
            yield Skipped("convert", title, error.detail.partition("; ")[0])
            return
        nbytes = max(sum(info.nbytes for info in report.tensors), 1)
        details = {"format": row.name, "codec": codec or "none"}
        read = partial(load, target, threads=self._threads, stored=True)
        for case, operation in (
            ("write", Operation(write, prepare=clear, most_at_once=1)),
            ("read", Operation(read)),
        ):
            timing = Timer().measure(operation)
            yield Result(
                "convert", case, nbytes, self._threads, timing, details, False, report.nbytes
            )
