"""Folders of ranks give whole tensors, and a lost or spoiled file is an error that names it."""

import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import assert_results_and_refusals
from dltensor.files.source import LocalFile
from helpers import assert_holds, assert_same_bits, flip_byte, read_all

SAMPLES = Path(__file__).parent / "samples"
# For each sample: its format, its ranks, and a file of its last rank.
CASES = {
    "dcp-mesh": ("dcp", 4, "__3_0.distcp"),
    "dcp-safetensors": ("dcp", 3, "shard-00002-model-00001-of-00001.safetensors"),
    "deepspeed-zero2": (
        "deepspeed",
        3,
        "global_step2/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt",
    ),
    "deepspeed-zero3": ("deepspeed", 3, "global_step2/zero_pp_rank_2_mp_rank_00_model_states.pt"),
    "orbax-ocdbt": ("orbax", None, "manifest.ocdbt"),
    "ranks-mesh": ("torch", 4, "model_world_size_4_rank_3.pt"),
    "ranks-sharded-tensor": ("torch", 2, "model_world_size_2_rank_1.pt"),
    "tensorflow-partitioned": ("tensorflow", None, "model.ckpt-100.data-00000-of-00001"),
}


def copied(name):
    if name.startswith("orbax"):
        pytest.importorskip("tensorstore")
        pytest.importorskip("numcodecs")
    shutil.copytree(SAMPLES / name / "checkpoint", "run")
    return read_all(SAMPLES / name / "want.safetensors")


def assert_has(path, want):
    with dltensor.open(path) as file:
        for name, values in want.items():
            assert_same_bits(file[name][...], values)


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", CASES)
def test_tensors_come_out_whole(name):
    want, listing = copied(name), dltensor.inspect("run")
    assert (listing.format, listing.ranks) == CASES[name][:2]
    dltensor.convert("run", "whole.safetensors", verify=True)
    assert_has("whole.safetensors", want)
    assert dltensor.check("run").ok
    with dltensor.open("run") as file:
        for key, values in (item for item in want.items() if item[1].ndim == 2):
            assert_same_bits(file[key][1:-1, ::-2], values[1:-1, ::-2])


@pytest.mark.parametrize("name", [name for name in CASES if name != "dcp-safetensors"])
def test_they_are_read_from_a_web_server(name, web):
    want, glob = copied(name), CASES[name][2][:-4] + "*.pt" if name.startswith("ranks") else ""
    assert_has(f"{web.url}/run/{glob}", want)


@pytest.mark.parametrize("name", CASES)
def test_a_short_or_missing_file_is_named(name, dlt):
    copied(name)
    file = Path("run", CASES[name][2])
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    for _ in ("short", "missing"):
        outcome = dlt("convert", "run", "out.safetensors")
        assert (outcome.code, file.name[:11] in outcome.err) == (2, True), outcome.err
        assert dlt("check", "run").code == 1
        file.unlink(missing_ok=True)
    assert not Path("out.safetensors").exists()


@pytest.mark.parametrize("name", [name for name in CASES if name != "orbax-ocdbt"])
def test_altered_files_end_in_a_result_or_our_error(name):
    copied(name)
    chance, files = np.random.default_rng(0), sorted(filter(Path.is_file, Path("run").rglob("*")))

    def attempts():
        for _ in range(60):
            whole = (file := files[chance.integers(len(files))]).read_bytes()
            flip_byte(file, chance.integers(len(whole)))
            yield lambda: read_all("run")
            file.write_bytes(whole)

    assert_results_and_refusals(attempts())


def test_replicas_that_differ_are_an_error(refused):
    copied("ranks-mesh")
    shutil.copytree(SAMPLES / "ranks-mesh" / "drifted", "run", dirs_exist_ok=True)
    assert "rank_3.pt" in refused("damaged", "convert", "run", "out.npz")


def test_a_fork_that_tensorstore_would_abort_gets_an_error(monkeypatch):
    copied("orbax-ocdbt")
    with dltensor.open("run") as file:
        monkeypatch.setattr("os.getpid", lambda: -1)
        with pytest.raises(dltensor.UnsupportedError, match="use spawn"):
            file[next(iter(file))][...]


def test_a_leaf_whose_name_is_not_unicode_is_missing(refused):
    copied("orbax-ocdbt")
    tree = Path("run/_METADATA")
    tree.chmod(0o600)
    tree.write_text(tree.read_text().replace('"key": "', '"key": "\\ud800', 1))
    assert "its array is missing" in refused("not_found", "inspect", "run")


def test_one_rank_points_to_its_folder(refused):
    copied("dcp-mesh")
    assert "its folder: run" in refused("usage", "inspect", "run/__0_0.distcp")
    rank = SAMPLES / "ranks-mesh" / "checkpoint" / CASES["ranks-mesh"][2]
    assert str(rank.parent) in dltensor.inspect(rank).warnings[-1]


