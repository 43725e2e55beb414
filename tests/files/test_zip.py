"""Our parser of zip directories, against `zipfile`."""

import io
import struct
import zipfile
import zlib
from dataclasses import asdict

import pytest

from dltensor.files.source import MemorySource
from dltensor.files.zip.reader import _directory
from dltensor.model.errors import DamagedError, DltError


def zipped(extra=b""):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = b"a comment"
        for name, method in (("a", 0), ("d/é", 8), ("empty/", 0)):
            info = zipfile.ZipInfo(name)
            info.comment, info.extra = b"remark", extra
            archive.writestr(info, name * 50, method)
    return file.getvalue()


def listed(data):
    return _directory(MemorySource(memoryview(data), "a.zip"))[0]


@pytest.mark.parametrize("before", [b"", b"#!/bin/sh\n"])
@pytest.mark.parametrize("zip64_from", [0, 60, 1 << 31])
def test_members_are_as_zipfile_has_them(before, zip64_from, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    data = before + zipped()
    for ours, theirs in zip(
        listed(data), zipfile.ZipFile(io.BytesIO(data)).infolist(), strict=True
    ):
        assert asdict(ours) == {field: getattr(theirs, field) for field in asdict(ours)}


def test_a_unicode_name_holds_only_for_the_name_it_was_made_for():
    extra = struct.pack("<2HBI", 0x7075, 7, 1, zlib.crc32(b"a")) + "ä".encode()
    assert [member.filename for member in listed(zipped(extra))] == ["ä", "d/é", "empty/"]


def test_an_entry_cannot_hide_the_next():
    data = bytearray(zipped())
    data[data.index(b"PK\x01\x02") + 33] = 1
    with pytest.raises(DamagedError, match="lists 1 of 3"):
        listed(data)


def test_any_altered_byte_ends_in_all_the_members_or_our_error(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    whole, refused = zipped(), 0
    for at in range(whole.index(b"PK\x01\x02"), len(whole)):
        try:
            assert len(listed(whole[:at] + b"\xff" + whole[at + 1 :])) == 3
        except DltError:
            refused += 1
    assert refused > 30
