"""TIFF, through tifffile. A stack of pages is one tensor.

Pages that lie uncompressed and end to end are read as plain bytes, and others a page at a time.
"""

from __future__ import annotations

import logging
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from dltensor.arrays.base import Array, Grid, Move, Scratch, Transfer
from dltensor.arrays.chunked import CHUNK_BYTES, Cache
from dltensor.arrays.entry import DIMS_ATTRIBUTE, Attribute, Entry, Opaque
from dltensor.arrays.sinks import FileSink
from dltensor.arrays.stored import StoredArray
from dltensor.arrays.views import reshaped
from dltensor.files.output import DiskFile
from dltensor.files.source import Source, SourceFile
from dltensor.files.syscalls import os_errors
from dltensor.formats import base
from dltensor.formats.base import Contents, Input
from dltensor.model.box import Box, view_of
from dltensor.model.dtype import DType
from dltensor.model.errors import DamagedError, DltError, MissingPackageError, UnsupportedError
from dltensor.model.info import Shape, checked_shape, shape_text
from dltensor.model.install import install_hint
from dltensor.model.lazy import NDArray, require
from dltensor.threads import new_lock

_PALETTE, _BYTES_PER_PAGE = 3, 256
# What tifffile and ImageJ keep in a description for their own use.
_BOOKKEEPING = {"shape", "axes", "truncated", "ImageJ", "images", "channels", "slices", "frames"}
_BOOKKEEPING |= {"hyperstack", "mode", "loop"}
_AXES = re.compile("[TZC]*YXS?")

# We check for ourselves what tifffile only logs.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except DltError:
        raise
    except Exception as error:  # tifffile has no one kind for a damaged file
        if "imagecodecs" in str(error):
            raise MissingPackageError(install_hint("its compression", "imagecodecs")) from error
        raise DamagedError(f"damaged or cut short: {error}") from error


def read(file: Input) -> Contents:
    tifffile, contents, source = require("tifffile", "TIFF"), file.contents, file.source
    with _explaining():
        # With no name, tifffile cannot follow OME's metadata to other files.
        tiff = tifffile.TiffFile(SourceFile(source), name="", size=source.size, _multifile=False)
        _check_last_page(tiff, source)
        series = tiff.series
        first = series[0]
        if len(series) > 1 and all(
            (s.shape, s.dtype) == (first.shape, first.dtype) for s in series
        ):
            pages = [page for each in series for page in each.pages]  # written a call at a time
            found = [_stack(source, pages, (len(series), *first.shape), None)]
            dims: list[Any] = [_dims(first) and [None, *_dims(first)]]
        else:
            found = [_stack(source, s.pages, s.shape, s.dataoffset) for s in series]
            dims = list(map(_dims, series))
        metadata = _metadata(tiff, contents)
    contents.nameless = len(found) == 1
    for at, (array, names) in enumerate(zip(found, dims, strict=True)):
        name = f"{file.stem}.{at}" if at else file.stem
        names = metadata.pop(DIMS_ATTRIBUTE, names)
        labels = {DIMS_ATTRIBUTE: Attribute(names)} if names else {}
        contents.add_named(
            name,
            Entry.dense(name, array).with_attributes(labels) if isinstance(array, Array) else array,
        )
    contents.add_metadata(metadata)
    return contents


def _check_last_page(tiff: Any, source: Source) -> None:
    """Raise if the chain of pages is cut short, of which tifffile lists the rest without a word."""
    at, layout = tiff.pages.next_page_offset, tiff.tiff.offsetformat
    link = source.read(at, struct.calcsize(layout), "the link to a page") if at else b""
    if not len(tiff.pages) or any(link):
        source.require(
            struct.unpack(layout, link)[0] + _BYTES_PER_PAGE if link else source.size + 1, "a page"
        )
        raise DamagedError(f"damaged: the page after the first {len(tiff.pages):,} cannot be read")
    last = tiff.pages[-1]
    source.require(max(map(int.__add__, last.dataoffsets, last.databytecounts)), "the last page")


def _dims(series: Any) -> list[str | None]:
    """Return the letters of the axes if the file gives them, or if one is of a pixel's samples."""
    is_named = (
        series.kind in ("imagej", "ome") or "S" in series.axes or set(series.axes) - {*"QIYX"}
    )
    return [None if axis in "QI" else axis for axis in series.axes] if is_named else []


def _metadata(tiff: Any, contents: Contents) -> dict[str, Any]:
    described: dict[str, Any] = tiff.imagej_metadata or next(iter(tiff.shaped_metadata or ()), {})
    kinds, page = (
        (str, int, float, list, dict) if tiff.is_shaped else (str, int, float),
        tiff.pages[0],
    )
    found = {k: v for k, v in described.items() if k not in _BOOKKEEPING and isinstance(v, kinds)}
    base.check_nesting(found)
    if tiff.is_ome:
        found["ome_xml"] = tiff.ome_metadata
    if page.resolution != (1, 1):
        found |= {"resolution": list(page.resolution), "resolution_unit": int(page.resolutionunit)}
    if page.photometric == _PALETTE:
        contents.warnings.append("its values are indexes into a palette, which is not read")
    return found


