"""Exchange on a GPU. The rest of the CUDA backend is tested wherever `device` is a fixture."""

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, needs_device, random_bits, run_python

# About a tenth of a second: far longer than the calls that must wait for it.
CYCLES = 200_000_000


@pytest.fixture(autouse=True)
def _gpu():
    needs_device("cuda:0")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return module


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "bool"])
def test_torch_both_ways_with_no_copy(name, torch):
    dltensor.save(
        "m.safetensors", {"pad": np.ones(5), "w": (values := random_bits(name, (30, 40)))}
    )
    ours = dltensor.load("m.safetensors", "cuda:0")["w"]
    theirs = torch.from_dlpack(ours)
    assert (theirs.is_cuda, theirs.dtype, theirs.data_ptr()) == (
        True,
        getattr(torch, name),
        ours.data_ptr,
    )
    del ours
    assert theirs.view(torch.uint8).cpu().numpy().tobytes() == values.tobytes()
    back = dltensor.from_dlpack(theirs.T[1:])
    assert (back.ctx, back.data_ptr) == ("cuda:0", theirs.T[1:].data_ptr())
    dltensor.save("back.npz", {"w": back})
    assert_holds("back.npz", {"w": values.T[1:]})


def test_cupy_both_ways_with_no_copy():
    cupy = pytest.importorskip("cupy")
    ours = dltensor.MXTensor(np.arange(6.0)).to("cuda:0")
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.from_dlpack(ours)
        theirs *= 2
        back = dltensor.from_dlpack(theirs[1::2])
    assert theirs.data.ptr == ours.data_ptr == back.data_ptr - 8
    assert np.asarray(back).tolist() == [2, 6, 10]


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_we_wait_for_the_producers_stream(on_side_stream, torch):
    theirs = torch.zeros(1000, device="cuda").fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(CYCLES)
        ours = dltensor.from_dlpack(theirs.fill_(1))
    assert np.asarray(ours).min() == 1


def test_a_consumers_stream_waits_for_the_first_producer(torch):
    theirs, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        theirs.clone().fill_(0)  # loading kernels and allocating would synchronize by themselves
    torch.cuda.synchronize()
    torch.cuda._sleep(CYCLES)
    ours = dltensor.from_dlpack(theirs.fill_(1))
    with torch.cuda.stream(side):
        assert torch.from_dlpack(ours).clone().cpu().min() == 1


def test_a_pool_waits_for_a_borrowers_kernels(torch):
    resource = dltensor.PassResource(pool=dltensor.MemoryPool("cuda:0"))
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.from_dlpack(resource.alloc_arg("w", (100,), "cuda:0")).fill_(0)
        torch.cuda._sleep(CYCLES)
        address = theirs.fill_(1).data_ptr()
    del theirs, resource.args["w"]
    again = resource.alloc_arg("w", (100,), "cuda:0")
    again.fill(2)
    torch.cuda.synchronize()
    assert (again.data_ptr, np.asarray(again).min()) == (address, 2)


def test_pinned_memory_is_cudas(torch):
    torch.cuda.init()
    assert torch.from_dlpack(dltensor.MXTensor(np.ones(9)).to("cpu_pinned")).is_pinned()
    theirs = torch.ones(9).pin_memory()
    assert dltensor.from_dlpack(theirs).data_ptr == theirs.data_ptr()


@pytest.mark.usefixtures("torch")
def test_loans_are_safe_at_exit():
    code = """
import builtins, numpy as np, torch, dltensor
ours = dltensor.MXTensor(np.ones(3)).to("cuda:0")
builtins.kept = [torch.from_dlpack(ours), dltensor.from_dlpack(torch.ones(3, device="cuda"))]
print(builtins.kept[0].sum().item())
"""
    assert run_python(code) == "3.0"
