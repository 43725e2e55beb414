import multiprocessing
import os
import sys

import pytest

import dltensor
from helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import gc, multiprocessing as mp, os, pickle, sys, time, warnings
import numpy as np, dltensor
from dltensor.memory import sharing

def held(pid="self"):
    time.sleep(0.2)
    # A Python that lacks memfd_create uses a temporary file, which is listed as /#INODE.
    name = "memfd:dlt" if hasattr(os, "memfd_create") else "/#"
    return open(f"/proc/{pid}/maps").read().count(name)

def fill(tensor, queue):
    tensor[0] = 1
    queue.get().fill(2)

def make(queue, count, grace):
    sharing.GRACE_S = grace
    queue.put(dltensor.full(count, 5, device="cpu_shared"))

def echo(tensor):
    return tensor

if __name__ == "__main__":
    context = mp.get_context(sys.argv[1])
    queue = context.Queue()
"""


def script(body, method="spawn"):
    with open("script.py", "w") as file:
        file.write(PRELUDE + "".join(f"    {line}\n" for line in body.splitlines()))
    code = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    return run_python(code, "script.py", method).split()


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_writes_are_seen_under_every_start_method(method):
    body = """
tensor = dltensor.zeros((3, 1 << 16), "bfloat16", "cpu_shared")
child = context.Process(target=fill, args=(tensor, queue))
child.start()
later = dltensor.zeros((2, 1 << 16), device="cpu_shared")
queue.put(later.T[::-1, 1])
child.join()
print(*tensor[:, -1].tolist(), *later[:, 0].tolist(), len(pickle.dumps(later)) > later.nbytes)
del tensor, later, child
queue.put(None)  # its thread holds the last message
print(held())
"""
    assert script(body, method) == ["1.0", "0.0", "0.0", "0.0", "2.0", "True", "0"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_tensor_outlives_a_sender_that_returns_at_once(method):
    body = """
child = context.Process(target=make, args=(queue, 1 << 20, 60))
child.start()
time.sleep(1)
tensor = queue.get()
child.join()
print(tensor[-1].item(), tensor.device, held())
"""
    assert script(body, method) == ["5.0", "cpu_shared", "1"]


def test_after_the_sender_has_ended_a_small_tensor_is_a_copy_and_a_large_one_an_error():
    body = """
warnings.simplefilter("ignore")
for count in (10, 1 << 20):
    child = context.Process(target=make, args=(queue, count, 0))
    child.start()
    child.join()
    try:
        print(queue.get()[0].item())
    except dltensor.DeviceError as error:
        print("has ended" in str(error))
"""
    assert script(body, "fork") == ["5.0", "True"]


def test_pools_sparse_tensors_and_kept_models():
    body = f"""
pool = dltensor.MemoryPool("cpu_shared")
(handle := dltensor.TensorHandle(4, device="cpu_shared", pool=pool)).allocate()
np.save("m.npy", np.eye(2))
kept = dltensor.load("m.npy", keep="test-{os.getpid()}")["m"]
opened = dltensor.load("shm://test-{os.getpid()}")["m"]
dltensor.free("test-{os.getpid()}")
sent = [handle.tensor(), kept.tostype("csr"), kept, opened]
with context.Pool(1) as workers:
    back = workers.map(echo, sent)
print(all(a.data_ptr == b.data_ptr and a.stype == b.stype for a, b in zip(sent, back)))
del sent, back
handle.free()
print(pool.counters.cached_nbytes)
"""
    assert script(body) == ["True", "0"]


def test_many_tensors_leave_descriptors_for_the_program():
    body = """
import resource
from multiprocessing.reduction import ForkingPickler
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
tensors = [dltensor.full(1, n, device="cpu_shared") for n in range(200)]
with warnings.catch_warnings(record=True) as caught, open(__file__):
    copy = pickle.loads(ForkingPickler.dumps(tensors[-1]))
print(copy.item(), "a copy" in str(caught[0].message))
"""
    assert script(body) == ["199.0", "True"]


def test_shared_memory_has_no_name_that_could_outlive_a_killed_process():
    tensor = dltensor.zeros(8, device="cpu_shared")
    assert os.fstat(tensor.handle._strided().buffer.root.owner.fd).st_nlink == 0


DYING = """
import os, signal, warnings, dltensor
from multiprocessing.reduction import ForkingPickler
tensor = dltensor.zeros(1 << 20, device="cpu_shared")
message = bytes(ForkingPickler.dumps(tensor))
reading, writing = os.pipe()
warnings.filterwarnings("ignore", ".*multi-threaded")
if os.fork():
    os._exit(0)
os.close(writing)
os.read(reading, 1)
signal.alarm(20)
print(ForkingPickler.loads(message).size)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_receiver_does_not_wait_for_a_dead_parent_whatever_the_temporary_folder():
    os.mkdir(folder := os.path.abspath("t" * 120))
    assert run_python(DYING, env=os.environ | {"TMPDIR": folder}) == str(1 << 20)
