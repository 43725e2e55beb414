"""Outputs of several files: shards, folders of tensors, and stores."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files import syscalls
from helpers import assert_holds, kinds, read_all

OLD = {name: np.full(100, at, "f4") for at, name in enumerate("abcd")}
NEW = {name: -values - 1 for name, values in OLD.items()}
FORMS = {
    "file": ("out.safetensors", {}),
    "shards": ("out/", {"shard_size": 800}),
    "tensors": ("out/", {"to_format": "npy"}),
    "store": ("out.zarr", {}),
}


@pytest.fixture(autouse=True)
def _inputs():
    np.savez("old.npz", **OLD)
    np.savez("new.npz", **NEW)


def hidden():
    return [str(path) for path in Path().rglob(".*")]


def test_shards_and_their_index_are_named_as_transformers_expects():
    report = dltensor.save("m/", {"big": np.ones(300, "f4"), **OLD}, shard_size="0.8KB")
    names = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 2, 3, 3)]
    assert json.loads(Path("m/model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 2800},
        "weight_map": dict(zip(["big", *OLD], names, strict=True)),
    }
    assert report.outputs == [f"m/{name}" for name in sorted(os.listdir("m"))]
    with dltensor.open(f"m/{names[-1]}") as shard:
        assert shard.metadata == {"format": "pt"}
    dltensor.convert("old.npz", "m", shard_size="1GB", to_format="torch")
    assert {"pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"} < {*os.listdir("m")}


@pytest.mark.parametrize("path", [".", "m.pt", "m.pt.index.json"])
def test_merging_is_converting(path):
    dltensor.convert("old.npz", "m.pt", shard_size=400)
    dltensor.convert(path, "merged.h5")
    assert_holds("merged.h5", OLD)


def test_tied_tensors_share_a_torch_shard():
    report = dltensor.save("m.pt", OLD | {"head": OLD["a"]}, shard_size=400)
    homes = json.loads(Path("m.pt.index.json").read_text())["weight_map"]
    assert (homes["head"], kinds(report)) == (homes["a"], [])


def test_force_removes_what_is_left_of_the_old_set_and_nothing_else(refused, dlt):
    dltensor.convert("old.npz", "m/", shard_size=400)
    dltensor.convert("old.npz", "m/model.safetensors")
    bystanders = ["config.json", "other-00001-of-00002.safetensors"]
    for name in bystanders:
        Path("m", name).write_text("mine")
    assert "--force" in refused("exists", "convert", "new.npz", "m/", "--shard-size", "800")
    record = dlt("convert", "new.npz", "m/", "--shard-size", "800", "-f", "--json").json
    outputs = record["outputs"]
    assert (len(record["removed"]), record["removed"][-1]) == (5, "m/model.safetensors")
    assert sorted(os.listdir("m")) == sorted([*map(os.path.basename, outputs), *bystanders])
    assert_holds("m", NEW)


def test_a_set_can_be_its_own_output():
    dltensor.convert("old.npz", "m/", shard_size=800)
    dltensor.convert("m", "m", shard_size=1600, dtype="float64", force=True)
    assert_holds("m", {name: values.astype("f8") for name, values in OLD.items()})
    assert (len(os.listdir("m")), hidden()) == (3, [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["o.h5", "--shard-size", "1MB"], "safetensors and torch"),
        (["o.pt", "--shard-size", "0"], "more than 0"),
        (["o.pt", "--chunks", "4"], "no chunks"),
        (["o.zarr", "--chunks", "0x4"], "1 or more"),
        (["o.onnx"], ".pb"),
        (["o.keras"], ".h5"),
    ],
)
def test_refusals(options, words, refused):
    assert words in refused("usage", "convert", "old.npz", *options)


@pytest.mark.parametrize("kind", ["npy", "raw", "onnx"])
def test_a_folder_has_safe_file_names_and_keeps_the_true_ones(kind, refused):
    names = [
        "../up",
        "/abs",
        "a/b",
        "a:b",
        "A_B",
        "a_b",
        "",
        ".",
        "-rf",
        "=1+1",
        "nul",
        "\x1b[0m\n",
    ]
    tensors = {name: np.full((1, 2), at, "f2") for at, name in enumerate([*names, "x" * 999])}
    dltensor.save("in.safetensors", tensors)
    assert "OUT/" in refused("unsupported", "convert", "in.safetensors", "o", "--to", kind)
    dltensor.convert("in.safetensors", "o/", to_format=kind, verify=True)
    files = os.listdir("o")
    assert len({name.lower() for name in files}) == len(tensors) + 1
    assert all(name[0] not in ".-=" and name.isprintable() and len(name) < 255 for name in files)
    assert list(read_all("o")) == list(tensors)
    assert_holds("o", tensors)


def test_a_plain_folder_of_npy_files_and_a_training_folder():
    os.mkdir("arrays")
    for name, values in OLD.items():
        np.save(f"arrays/{name}.npy", values)
    assert_holds("arrays", OLD)
    os.mkdir("run")
    for name in ("weights.pt", "optimizer.pt", "training_args.bin"):
        dltensor.save(f"run/{name}", OLD if name == "weights.pt" else NEW)
    Path("run/vocab.txt").write_text("1\n2\n")
    assert_holds("run", OLD)


def test_force_never_deletes_a_folder_that_is_not_a_store(refused):
    os.mkdir("out.zarr")
    dltensor.convert("old.npz", "out.zarr")  # an empty one is no loss
    os.remove("out.zarr/zarr.json")
    assert "not a zarr store" in refused("exists", "convert", "new.npz", "out.zarr", "-f")
    assert len(os.listdir("out.zarr")) == 4


def test_standard_input_and_output(monkeypatch, capsysbinary):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x,y\n1,2\n3,4\n")))
    dltensor.convert("-", "-", to_format="npy", transpose="1,0")
    assert np.load(io.BytesIO(capsysbinary.readouterr().out)).tolist() == [[1, 3], [2, 4]]


def test_to_may_name_a_kind_of_text(dlt, refused):
    np.save("x.npy", [[1, 2]])
    dltensor.convert("x.npy", "table", to_format="tsv")
    dltensor.convert("x.npy", "tables/", to_format="tsv")
    assert Path("table").read_text() == Path("tables/x.tsv").read_text() == "1\t2\n"
    assert "--to tsv" in refused("usage", "convert", "x.npy", "x.csv", "--delimiter", ";")


@pytest.mark.parametrize(("path", "options"), FORMS.values(), ids=list(FORMS))
@pytest.mark.parametrize("force", [False, True])
def test_two_conversions_that_race(path, options, force):
    def other_run(*_):
        if not os.path.exists(path):
            dltensor.convert("old.npz", path, **options)

    try:
        dltensor.convert("new.npz", path, progress=other_run, force=force, threads=1, **options)
    except dltensor.ExistsError:
        assert not force
        assert_holds(path, OLD)
    else:
        assert force
        assert_holds(path, NEW)
    assert hidden() == []


def test_the_later_of_two_runs_into_a_new_folder_replaces_only_the_set():
    def other_run(*_):
        if not os.path.exists("m"):
            dltensor.convert("old.npz", "m/", shard_size=400)
            Path("m/config.json").write_text("mine")

    report = dltensor.convert(
        "new.npz", "m/", shard_size=800, force=True, threads=1, progress=other_run
    )
    assert_holds("m", NEW)
    assert (len(report.removed), len(os.listdir("m")), hidden()) == (4, 4, [])


@pytest.mark.parametrize(("path", "options"), FORMS.values(), ids=list(FORMS))
@pytest.mark.parametrize("fault", ["full", "shrinks", "interrupt"])
@pytest.mark.parametrize("calls", [syscalls.SUPPORTED, set()], ids=["native", "portable"])
def test_the_old_output_survives_a_failure(path, options, fault, calls, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    def fail(*_):
        if fault == "interrupt":
            raise KeyboardInterrupt
        monkeypatch.setattr(syscalls, "write_at", full_disk) if fault == "full" else os.truncate(
            "new.npz", 9
        )

    monkeypatch.setattr(syscalls, "SUPPORTED", calls)
    dltensor.convert("new.npz", path, **options)
    dltensor.convert("old.npz", path, force=True, **options)
    with pytest.raises((dltensor.IoError, dltensor.TruncatedError, KeyboardInterrupt)):
        dltensor.convert("new.npz", path, progress=fail, force=True, threads=1, **options)
    assert_holds(path, OLD)
    assert hidden() == []


# Signals a forked conversion just before each change that it makes to the disk, in turn.
AT_EVERY_STEP = """
import json, os, signal, sys
import dltensor
from dltensor_cli.main import main
path, options, number = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
flags = [f"--{k.replace('_format', '').replace('_', '-')}={v}" for k, v in options.items()]
os.fsync = lambda fd: None
outcomes = set()
for step in range(999):
    dltensor.convert("old.npz", path, force=True, threads=1, **options)
    assert not [n for _, *lists in os.walk(".") for names in lists for n in names if n[0] == "."]
    if not (child := os.fork()):
        left = [step]
        def count(event, args):
            writes = event == "open" and isinstance(args[2], int) and args[2] & os.O_CREAT
            if writes or event in ("os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir"):
                left[0] -= 1
                if left[0] == -1:
                    os.kill(os.getpid(), number)
        sys.addaudithook(count)
        sys.argv[1:] = ["convert", "new.npz", path, "-f", "--threads=1", *flags]
        sys.stdout = sys.stderr = open(os.devnull, "w")
        main()
    status = os.waitpid(child, 0)[1]
    same = [name for name in ("old", "new") if dltensor.diff(path, name + ".npz").same]
    assert same, step
    outcomes.update(same)
    if number != signal.SIGKILL:
        assert not [n for _, names, _ in os.walk(".") for n in names if n[0] == "."], step
    if not status:
        break
print(*sorted(outcomes), step > 3)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("path", "options"), FORMS.values(), ids=list(FORMS))
@pytest.mark.parametrize("number", [9, 15], ids=["SIGKILL", "SIGTERM"])
def test_a_signal_at_any_step_leaves_the_old_or_the_new(path, options, number):
    command = [sys.executable, "-B", "-c", AT_EVERY_STEP, path, json.dumps(options), str(number)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.stdout == "new old True\n", done.stderr
