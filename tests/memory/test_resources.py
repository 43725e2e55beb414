import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dltensor
from dltensor import MemoryGroup, MemoryPool, ResourceManager, ResourceRequest, TensorHandle
from dltensor.memory import host

MIB = 1 << 20


@pytest.mark.parametrize(
    ("strategy", "sizes"),
    [
        ("unpooled", {1: 1, 5000: 5000}),
        ("page", {0: 0, 1: 4096, 4097: 8192, 2 * MIB + 1: 4 * MIB, 5_000_000: 6 * MIB}),
        (
            "power_of_two",
            {5000: 8192, 5_000_000: 8 * MIB, 16 * MIB + 1: 32 * MIB, 40 * MIB: 48 * MIB},
        ),
    ],
)
def test_pools_round_as_mxnets_do(strategy, sizes):
    pool = MemoryPool("cpu", strategy)
    for asked, rounded in sizes.items():
        buffer = pool.allocate(asked)
        assert (buffer.nbytes, pool.counters.used_nbytes) == (asked, rounded)
        del buffer
    assert pool.counters.cached_nbytes == (0 if strategy == "unpooled" else sum(sizes.values()))


def test_the_newest_block_of_the_same_size_is_reused(device):
    pool = MemoryPool(device)
    first, second = pool.allocate(100), pool.allocate(200)
    newest = second.root
    del first, second
    other_size, again = pool.allocate(5000), pool.allocate(4096)
    assert (again.root is newest, other_size.root is newest) == (True, False)
    counters = pool.counters
    assert (counters.hits, counters.misses, counters.peak_nbytes) == (1, 3, 12288)
    pool.release()
    assert pool.counters.cached_nbytes == 0


def test_a_block_is_not_reused_while_a_view_of_it_lives():
    pool = MemoryPool()
    view = np.asarray(pool.allocate(100))[5:]
    assert pool.counters.cached_nbytes == 0
    del view
    assert pool.counters.cached_nbytes == 4096


def test_the_cache_is_dropped_before_a_retry():
    class Small(host.HostBackend):
        def allocate(self, nbytes):
            if pool.counters.cached_nbytes + nbytes > 10_000:
                raise dltensor.DeviceError("full")
            return super().allocate(nbytes)

    pool = MemoryPool(Small(dltensor.Device("cpu"), ""))
    pool.allocate(4096)
    assert pool.allocate(8192).nbytes == 8192
    with pytest.raises(dltensor.DeviceError):
        pool.allocate(20_000)


def test_temp_space_grows_but_never_shrinks():
    space = ResourceManager("cpu").request(ResourceRequest.TEMP_SPACE)
    first = space.get_space(1000)
    first[:] = 7
    assert np.shares_memory(space.get_space(10), first)
    larger = space.get_space(2000)
    larger[:] = 0
    assert (len(larger), set(first)) == (2000, {7})


def test_requests_rotate_through_the_copies(device):
    manager, copies = ResourceManager(device), 4 if device.startswith("cpu") else 1
    spaces = [manager.request(ResourceRequest.TEMP_SPACE) for _ in range(8)]
    assert (len(set(spaces)), spaces[copies]) == (copies, spaces[0])
    assert spaces[0].get_space(300).nbytes == 300


def test_a_seed_gives_the_same_numbers_on_every_device(device):
    manager = ResourceManager(device, seed=7)
    random = manager.request(ResourceRequest.RANDOM)
    expected = np.random.default_rng(7).random(4).tolist()
    assert [random.get_random().random() for _ in range(4)] == expected
    manager.seed(7)
    assert random.get_random().random() == expected[0]
    streams = manager.request(ResourceRequest.PARALLEL_RANDOM)
    draws = [streams.get_parallel_random(*key).random() for key in [(0,), (1,), (0, "w"), (0,)]]
    assert (len(set(draws)), draws[0]) == (3, draws[3])


def test_a_slot_is_reused_once_its_lifetime_has_ended(device):
    group = MemoryGroup(device)
    unit = group._pool._backend.alignment
    a, b, c = (TensorHandle(n * unit, "uint8", device) for n in (1, 4, 3))
    a.manage(group)
    b.manage(group)
    a.allocate()
    c.manage(group)
    b.allocate()
    c.allocate()
    assert group.nbytes == 7 * unit
    with group:
        b.tensor().fill(2)
        c.tensor().fill(3)
        assert [set(np.asarray(handle.tensor())) for handle in (a, b, c)] == [{3}, {2}, {3}]
    with pytest.raises(dltensor.UsageError, match="acquire"):
        a.map()


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 5)), max_size=20))
def test_tensors_that_live_together_never_share_memory(plan):
    group, living, together = MemoryGroup(), [], []
    for nbytes, ending in plan:
        (handle := TensorHandle(nbytes, "uint8")).manage(group)
        together += [(handle, other) for other in living]
        living.append(handle)
        if ending < len(living):
            living.pop(ending).allocate()
    for handle in living:
        handle.allocate()
    assert group.nbytes <= sum(nbytes + 255 for nbytes, _ in plan)
    with group:
        assert not any(np.shares_memory(a.map(), b.map()) for a, b in together)


def test_misuse_of_a_group():
    group, handle = MemoryGroup(), TensorHandle(4)
    handle.manage(group)
    with pytest.raises(dltensor.UsageError, match="once"):
        handle.manage(MemoryGroup())
    with pytest.raises(dltensor.UsageError, match="1 managed tensor still open"):
        group.acquire()
    with pytest.raises(dltensor.UsageError, match="cpu_shared"):
        TensorHandle(4, device="cpu_shared").manage(group)
    handle.allocate()
    with group, pytest.raises(dltensor.UsageError, match="while it is acquired"):
        TensorHandle(4).manage(group)
