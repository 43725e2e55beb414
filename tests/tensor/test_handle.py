import gc

import numpy as np
import pytest

import dltensor
from dltensor import MemoryPool, TensorHandle, UsageError

VALUES = np.arange(24, dtype="f4").reshape(4, 6)


def filled(device, **options):
    handle = TensorHandle((4, 6), "float32", device, **options)
    handle.allocate()
    handle.map()[...] = VALUES
    handle.unmap()
    return handle


def test_what_is_written_while_mapped_reaches_the_device(device):
    handle = filled(device)
    assert (handle.target(), handle.is_subtensor(), handle.parent_handle()) == (
        device,
        False,
        handle,
    )
    assert np.array_equal(handle.tensor(), VALUES)
    view = handle.map(blocking=False)
    handle.synchronize()
    assert np.array_equal(view, VALUES)
    handle.unmap()


def test_subtensors_share_the_roots_memory(device):
    root = filled(device)
    block = root.subtensor((3, 4), (1, 1))
    inner, corner = block.subtensor((2, 2), (1, 1)), root.subtensor((1, 1), (0, 0))
    assert (inner.parent_handle() is root, inner.is_subtensor()) == (True, True)
    assert np.array_equal(block.tensor(), VALUES[1:, 1:5])
    inner.map()[...], corner.map()[...] = -1, -2
    inner.unmap()
    corner.unmap()
    root.subtensor((4, 1), (0, 5)).tensor().fill(-3)
    expected = VALUES.copy()
    expected[2:, 2:4], expected[0, 0], expected[:, 5] = -1, -2, -3
    assert np.array_equal(root.tensor(), expected)

    inner.mark_as_unused()
    inner.release_if_unused()
    assert root.is_allocated()
    root.free()
    with pytest.raises(UsageError, match="no memory"):
        inner.map()


@pytest.mark.parametrize(("shape", "start"), [((2, 6), (3, 0)), ((2,), (0,)), ((1, 1), (-1, 0))])
def test_a_subtensor_must_fit(shape, start):
    with pytest.raises(UsageError):
        TensorHandle((4, 6)).subtensor(shape, start)


@pytest.mark.parametrize("unmap", [True, False])
def test_a_view_outlives_the_handles_memory(device, unmap):
    pool = MemoryPool(device)
    handle = filled(device, pool=pool)
    view = handle.map()
    if unmap:
        handle.unmap()
    handle.free()
    gc.collect()
    (other := TensorHandle((4, 6), "float32", device, pool=pool)).allocate()
    other.tensor().fill(-1)
    assert np.array_equal(view, VALUES)
    with pytest.raises(UsageError, match="allocate"):
        handle.tensor().__dlpack__()


def test_only_a_handle_marked_unused_is_released(device):
    pool = MemoryPool(device, "unpooled")
    handle = filled(device, pool=pool)
    tensor = handle.tensor()
    assert tensor.data_ptr
    handle.release_if_unused()
    assert pool.counters.used_nbytes == 96
    handle.mark_as_unused()
    handle.release_if_unused()
    assert (pool.counters.used_nbytes, "no memory" in repr(tensor)) == (0, True)


def test_a_device_is_mapped_once_at_a_time(accelerator):
    handle = filled(accelerator)
    with pytest.raises(UsageError, match="not mapped"):
        handle.unmap()
    view = handle.map()
    with pytest.raises(UsageError, match="already mapped"):
        handle.map()
    with pytest.raises(UsageError, match="unmap"):
        handle.tensor().to("cpu")
    handle.unmap()
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_odd_shapes(device, shape):
    (handle := TensorHandle(shape, "bfloat16", device)).allocate()
    view = handle.map()
    view[...] = 2
    handle.unmap()
    assert np.array_equal(handle.tensor(), np.full(shape, 2))


def test_pass_resource_keeps_two_maps(device):
    resource = dltensor.PassResource()
    replaced = resource.alloc_arg("w", (2,), device, "float32")
    w, mean = resource.alloc_arg("w", (4, 6), device, "f16"), resource.alloc_aux("w", (6,), device)
    assert (resource.args, resource.aux, replaced.shape) == ({"w": w}, {"w": mean}, (2,))
    assert (w.size, w.ver_id, w.ctx, w.stype, w.dltensor.shape[:2]) == (
        24,
        0,
        device,
        "dense",
        [4, 6],
    )
    resource.alloc_aux("var", (1,), device).fill(3)
    for path, name in (("m.params", "aux:var"), ("m.npz", "var")):
        dltensor.save(path, resource)
        with dltensor.open(path) as file:
            assert (list(file), file[name][0]) == (["arg:w", "aux:w", name], 3)
