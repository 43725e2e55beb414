"""Conversion on a Dask scheduler with two worker processes."""

import asyncio
import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import dltensor
from dltensor.ops.convert import dask_client, dask_worker

distributed = pytest.importorskip("distributed")
pytestmark = [
    pytest.mark.usefixtures("model", "quick_network"),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning"),
]

SMALL_PARTS = "from dltensor.ops.convert import dask_worker; dask_worker.PART_BYTES = 100_000"
# Once, in the middle of a file.
DIE_WHILE_WRITING = """
import os
from dltensor.files.output import DiskFile
write_at = DiskFile.write_at
def dying(self, offset, data):
    write_at(self, offset, data[: len(data) // 2])
    try:
        os.mkdir({mark!r})
    except FileExistsError:
        return write_at(self, offset, data)
    os.kill(os.getpid(), 9)
DiskFile.write_at = dying
"""
# Each part notes its process, and then waits until two processes have done so.
WAIT_FOR_ANOTHER = """
import os, pathlib, time
from dltensor.ops.convert import dask_worker
marks = pathlib.Path({marks!r})
def waiting(job, number, write=dask_worker._write):
    (marks / str(os.getpid())).touch()
    deadline = time.monotonic() + 60
    while len(os.listdir(marks)) < 2:
        assert time.monotonic() < deadline, "the other worker got no part"
        time.sleep(0.02)
    return write(job, number)
dask_worker._write = waiting
"""


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", "--port", port)

    def _start(self, role, *args):
        quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *quiet, *map(str, args)]
        process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def add_workers(self, count, threads=2, preload=""):
        options = ["--no-nanny", "--nthreads", threads, "--preload", f"{SMALL_PARTS}\n{preload}"]
        self.workers = [self._start("worker", self.address, *options) for _ in range(count)]
        with self.client() as client:
            while len(client.nthreads()) < count:
                assert all(worker.poll() is None for worker in self.workers)
                time.sleep(0.05)

    def client(self):
        return distributed.Client(self.address, timeout=120, set_as_default=False)

    def run(self, code):
        with self.client() as client:
            client.run(exec, code, {})


@contextlib.contextmanager
def started(folder, workers):
    with contextlib.ExitStack() as stack:
        made = Cluster(folder, stack)
        made.add_workers(workers)
        yield made


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with started(tmp_path_factory.mktemp("elsewhere"), 2) as made:
        yield made


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(dask_worker, "PART_BYTES", 100_000)


def files_in(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("/", {"shard_size": "300KB", "dtype": "float8_e5m2"}),
        ("/", {"shard_size": "300KB", "to_format": "torch", "rename": "s/layers/h/"}),
        ("/", {"to_format": "npy"}),
        (".zarr", {"chunks": "32x64", "compress": "gzip", "dtype": "float8_e4m3fn"}),
        (".zarr", {"chunks": "32x64", "include": "*.weight", "transpose": "1,0"}),
    ],
)
def test_the_output_is_that_of_a_local_run(suffix, options, shared, monkeypatch):
    local = dltensor.convert("model.safetensors", f"local{suffix}", **options)
    seen = []
    monkeypatch.setattr("dltensor.engine.mover.Mover.__call__", lambda *_: pytest.fail("ran here"))
    spread = dltensor.convert(
        "model.safetensors",
        f"spread{suffix}",
        scheduler=shared.address,
        verify=True,
        progress=lambda *now: seen.append(now),
        **options,
    )
    assert files_in(f"spread{suffix}") == files_in(f"local{suffix}")
    assert (spread.changes, spread.nbytes) == (local.changes, local.nbytes)
    assert len(seen) > 3
    assert seen[-1][0] == seen[-1][1]


def test_workers_read_urls(shared, web):
    dltensor.convert(f"{web.url}/model.safetensors", "out.zarr", scheduler=shared.address)
    assert dltensor.diff("model.safetensors", "out.zarr").same


def test_a_local_cluster(dlt):
    assert (
        dlt("convert", "model.safetensors", "o/", "--shard-size=1MB", "--scheduler=local").code == 0
    )
    assert dltensor.diff("model.safetensors", "o").same


def test_one_file_cannot_be_written_in_parts(refused):
    arguments = "convert", "model.safetensors", "out.pt", "--scheduler", "local"
    assert "--shard-size" in refused("usage", *arguments)


def test_an_error_on_a_worker_is_the_usual_one(shared, refused):
    np.savez("big.npz", fine=np.ones(9), big=np.full(9, 1e9))
    arguments = "convert", "big.npz", "o.zarr", "--dtype", "f16", "--scheduler", shared.address
    assert '"big"' in refused("overflow", *arguments)


