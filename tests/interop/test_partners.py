"""DLPack with each library in the manual's table, which must say what happens here."""

import ctypes
import gc
import importlib
import re
import warnings
import weakref

import numpy as np
import pytest

import dltensor
from dltensor import MXTensor, from_dlpack
from dltensor.tensor import capsules
from helpers import ROOT, assert_same_bits, needs_device, random_bits, run_python

# Each library's module, and its function that takes a DLPack object.
PARTNERS = {
    "numpy": ("numpy", "from_dlpack"),
    "torch": ("torch", "from_dlpack"),
    "JAX": ("jax.numpy", "from_dlpack"),
    "pyarrow": ("pyarrow", "Tensor.from_dlpack"),
    "tvm-ffi": ("tvm_ffi", "from_dlpack"),
    "onnxruntime": ("onnxruntime", "OrtValue.from_dlpack"),
}
native = pytest.mark.skipif(not capsules.IS_NATIVE, reason="needs the C extension")


def cases():
    plain = dltensor.empty((4, 6))
    plain[...] = np.arange(24).reshape(4, 6)
    frozen = plain.data()
    frozen.flags.writeable = False
    small = (plain.astype(name) for name in ("bfloat16", "float8_e4m3fn"))
    return [plain, *small, plain.T, plain[:, ::2], MXTensor(frozen)]


def outcome(take, tensor):
    try:
        back = from_dlpack(take(tensor))
    except Exception:
        return "refused"
    assert_same_bits(np.asarray(back), np.asarray(tensor))
    return "shared" if back.data_ptr == tensor.data_ptr else "copied"


def measured_row(partner):
    module, function = PARTNERS[partner]
    take = importlib.import_module(module)
    for name in function.split("."):
        take = getattr(take, name)
    return " | ".join(outcome(take, tensor) for tensor in cases())


@native
@pytest.mark.parametrize("partner", PARTNERS)
def test_the_manuals_table(partner):
    if not importlib.util.find_spec(PARTNERS[partner][0].partition(".")[0]):
        pytest.skip(f"needs {partner}")
    # In a process of its own, since JAX's threads make every later fork unsafe.
    code = "import runpy, sys; sys.path[:0] = sys.argv[1:2]\n"
    code += "print(runpy.run_path(sys.argv[2])['measured_row'](sys.argv[3]))"
    found = run_python(code, ROOT / "tests", __file__, partner).splitlines()[-1]
    row = re.search(rf"^\| {partner} \| `.*` \| (.*) \|$", manual(), re.MULTILINE)
    is_newer = partner == "numpy" and hasattr(np.dtypes, "register_dlpack_dtype")
    assert (row[1].replace("refused", "shared") if is_newer else row[1]) == found


def manual():
    return (ROOT / "docs/devices.md").read_text()


def test_a_jax_array_is_never_written():
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    code = "import dltensor, jax.numpy as jnp; print(dltensor.from_dlpack(jnp.ones(4)).readonly)"
    assert run_python(code).split()[-1] == "True"


@native
def test_the_c_exchange_api():
    ffi = pytest.importorskip("tvm_ffi")
    array = np.arange(6.0).reshape(2, 3)
    alive = weakref.ref(array)
    back = ffi.get_global_func("testing.echo")(MXTensor(array).T)
    assert (type(back), back.data_ptr, back.strides) == (MXTensor, array.ctypes.data, (1, 3))
    del array, back
    gc.collect()
    assert alive() is None


