"""Says which format a file is: by content, then by suffix. Names what it is when it is none."""

from __future__ import annotations

import re

from dltensor.formats.base import Input
from dltensor.formats.registry import FORMATS, Format, format_by_suffix, format_named
from dltensor.formats.signatures import zip_holding
from dltensor.model.errors import TruncatedError, UnknownFormatError

# What people hold when they think that they hold a tensor file.
_IMPOSTORS = (
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)",
        "an HTML page, not tensors; the download probably hit a login or error page",
    ),
    (rb"\s*<\?xml", "an XML document, not tensors; the download may have hit an error page"),
    (rb"\x1f\x8b\x08", "gzip-compressed; decompress it first"),
    (rb"\xfd7zXZ\x00", "xz-compressed; decompress it first"),
    (rb"\x28\xb5\x2f\xfd", "zstd-compressed; decompress it first"),
    (rb"BZh[1-9]1AY", "bzip2-compressed; decompress it first"),
    (rb"CDF[\x01\x02\x05]", "NetCDF-3, which is not HDF5; `nccopy -k nc4` converts it"),
    (rb"\x0e\x03\x13\x01", "HDF4, which is not HDF5; `h4toh5` converts it"),
)


def detect(file: Input) -> Format:
    _refuse_placeholder(file)
    if (name := file.options.format_name) is not None:
        return format_named(name)
    for row in FORMATS.values():
        if row.recognizes(file):
            return row
    for pattern, what in _IMPOSTORS:
        if re.match(pattern, file.head):
            raise UnknownFormatError(f"this is {what}", file.path)
    if zip_holding(r".*/archive_format")(file):
        raise UnknownFormatError(
            "this is a torch.export archive, which is not read; torch.save its state_dict",
            file.path,
        )
    if file.archive is None and (by_suffix := format_by_suffix(file.path)):
        return by_suffix  # its reader can say what is wrong
    what = "a zip with no arrays in it" if file.archive else f"it starts with {file.head[:12]!r}"
    raise UnknownFormatError(f"not a known tensor format ({what}); see `dlt formats`", file.path)


def _refuse_placeholder(file: Input) -> None:
    if not file.head:
        raise TruncatedError("the file is empty (0 bytes); the download may have failed", file.path)
    if file.head.startswith(b"version https://git-lfs"):
        size = re.search(rb"\bsize (\d{1,20})", file.head)
        real = f"the {int(size[1]):,} bytes" if size else "the file"
        raise UnknownFormatError(
            f"this is a Git LFS pointer, not {real} that it stands for; run `git lfs pull`",
            file.path,
        )
