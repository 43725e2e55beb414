import numpy as np
import pytest

import dltensor
from helpers import assert_holds, random_bits, run_python

torch = pytest.importorskip("torch")

NAMES = ["bool", "uint8", "int64", "float16", "bfloat16", "float64", "complex64"]
NAMES += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("device", ["cpu", "cpu_pinned", "cpu_shared"])
@pytest.mark.parametrize("name", NAMES)
def test_both_ways_with_no_copy(name, device):
    dltensor.save("m.npz", {"w": (values := random_bits(name, (3, 4)))})
    ours = dltensor.load("m.npz", device)["w"]
    theirs = torch.from_dlpack(ours)
    assert (theirs.dtype, theirs.data_ptr()) == (getattr(torch, name), ours.data_ptr)
    back = dltensor.from_dlpack(theirs.T[1:])
    assert back.data_ptr == ours.data_ptr + values.itemsize
    del ours, theirs
    assert (back.dtype, back.data().tobytes()) == (name, values.T[1:].tobytes())


def test_negative_strides_do_not_abort_torch():
    assert torch.from_dlpack(dltensor.from_dlpack(np.arange(3)[::-1])).tolist() == [2, 1, 0]


@pytest.mark.parametrize("shape", [(256,), (4, 64), (2, 128, 1)])
def test_float4_goes_to_torch_in_pairs(shape):
    codes = torch.arange(256).to(torch.uint8).reshape(shape)
    back = torch.from_dlpack(dltensor.from_dlpack(codes.view(torch.float4_e2m1fn_x2)))
    assert back.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(back.view(torch.uint8), codes)


def test_float4_pairs_follow_the_last_axis_of_a_view():
    values = random_bits("float4_e2m1fn", (4, 3)).T
    pairs, codes = torch.from_dlpack(dltensor.from_dlpack(values)), values.view("u1")
    assert np.array_equal(pairs.view(torch.uint8), codes[:, ::2] | codes[:, 1::2] << 4)


def test_saving_what_torch_would_refuse_or_get_wrong():
    z = torch.tensor([1 + 2j])
    pairs = torch.tensor([0x72], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert dltensor.from_dlpack(pairs).data().tolist() == [1, 6]
    tensors = {"grad": torch.nn.Parameter(torch.ones(2)), "conj": z.conj(), "neg": z.conj().imag}
    dltensor.save("m.npz", tensors)
    expected = {
        "grad": np.ones(2, "f4"),
        "conj": np.array([1 - 2j], "c8"),
        "neg": np.array([-2], "f4"),
    }
    assert_holds("m.npz", expected)
    dltensor.save("sparse.npz", {"m": torch.eye(2).to_sparse()})
    assert_holds("sparse.npz", {"m": np.eye(2, dtype="f4")})


def test_loans_are_safe_at_exit():
    code = """
import builtins, torch, dltensor
ours = dltensor.from_dlpack(torch.ones(3, dtype=torch.bfloat16))
builtins.kept = torch.kept = [ours, torch.from_dlpack(ours), ours.__dlpack__()]
print(builtins.kept[1].sum().item())
"""
    assert run_python(code) == "3.0"
