import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dltensor
from dltensor import MXTensor
from dltensor.tensor import capsules


def counting(shape, dtype="int32"):
    return np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)


@settings(max_examples=60)
@given(data=st.data())
def test_chains_of_views_read_and_write_as_numpy_does(device, data):
    array = counting(data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=4)))
    tensor = MXTensor(array.copy()).to(device)
    ours, theirs = tensor, array
    for step in data.draw(st.lists(st.sampled_from(["index", "turn", "reshape"]), max_size=4)):
        if step == "index":
            index = data.draw(hnp.basic_indices(theirs.shape, allow_newaxis=True))
            index = index if isinstance(index, tuple) else (index,)
            ours, theirs = ours[index], theirs[index if ... in index else (*index, ...)]
        elif step == "turn":
            axes = data.draw(st.permutations(range(theirs.ndim)))
            ours, theirs = ours.transpose(axes), theirs.transpose(axes)
        else:
            sides = [n for n in range(1, 5) if theirs.size % n == 0]
            shape = data.draw(st.permutations([data.draw(st.sampled_from(sides)), -1, 1]))
            ours, theirs = ours.reshape(shape), theirs.reshape(shape)
        assert ours.shape == theirs.shape
        assert ours.tolist() == theirs.tolist()
    ours[...] = theirs[...] = -1 - counting(theirs.shape)
    assert tensor.tolist() == array.tolist()


def test_the_constructors(device):
    assert device in dltensor.devices()
    zeros = dltensor.zeros((2, 3), "bfloat16", device=device)
    assert (zeros.tolist(), zeros.device, zeros.dtype) == ([[0] * 3] * 2, device, "bfloat16")
    assert dltensor.full(2, 7, "int8", device).tolist() == [7, 7]
    assert dltensor.empty((0, 5), device=device).shape == (0, 5)
    with pytest.raises(dltensor.CastOverflowError):
        dltensor.full(2, 300, "int8", device)
    with pytest.raises(dltensor.UsageError, match="no zero"):
        dltensor.zeros(2, "float8_e8m0fnu")


def test_assignment_broadcasts_casts_and_allows_overlap(device):
    tensor = dltensor.zeros((3, 4), "float16", device)
    tensor[1:, ::2] = 1
    tensor[0] = [1, 2, 3, 4]
    tensor[:, 3] = np.array([[7, 8, 9]])
    tensor[1:] = tensor[:-1]
    assert tensor.tolist() == [[1, 2, 3, 7], [1, 2, 3, 7], [1, 0, 1, 8]]
    with pytest.raises(dltensor.UsageError, match="cannot copy 3 into 4"):
        tensor[0] = [1, 2, 3]


def test_views_share_the_version_and_copies_do_not():
    tensor = dltensor.zeros((2, 2))
    row, copy = tensor[0], tensor.copy()
    row.fill(1)
    assert (tensor.ver_id, tensor.T.ver_id, copy.ver_id, copy[0, 0].item()) == (1, 1, 0, 0)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128"])
def test_a_view_as_another_dtype(device, dtype):
    array = counting((4, 3, 8))
    ours = MXTensor(array).to(device)[::-2, 1:, 4:].view(dtype)
    assert ours.tolist() == array[::-2, 1:, 4:].view(dtype).tolist()


def test_what_cannot_be_a_view_is_refused():
    tensor = MXTensor(counting((2, 4)))
    for view in (tensor.T, tensor[:, 1:3], tensor[:, :3], tensor[0, 0]):
        with pytest.raises(dltensor.UsageError, match="cannot be viewed"):
            view.view("int64")
    with pytest.raises(dltensor.UsageError, match="a byte for each"):
        tensor.view("int4")
    with pytest.raises(dltensor.UsageError, match="cannot reshape 2x4"):
        tensor.reshape(3, -1)
    with pytest.raises(dltensor.UsageError, match="not an order"):
        tensor.transpose(0, 0)
    for index in (2, [0], (0, 0, 0), True):
        with pytest.raises(IndexError):
            tensor[index]
    with pytest.raises(dltensor.ExchangeError, match="no views"):
        tensor.tostype("csr")[0]