def test_a_worker_that_cannot_see_the_path(shared, refused):
    # This leads to the test's own folder here, and to another on the workers.
    if not os.path.isdir("/proc/self/cwd"):
        pytest.skip("needs /proc")
    for paths in (
        ["/proc/self/cwd/model.safetensors", "o.zarr"],
        ["model.safetensors", "/proc/self/cwd/o.zarr"],
    ):
        assert "every worker must see" in refused(
            "not_found", "convert", *paths, "--scheduler", shared.address
        )


def test_a_worker_that_sees_other_files(shared, refused):
    assert "every worker must see" in refused(
        "not_found",
        "convert",
        "model.safetensors",
        "memory://o.zarr",
        "--scheduler",
        shared.address,
    )
    if os.path.isdir("/proc/self/cwd"):
        shutil.copyfile("model.safetensors", shared.folder / "stale.safetensors")
        os.rename("model.safetensors", "stale.safetensors")
        assert "other input files" in refused(
            "io",
            "convert",
            "/proc/self/cwd/stale.safetensors",
            "o.zarr",
            "--scheduler",
            shared.address,
        )


def test_finished_parts_are_let_go_so_that_none_is_run_again(shared):
    held = []
    with shared.client() as client:

        def count(done, total):
            tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            while done == total and tasks:  # the release is on its way
                tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            held.append(tasks)

        dltensor.convert("model.safetensors", "o.zarr", scheduler=shared.address, progress=count)
    assert held[-1] == 0


@pytest.mark.parametrize(
    ("failure", "kind"), [(OSError(24, "Too many open files"), "io"), (MemoryError(), "limit")]
)
def test_a_workers_own_trouble_is_named_and_an_ended_job_starts_nothing(failure, kind, monkeypatch):
    monkeypatch.setattr(dask_worker, "_Job", start := Mock(side_effect=failure))
    args = dask_worker.TaskArgs(os.urandom(4).hex(), None, None)
    error = pickle.loads(pickle.dumps(dask_worker.write_part(args, 0)))
    assert (error.kind, error.detail.startswith("on the worker at")) == (kind, True)
    asyncio.run(dask_worker.settle(args.token, args.batch))
    assert "has ended" in str(dask_worker.write_part(args, 1))
    assert start.call_count == 1


def test_tls_with_no_certificates(shared, refused):
    address = shared.address.replace("tcp:", "tls:")
    assert "TLS" in refused("io", "convert", "model.safetensors", "o.zarr", "--scheduler", address)


def test_a_killed_worker_changes_nothing(tmp_path):
    dltensor.convert("model.safetensors", "local/", shard_size="250KB")
    with started(tmp_path, 2) as own:
        own.run(DIE_WHILE_WRITING.format(mark=str(tmp_path / "died")))
        dltensor.convert("model.safetensors", "spread/", shard_size="250KB", scheduler=own.address)
        assert {worker.poll() for worker in own.workers} == {None, -9}
    assert files_in("spread") == files_in("local")


def test_a_worker_that_joins_late_gets_parts(tmp_path):
    (marks := tmp_path / "marks").mkdir()
    with started(tmp_path, 0) as own, ThreadPoolExecutor(1) as pool:
        own.add_workers(1, 8, preload := WAIT_FOR_ANOTHER.format(marks=str(marks)))
        options = {"shard_size": "250KB", "scheduler": own.address}
        job = pool.submit(dltensor.convert, "model.safetensors", "o/", **options)
        while not (os.listdir(marks) or job.done()):
            time.sleep(0.02)
        own.add_workers(1, 8, preload)
        job.result()
    assert dltensor.diff("model.safetensors", "o").same


def test_a_scheduler_that_has_no_workers_then_dies_then_is_dead(tmp_path, monkeypatch, refused):
    with started(tmp_path, 0) as own:
        arguments = "io", "convert", "model.safetensors", "o.zarr", "--scheduler", own.address
        monkeypatch.setattr(dask_client, "PATIENCE_S", 2)
        assert "no workers" in refused(*arguments)

        def kill_once_busy():
            with own.client() as client:
                while not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
                    time.sleep(0.05)
            own.scheduler.kill()

        monkeypatch.setattr(dask_client, "PATIENCE_S", 20)
        (killer := threading.Thread(target=kill_once_busy)).start()
        assert "went away" in refused(*arguments)
        killer.join()
        monkeypatch.setattr(dask_client, "PATIENCE_S", 1)
        assert "cannot reach" in refused(*arguments)
