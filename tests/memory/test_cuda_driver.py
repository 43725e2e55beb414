"""What only CUDA must do. Another library is played by calls of the driver itself."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import dltensor
from dltensor import MXTensor, from_dlpack
from dltensor.memory.devices import backend_for
from helpers import needs_device, random_bits, run_python

driver = pytest.importorskip("cuda.bindings.driver")


def call(name, *args):
    status, *results = getattr(driver, name)(*args)
    assert status == driver.CUresult.CUDA_SUCCESS
    return results[0] if results else None


@contextlib.contextmanager
def other_library(index=0):
    """Gives a stream that, like torch's side streams, does not wait for the default one."""
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index)))
    try:
        yield call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    finally:
        call("cuCtxPopCurrent")


class Producer:
    """Has queued a fill with ones, and exports as torch does: only from the current device."""

    def __init__(self, index=0):
        self.tensor = MXTensor(np.zeros(9, "u1")).to(needs_device(f"cuda:{index}"))
        self.__dlpack_device__ = self.tensor.__dlpack_device__
        with other_library(index) as self.stream:
            call("cuMemsetD8Async", self.tensor.data_ptr, 1, 9, self.stream)

    def __dlpack__(self, *, stream=-1, max_version=None):
        if not int(call("cuCtxGetCurrent")) or int(call("cuCtxGetDevice")) != self.tensor.ctx.index:
            raise BufferError("Can't export tensors on a different CUDA device index")
        call("cuEventRecord", event := call("cuEventCreate", 0), self.stream)
        call("cuStreamWaitEvent", stream, event, 0)
        return self.tensor.__dlpack__(stream=-1, max_version=max_version)


@pytest.fixture(autouse=True)
def _gpu():
    needs_device("cuda:0")


@pytest.mark.parametrize("index", [0, 1])
def test_we_wait_for_a_producer_on_any_device(index):
    producer = Producer(index)
    with other_library(0):
        ours = from_dlpack(producer)
    assert (ours.ctx, np.asarray(ours).tolist()) == (f"cuda:{index}", [1] * 9)


@pytest.mark.parametrize("handle", [1, 2, None], ids=["legacy", "per thread", "its own"])
def test_a_consumers_stream_waits_for_the_first_producer(handle):
    found = MXTensor(np.zeros(9, "u1")).to("cpu_pinned")
    with other_library() as own:
        ours, stream = from_dlpack(Producer()), handle or int(own)
        ours.__dlpack__(stream=stream)
        call("cuMemcpyDtoHAsync", found.data_ptr, ours.data_ptr, 9, stream)
        call("cuStreamSynchronize", stream)
    assert found.data().tolist() == [1] * 9


@pytest.mark.parametrize("strategy", ["page", "unpooled"])
@pytest.mark.parametrize("device", ["cuda:0", "cpu_pinned"])
def test_memory_is_not_reused_or_freed_under_a_borrowers_work(device, strategy):
    resource = dltensor.PassResource(pool=dltensor.MemoryPool(device, strategy))
    found = MXTensor(np.zeros(9, "u1")).to("cuda:0")
    lent = resource.alloc_arg("w", 9, device, "uint8")
    lent.fill(1)
    lent.__dlpack__(stream=-1)
    with other_library() as stream:
        copy = "cuMemcpyAsync" if device == "cuda:0" else "cuMemcpyHtoDAsync"
        call(copy, found.data_ptr, lent.data_ptr, 9, stream)
        del lent, resource.args["w"]
        resource.alloc_arg("w", 9, device, "uint8").fill(2)
        call("cuStreamSynchronize", stream)
    assert np.asarray(found).tolist() == [1] * 9


def test_each_thread_keeps_its_own_context():
    values = random_bits("uint8", (5 << 20,))
    with other_library(0):
        before = int(call("cuCtxGetCurrent"))
        copied = MXTensor(values).to("cuda:0").to(needs_device("cuda:1"))
        assert np.array_equal(copied, values)
        del copied
        assert int(call("cuCtxGetCurrent")) == before


def test_a_thread_with_no_context_may_free():
    gc.collect()
    held = [backend_for("cuda:0").allocate(256 << 20)]
    before = backend_for("cuda:0").capacity().free
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    assert backend_for("cuda:0").capacity().free >= before + (200 << 20)


def test_memory_may_outlive_the_interpreter():
    code = """
import builtins, numpy as np, dltensor
ours = dltensor.MXTensor(np.ones(3)).to("cuda:0")
builtins.kept = [ours.__dlpack__(), dltensor.from_dlpack(ours), ours.to("cpu_pinned").data()]
builtins.kept.append(builtins.kept)
print(builtins.kept[2].sum())
"""
    assert run_python(code) == "3.0"
