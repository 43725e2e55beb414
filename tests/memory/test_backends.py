"""What every device must do."""

import os
import re
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.memory import devices, host
from dltensor.memory.devices import backend_for
from dltensor.memory.strided import copy_bytes
from helpers import needs_device, random_bits


def contents(buffer):
    found = np.empty(buffer.nbytes, np.uint8)
    buffer.backend.download(buffer, found)
    return found


def holding(device, values):
    buffer = backend_for(device).allocate(len(values))
    buffer.backend.upload(buffer, values)
    return buffer


def large(device):
    """Past every threshold for staging and threads, where the limit on locking allows."""
    return (1 << 20) + 3 if backend_for(device).capacity().free < 1 << 27 else (21 << 20) + 3


@pytest.mark.parametrize("nbytes", [0, 1, 4097, None])
def test_bytes_come_back_from_aligned_memory(device, nbytes):
    values = random_bits("uint8", (large(device) if nbytes is None else nbytes,))
    buffer = holding(device, values)
    assert buffer.address % 256 == 0
    assert np.array_equal(contents(buffer), values)


def test_parts_are_copied_and_cleared_in_place(device):
    expected = np.arange(200, dtype=np.uint8)
    buffer = holding(device, expected)
    buffer.backend.copy(buffer.part(3, 10), buffer.part(100, 50).part(1, 10))
    buffer.backend.clear(buffer.part(51, 7))
    expected[3:13], expected[51:58] = expected[101:111], 0
    assert np.array_equal(contents(buffer), expected)


def test_a_large_unaligned_part_is_cleared_exactly(device):
    buffer = holding(device, np.ones(nbytes := large(device), np.uint8))
    buffer.backend.clear(buffer.part(3, nbytes - 8))
    assert np.flatnonzero(contents(buffer)).tolist() == [0, 1, 2, *range(nbytes - 5, nbytes)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("other", ["cpu", "cpu_pinned", "opencl:0", "cuda:0"])
def test_copies_between_any_two_devices(device, other, threads):
    values = random_bits("uint8", (min(large(device), large(needs_device(other))),))
    target = backend_for(other).allocate(len(values))
    copy_bytes(target, holding(device, values), threads)
    assert np.array_equal(contents(target), values)


def test_threads_may_share_a_backend(device):
    def there_and_back(seed):
        values = random_bits("uint8", (large(device) // 8,), seed)
        return np.array_equal(contents(holding(device, values)), values)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(there_and_back, range(16)))


def test_too_much_is_refused_with_the_numbers(device):
    with pytest.raises(dltensor.DeviceError, match=rf"{device} has .* free.* 1 PiB is needed"):
        backend_for(device).allocate(1 << 50)
    with pytest.raises(dltensor.DeviceError, match="is needed"):
        backend_for(device).allocate(1 << 70)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_frees_nothing(accelerator):
    buffer = holding(accelerator, np.ones(3, np.uint8))
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            with pytest.raises(dltensor.DeviceError, match="forked.*spawn"):
                contents(buffer)
            del buffer
            os._exit(0)
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], contents(buffer).tolist()) == (0, [1, 1, 1])


def test_a_device_gets_its_memory_back(accelerator):
    backend = backend_for(accelerator)
    nbytes = min(backend.capacity().largest or 1 << 60, backend.capacity().free // 8)
    for _ in range(20):
        assert backend.allocate(nbytes).nbytes == nbytes


def mapping_of(address):
    for block in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(edge, 16) for edge in block.split()[0].split("-"))
        if start <= address < end:
            return block
    raise AssertionError("not mapped")


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux_only
def test_large_blocks_ask_for_huge_pages():
    if "huge" not in backend_for("cpu").description:
        pytest.skip("this system has no transparent huge pages")
    buffer = backend_for("cpu").allocate(8 << 20)
    assert buffer.address % host.HUGE_PAGE == 0
    assert " hg" in mapping_of(buffer.address).splitlines()[-1]


@linux_only
def test_pinned_memory_is_locked_until_it_is_freed():
    def locked_kib():
        return int(re.search(r"VmLck:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    before = locked_kib()
    buffer = host.LockedBackend().allocate(32 << 10)
    assert locked_kib() == before + 32
    del buffer
    assert locked_kib() == before


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_low_lock_limit_names_ulimit():
    backend = host.LockedBackend()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
            if os.getuid() == 0:
                os.setuid(65534)  # root may lock any amount
            backend.allocate(1 << 20)
        except dltensor.DeviceError as error:
            os._exit(0 if re.search("64 KiB.*1 MiB.*ulimit -l", str(error)) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_shared_memory_is_shared_with_a_child():
    view = np.asarray(backend_for("cpu_shared").allocate(1))
    if not (child := os.fork()):
        view[0] = 7
        os._exit(0)
    os.waitpid(child, 0)
    assert view[0] == 7


def test_devices_lists_each_kind_with_its_memory_or_a_reason(dlt):
    listed = {record["name"]: record for record in dlt("devices", "--json").json["devices"]}
    assert listed.keys() >= {"cpu", "cpu_pinned", "cpu_shared", "opencl:0", "cuda:0"}
    for record in listed.values():
        assert record["total_nbytes"] > 0 if record["available"] else record["reason"]
    assert "main memory" in dlt("devices").out


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "dltensor.memory.opencl", raising=False)
    monkeypatch.setattr(devices, "_count", devices._count.__wrapped__)
    with pytest.raises(dltensor.DeviceError, match="pip install pyopencl"):
        backend_for("opencl:77")
