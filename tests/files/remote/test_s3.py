"""S3's limits and faults, and what a killed run leaves there."""

import errno
import socket
import types
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files.remote import atomic, remote_filesystem, s3, stores
from dltensor.files.remote.base import TransientError
from helpers import assert_holds

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
SMALL = {"x": np.arange(3.0)}


@pytest.fixture
def calls(bucket, monkeypatch):
    """Counts requests by name. `before` and `after` see each one, and may raise."""
    s3fs = pytest.importorskip("s3fs")
    seen = types.SimpleNamespace(count=Counter(), before=lambda *_: 0, after=lambda *_: 0)
    send = s3fs.core._error_wrapper

    async def watched(method, *, kwargs=None, **others):
        seen.count[method.__name__] += 1
        seen.before(method.__name__, kwargs or {})
        reply = await send(method, kwargs=kwargs or {}, **others)
        seen.after(method.__name__, kwargs or {})
        return reply

    monkeypatch.setattr(s3fs.core, "_error_wrapper", watched)
    return seen


@pytest.fixture
def big(monkeypatch):
    """Would take 12 parts, where 2 are allowed."""
    monkeypatch.setattr(s3, "UPLOAD_PART_BYTES", 1 << 20)
    monkeypatch.setattr(s3, "COPY_PART_BYTES", 1 << 20)
    monkeypatch.setattr(s3, "MOST_PARTS", 2)
    return {"x": np.arange(11 << 18, dtype="i4")}


def test_parts_grow_to_stay_few_and_only_a_lost_one_is_sent_again(bucket, calls, big):
    def lose_one(name, _):
        if name.startswith("upload_part") and calls.count[name] == 1:
            raise ConnectionResetError

    calls.before = lose_one
    dltensor.save(f"{bucket.url}/m/", big, to_format="npy")
    assert (calls.count["upload_part"], calls.count["upload_part_copy"]) == (3, 3)
    assert bucket.get("m/x.npy").endswith(big["x"].tobytes())


@pytest.mark.parametrize("step", ["upload_part", "upload_part_copy"])
def test_a_failed_transfer_leaves_no_parts(step, bucket, calls, big):
    def deny(name, _):
        if name == step:
            raise PermissionError("no")

    calls.before = deny
    with pytest.raises(dltensor.IoError, match="access denied"):
        dltensor.save(f"{bucket.url}/m/", big, to_format="npy")
    assert "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.name)
    assert bucket.listing() == []


@pytest.mark.parametrize("lacks", [{"upload_part_copy"}, {"upload_part_copy", "copy_object"}])
def test_a_service_that_lacks_a_kind_of_copy(lacks, bucket, calls, big):
    def refuse(name, _):
        if name in lacks:
            raise OSError(errno.ENOSYS, "A header you provided implies a missing function")

    calls.before = refuse
    dltensor.save(f"{bucket.url}/m/", big, to_format="npy")
    assert bucket.get("m/x.npy").endswith(big["x"].tobytes())
    assert bool(calls.count["get_object"]) == ("copy_object" in lacks)
    assert "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.name)
    assert len(bucket.listing()) == 2


def forbid_listing(bucket, calls):
    """Answer as S3 does without s3:ListBucket: 403 for a listing, and for an absent key."""

    def deny(name, fields):
        is_absent = name in ("head_object", "get_object") and fields["Key"] not in bucket.listing()
        if is_absent or name in ("head_bucket", "list_objects_v2"):
            raise PermissionError("Forbidden")

    calls.before = deny


@pytest.mark.parametrize("output", [["m.pt"], ["m.zarr"], ["m/", "--shard-size", "1MB"]])
def test_a_writer_that_may_not_list_is_told_so(output, bucket, calls, model, refused):
    forbid_listing(bucket, calls)
    message = refused(
        "io", "convert", "model.safetensors", f"{bucket.url}/{output[0]}", *output[1:]
    )
    assert "cannot write: access denied" in message
    assert "s3:ListBucket" in message
    assert bucket.listing() == []


def test_a_reader_that_may_not_list_gets_a_store_but_never_fills_a_denied_chunk(bucket, calls):
    dltensor.save(url := f"{bucket.url}/m.zarr", SMALL)
    forbid_listing(bucket, calls)
    assert_holds(url, SMALL)
    bucket.client.delete_object(Bucket=bucket.name, Key="m.zarr/x/c/0")
    with pytest.raises(dltensor.IoError, match="access denied"):
        dltensor.convert(url, "out.npz")


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("fault", [503, "drop"])
def test_retries_do_not_multiply(fault, web, monkeypatch, refused):
    s3fs = pytest.importorskip("s3fs")
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    web.fault = lambda _: fault
    assert "4 attempts" in refused("io", "inspect", "s3://bucket/m.pt")
    assert len(web.requests) in (4, 8)  # aiohttp tries a dropped connection once more
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setattr("dltensor.files.remote.base.GIVE_UP_S", -1)
        assert "2 attempts" in refused("io", "inspect", "s3://bucket/m.pt")


