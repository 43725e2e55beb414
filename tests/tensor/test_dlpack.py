import ctypes
import gc
import os
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import dltensor
from dltensor import DLManagedTensor, DLManagedTensorVersioned, DLTensor, MXTensor, from_dlpack
from dltensor.model.dlpack import Deleter
from dltensor.tensor import capsules
from helpers import DTYPE_NAMES, assert_same_bits, random_bits, run_python

NEW = {"max_version": (1, 2)}
IS_VERSIONED = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
versioned = pytest.mark.skipif(not IS_VERSIONED, reason="numpy has versioned capsules from 2.1")
new_capsule = capsules._api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)


def peek(capsule):
    name = capsules.unused_name(capsule)
    struct = DLManagedTensor if name == capsules.LEGACY else DLManagedTensorVersioned
    managed = struct.from_address(capsules.pointer(capsule, name))
    managed.capsule = capsule
    return managed


class Producer:
    """A capsule built by hand, as a C library would, that counts calls of its deleter."""

    def __init__(self, memory, shape, strides=None, dtype=(2, 32, 1), legacy=False, **fields):
        dims = ctypes.c_int64 * len(shape)
        self.memory, self.deleted = memory, 0
        self.struct = DLManagedTensor() if legacy else DLManagedTensorVersioned(version=(1, 9))
        self.struct.deleter = Deleter(self._delete)
        tensor = DLTensor(memory.ctypes.data, (1, 0), len(shape), dtype)
        tensor.shape = dims(*shape) if shape else None
        tensor.strides = strides and dims(*strides)
        self.struct.dl_tensor = self.tensor = tensor
        for key, value in fields.items():
            setattr(self.struct.dl_tensor if hasattr(DLTensor, key) else self.struct, key, value)
        name = capsules.LEGACY if legacy else capsules.VERSIONED
        self.capsule = new_capsule(ctypes.addressof(self.struct), name, None)

    def _delete(self, address):
        self.deleted += address == ctypes.addressof(self.struct)


def test_struct_layouts():
    def layout(struct):
        return [getattr(struct, name).offset for name, _ in struct._fields_], ctypes.sizeof(struct)

    assert layout(DLTensor) == ([0, 8, 16, 20, 24, 32, 40], 48)
    assert layout(DLManagedTensor) == ([0, 48, 56], 64)
    assert layout(DLManagedTensorVersioned) == ([0, 8, 16, 24, 32], 80)


VALUES = np.arange(24, dtype="f4").reshape(4, 6)
LAYOUTS = {
    "compact": VALUES,
    "fortran": VALUES.T,
    "gaps": VALUES[1:, 1::2],
    "broadcast": np.broadcast_to(VALUES[0], (3, 6)),
    "0-d": VALUES[1, 2, ...],
}


@versioned
@pytest.mark.parametrize("values", LAYOUTS.values(), ids=list(LAYOUTS))
def test_numpy_both_ways_with_no_copy(values):
    back = np.from_dlpack(from_dlpack(values.__dlpack__(**NEW)))
    assert_same_bits(back, values)
    assert (back.ctypes.data, back.strides) == (values.ctypes.data, values.strides)
    assert back.flags.writeable == values.flags.writeable


@pytest.mark.parametrize("layout", ["compact", "fortran", "gaps", "0-d"])
def test_numpy_both_ways_in_the_legacy_struct(layout):
    back = np.from_dlpack(from_dlpack((values := LAYOUTS[layout]).__dlpack__()))
    assert_same_bits(back, values)
    assert (back.ctypes.data, back.strides) == (values.ctypes.data, values.strides)


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype_passes_in_the_legacy_struct(name):
    tensor = MXTensor(values := random_bits(name, (3, 4)))
    if name == "uint1":
        with pytest.raises(BufferError, match="read as bool"):
            tensor.__dlpack__()
        return
    back = from_dlpack(tensor.__dlpack__()).data()
    assert_same_bits(back, values)
    assert np.shares_memory(back, values) == (dltensor.DType.parse(name).bits >= 8)


@versioned
@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_every_dtype_has_its_code_and_is_shared(name):
    values = random_bits(name, (3, 4))
    capsule = MXTensor(values).__dlpack__(**NEW)
    managed, dtype = peek(capsule), dltensor.DType.parse(name)
    assert (managed.dl_tensor.dtype.code, managed.dl_tensor.dtype.bits) == (dtype.code, dtype.bits)
    assert (managed.flags, managed.dl_tensor.strides[:2]) == (4 if dtype.bits < 8 else 0, [4, 1])
    back = from_dlpack(capsule).data()
    assert (back.dtype, back.ctypes.data) == (values.dtype, values.ctypes.data)


