"""Reading and writing object stores, against an S3 server."""

import contextlib
import os
import shutil
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files.remote import atomic, s3
from helpers import assert_holds

# The libraries leave their sessions to be closed at exit.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
FORMS = [
    ("m.h5", {}),
    ("m.pt", {}),
    ("m.zarr", {"compress": "gzip"}),
    ("m/", {"shard_size": "500KB"}),
    ("m/", {"to_format": "npy"}),
]


def local_files(name):
    path = Path(name)
    return sorted(str(p) for p in (path.rglob("*") if path.is_dir() else [path]) if p.is_file())


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_what_is_uploaded_is_what_a_local_run_writes(name, options, bucket, model):
    bucket.put("model.safetensors")
    dltensor.convert("model.safetensors", name, **options)
    dltensor.convert(
        f"{bucket.url}/model.safetensors", f"{bucket.url}/{name}", verify=True, **options
    )
    assert bucket.listing() == sorted([*local_files(name), "model.safetensors"])
    for key in local_files(name):
        assert bucket.get(key) == Path(key).read_bytes()
    assert_holds(f"{bucket.url}/{name}", model)


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_nothing_shows_until_all_is_whole(name, options, bucket, model):
    def look_then_fail(done, total):
        assert not [key for key in bucket.listing() if "/." not in f"/{key}"]
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dltensor.convert(
            "model.safetensors",
            f"{bucket.url}/{name}",
            progress=look_then_fail,
            threads=1,
            **options,
        )
    assert bucket.listing() == []


@pytest.mark.parametrize(("name", "options"), FORMS)
def test_replacing_needs_force_and_leaves_nothing_over(name, options, bucket, model):
    url, fewer = f"{bucket.url}/{name}", {"layers.0.bias": np.ones(3)}
    dltensor.convert("model.safetensors", url, **options)
    with pytest.raises(dltensor.ExistsError):
        dltensor.save(url, fewer, **options)
    for path in (url, name):
        dltensor.save(path, fewer, force=True, **options)
    assert bucket.listing() == local_files(name)
    assert_holds(url, fewer)


def test_a_file_that_changes_is_noticed(bucket, model):
    bucket.put("model.safetensors")
    dltensor.save("other.safetensors", {name: -values for name, values in model.items()})
    file = dltensor.open(f"{bucket.url}/model.safetensors")
    file["layers.1.weight"][...]
    bucket.put("model.safetensors", "other.safetensors")
    with pytest.raises(dltensor.IoError, match="changed"):
        file["layers.4.weight"][...]
    with pytest.raises(dltensor.IoError, match="changed"):
        file.close()


def test_what_is_not_there(bucket, model, refused):
    assert "no such file" in refused("not_found", "inspect", f"{bucket.url}/none.pt")
    assert "bucket" in refused("not_found", "convert", "model.safetensors", "s3://absent/m.pt")
    assert "nothing" in refused("usage", "inspect", "nothing://a/b.pt")


def test_other_file_systems(model):
    pytest.importorskip("fsspec")
    dltensor.convert("model.safetensors", "memory://m.zarr")
    dltensor.convert("memory://m.zarr", f"file://{os.getcwd()}/out/", shard_size="500KB")
    assert_holds("out", model)
    assert len(os.listdir("out")) == 4
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("model.safetensors")
    assert_holds(f"zip://model.safetensors::file://{os.getcwd()}/all.zip", model)


def test_a_file_system_that_cannot_copy_and_takes_no_settings(model, monkeypatch):
    """Such is SFTP."""
    fsspec = pytest.importorskip("fsspec")

    class Plain(fsspec.get_filesystem_class("file")):
        def __init__(self):
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("plain://"))

        get_file = put_file = staticmethod(shutil.copyfile)

        def cp_file(self, *_):
            raise NotImplementedError

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "plain", Plain)
    dltensor.convert("model.safetensors", f"plain://{os.getcwd()}/m.zarr")
    assert_holds("m.zarr", model)
    assert sorted(os.listdir()) == ["m.zarr", "model.safetensors"]


def test_odd_keys_are_keys_and_queries_are_refused(bucket, model, refused):
    dltensor.convert("model.safetensors", f"{bucket.url}/run#3/why?.pt")
    assert bucket.listing() == ["run#3/why?.pt"]
    assert_holds(f"{bucket.url}/run#3/why?.pt", model)
    assert "hush" not in refused("usage", "inspect", f"{bucket.url}/m.pt?versionId=hush")


def test_the_old_store_is_put_back_if_the_new_one_fails(bucket, model, monkeypatch):
    dltensor.convert("model.safetensors", url := f"{bucket.url}/m.zarr")
    before, copy_file = bucket.listing(), s3.S3Store.copy

    def failing(self, source, target):
        if target.endswith("m.zarr/new/zarr.json"):
            raise dltensor.IoError("refused")
        copy_file(self, source, target)

    monkeypatch.setattr(s3.S3Store, "copy", failing)
    with pytest.raises(dltensor.IoError, match="refused"):
        dltensor.save(url, {"new": np.ones(3)}, force=True)
    assert bucket.listing() == before
    assert_holds(url, model)


@pytest.mark.parametrize(("name", "options"), FORMS[1:4])
def test_of_two_runs_that_race_one_wins(name, options, bucket):
    url, both_written = f"{bucket.url}/{name}", threading.Barrier(2)

    def run(value):
        seen = []

        def wait_at_the_end(done, total):
            if done == total and not seen:
                seen.append(both_written.wait(60))

        np.savez(f"{value}.npz", **{key: np.full(99_000, value) for key in "abc"})
        with contextlib.suppress(dltensor.ExistsError):
            return (
                dltensor.convert(f"{value}.npz", url, progress=wait_at_the_end, **options) and value
            )

    with ThreadPoolExecutor(2) as pool:
        (winner,) = filter(None, pool.map(run, (1, 2)))
    assert dltensor.diff(url, f"{winner}.npz").same


def test_the_next_run_copes_with_a_kill_while_publishing(bucket, model, monkeypatch):
    monkeypatch.setattr(atomic, "DEAD_AFTER_S", 0.3)
    for key in (".m.zarr.lock", "m.zarr/half/c/0"):
        bucket.put(key, "model.safetensors")
    dltensor.convert("model.safetensors", f"{bucket.url}/m.zarr", force=True)
    assert_holds(f"{bucket.url}/m.zarr", model)
    assert not [key for key in bucket.listing() if "lock" in key or "half" in key]
