"""Test data, and files laid out without the code under test."""

import json
import math
import os
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dltensor
from dltensor.memory.devices import backend_for
from dltensor.model.dtype import NUMERIC, DType

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_data"
DTYPE_NAMES = sorted(t.name for t in NUMERIC if t.in_numpy or hasattr(ml_dtypes, t.name))


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_bits(name, shape, seed=0):
    """Any bit pattern that the type allows, so NaN payloads and minus zero too."""
    dtype = DType.parse(name)
    most = 2 if name == "bool" else 1 << min(dtype.bits, 8)
    raw = np.random.default_rng(seed).integers(0, most, math.prod(shape) * dtype.itemsize, "u1")
    return raw.view(numpy_dtype(name)).reshape(shape)


def assert_same_bits(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def read_all(path):
    with dltensor.open(path) as file:
        return {name: tensor[...] for name, tensor in file.items()}


def assert_holds(path, expected):
    found = read_all(path)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_same_bits(found[name], values)


def peak_nbytes_of(job, *args, **options):
    """The most that Python and numpy held at once. A C library's own memory is not seen."""
    tracemalloc.start()
    try:
        job(*args, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def kinds(report):
    return [(change.kind, change.name) for change in report.changes]


def write_safetensors(path, header, data=b""):
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def f32_record(begin, count):
    return {"dtype": "F32", "shape": [count], "data_offsets": [begin, begin + 4 * count]}


def write_sparse_npz(path, stype, shape, compression=zipfile.ZIP_STORED, **parts):
    """One sparse tensor named `m`."""
    members = {"format": np.array(stype.encode()), "shape": np.array(shape), **parts}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for role, values in members.items():
            with archive.open(f"m/{role}.npy", "w") as member:
                np.save(member, np.asarray(values))


def flip_byte(path, at):
    raw = bytearray(Path(path).read_bytes())
    raw[at] ^= 0x40
    Path(path).write_bytes(raw)


def needs_device(name):
    """Skips where the device is absent, unless DLT_TEST_DEVICES says that it must be there."""
    try:
        backend_for(name).check_room(1)
    except dltensor.DeviceError as error:
        if name in os.environ.get("DLT_TEST_DEVICES", "").split(","):
            raise
        pytest.skip(str(error))
    return name


def run_python(code, *args, **options):
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def needs_library_of(*rows):
    for row in rows:
        if module := {"parquet": "pyarrow", "arrow": "pyarrow", "tiff": "tifffile"}.get(row.name):
            pytest.importorskip(module)


def on_a_terminal(*args, **environment):
    import pty  # which Windows lacks

    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": ""} | environment
    command = [sys.executable, "-m", "dltensor_cli", *map(str, args)]
    with subprocess.Popen(command, stdout=theirs, env=environment), open(ours, "rb", 0) as screen:
        os.close(theirs)
        shown = b""
        try:
            while chunk := screen.read(4096):
                shown += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
    return shown.decode()
