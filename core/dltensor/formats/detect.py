"""Says which format a file is: by content, then by suffix. Names what it is when it is none."""

from __future__ import annotations

import re

from dltensor.formats.base import Input
from dltensor.formats.foreign import GZIP, ForeignFormatError, refuse_foreign
from dltensor.formats.registry import FORMATS, Format, format_by_suffix, format_named, load_plugins
from dltensor.model.errors import TruncatedError, UnknownFormatError
from dltensor.model.units import abbreviate

# From this row on, a signature is a guess, which a file of another format may pass.
_FIRST_GUESS = "mtx"
# What a download leaves in place of a tensor file.
_ERROR_PAGES = {
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)": (
        "an HTML page, not tensors; the download probably hit a login or error page"
    ),
    rb"\s*<\?xml": "an XML document, not tensors; the download may have hit an error page",
}
# Some formats are read when compressed, so these are named only once every row has declined.
_COMPRESSORS = {
    GZIP: "gzip",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh[1-9]1AY": "bzip2",
    rb"\x04\x22\x4d\x18": "lz4",
}


def detect(file: Input) -> Format:
    _refuse_placeholder(file)
    try:
        return _among_the_rows(file)
    except UnknownFormatError:
        load_plugins()
        for row in FORMATS.values():
            if row.module and (row.recognizes(file) or row is format_by_suffix(file.name)):
                return row
        raise


def _among_the_rows(file: Input) -> Format:
    if (name := file.options.format_name) is not None:
        return format_named(name)
    for row in FORMATS.values():
        if row.name == _FIRST_GUESS and not file.options.delimiter:
            refuse_foreign(file)
        if row.recognizes(file):
            return row
    for pattern, what in _ERROR_PAGES.items():
        if re.match(pattern, file.head):
            raise UnknownFormatError(f"this is {what}", file.path)
    _refuse_container(file)
    if file.archive is None and (by_suffix := format_by_suffix(file.path)):
        return by_suffix  # its reader can say what is wrong
    what = "a zip with no arrays in it" if file.archive else f"it starts with {file.head[:12]!r}"
    raise UnknownFormatError(f"not a known tensor format ({what}); see `dlt formats`", file.path)


def _refuse_container(file: Input) -> None:
    for pattern, codec in _COMPRESSORS.items():
        if re.match(pattern, file.head):
            raise ForeignFormatError(f"this is {codec}-compressed; decompress it first", file.path)
    names = [member.filename for member in file.archive.members] if file.archive else []
    if held := list(filter(format_by_suffix, names)):
        raise ForeignFormatError(
            f"this is a zip archive that holds {abbreviate(held)}; unzip it first", file.path
        )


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
