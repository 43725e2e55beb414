import copy
import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse

import dltensor
from dltensor import MXTensor, UsageError
from helpers import DTYPE_NAMES, assert_holds, assert_same_bits, random_bits

MATRIX = np.array([[0, 5, 0, 0], [0, 0, 0, 0], [7, 0, -0.0, 9]], "f4")
STYPES = ["dense", "csr", "row_sparse", "csc", "coo"]


def test_fields():
    tensor = MXTensor(MATRIX)
    assert (tensor.shape, tensor.dtype, tensor.ctx, tensor.stype) == (
        (3, 4),
        "float32",
        "cpu",
        "dense",
    )
    assert (tensor.size, tensor.nbytes, tensor.ver_id) == (12, 48, 0)
    assert tensor.data_ptr == tensor.dltensor.data == MATRIX.ctypes.data
    assert np.shares_memory(tensor.data(), MATRIX)
    assert not np.shares_memory(np.array(tensor), MATRIX)
    assert repr(tensor).startswith("<MXTensor float32 3x4 on cpu, 48 B>\n[[")
    assert "csr with 4 stored values" in repr(tensor.tostype("csr"))


def test_every_dtype_goes_to_a_device_and_back(device):
    for name in DTYPE_NAMES:
        values = random_bits(name, (5, 3, 4))[::-1].transpose(2, 0, 1)
        there = MXTensor(values).to(device)
        assert (there.ctx, there.to(device) is there) == (device, True)
        assert_same_bits(there, values)


def test_every_storage_type_becomes_every_other(device):
    for first, second in itertools.product(STYPES, STYPES):
        tensor = MXTensor(MATRIX).to(device).tostype(first).tostype(second)
        assert (tensor.stype, tensor.ctx, tensor.size) == (second, device, 12)
        assert_same_bits(tensor, MATRIX)
        assert_same_bits(tensor.astype("float16"), MATRIX.astype("f2"))


def test_a_sparse_tensor_exports_only_its_parts():
    tensor = MXTensor(np.abs(MATRIX)).tostype("csr")
    parts = {role: np.from_dlpack(part).tolist() for role, part in tensor.parts.items()}
    assert parts == {"data": [5, 7, 9], "indices": [1, 0, 3], "indptr": [0, 1, 1, 3]}
    for attempt in (tensor.__dlpack__, tensor.data, lambda: tensor.dltensor):
        with pytest.raises(BufferError, match="parts"):
            attempt()


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "dok"])
def test_scipy_matrices(kind):
    matrix = scipy.sparse.coo_array(MATRIX).asformat(kind)
    report = dltensor.save("m.npz", {"m": matrix})
    assert report.tensors[0].stype == kind.replace("dok", "coo")
    assert_holds("m.npz", {"m": matrix.toarray()})


def test_bad_parts_and_layouts():
    with pytest.raises(UsageError, match="index 9"):
        MXTensor.from_parts("row_sparse", (3, 1), data=[[1.0]], indices=[9])
    with pytest.raises(UsageError, match="indptr"):
        MXTensor.from_parts("csr", (3, 1), data=[1.0], indices=[0])
    with pytest.raises(dltensor.UnsupportedError, match="rank 3"):
        MXTensor(np.ones((1, 1, 1))).tostype("csr")
    with pytest.raises(dltensor.CastOverflowError):
        MXTensor([1e9]).astype("float16")
    assert MXTensor([1e9]).astype("float16", overflow="saturate").data()[0] == 65504


def test_ver_id_rises_with_each_write(device):
    tensor = MXTensor(MATRIX.copy()).to(device)
    twin = MXTensor(tensor)
    assert tensor.is_same(twin)
    assert not tensor.is_same(MXTensor(MATRIX.copy()).to(device))
    tensor.fill(2)
    assert (tensor.ver_id, tensor.is_same(twin), np.asarray(twin).min()) == (1, False, 2)
    tensor.copy_from(MXTensor(MATRIX.astype("f8")).tostype("coo"))
    assert tensor.ver_id == 2
    assert_same_bits(tensor, MATRIX)


def test_a_copy_between_overlapping_tensors(device):
    handle = MXTensor(np.arange(6)).to(device).handle
    handle.subtensor((5,), (1,)).tensor().copy_from(handle.subtensor((5,), (0,)))
    assert np.asarray(handle.tensor()).tolist() == [0, 0, 1, 2, 3, 4]


def test_a_read_only_tensor_is_never_written():
    tensor = MXTensor(np.frombuffer(b"\1\2", "u1"))
    assert not tensor.data().flags.writeable
    with pytest.raises(UsageError, match="read-only"):
        tensor.fill(0)


def test_set_tensor_replaces_every_field_or_none():
    tensor, memory = MXTensor(), np.arange(6, dtype="i4")
    old = tensor.dltensor
    tensor.set_tensor(memory.ctypes.data, "int32", (2, 3), ver_id=5, ctx="cpu")
    assert (tensor.data().tolist(), tensor.ver_id) == ([[0, 1, 2], [3, 4, 5]], 5)
    assert (tensor.dltensor.shape[:2], old.shape[:1]) == ([2, 3], [0])
    tensor.set_tensor(memory, "uint8", (24,))
    assert (tensor.data_ptr, tensor.ver_id) == (memory.ctypes.data, 6)
    for bad in [(memory, "int64", (6,)), (memory, "nope", (1,)), (0, "int8", (1,))]:
        with pytest.raises(UsageError):
            tensor.set_tensor(*bad)
    assert (tensor.shape, tensor.dtype, tensor.ver_id) == ((24,), "uint8", 6)

    tensor.dltensor.ndim = 9
    tensor.set_dltensor()
    assert tensor.dltensor.ndim == 1
    tensor.set_tensor({"data": [2.0], "indices": [[1]]}, "float64", (3,), stype="coo")
    assert np.asarray(tensor).tolist() == [0, 2, 0]


@pytest.mark.parametrize("stype", ["dense", "csr"])
def test_copies_and_pickles_carry_the_values(device, stype):
    tensor = MXTensor(MATRIX).tostype(stype).to(device)
    for again in (copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert (again.ctx, again.stype, again.is_same(tensor)) == (device, stype, False)
        assert_same_bits(again, MATRIX)


@pytest.mark.usefixtures("tiny_boxes")
def test_saving_a_block_of_a_device_tensor(device, monkeypatch):
    monkeypatch.setattr("dltensor.memory.strided.STAGE_BYTES", 64)
    values = random_bits("bfloat16", (40, 50))
    block = MXTensor(values).to(device).handle.subtensor((30, 3), (5, 7))
    dltensor.save("out.safetensors", {"block": block})
    assert_holds("out.safetensors", {"block": values[5:35, 7:10]})
