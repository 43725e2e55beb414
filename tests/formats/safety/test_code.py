"""The check `code`. No pickle here is ever loaded, and the worst that one names is `echo`."""

import argparse
import base64
import bz2
import collections
import datetime
import functools
import gzip
import io
import lzma
import os
import pathlib
import pickle
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import dltensor

SYSTEM = f"{os.system.__module__}.system"
WEIGHTS = {"w": np.arange(6, dtype="f4")}


class Calls:
    """Pickles as a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call

    def __call__(self):
        """Exist, since pickle takes only a callable for a function."""


class Settings:
    pass


ECHO = Calls(os.system, "echo hello")
UNSAFE = pickle.dumps(WEIGHTS | {"more": ECHO}, 2)


@pytest.fixture
def verdict(dlt):
    """Returns the status of `code`, having seen that the rest of the report agrees with it."""

    def run(path, content=None):
        if content is not None:
            Path(path).write_bytes(content)
        outcome = dlt("check", path, "--json")
        run.record = record = outcome.json
        status = record["checks"]["code"]["status"]
        assert any(each["kind"] == "unsafe" for each in record["problems"]) == (status == "failed")
        assert status != "failed" or outcome.code == 1
        assert (dlt("check", path, "--strict").code == 0) == (status == "passed"), record
        return status

    return run


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol(protocol, verdict):
    plain = [Path("runs/1"), datetime.date(2020, 1, 2), argparse.Namespace(lr=1), "os.system", {1}]
    assert verdict("m.pkl", pickle.dumps(WEIGHTS | {"plain": plain}, protocol)) == "passed"
    assert verdict("m.pkl", pickle.dumps(WEIGHTS | {"own": Settings()}, protocol)) == "not_checked"
    assert "Settings" in verdict.record["warnings"][0]
    assert verdict("m.pkl", pickle.dumps(WEIGHTS | {"more": ECHO}, protocol)) == "failed"
    assert SYSTEM in verdict.record["foreign_globals"]


@pytest.mark.parametrize(
    ("call", "status"),
    [
        (Calls(getattr, collections.OrderedDict, "fromkeys"), "passed"),
        (Calls(getattr, Settings, "forward"), "not_checked"),
        (Calls(getattr, collections.OrderedDict, "__init__"), "not_checked"),
        (Calls(getattr, collections.OrderedDict, Calls(str, "keys")), "not_checked"),
        (Calls(collections.defaultdict, getattr), "not_checked"),
        (Calls(Calls(dict)), "not_checked"),
        (Calls(pickle.loads, pickle.dumps([1])), "not_checked"),
        (Calls(getattr, collections.Counter.update, "__globals__"), "failed"),
        (Calls(Calls(getattr, Path("note"), "write_text"), "hello"), "failed"),
        (Calls(pathlib.Path.touch, Path("note")), "failed"),
        (Calls(getattr, np.ones(1), "tofile"), "failed"),
        (Calls(eval, "1 + 1"), "failed"),
        (Calls(open, "note"), "failed"),
        (functools.partial(os.system, "echo hello"), "failed"),
        (Calls(pickle.loads, Calls(base64.b64decode, base64.b64encode(UNSAFE))), "failed"),
        (Calls(collections.defaultdict, pickle.loads), "failed"),
    ],
)
def test_a_call_is_judged_with_its_arguments(call, status, verdict):
    assert verdict("m.pkl", pickle.dumps(WEIGHTS | {"more": call}, 4)) == status


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (UNSAFE[:-2], "failed"),
        (UNSAFE[:-1] + b"\xff", "failed"),
        (UNSAFE[:-1] + b"0N.", "failed"),
        (pickle.dumps(WEIGHTS) + UNSAFE, "failed"),
        (pickle.dumps(WEIGHTS) + pickle.dumps(ECHO, 0), "failed"),
        (b"\x80\x04\x8c\x04glob\x8c\x09os.system\x93\x8c\x04echo\x85R.", "failed"),
        (b"(S'echo'\nios\nsystem\n.", "failed"),
        (pickle.dumps(WEIGHTS) + b"PK\x03\x04", "not_checked"),
        (gzip.compress(UNSAFE)[:-6], "failed"),
        (UNSAFE[:20], "not_checked"),
        (pickle.dumps(WEIGHTS)[:-1], "not_checked"),
        (b"\x80\x02ccollections\nOrderedDict\n}b.", "not_checked"),
    ],
    ids=range(12),
)
def test_what_a_loader_would_reach_counts_whatever_the_result(content, status, verdict):
    assert verdict("m.pkl", content) == status


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("padding", [0, 5000])
def test_pickles_within_pickles(protocol, padding, verdict):
    inner = pickle.dumps([bytes(padding), ECHO], protocol)
    middle = pickle.dumps(Calls(pickle.load, Calls(io.BytesIO, inner)), protocol)
    assert verdict("m.pkl", pickle.dumps(Calls(pickle.loads, middle), protocol)) == "failed"
    assert SYSTEM in verdict.record["foreign_globals"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_torchs_own_files(is_zip, verdict):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    healthy = {"model": model, "adam": torch.optim.Adam(model.parameters()).state_dict()}
    torch.save(healthy, "m.pt", _use_new_zipfile_serialization=is_zip)
    assert verdict("m.pt") == "passed"
    assert verdict("m.pkl", pickle.dumps(model.state_dict())) == "passed"
    torch.save(healthy | {"more": ECHO}, "m.pt", _use_new_zipfile_serialization=is_zip)
    assert verdict("m.pt") == "failed"
    whole = Path("m.pt").read_bytes()
    assert verdict("m.pt", whole[:-40]) == "failed"
    assert verdict("m.pt", whole[: whole.index(b"echo hello") + 18]) in ("failed", "not_checked")


def test_numpys_files(verdict):
    for save, path in ((np.save, "m.npy"), (np.savez, "m.npz"), (np.savez_compressed, "m.npz")):
        save(path, np.array([ECHO], object))
        assert verdict(path) == "failed"
    np.savez("m.npz", np.array({"a": 1}), np.array([(1, "b")], "i4,O"), np.array(["c"]), **WEIGHTS)
    assert verdict("m.npz") == "passed"
    with open("m.npy", "wb") as file:
        np.save(file, np.ones(3))
        np.save(file, np.array({"a": 1}))
        np.save(file, np.array([(1, ECHO)], "i4,O"))
    assert verdict("m.npy") == "failed"
    np.save("m.npy", np.frombuffer(UNSAFE, "u1"))
    assert verdict("m.npy") == "passed"


@pytest.mark.parametrize("compress", [0, 3, "gzip", "xz"])
def test_joblibs_files(compress, verdict):
    joblib = pytest.importorskip("joblib")
    os.mkdir("m")
    dltensor.save("m/model.safetensors", WEIGHTS)
    arrays = [np.ones((3, 2)), np.array(["a", "bc"]), np.array([{}]), np.zeros(2, "i2,f8")]
    for last, status in ((1, "passed"), (ECHO, "failed"), (np.array([ECHO]), "failed")):
        joblib.dump([*arrays, last], "m/scaler.joblib", compress=compress)
        assert verdict("m") == status


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("training_args.bin", UNSAFE, "failed"),
        ("notes.txt", UNSAFE, "failed"),
        ("2_Dense/pytorch_model.bin", UNSAFE, "failed"),
        ("unzipped/data.pkl", UNSAFE, "failed"),
        *(("x.pkl.z", each.compress(UNSAFE), "failed") for each in (zlib, gzip, bz2, lzma)),
        ("training_args.bin", pickle.dumps(Settings()), "not_checked"),
        ("x.pkl", b"\x04\x22\x4d\x18", "not_checked"),
        ("openvino_model.bin", bytes(range(256)), "passed"),
        ("vocab.txt", b"code\n1\n.\n", "passed"),
        ("README.md", b"(Note) (if\nall is well\n", "passed"),
        ("README.md", b"(if all\nis well\n", "passed"),
        (".git/x.pkl", UNSAFE, "passed"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_the_other_files_of_a_model_folder(name, content, status, verdict):
    os.mkdir("m")
    dltensor.save("m/model.safetensors", WEIGHTS)
    Path("m", name).parent.mkdir(exist_ok=True)
    Path("m", name).write_bytes(content)
    Path("m/loop").symlink_to(".")
    assert verdict("m") == status
    assert status == "passed" or name in str(verdict.record)
    assert verdict("m/model.safetensors") == "passed"


def test_a_checkpoint_within_an_archive(verdict):
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", UNSAFE)
    with zipfile.ZipFile("m.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("policy.pth", inner.getvalue())
    assert verdict("m.zip") == "failed"


def test_an_npz_member_is_searched_whatever_its_name(dlt):
    np.save(member := io.BytesIO(), np.array([ECHO], object))
    np.savez("a.npz", **WEIGHTS)
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("extra", member.getvalue())
    assert dlt("check", "a.npz", "--json").json["checks"]["code"]["status"] == "failed"


def test_a_compressed_archive_beside_a_model_is_not_passed(dlt):
    os.mkdir("m")
    dltensor.save("m/model.safetensors", WEIGHTS)
    Path("m/old.tar.gz").write_bytes(gzip.compress(bytes(1024)))
    assert dlt("check", "m", "--json").json["checks"]["code"]["status"] == "not_checked"
