"""Reading `hf://`, from a Hub on loopback."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, run_python
from servers import HubServer, serving

constants = pytest.importorskip("huggingface_hub.constants")

OLD, NEW = "a" * 40, "b" * 40
SHARDS = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
# What a Hub, and mirrors that have less, answer besides files.
APIS = pytest.mark.parametrize("api", ["revision tree", "tree", ""])


@pytest.fixture
def hub(model, monkeypatch):
    """`main` is at OLD, which holds `model` in shards. NEW holds its negation."""
    dltensor.save(f"{OLD}/", model, shard_size="500KB")
    dltensor.save(f"{NEW}/", negated(model), shard_size="500KB")
    with serving(Path.cwd(), HubServer) as server:
        server.refs["main"] = OLD
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", os.path.abspath("home"))
        monkeypatch.setenv("HF_TOKEN", "hush")
        yield server
        pytest.importorskip("huggingface_hub").close_session()


def negated(model):
    return {name: -values for name, values in model.items()}


def push_after(hub, word):
    """Move `main` once a request with `word` in its path has been answered."""

    def push(number):
        if any(word in path for path, _ in hub.requests[:number]):
            hub.refs["main"] = NEW

    hub.fault = push


@APIS
def test_a_push_between_shards_changes_nothing_until_the_next_open(api, hub, model):
    hub.api = api.split()
    push_after(hub, SHARDS[0])
    with dltensor.open("hf://o/m") as file:
        assert_holds("hf://o/m", negated(model))
        assert all(np.array_equal(file[name][...], model[name]) for name in model)


@APIS
def test_the_inputs_of_a_job_share_their_commit(api, hub, model):
    hub.api = api.split()
    push_after(hub, SHARDS[0])
    dltensor.convert([f"hf://o/m/{name}" for name in SHARDS], "out.npz")
    assert_holds("out.npz", model)


def test_dask_workers_read_the_clients_commit(hub, model):
    pytest.importorskip("distributed")
    push_after(hub, SHARDS[-1])
    run_python("import dltensor; dltensor.convert('hf://o/m', 'out.zarr', scheduler='local')")
    assert hub.refs["main"] == NEW
    assert_holds("out.zarr", model)


@APIS
@pytest.mark.parametrize("url", ["hf://o/m/w.zarr", "hf://o/m/w.zarr/"])
def test_a_store_keeps_its_dotted_names_and_its_commit(url, api, hub, model):
    hub.api = api.split()
    dltensor.save(f"{OLD}/w.zarr", model)
    dltensor.save(f"{NEW}/w.zarr", {"other": np.ones(2)})
    push_after(hub, "zarr.json")
    assert_holds(url, model)
    assert len(hub.paths("/tree/")) <= 2


def test_a_store_that_zarr_wrote_is_listed(hub):
    group = pytest.importorskip("zarr").open_group(f"{OLD}/v1.0")
    tensors = {"fc.weight": np.arange(6.0), "a b%20/fc@1.bias": np.ones(3)}
    for name, values in tensors.items():
        group.create_array(name, data=values)
    assert_holds("hf://o/m/v1.0", tensors)


def test_a_commit_that_vanishes_is_not_read_as_fill_values(hub):
    pytest.importorskip("zarr").create_array(f"{OLD}/w.zarr", data=np.ones(4))
    with dltensor.open("hf://o/m/w.zarr") as file:
        shutil.rmtree(OLD)
        with pytest.raises(dltensor.IoError, match="no longer has commit"):
            file["w"][...]


def test_a_mirror_that_ignores_the_commit_is_refused(hub, refused):
    hub.refs[OLD] = NEW
    assert f"from commit {NEW}" in refused("io", "inspect", f"hf://o/m/{SHARDS[0]}")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_listing_is_an_error(status, hub, model, refused):
    dltensor.save(f"{OLD}/w.zarr", model)
    hub.fault = lambda number: status if "/tree/" in hub.requests[number][0] else None
    message = refused("io", "inspect", "hf://o/m/w.zarr")
    assert str(status) in message
    assert "HF_TOKEN" in message


def test_a_file_needs_no_api(hub, dlt):
    hub.fault = lambda number: 403 if "/api/" in hub.requests[number][0] else None
    assert dlt("check", f"hf://o/m/{SHARDS[0]}").code == 0
    assert not hub.paths("/tree/")


def test_a_rate_limit_on_the_api_is_waited_out(hub, model, caplog):
    hub.fault, hub.fault_headers = {0: 429}.get, {"RateLimit": '"api";r=0;t=1'}
    assert_holds("hf://o/m", model)
    assert "waiting 1 s" in caplog.text


@pytest.mark.parametrize("refuses_head", [False, True])
def test_each_file_is_resolved_once(refuses_head, hub, web, model):
    hub.redirect_to, hub.binds_range, hub.refuses_head = web.url, True, refuses_head
    assert_holds("hf://o/m", model)
    assert [len(hub.paths(name)) for name in SHARDS] == [1 + refuses_head] * 3
    assert not any("Authorization" in headers for _, headers in web.requests)


@pytest.mark.parametrize(
    ("repository", "api", "files"),
    [
        ("hf://o/m", "models/o/m/revision/main", "o/m"),
        ("HF://models/o/m", "models/o/m/revision/main", "o/m"),
        ("hf://datasets/o/m@refs/pr/1", "datasets/o/m/revision/refs%2Fpr%2F1", "datasets/o/m"),
        ("hf://spaces/o/m@refs/tags/v", "spaces/o/m/revision/refs%2Ftags%2Fv", "spaces/o/m"),
        ("hf://kernels/o/m@a%2Fb", "kernels/o/m/revision/a%2Fb", "kernels/o/m"),
    ],
)
def test_each_kind_of_name(repository, api, files, hub):
    hub.refs |= dict.fromkeys(["refs/pr/1", "refs/tags/v", "a/b"], OLD)
    dltensor.open(f"{repository}/{SHARDS[0]}").close()
    assert set(hub.paths("")) == {f"/api/{api}", f"/{files}/resolve/{OLD}/{SHARDS[0]}"}


@pytest.mark.parametrize(
    ("url", "kind", "words"),
    [
        ("hf://buckets/o/m/w.npy", "unsupported", "buckets"),
        ("hf://o", "usage", "hf://OWNER/MODEL"),
        ("hf://o/m@nope/w.npy", "not_found", 'no revision "nope"'),
        ("hf://o/m/w.npy", "not_found", "404"),
    ],
)
def test_a_wrong_name_is_explained(url, kind, words, hub, refused):
    assert words in refused(kind, "inspect", url)


@pytest.mark.parametrize(("withheld", "sent"), [(False, "Bearer hush"), (True, None)])
def test_the_token_is_sent_unless_it_is_withheld(withheld, sent, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", withheld)
    dltensor.open("hf://o/m").close()
    assert {headers["Authorization"] for _, headers in hub.requests} == {sent}
