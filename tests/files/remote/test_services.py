"""What Azure and public buckets do differently, on stand-ins for their fsspec classes."""

import contextlib
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest

import dltensor
from dltensor.files.remote import azure, remote_filesystem
from dltensor.model import urls
from helpers import assert_holds

fsspec = pytest.importorskip("fsspec")
VALUES = {name: np.arange(100.0) + at for at, name in enumerate("ab")}
ACCOUNT = "acct.dfs.core.windows.net"


class InMemory(fsspec.get_filesystem_class("memory")):
    cachable, root_marker = False, ""

    @classmethod
    def _strip_protocol(cls, path):
        """Take a user for the container, as adlfs does."""
        parts = urlsplit(path)
        return ((parts.username or parts.netloc.replace(ACCOUNT, "")) + parts.path).strip("/")


@pytest.fixture
def register(monkeypatch):
    def register(scheme, cls):
        cls.store, cls.pseudo_dirs = {}, [""]
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, scheme, cls)
        return cls

    return register


@pytest.fixture
def blobs(register, monkeypatch):
    """A copy is empty until its state has been asked for three times, and then needs its source."""
    monkeypatch.setattr(azure, "POLL_S", 0)

    class Blobs(InMemory):
        outcome = "success"

        def __init__(self, **_):
            super().__init__()
            self.loop, self.service_client = pytest.importorskip("fsspec.asyn").get_loop(), self
            self.copies = {}

        def split_path(self, path):
            return *path.split("/", 1), None

        def mv(self, source, target):
            super().cp_file(source, target)
            self.rm_file(source)

        def cp_file(self, source, target):
            self.pipe_file(target, b"")
            self.copies[target] = [source] * 3

        def get_blob_client(self, container, blob):
            async def get_blob_properties():
                source = (left := self.copies[target := f"{container}/{blob}"]).pop()
                status = "pending" if left else self.outcome
                if status == "success":
                    self.pipe_file(target, self.cat_file(source))
                elif not left:
                    left.append(source)
                copy = SimpleNamespace(status=status, progress="0/9", status_description="500")
                return SimpleNamespace(copy=copy)

            return contextlib.nullcontext(SimpleNamespace(get_blob_properties=get_blob_properties))

    for scheme in ("abfs", "abfss", "az"):
        register(scheme, Blobs)
    Blobs().mkdir("/box")
    return Blobs


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"abfs://box@{ACCOUNT}/m", f"abfs://box@{ACCOUNT}/m"),
        (f"zip://x.npy::abfss://box@{ACCOUNT}/m", f"zip://x.npy::abfss://box@{ACCOUNT}/m"),
        (f"az://box:hush@{ACCOUNT}/m?sig=hush", f"az://box@{ACCOUNT}/m"),
        ("zip://x.npy::sftp://me:hush@host/m", "zip://x.npy::sftp://host/m"),
        ("https://hush@host/m", "https://host/m"),
    ],
)
def test_a_container_is_shown_and_a_login_is_not(url, shown):
    assert urls.shown(url) == shown


@pytest.mark.parametrize("scheme", ["abfs", "abfss", "az"])
def test_the_container_before_the_account_is_the_one_used(scheme, blobs):
    report = dltensor.save(url := f"{scheme}://box@{ACCOUNT}/models/w.npz", VALUES)
    assert (report.outputs, list(blobs.store)) == ([url], ["box/models/w.npz"])
    assert_holds(url, VALUES)


def test_any_service_gets_its_paths_as_they_were_typed(register):
    register("other", InMemory)
    store = remote_filesystem(url := "other://bucket@space/m/w.npz")
    assert store.inner(store.split(urls.shown(url))[0] + "/beside") == "bucket/m/beside"


@pytest.mark.parametrize(("name", "options"), [("m/", {"shard_size": 800}), ("m.zarr", {})])
def test_a_pending_copy_is_waited_for(name, options, blobs):
    dltensor.save(f"az://box/{name}", VALUES, **options)
    assert_holds(f"az://box/{name}", VALUES)


@pytest.mark.parametrize(("outcome", "words"), [("failed", '"failed": 500'), ("pending", "stall")])
def test_a_copy_that_does_not_end_well_publishes_nothing(outcome, words, blobs, monkeypatch):
    monkeypatch.setattr(azure, "STALLED_AFTER_S", -1 if outcome == "pending" else 600)
    blobs.outcome = outcome
    with pytest.raises(dltensor.IoError, match=words):
        dltensor.save("az://box/m/", VALUES, shard_size=800)
    assert not blobs.store


def test_without_credentials_a_public_bucket_is_read_and_nothing_is_written(register, refused):
    class NoCredentialsError(Exception):
        pass

    class Public(InMemory):
        def __init__(self, anon=False, **_):
            super().__init__()
            self.anon = anon

        def info(self, path):
            if not self.anon:
                raise NoCredentialsError("Unable to locate credentials")
            if "private" in path:
                raise PermissionError("Forbidden")
            return super().info(path)

    np.savez("w.npz", **VALUES)
    register("s3", Public)(anon=True).put_file("w.npz", "/public/w.npz")
    assert_holds("s3://public/w.npz", VALUES)
    assert "Forbidden; no AWS credentials" in refused("io", "inspect", "s3://private/w.npz")
    assert "write: no AWS credentials" in refused("io", "convert", "w.npz", "s3://public/new.npz")
