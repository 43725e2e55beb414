"""Reading and writing object stores, against an S3 server."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import dltensor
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
    dltensor.convert("model.safetensors", "memory://bucket/m.zarr")
    dltensor.convert("memory://bucket/m.zarr", f"file://{os.getcwd()}/out/", shard_size="500KB")
    assert_holds("out", model)
    assert len(os.listdir("out")) == 4
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("model.safetensors")
    assert_holds(f"zip://model.safetensors::file://{os.getcwd()}/all.zip", model)