@pytest.mark.parametrize("name", ["m.pt", "m.zarr"])
def test_a_dry_run_needs_the_bucket(name, bucket, calls, model, dlt, refused):
    arguments = "convert", "model.safetensors", "--dry-run"
    assert 'no bucket "absent"' in refused("not_found", *arguments, f"s3://absent/a/{name}")

    def deny(name, fields):
        if name == "head_bucket":
            raise PermissionError("no")

    calls.before = deny
    assert dlt(*arguments, f"{bucket.url}/a/{name}").code == 0
    assert bucket.listing() == []


def test_a_store_with_a_consoles_folder_objects_is_replaced(bucket):
    dltensor.save(url := f"{bucket.url}/m.zarr", {"old": np.ones(2)})
    for key in ("m.zarr/", "m.zarr/old/"):
        bucket.client.put_object(Bucket=bucket.name, Key=key)
    dltensor.save(url, SMALL, force=True)
    kept = ["x/c/0", "x/dltensor.json", "x/zarr.json", "zarr.json"]
    assert bucket.listing() == [f"m.zarr/{key}" for key in kept]


def test_a_lock_whose_reply_was_lost_is_ours(bucket, calls):
    def lose_the_first(name, _):
        if calls.count[name] == 1 and name == "put_object":
            raise ConnectionResetError

    calls.after = lose_the_first
    with atomic.locked(remote_filesystem(bucket.url), f"{bucket.url}/lock"):
        assert calls.count["put_object"] == 2
    assert bucket.listing() == []


def test_abandoned_drafts_go_once_the_output_stands(bucket, monkeypatch):
    for staging, owner in (
        ("0000000a", "'m.zarr'"),
        ("0000000b", "'another'"),
        ("0000000c-00000000", "'m.zarr'"),
    ):
        Path("owner").write_text(owner)
        for name in (".owner", "m.zarr/x/c/0"):
            bucket.put(f".m.zarr.{staging}.part/{name}", "owner")

    def drafts_after_a_run():
        dltensor.save(f"{bucket.url}/m.zarr", SMALL, force=True)
        return [key[8:16] for key in bucket.listing() if key.startswith(".")]

    kept_alive = atomic.kept_alive
    monkeypatch.setattr(atomic, "kept_alive", lambda store, path, _: kept_alive(store, path, 99))
    monkeypatch.setattr(atomic, "ABANDONED_AFTER_S", 3600)
    assert drafts_after_a_run() == sorted(["0000000a", "0000000b", "0000000c"] * 2)
    monkeypatch.setattr(atomic, "ABANDONED_AFTER_S", -1)
    assert drafts_after_a_run() == ["0000000b"] * 2


def test_a_run_whose_draft_was_swept_publishes_nothing(bucket):
    dltensor.save(url := f"{bucket.url}/m.zarr", SMALL)
    np.save("new.npy", np.ones(2))

    def sweep(*_):
        for key in filter(lambda key: key.startswith("."), bucket.listing()):
            bucket.client.delete_object(Bucket=bucket.name, Key=key)

    with pytest.raises(dltensor.IoError, match="staging folder was removed"):
        dltensor.convert("new.npy", url, force=True, progress=sweep)
    assert_holds(url, SMALL)


@pytest.mark.parametrize(
    ("carries", "doing", "kind"),
    [
        ({"code": 429}, "read", TransientError),  # gcsfs
        ({"code": 401}, "read", stores.DeniedError),
        ({"status_code": 404}, "read", dltensor.NotFoundError),  # adlfs
        ({"status_code": 409}, "create", dltensor.ExistsError),
        ({"response": {"ResponseMetadata": {"HTTPStatusCode": 502}}}, "write", TransientError),
        (
            {"response": {"ResponseMetadata": {"HTTPStatusCode": 412}}},
            "create",
            dltensor.ExistsError,
        ),
    ],
)
def test_a_librarys_error_is_known_by_its_status(carries, doing, kind):
    cause, wrapped = type("Theirs", (Exception,), carries)(), OSError()
    wrapped.__cause__ = cause
    assert {type(stores.fault_of(each, "", doing, "p")) for each in (cause, wrapped)} == {kind}
