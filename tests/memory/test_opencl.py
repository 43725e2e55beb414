"""What OpenCL allows a driver to do, though the one for the CPU does not, and foreign buffers."""

import numpy as np
import pytest

import dltensor
from dltensor import MXTensor, from_dlpack
from dltensor.memory import devices
from dltensor.tensor import capsules
from helpers import assert_same_bits, needs_device, random_bits

cl = pytest.importorskip("pyopencl")


@pytest.fixture(autouse=True)
def backend():
    return devices.backend_for(needs_device("opencl:0"))


def failing(*_, **__):
    raise cl.MemoryError("MEM_OBJECT_ALLOCATION_FAILURE")


def started_with(monkeypatch, **properties):
    for name, getter in properties.items():
        monkeypatch.setattr(cl.Device, name, property(getter))
    return devices._start(dltensor.Device("opencl"))


@pytest.fixture
def discrete(monkeypatch):
    """A GPU with memory of its own, which does not answer the deprecated query about that."""
    gpu = started_with(monkeypatch, type=lambda _: cl.device_type.GPU, host_unified_memory=failing)
    monkeypatch.setitem(devices._backends, gpu.device, gpu)
    return gpu


def test_a_discrete_gpu_is_mapped_through_a_copy(discrete):
    tensor = MXTensor(np.zeros((2, 3), "f4")).to("opencl:0")
    column = tensor.handle.subtensor((2, 1), (0, 1))
    column.map()[:] = 7
    column.unmap()
    assert tensor.handle._strided().buffer.root.owner.hostbuf is None
    assert np.asarray(tensor).tolist() == [[0, 7, 0], [0, 7, 0]]


def test_a_lack_of_room_at_first_use_is_found_by_allocating(discrete, monkeypatch):
    monkeypatch.setattr(cl, "enqueue_copy", failing)
    with pytest.raises(dltensor.DeviceError, match="allocate 4 KiB.*ALLOCATION_FAILURE"):
        discrete.allocate(4096)


@pytest.mark.parametrize(
    ("properties", "words"),
    [({"version": lambda _: "OpenCL 1.1 Mesa"}, "1.2 is needed"), ({"name": failing}, "to start")],
)
def test_a_device_that_cannot_serve_is_refused(properties, words, monkeypatch):
    with pytest.raises(dltensor.DeviceError, match=words):
        started_with(monkeypatch, **properties)


def test_a_dropped_mapping_has_ended_before_its_memory_goes(backend, monkeypatch):
    buffer, ended = backend.allocate(8), []
    release = cl.MemoryMap.release
    monkeypatch.setattr(cl.MemoryMap, "release", lambda *a: ended.append(release(*a)) or ended[0])
    backend.map(buffer, blocking=False)
    assert [event.command_execution_status for event in ended] == [0]  # CL_COMPLETE


def altered(tensor, **fields):
    capsule = tensor.__dlpack__()
    managed = dltensor.DLManagedTensor.from_address(capsules.pointer(capsule, capsules.LEGACY))
    for name, value in fields.items():
        setattr(managed.dl_tensor, name, value)
    return capsule


def test_what_is_not_within_a_buffer_of_ours_is_refused(backend):
    whole = MXTensor(np.zeros(8192, "u1")).to("opencl:0")
    part = whole.handle.subtensor((8,), (4096,)).tensor()
    with pytest.raises(BufferError, match="bytes 1 to 9 of an OpenCL buffer of 8$"):
        from_dlpack(altered(part, byte_offset=1))
    foreign = cl.Buffer(cl.Context(backend._context.devices), cl.mem_flags.READ_WRITE, 8)
    with pytest.raises(BufferError, match="another context"):
        from_dlpack(altered(part, data=foreign.int_ptr))


def test_packed_values_fill_only_part_of_a_byte_each():
    values = random_bits("float4_e2m1fn", (3, 4))
    assert_same_bits(from_dlpack(MXTensor(values).to("opencl:0").__dlpack__()), values)