def test_an_empty_tensor_has_null_data():
    tensor = MXTensor(np.empty((0, 3), "f4"))
    assert peek(tensor.__dlpack__()).dl_tensor.data is None
    assert np.from_dlpack(tensor).shape == from_dlpack(tensor).shape == (0, 3)


@pytest.mark.parametrize("version", [None, (0, 8), (1, 0), (2, 0)])
def test_max_version_picks_the_struct(version):
    managed = peek(MXTensor(VALUES).__dlpack__(max_version=version))
    is_versioned = isinstance(managed, DLManagedTensorVersioned)
    assert is_versioned == (IS_VERSIONED and version is not None and version[0] > 0)
    assert managed.dl_tensor.data == VALUES.ctypes.data


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (VALUES[::-1], NEW),
        (LAYOUTS["broadcast"], {}),
        (np.array([1, 6, -2, 3], ml_dtypes.float4_e2m1fn), {"max_version": (1, 0)}),
    ],
    ids=["negative strides", "read-only in the legacy struct", "padded before 1.1"],
)
def test_what_would_mislead_a_consumer_is_copied_or_refused(values, options):
    tensor = from_dlpack(values)
    assert np.shares_memory(tensor.data(), values)
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(copy=False, **options)
    managed = peek(capsule := tensor.__dlpack__(**options))
    assert min(managed.dl_tensor.strides[: values.ndim]) > 0
    assert getattr(managed, "flags", 2) == 2
    back = from_dlpack(capsule).data()
    assert_same_bits(back, values)
    assert not np.shares_memory(back, values)


def test_copy_stream_and_device_keywords(device):
    tensor = MXTensor(VALUES).to(device)
    assert tensor.__dlpack_device__() == ({"opencl:0": 4, "cuda:0": 2}.get(device, 1), 0)
    managed = peek(tensor.__dlpack__(copy=True, **NEW))
    assert managed.dl_tensor.data != tensor.data_ptr
    assert_same_bits(from_dlpack(tensor.__dlpack__(dl_device=(1, 0))).data(), VALUES)
    if IS_VERSIONED:
        assert managed.flags == 2
        assert_same_bits(np.from_dlpack(tensor, device="cpu"), VALUES)
    for unreachable in ((8, 0), (2, 99), (4, -1)):
        with pytest.raises(BufferError):
            tensor.__dlpack__(dl_device=unreachable)
    with pytest.raises(ValueError, match="stream"):
        tensor.__dlpack__(stream=0)
    if not device.startswith("cpu"):
        with pytest.raises(BufferError, match="without a copy"):
            tensor.__dlpack__(dl_device=(1, 0), copy=False)


@pytest.mark.parametrize("row", [1, 256])
def test_a_block_on_any_device_is_shared_with_the_borrower(device, row):
    whole = MXTensor(np.zeros((300, 6), "f4")).to(device)
    from_dlpack(whole.handle.subtensor((2, 3), (row, 0)).tensor()).fill(1)
    assert np.argwhere(np.asarray(whole)).tolist() == [
        [r, c] for r in (row, row + 1) for c in range(3)
    ]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_byte_offset_is_honoured_and_then_folded(legacy):
    producer = Producer(VALUES, (2, 3), legacy=legacy, byte_offset=8)
    tensor = from_dlpack(producer.capsule)
    assert tensor.data().tolist() == [[2, 3, 4], [5, 6, 7]]
    assert (tensor.dltensor.byte_offset, tensor.dltensor.data) == (0, VALUES.ctypes.data + 8)
    del tensor
    assert producer.deleted == 1


@pytest.mark.parametrize(
    ("memory", "shape", "options", "expected"),
    [
        (VALUES, (), {}, 0),
        (VALUES, (3,), {"strides": (-2,), "byte_offset": 16}, [4, 2, 0]),
        (VALUES, (2,), {"dtype": (2, 32, 2)}, [[0, 1], [2, 3]]),
        (VALUES, (0, 2), {"data": None}, []),
        (VALUES, (2,), {"deleter": Deleter()}, [0, 1]),
        (np.array([0x72, 0x01], "u1"), (3,), {"dtype": (17, 4, 1)}, [1, 6, 0.5]),
        (np.array([0x72, 0x01], "u1"), (1, 2), {"dtype": (17, 4, 2)}, [[1, 6, 0.5, 0]]),
        (np.array([1, 0], "u1"), (2,), {"dtype": (1, 1, 1), "legacy": True}, [True, False]),
    ],
    ids=["0-d", "backwards", "lanes", "empty", "no deleter", "packed", "pairs", "MXNet's bool"],
)
def test_what_producers_may_send(memory, shape, options, expected):
    producer = Producer(memory, shape, **options)
    assert from_dlpack(producer.capsule).data().tolist() == expected
    assert producer.deleted == ("deleter" not in options)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": (99, 8, 1)},
        {"dtype": (17, 8, 1)},
        {"device": (8, 0)},
        {"device": (4, -1)},
        {"ndim": -1},
        {"data": None},
    ],
)
def test_a_refused_capsule_is_left_to_its_owner(options):
    producer = Producer(VALUES, (2,), **options)
    with pytest.raises(BufferError):
        from_dlpack(producer.capsule)
    gc.collect()
    assert (capsules.unused_name(producer.capsule), producer.deleted) == (capsules.VERSIONED, 0)


