"""Cutting and altering a sound file, for formats whose samples a round trip cannot make."""

import contextlib
import random
from collections import Counter
from pathlib import Path

import pytest

import dltensor
from helpers import read_all


def refusals_of_cuts(path, lengths):
    """The kind of error for each length. A cut file that reads is a failure."""
    whole, kinds = Path(path).read_bytes(), {}
    for length in lengths:
        Path(path).write_bytes(whole[:length])
        with pytest.raises(dltensor.DltError) as refusal:
            read_all(path)
        kinds[length] = refusal.value.kind
    return kinds


def assert_results_and_refusals(attempts):
    """Run each attempt. Any exception but ours gets through, and both outcomes must occur.

    A reader that refuses everything, or inputs that never reach its checks, then fail the test.
    """
    outcomes = Counter()
    for attempt in attempts:
        try:
            attempt()
        except dltensor.DltError as refusal:
            if refusal.kind == "internal":
                raise
            outcomes["refused"] += 1
        else:
            outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) * 50 > outcomes.total(), outcomes


def read_altered(path, rounds):
    """Returns how many still read. Any exception but ours gets through."""
    whole, chance, read = Path(path).read_bytes(), random.Random(0), 0
    for _ in range(rounds):
        altered = bytearray(whole)
        for _ in range(chance.choice([1, 1, 3])):
            byte = chance.choice([0, 1, 127, 128, 255, chance.randrange(256)])
            altered[chance.randrange(len(whole))] = byte
        Path(path).write_bytes(altered)
        with contextlib.suppress(dltensor.DltError), dltensor.open(path) as file:
            for tensor in file.values():
                tensor[(slice(50),) * len(tensor.shape)]
            read += 1
    return read