def _stack(source: Source, pages: Any, shape: Shape, offset: int | None) -> Array | Opaque:
    pages, shape = list(pages) if offset is None else [pages[0]], checked_shape(shape)
    if None in pages:
        return Opaque("image with pages that are missing, or in other files")
    dtype, key = DType.parse(pages[0].dtype), pages[0].keyframe
    if offset is not None and key.bitspersample == dtype.bits:
        return StoredArray(source, offset, dtype, shape, big_endian=key.parent.byteorder == ">")
    if len(pages) * key.size != math.prod(shape):
        raise DamagedError(f"damaged: {len(pages):,} pages do not fill {shape_text(shape)}")
    CHUNK_BYTES.check(key.size * dtype.itemsize)
    return reshaped(_Pages(source, pages, dtype, (len(pages), *key.shape)), shape)


class _Pages(Array):
    __slots__ = ("_cache", "_lock", "_pages", "_source")

    def __init__(self, source: Source, pages: list[Any], dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._source, self._pages, self._cache, self._lock = source, pages, Cache(), new_lock()

    @property
    def grid(self) -> Grid:
        return Grid(chunk=(1, *self.shape[1:]))

    def _decoded(self, number: int) -> NDArray:
        page = self._pages[number]
        self._source.require(max(map(int.__add__, page.dataoffsets, page.databytecounts)), "a page")
        with _explaining():
            values: NDArray = page.asarray(lock=self._lock, maxworkers=1).reshape(
                1, *self.shape[1:]
            )
        return values

    def read(self, box: Box, out: NDArray, scratch: Scratch) -> None:
        for at, number in enumerate(range(box[0].start, box[0].stop)):
            page = self._cache.get(
                number, self.nbytes // self.shape[0], partial(self._decoded, number)
            )
            out[at : at + 1] = view_of(page, box, skip=1)

    def verify(self) -> None:
        self._cache.clear()


def _resolution(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the tags from which viewers take the size of a pixel, if the metadata gives it."""
    pair, unit = metadata.get("resolution"), metadata.get("resolution_unit", 1)
    if not isinstance(pair, list | tuple) or len(pair) != 2 or unit not in (1, 2, 3):
        return {}
    # Each tag is a ratio of two 32-bit integers.
    fits = all(isinstance(number, int | float) and 2**-32 < number < 2**32 for number in pair)
    return {"resolution": tuple(pair), "resolutionunit": int(unit)} if fits else {}


class Writer(base.Writer):
    """Has tifffile write the pages' headers, and leave room for the values end to end."""

    def lay_out(self) -> int:
        require("tifffile", "TIFF")
        (entry,) = self.contents.entries.values()
        if len(entry.shape) < 2 or 0 in entry.shape:
            detail = (
                f"a TIFF page is a matrix, and this is {shape_text(entry.shape)}; use --reshape"
            )
            raise UnsupportedError(detail, name=entry.name)
        self._metadata = self.contents.flat_metadata()
        self._metadata.pop(f"{entry.name}@{DIMS_ATTRIBUTE}", None)
        for key in self._metadata.keys() & {*_BOOKKEEPING, "ome_xml"}:
            del self._metadata[key]
            self.drop_metadata(key, "it would not be true of this file")
        if entry.dims:
            self._metadata[DIMS_ATTRIBUTE] = list(entry.dims)
            axes = "".join(dim if dim and len(dim) == 1 else "?" for dim in entry.dims)
            if _AXES.fullmatch(axes):
                self._metadata["axes"] = axes
        return entry.nbytes + _BYTES_PER_PAGE * math.prod(entry.shape[:-2])

    def write(self, file: DiskFile, move: Move) -> None:
        (entry,) = self.contents.entries.values()
        tifffile = require("tifffile", "TIFF")
        is_colour = (entry.dims or ())[-3:] == ("Y", "X", "S") and entry.shape[-1] in (3, 4)
        with os_errors("write", file.name), file.as_file() as out:
            offset, _ = tifffile.imwrite(
                tifffile.FileHandle(out, "r+b", name=file.name),
                shape=entry.shape,
                dtype=entry.dtype.name,
                byteorder="<",
                bigtiff=self.nbytes >= (1 << 32) - (1 << 25),
                photometric="rgb" if is_colour else "minisblack",
                metadata=self._metadata,
                **_resolution(self._metadata),
                ome=False,
                returnoffset=True,
            )
        move([Transfer(entry.name, entry.data, FileSink(file, offset, entry.data))])
