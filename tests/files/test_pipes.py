"""A pipe that is named by a path, as a shell's `<(command)` is."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import dltensor

pytestmark = pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")


def test_a_pipe_is_read_and_cannot_be_pickled():
    np.savez("a.npz", w=np.arange(5))
    reading, writing = os.pipe()
    os.write(writing, Path("a.npz").read_bytes())
    os.close(writing)
    tensor = dltensor.open(f"/dev/fd/{reading}")["w"]
    assert tensor[...].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(dltensor.UsageError, match="pipe"):
        pickle.dumps(tensor)
    os.close(reading)


def test_a_pipe_that_nothing_writes_to_is_not_waited_for(refused):
    os.mkfifo("idle.npy")
    assert "the pipe is empty" in refused("truncated", "inspect", "idle.npy")