def test_an_unknown_major_version_is_deleted_unread():
    producer = Producer(VALUES, (2,), version=(2, 0), ndim=1 << 30)
    with pytest.raises(BufferError, match="version 2"):
        from_dlpack(producer.capsule)
    assert producer.deleted == 1


def test_the_deleter_runs_once_after_the_last_borrower_on_any_thread():
    producer = Producer(VALUES, (4,))
    tensor = from_dlpack(producer.capsule)
    with pytest.raises(BufferError, match="used"):
        from_dlpack(producer.capsule)
    borrowers = [tensor.data()[1:], np.from_dlpack(tensor), tensor.__dlpack__(), tensor.dltensor]
    del tensor
    while borrowers:
        assert producer.deleted == 0
        (thread := threading.Thread(target=borrowers.pop)).start()
        thread.join()
    gc.collect()
    assert producer.deleted == 1


@pytest.mark.parametrize("options", [{}, NEW])
def test_our_deleter_works_without_the_gil(options):
    alive = weakref.ref(values := np.ones(3))
    managed = peek(MXTensor(values).__dlpack__(**options))
    capsules.mark_used(managed.capsule, capsules.unused_name(managed.capsule))
    del values, managed.capsule
    assert alive() is not None
    managed.deleter(ctypes.addressof(managed))
    assert alive() is None


def test_a_producer_from_before_dlpack_1():
    class Old:
        def __dlpack__(self, stream=None):
            return VALUES.__dlpack__()

    assert np.shares_memory(from_dlpack(Old()).data(), VALUES)
    with pytest.raises(dltensor.UsageError, match="list"):
        from_dlpack([1])


@pytest.mark.parametrize("refusal", [BufferError, RuntimeError, TypeError, ValueError])
def test_a_producers_refusal_is_our_error(refusal):
    class Unwilling:
        def __dlpack__(self, **_):
            raise refusal("no such dtype")

    with pytest.raises(dltensor.ExchangeError, match="no such dtype"):
        from_dlpack(Unwilling())


def test_deleters_get_the_gil_that_they_need():
    """Python's debug allocator aborts if it is called without the GIL."""
    code = """
import ctypes, numpy as np, dltensor
from dltensor.tensor import capsules
def taken(capsule):
    address = capsules.pointer(capsule, capsules.LEGACY)
    return address, dltensor.DLManagedTensor.from_address(address)
address, ours = taken(capsule := dltensor.MXTensor(np.ones(3)).__dlpack__())
capsules.mark_used(capsule, capsules.LEGACY)
ours.deleter(address)
_, theirs = taken(capsule := np.ones(3).__dlpack__())
theirs.deleter = ctypes.cast(ctypes.pythonapi.PyMem_Free, type(theirs.deleter))
print(dltensor.from_dlpack(capsule).data().sum())
"""
    assert run_python(code, env=os.environ | {"PYTHONMALLOC": "debug"}) == "3.0"


def test_loans_in_both_directions_are_safe_at_exit():
    code = """
import atexit, builtins, ctypes, numpy as np, dltensor
from dltensor.tensor import capsules
# A C++ static object calls the deleter, unless it is NULL by then, after Python has gone.
@atexit.register
def leave_to_c():
    deleter = dltensor.DLManagedTensor.from_address(address).deleter
    print(ctypes.CDLL(None).__cxa_atexit(deleter, ctypes.c_void_p(address), None) if deleter else 0)
tensor = dltensor.from_dlpack(np.ones(3).__dlpack__())
builtins.kept = [tensor, np.from_dlpack(tensor), tensor.__dlpack__(), dltensor.from_dlpack(tensor)]
builtins.kept.append(builtins.kept)
address = capsules.pointer(capsule := tensor.__dlpack__(), capsules.LEGACY)
capsules.mark_used(capsule, capsules.LEGACY)
"""
    assert run_python(code) == "0"