def test_listing_and_selecting_open_only_what_they_need(monkeypatch):
    want, opened, real = copied("dcp-mesh"), [], LocalFile.__init__
    monkeypatch.setattr(LocalFile, "__init__", lambda *args: opened.append(args[1]) or real(*args))
    assert len(dltensor.inspect("run").tensors) == len(want)
    dltensor.convert("run", "out.npz", dry_run=True)
    assert not [path for path in opened if path.endswith(".distcp")]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("global_step2/layer_0_expert_1_mp_rank_00_model_states.pt", "experts"),
        ("global_step2/mp_rank_01_model_states.pt", "model parallelism"),
        ("latest_checkpointed_iteration.txt", "Megatron"),
    ],
)
def test_unknown_layouts_are_refused_by_name(name, words, refused):
    copied("deepspeed-zero2")
    Path("run", name).touch()
    assert words in refused("unsupported", "inspect", "run")


def test_a_lost_chunk_of_orbax_is_no_fill_value(refused):
    zarr = pytest.importorskip("zarr")
    for step in (9, 10):
        zarr.create_array(
            f"run/{step}/default/w", data=np.arange(1, 5) * step, chunks=(2,), zarr_format=2
        )
        Path(f"run/{step}/_CHECKPOINT_METADATA").write_text('{"item_handlers": {"default": ""}}')
        Path(f"run/{step}/default/_METADATA").write_text(
            '{"store_array_data_equal_to_fill_value": true, "tree_metadata": {"w": '
            '{"key_metadata": [{"key": "w"}], "value_metadata": {"value_type": "jax.Array"}}}}'
        )
    assert_holds("run", {"w": np.arange(1, 5) * 10})
    assert "run/10" in dltensor.inspect("run").warnings[0]
    Path("run/10/default/w/1").unlink()
    assert "w/1 is missing" in refused("damaged", "convert", "run", "out.npz")


class Named:
    """Pickles as an object of one of torch's classes, with the attributes of an older release."""

    def __init__(self, kind, **state):
        self.kind, self.state = kind, state

    def __reduce__(self):
        return STAND_INS[self.kind], (), self.state


STAND_INS = {}


@pytest.fixture
def older_torch(monkeypatch):
    """Gives a function that saves one rank's DTensor."""
    torch = pytest.importorskip("torch")
    module = types.ModuleType("older")
    monkeypatch.setitem(sys.modules, "older", module)
    for kind in ("DTensor", "DTensorSpec", "DeviceMesh", "Shard", "Partial", "_MeshLayout"):
        STAND_INS[kind] = type(kind, (), {"__module__": "older"})
        setattr(module, kind, STAND_INS[kind])

    class Piece(Named):
        def __reduce__(self):
            args = (STAND_INS["DTensor"], torch.float32, (7, 2), (2, 1))
            rebuild = torch._utils._rebuild_wrapper_subclass
            return torch._tensor._rebuild_from_type_v2, (rebuild, args[0], args, (None, self.state))

    def save(rank, mesh, placement="Shard"):
        mesh = Named("DeviceMesh", _coordinate_on_dim=[rank], **mesh)
        spec = Named("DTensorSpec", mesh=mesh, placements=(Named(placement, dim=0),))
        local = torch.arange(14.0).reshape(7, 2)[3 * rank : 3 * rank + 3].clone()
        state = {"w": Piece("", _local_tensor=local, _spec=spec), "seen": torch.tensor(rank)}
        torch.save(state, f"rank{rank}.pt")

    return torch, save


@pytest.mark.parametrize("form", ["mesh", "_mesh", "_layout"])
def test_the_meshes_of_older_releases(form, older_torch, refused):
    torch, save = older_torch
    mesh = (
        Named("_MeshLayout", shape=((3, 1),), stride=((1, 1),))
        if form == "_layout"
        else torch.arange(3)
    )
    for rank in range(3):
        save(rank, {form: mesh})
    assert_holds(".", {"w": np.arange(14, dtype="f4").reshape(7, 2), "seen": np.array(0)})
    assert '"seen"' in dltensor.inspect(".").warnings[0]
    Path("rank2.pt").unlink()
    assert "rank2.pt" in refused("not_found", "inspect", ".")
    save(2, {form: mesh}, "Partial")
    assert "Partial" in refused("unsupported", "inspect", ".")


def test_plain_tensors_in_rank_files_are_not_guessed_at(refused):
    for rank in range(2):
        dltensor.save(f"model_rank_{rank}.pt", {"w": np.full(2, rank)})
    assert "--concat" in refused("usage", "inspect", ".")


@pytest.mark.filterwarnings("ignore")
def test_what_torch_saves_now(dlt):
    torch, dcp = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    weight = torch.arange(12.0).reshape(3, 4)
    state = {"model": {"w": weight.T, "b": weight[0]}, "optim": {"m": weight, "lr": 0.1}}
    dcp.save(state, checkpoint_id="run", no_dist=True)
    assert dltensor.inspect("run").parts == {"model": 64, "optim": 48}
    assert dltensor.check("run").checks["code"].status == "passed"
    assert dlt("convert", "run", "out/", "-i", "model.*", "--rename", r"s/^model\.//").code == 0
    assert_holds("out", {"w": weight.T.numpy(), "b": weight[0].numpy()})
