"""Direct I/O is used only where it wins, and never changes a byte."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files import direct
from dltensor.files.direct import PIECE_BYTES, Chooser
from dltensor.files.source import LocalFile
from dltensor.formats.builtin.flax import writer as flax_writer

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="only Linux has it")


def direct_share(cached_ns, direct_ns, chooser=None):
    """The share of 8 GiB that goes direct, given each way's time for a byte."""
    chooser, ways = chooser or Chooser(), []
    for _ in range(2048):
        ways.append(way := chooser.is_direct)
        chooser.record(way, PIECE_BYTES, PIECE_BYTES * (direct_ns if way else cached_ns) / 1e9)
    return sum(ways) / len(ways)


def test_the_faster_way_gets_nearly_all():
    assert direct_share(cached_ns=1, direct_ns=0.3) > 0.95
    assert 0 < direct_share(cached_ns=0.5, direct_ns=10) < 0.01
    assert direct_share(cached_ns=1, direct_ns=0.95) < 0.1
    assert direct_share(0.2, 0.1, Chooser(good_enough_ns=0.5)) == 0


def test_the_choice_follows_a_change():
    assert direct_share(1, 0.3, chooser := Chooser()) > 0.95
    assert direct_share(0.1, 0.3, chooser) < 0.3


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("DLT_DIRECT_IO", "0")
    assert direct_share(cached_ns=1, direct_ns=0.1) == 0


@pytest.fixture
def in_turn(monkeypatch):
    """Makes every other transfer direct, and lists how each of those went."""
    outcomes, reopened = [], Chooser._reopened

    def record(self, was_direct, *_):
        self.is_direct = self._is_possible and not was_direct

    def noting(*args):
        outcomes.append(reopened(*args))
        return outcomes[-1]

    monkeypatch.setattr(Chooser, "record", record)
    monkeypatch.setattr(Chooser, "_reopened", noting)
    return outcomes


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("suffix", ["safetensors", "params", "h5", "msgpack"])
@pytest.mark.parametrize("is_refused", [False, True])
def test_the_bytes_are_those_of_cached_io(monkeypatch, request, suffix, dtype, is_refused):
    monkeypatch.setattr(flax_writer, "CHUNK_BYTES", 9_000_000)
    values = np.random.default_rng(0).standard_normal(9_000_001, "f4")
    dltensor.save("in.safetensors", {"odd": np.ones(3, "u1"), "w": values})
    expected = dltensor.convert("in.safetensors", f"cached.{suffix}", dtype=dtype)
    outcomes, real_open = request.getfixturevalue("in_turn"), os.open

    def refusing(path, flags, *args, **options):
        if flags & os.O_DIRECT and is_refused:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *args, **options)

    monkeypatch.setattr(direct.os, "open", refusing)
    found = dltensor.convert("in.safetensors", f"direct.{suffix}", dtype=dtype, threads=2)
    assert Path(f"direct.{suffix}").read_bytes() == Path(f"cached.{suffix}").read_bytes()
    assert found.changes == expected.changes
    assert outcomes or (suffix, dtype) == ("msgpack", None)
    assert not (is_refused and any(outcomes))


def test_reads_of_any_range(in_turn):
    Path("data").write_bytes(data := np.random.default_rng(0).bytes(2 * PIECE_BYTES + 1001))
    with LocalFile("data") as file:
        for start, stop in [(0, len(data)), (4095, 300_000), (7, len(data) - 1)] * 2:
            file.read_into(start, out := memoryview(bytearray(stop - start)))
            assert out == data[start:stop]
    assert in_turn
