"""Reading over HTTP."""

import base64
import gc
import json
import os
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, assert_same_bits
from servers import serving

pytestmark = pytest.mark.usefixtures("model")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (f"m.{suffix}", {})
            for suffix in ("pt", "gguf", "npz", "h5", "params", "msgpack", "tvm")
        ),
        *((f"m.{suffix}", {"compress": "gzip"}) for suffix in ("npz", "h5")),
        ("shards/", {"shard_size": "300KB"}),
        ("a folder/", {"to_format": "npy"}),
    ],
)
def test_each_format_reads_by_range(name, options, web, model, dlt):
    dltensor.convert("model.safetensors", name, **options)
    assert_holds(f"{web.url}/{name}", model)
    assert dlt("check", f"{web.url}/{name}").code == 0
    assert dltensor.diff("model.safetensors", f"{web.url}/{name}").same


def test_a_zarr_array_needs_no_listing(web, model):
    dltensor.convert("model.safetensors", "m.zarr", chunks="64x64")
    with dltensor.open(f"{web.url}/m.zarr/layers.1.weight/") as file:
        (tensor,) = file.values()
        assert_same_bits(tensor[...], model["layers.1.weight"])


def test_every_command_takes_a_url(web, model, dlt):
    url = f"{web.url}/model.safetensors"
    stats = dlt("inspect", url, "--stats", "--json").json["tensors"][0]["stats"]
    assert stats["max"] == model["layers.0.weight"].max()
    shown = dlt("show", url, "layers.2.bias", "--slice", "7", "--json").json
    assert shown["values"] == model["layers.2.bias"][7]
    assert dlt("load", url, "--verify").code == dlt("alloc", "--like", url).code == 0


def test_listing_takes_little_more_than_the_header(web, dlt):
    dltensor.save("many.safetensors", {f"tensor.{n}": np.ones(500, "f4") for n in range(3000)})
    header = int.from_bytes(Path("many.safetensors").read_bytes()[:8], "little")
    assert len(dlt("inspect", f"{web.url}/many.safetensors", "--json").json["tensors"]) == 3000
    assert len(web.requests) == 2
    assert header < web.sent <= header + 8


def test_one_tensor_costs_its_own_size(web, model):
    dltensor.convert(f"{web.url}/model.safetensors", "one.npy", include="layers.3.weight")
    assert_same_bits(np.load("one.npy"), model["layers.3.weight"])
    assert web.sent == model["layers.3.weight"].nbytes + (32 << 10) + 1


@pytest.mark.parametrize("suffix", ["safetensors", "pt", "npz"])
def test_near_ranges_are_merged(suffix, web):
    tensors = {f"t{n}": np.full(250, n, "f4") for n in range(1000)}
    dltensor.save(f"many.{suffix}", tensors)
    dltensor.convert(f"{web.url}/many.{suffix}", "out.safetensors")
    assert_holds("out.safetensors", tensors)
    assert len(web.requests) < 60


@pytest.mark.usefixtures("tiny_boxes")
def test_a_transpose_fetches_each_byte_once(web, model):
    url, name = f"{web.url}/model.safetensors", "layers.3.weight"
    dltensor.convert(url, "t.npy", include=name, transpose="1,0")
    assert_same_bits(np.load("t.npy"), model[name].T.copy())
    assert web.sent == model[name].nbytes + (32 << 10) + 1


@pytest.mark.parametrize(
    ("width", "most_requests", "most_sent"), [(20_000, 100, 1), (90_000, 302, 0.01)]
)
def test_a_column_is_foreseen(width, most_requests, most_sent, web):
    values = np.lib.format.open_memmap("wide.npy", "w+", "u1", (300, width))
    values[:, 5] = column = np.arange(300).astype("u1")
    values.flush()
    with dltensor.open(f"{web.url}/wide.npy") as file:
        assert_same_bits(file["wide"][:, 5], column)
    assert len(web.requests) < most_requests
    assert web.sent < most_sent * values.nbytes


def test_an_hdf5_file_of_ours_is_listed_in_a_few_requests(web):
    dltensor.save("many.h5", {f"g{n // 4}/t{n}": np.ones(5000, "f4") for n in range(200)})
    with dltensor.open(f"{web.url}/many.h5") as file:
        assert len(file) == 200
    assert len(web.requests) < 12


def test_nothing_is_collected_while_h5py_waits_for_a_fetch(web, refused):
    """Freeing one of its objects on the fetching thread would need the lock that it holds."""
    dltensor.save("many.h5", {f"t{n}": np.ones(1000, "f4") for n in range(40)})
    collecting = []
    web.fault = lambda number: collecting.append(gc.isenabled()) or (number == 2 and 403) or None
    assert "403" in refused("io", "inspect", f"{web.url}/many.h5")
    assert (collecting, gc.isenabled()) == ([True, False, False], True)