@native
def test_the_allocator_of_the_c_exchange_api():
    table = capsules.pointer(MXTensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    report = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, report)
    allocate = signature(ctypes.c_void_p.from_address(table + 16).value)
    errors, out, like = [], ctypes.c_void_p(), dltensor.empty((2, 5), "int16").dltensor
    on_error = report(lambda _, kind, message: errors.append(message))
    assert allocate(ctypes.addressof(like), ctypes.addressof(out), None, on_error) == 0
    made = dltensor.DLManagedTensorVersioned.from_address(out.value)
    assert (made.dl_tensor.shape[:2], made.dl_tensor.dtype.bits) == ([2, 5], 16)
    assert (made.version.major, made.version.minor) == (1, 4)
    made.deleter(out.value)
    like.device.device_type = 8
    assert allocate(ctypes.addressof(like), ctypes.addressof(out), None, on_error) == -1
    assert b"Metal" in errors[0]


@native
def test_a_consumer_may_call_the_deleter_and_leave_the_capsule():
    pytest.importorskip("torch")
    needs_device("opencl:0")
    code = """
import contextlib, gc, dltensor, torch
tensor = dltensor.full(4, 3, device="opencl:0")
for _ in range(200):
    with contextlib.suppress(RuntimeError):
        torch.from_dlpack(tensor)
gc.collect()
print(tensor.tolist())
"""
    assert run_python(code).splitlines()[-1] == "[3.0, 3.0, 3.0, 3.0]"


def test_float4_goes_both_ways_packed():
    torch = pytest.importorskip("torch")
    packed = torch.from_numpy(random_bits("uint8", (3, 4))).view(torch.float4_e2m1fn_x2)
    tensor = from_dlpack(packed)
    back = torch.from_dlpack(tensor)
    assert (tensor.shape, back.dtype) == ((3, 8), packed.dtype)
    assert torch.equal(back.view(torch.uint8), packed.view(torch.uint8))
    with pytest.raises(BufferError, match="needs a copy"):
        from_dlpack(packed, copy=False)


def test_copy_and_device(device):
    array = np.arange(4.0)
    assert from_dlpack(array, copy=False).data_ptr == array.ctypes.data
    moved = from_dlpack(array, copy=True, device=device)
    array[0] = 9
    assert (moved.device, moved.tolist()) == (device, [0, 1, 2, 3])
    for source, target in ((array, "cpu_shared"), (array.astype(">f8"), None)):
        with pytest.raises(BufferError, match="copy"):
            from_dlpack(source, copy=False, device=target)


@pytest.mark.parametrize("stype", ["csr", "csc", "coo", "row_sparse"])
def test_sparse_tensors_of_torch(stype):
    torch = pytest.importorskip("torch")
    dense = torch.tensor([[0, 2, 0], [0, 0, 0], [5, 0, 7]], dtype=torch.bfloat16)
    with warnings.catch_warnings(action="ignore"):
        layout = getattr(torch, f"sparse_{stype}", None)
        theirs = dense.to_sparse(layout=layout) if layout else dense.to_sparse(1)
        tensor = MXTensor(theirs)
        back = tensor.to_torch()
    assert (tensor.stype, tensor.tolist()) == (stype, dense.tolist())
    assert back.layout == theirs.layout
    assert torch.equal(back.to_dense(), dense)


def test_unsorted_and_repeated_indices_reach_torch_in_order():
    torch = pytest.importorskip("torch")
    parts = {"data": [1.0, 2.0, 4.0], "indices": [2, 0, 2], "indptr": [0, 3]}
    with warnings.catch_warnings(action="ignore"):
        back = MXTensor.from_parts("csr", (1, 3), **parts).to_torch()
        with pytest.raises(BufferError, match="blocks"):
            MXTensor(torch.eye(4).to_sparse_bsr((2, 2)))
    assert (back.col_indices().tolist(), back.values().tolist()) == ([0, 2], [2, 5])


def test_the_exchange_tests_pass_without_the_c_extension():
    code = "import os, sys, pytest; os.environ['DLT_KERNELS'] = 'numpy'\n"
    code += "sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', *sys.argv[1:]]))"
    options = ["--basetemp", "tmp", "-k", "not mxnet and not opencl"]
    assert " passed" in run_python(code, *options, ROOT / "tests/tensor/test_dlpack.py")
