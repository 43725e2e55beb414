"""A system that starts no more threads."""

import threading
from unittest.mock import Mock

import pytest

import dltensor
from dltensor import threads


@pytest.fixture(autouse=True)
def _no_threads(monkeypatch):
    refusal = RuntimeError("can't start new thread")
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=refusal))


def test_a_pool_does_its_work_alone():
    assert threads.run_together([lambda n=n: n for n in range(9)], 4) == list(range(9))


def test_background_work_names_the_limit():
    with pytest.raises(dltensor.LimitError, match="cannot start a thread.*ulimit"):
        threads.in_background(int)