def test_a_password_is_sent_as_its_bytes(web):
    dltensor.open(web.url.replace("//", "//me:%E2%82%AC@") + "/model.safetensors").close()
    assert base64.b64decode(web.requests[0][1]["Authorization"][6:]) == "me:€".encode()


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "short", "capped"])
def test_passing_faults_are_retried(fault, web, model):
    seen = set()

    def first_try_of_each_range(number):
        asked = web.requests[number][1]["Range"]
        return fault if fault == "capped" or not (asked in seen or seen.add(asked)) else None

    web.fault = first_try_of_each_range
    dltensor.convert(f"{web.url}/model.safetensors", "out.npz")
    assert_holds("out.npz", model)


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (403, "io", "403 Forbidden"),
        (503, "io", "503 Service Unavailable, in each of 4 attempts"),
        ("drop", "io", "connection dropped"),
        ("short", "io", "short reply"),
        ("whole", "unsupported", "ignores Range"),
        ("shifted", "io", "another range"),
    ],
)
def test_lasting_faults_are_named_and_nothing_is_published(fault, kind, words, after, web, refused):
    web.fault = lambda number: fault if number >= after else None
    assert words in refused(kind, "convert", f"{web.url}/model.safetensors", "out.npz")


def test_what_is_not_there(web, refused):
    assert "404" in refused("not_found", "inspect", f"{web.url}/other.safetensors")
    assert "no store, shard index" in refused("not_found", "inspect", f"{web.url}/other/")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/m.pt"
        assert "refused" in refused("io", "inspect", url)


def test_an_absent_shard_is_named(web, refused):
    dltensor.convert("model.safetensors", "s/", shard_size="500KB")
    os.remove("s/model-00002-of-00003.safetensors")
    assert "model-00002-of-00003" in refused("not_found", "inspect", f"{web.url}/s/")


def test_a_file_that_changes_is_noticed(web, refused):
    web.fault = lambda number: os.utime("model.safetensors", (1, 1)) if number == 4 else None
    assert "changed" in refused("io", "convert", f"{web.url}/model.safetensors", "out.npz")


@pytest.mark.parametrize("fault", [None, 403, 404, "drop", "whole"])
@pytest.mark.parametrize("mode", ["--json", "--debug"])
def test_credentials_are_sent_but_never_shown(fault, mode, web, dlt):
    web.fault = lambda _: fault
    url = web.url.replace("//", "//me:hush/1@") + "/model.safetensors?x='a'&sig=hush2#hush3"
    commands = [["inspect"], ["check"], ["load"], ["show", "-i", "layers.0.bias"], ["diff", url]]
    for command in [*commands, ["convert", "-fo", "out.h5"], ["convert", url, "-fo", "out.h5"]]:
        outcome = dlt(*command, url, mode)
        assert "hush" not in outcome.out + outcome.err
    assert "hush" not in dlt("show", "a", "b", url).err
    if not fault:
        assert b"hush" not in Path("out.h5").read_bytes()
        assert "hush" not in repr(dltensor.open(url))
    path, headers = web.requests[0]
    assert path.endswith("&sig=hush2")
    assert headers["Authorization"] == "Basic " + base64.b64encode(b"me:hush/1").decode()


def test_a_redirect_is_followed_once_and_gets_no_credentials(web, model):
    with serving(Path.cwd()) as front:
        front.redirect_to = web.url
        web.fault = lambda number: 403 if number == 5 else None  # the signature expires
        assert_holds(front.url.replace("//", "//me:hush@") + "/model.safetensors", model)
    assert len(front.requests) == 2
    assert not any("Authorization" in headers for _, headers in web.requests)


def test_an_interruption_does_not_wait_for_a_stalled_server(web):
    stalled, release = threading.Event(), threading.Event()

    def stall_one_block(number):
        if number == 5:
            web.lock.release()
            stalled.set()
            release.wait()
            web.lock.acquire()

    def interrupt(*_):
        assert stalled.wait(30)
        raise KeyboardInterrupt

    web.fault = stall_one_block
    with pytest.raises(KeyboardInterrupt):
        dltensor.convert(f"{web.url}/model.safetensors", "o.params", threads=3, progress=interrupt)
    release.set()
    assert os.listdir() == ["model.safetensors"]


def test_a_local_file_causes_no_request(web, model, refused):
    url = f"{web.url}/model.safetensors"
    Path("m.index.json").write_text(json.dumps({"weight_map": {"layers.0.bias": url}}))
    assert "outside its own folder" in refused("damaged", "inspect", "m.index.json")
    Path(url).parent.mkdir(parents=True)
    dltensor.save(Path(url), {"local": np.ones(1)})
    assert_holds(url, {"local": np.ones(1)})
    assert not web.requests


def test_the_web_cannot_be_written_to(web, refused):
    assert "object stores" in refused(
        "unsupported", "convert", "model.safetensors", f"{web.url}/m.pt"
    )
