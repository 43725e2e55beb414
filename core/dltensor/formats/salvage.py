"""Reads as much of a damaged file as can be read, for `check` and `convert --salvage`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from dltensor.files.source import SourceView
from dltensor.formats.base import Contents, Input
from dltensor.formats.detect import detect
from dltensor.formats.open import read_file
from dltensor.model.errors import DltError, TruncatedError
from dltensor.model.units import abbreviate, size_text

if TYPE_CHECKING:
    from dltensor.files.zip.reader import ZipArchive
_BLANK_BYTES = 1 << 20
# The members of an npz that hold a sparse tensor's parts, as SciPy and we name them.
_SPARSE_PART = r"(.*/)?(indices|indptr|row|col|coords|offsets)|.*/data"


class _TruncatedSource(SourceView):
    """Lets a header promise more than the file has. Reading there still fails."""

    promised = 0

    def require(self, end: int, what: str) -> None:
        self.promised = max(self.promised, end)

    def read(self, offset: int, nbytes: int, what: str = "the header") -> bytes:
        self.inner.require(offset, what)
        return self.inner.read(offset, nbytes, what)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.inner.require(offset + len(out), "the data")
        self.inner.read_into(offset, out)


class Salvage:
    """Reads damaged files. `missing_nbytes` is the least that cut ones lack, if headers tell."""

    def __init__(self) -> None:
        self.missing_nbytes: int | None = None
        self._archives: list[ZipArchive] = []

    def read(self, file: Input) -> Contents:
        """Read a file. An error goes in `faults`, so that one bad shard does not hide others."""
        try:
            with suppress(DltError):
                self._archives += filter(None, [file.archive])
            return read_file(file)
        except DltError as fault:
            fault.locate(file.path)
            contents = Contents()
            if isinstance(fault, TruncatedError) and fault.path == file.path:
                contents = self._up_to_the_cut(file, fault)
            contents.faults.append(fault)
            return contents

    def _up_to_the_cut(self, file: Input, fault: TruncatedError) -> Contents:
        real, remains = file.source, None
        file.source = source = _TruncatedSource(real)
        if file.head.startswith(b"PK\x03\x04"):
            from dltensor.files.zip.salvage import TruncatedZip

            file.archive = remains = TruncatedZip(source)
        file.contents = Contents()
        with suppress(DltError):
            row = detect(file)
            if row.may_crash(file):  # the HDF5 library opens no file that is shorter than it says
                source.size = max(source.size, fault._needed)
            file.contents.format = row.name
            file.contents = row.read(file)
        if remains and (
            parts := [n for n in file.contents.entries if re.fullmatch(_SPARSE_PART, n)]
        ):
            file.contents.warnings.append(
                f"{abbreviate(parts)} may be only parts of a sparse tensor whose rest is cut off"
            )
        needed = max(source.promised, fault._needed, remains.least_nbytes if remains else 0)
        if needed > real.size:
            self.missing_nbytes = (self.missing_nbytes or 0) + needed - real.size
        file.contents.files = [file.path]
        return file.contents

    def faults_of_the_rest(self) -> Iterator[DltError]:
        """Check the zip members that no tensor lies in. Call it after reading those."""
        for archive in self._archives:
            for info in archive.unchecked():
                try:
                    archive.open(info).verify()
                except DltError as fault:
                    fault.detail = f'zip member "{info.filename}": {fault.detail}'
                    yield fault


def blank_ends(contents: Contents) -> Iterator[str]:
    """Warn of files that end in zeros, as when a downloader made them full size and stopped."""
    for source in contents.sources:
        start = source.size - _BLANK_BYTES
        if start > 0 and not source.read(start, _BLANK_BYTES).strip(b"\0"):
            yield (
                f"{source.name} ends in {size_text(_BLANK_BYTES)} or more of zeros; unless its "
                "last tensors are meant to be zero, the download is unfinished"
            )