def test_plain_python():
    tensor = MXTensor(counting((2, 3)))
    assert (len(tensor), tensor.ndim, tensor.strides, tensor.T.strides) == (2, 2, (3, 1), (1, 3))
    assert [row.tolist() for row in tensor] == [[0, 1, 2], [3, 4, 5]]
    assert (float(tensor[1, 1]), int(tensor[1, 2]), 4 in tensor, 9 in tensor) == (4, 5, True, False)
    assert [bool(t) for t in (tensor[0, 0], tensor[0, 1], tensor, tensor[:0])] == [0, 1, 1, 1]
    assert tensor != tensor[...]
    assert tensor in {tensor}
    assert np.zeros(2, tensor.dtype).dtype == np.int32
    assert pickle.loads(pickle.dumps(tensor.T)).tolist() == tensor.T.tolist()


def test_equals_compares_values(device):
    tensor = MXTensor(np.array([[0, np.nan], [2, 0]], "f4")).to(device)
    assert tensor.equals(tensor.astype("bfloat16").tostype("csr"))
    assert tensor[1, 0].equals(2)
    assert not tensor.equals(tensor.T)
    assert not tensor.equals(tensor.reshape(-1))
    assert not MXTensor([2**53 + 1]).equals([float(2**53)])


def test_read_only_sources_stay_so():
    tensor = MXTensor(np.frombuffer(bytes(16), "f4"))
    for view in (tensor[1:], tensor.reshape(2, 2).T, tensor.view("uint8")):
        assert view.readonly
        assert not view.data().flags.writeable
        with pytest.raises(dltensor.UsageError, match="read-only"):
            view[...] = 1
    assert not tensor.copy().readonly


@pytest.mark.skipif(capsules.BufferBase is object, reason="needs the C extension")
def test_the_buffer_protocol():
    tensor = dltensor.zeros((2, 3), "bfloat16")
    memoryview(tensor.view("uint16"))[1, 2] = 0x3F80
    assert tensor[1, 2].item() == 1
    assert memoryview(MXTensor(np.frombuffer(b"ab", "u1"))).readonly
    with pytest.raises(BufferError, match='view\\("uint16"\\)'):
        memoryview(tensor)


def test_a_view_has_memory_only_while_its_root_does():
    pool = dltensor.MemoryPool()
    handle = dltensor.TensorHandle((2, 3), pool=pool)
    handle.allocate()
    row = handle.tensor()[1]
    row.__dlpack__()
    handle.free()
    assert pool.counters.used_nbytes == 0
    with pytest.raises(dltensor.UsageError, match="no memory"):
        row.__dlpack__()


@pytest.mark.parametrize("stype", ["dense", "csr", "csc", "coo", "row_sparse"])
def test_to_scipy(device, stype):
    array = np.array([[0, 2, 0], [0, 0, 0], [5, 0, 7]], "f4")
    tensor = MXTensor(array).tostype(stype).to(device)
    assert tensor.to_scipy().toarray().tolist() == array.tolist()
    assert tensor.nnz == {"dense": 9, "row_sparse": 6}.get(stype, 3)


def test_python_integers_are_never_rounded_on_the_way_in():
    (tensor := dltensor.zeros(2, "uint64"))[:] = [1, 2**63 + 1]
    assert tensor.tolist() == [1, 2**63 + 1]
    assert dltensor.full(1, 2**70, "float32").tolist() == [2.0**70]
    for values in ([-1, 2**63], [2**64, 0]):
        with pytest.raises(dltensor.CastOverflowError):
            tensor[:] = values
    with pytest.raises(dltensor.DltError):
        dltensor.zeros(2)[:] = [None, 1]


def test_a_write_to_a_part_is_counted():
    before = (tensor := dltensor.zeros(2)).ver_id
    tensor.parts["data"].fill(4)
    assert tensor.ver_id == before + 1
