import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from dltensor.bench import timing
from dltensor.files import syscalls
from dltensor.memory.devices import backend_for
from helpers import SAMPLES, needs_device

SMALL = ("--sizes", "4KiB,40001")
MODEL = SAMPLES / "tiny_model.safetensors"
# As the first release writes it. Every later one must still compare against it.
SCHEMA_1 = {
    "schema": 1,
    "machine": {"cpu": "Another", "cores": 1, "kernels": "avx2"},
    "results": [
        {"kind": "copy", "case": "contiguous", "source": "cpu", "target": "cpu", "stype": "dense"}
        | {"nbytes": 4096, "threads": 1, "samples_ns": [1e12] * 5, "median_ns": 1e12}
    ],
}


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    for name in ("_SAMPLE_NS", "_CASE_WALL_NS"):
        monkeypatch.setattr(timing, name, 20_000)


def results(dlt, *args):
    report = dlt("bench", *args, "--json", "--rounds", 1).json
    assert report["machine"]["cores"] >= 1
    for row in report["results"]:
        assert len(row["samples_ns"]) >= 5
        assert row["median_ns"] == statistics.median(row["samples_ns"])
        is_latency = row["case"] in ("allocate", "free", "dlpack")
        rate = None if is_latency else row["nbytes"] * 1e9 / row["median_ns"]
        assert row["bytes_per_second"] == rate
    return report["results"]


def test_allocation_touch_and_free_are_apart(device, dlt):
    rows = results(dlt, "alloc", "--device", device, *SMALL)
    strategies = {"unpooled", "page", "power_of_two", "arena"}
    strategies |= {"numpy.empty"} if device == "cpu" else set()
    assert {(row["device"], row["strategy"], row["case"], row["nbytes"]) for row in rows} == {
        (device, strategy, case, nbytes)
        for strategy in strategies
        for case in ("allocate", "first_touch", "free")
        for nbytes in (4096, 40001)
    }


def test_copies(device, dlt):
    rows = results(dlt, "copy", "--device", device, "--threads", 2, "--density", 0.1, *SMALL)
    pairs = {(row["source"], row["target"]) for row in rows if row["case"] == "contiguous"}
    assert pairs == {(a, b) for a in ("cpu", device) for b in ("cpu", device)}
    assert {row["case"] for row in rows} == {
        "contiguous",
        "read",
        "write",
        "transposed",
        "dlpack",
        "sparse",
        "convert",
    }
    assert {row["stype"] for row in rows} == {"dense", "csr", "row_sparse"}


def test_a_copy_that_does_nothing_gets_no_figure(monkeypatch, refused):
    monkeypatch.setattr(backend_for("cpu"), "copy", lambda *_: None)
    assert "wrong values" in refused("internal", "bench", "copy", "--device", "cpu", *SMALL)


def test_casts_stand_beside_numpys(dlt, monkeypatch):
    rows = results(dlt, "cast", "--sizes", "4KiB")
    assert [row["kernels"] for row in rows if row["case"] == "float32_to_float16"][1:] == ["astype"]
    monkeypatch.setenv("DLT_KERNELS", "numpy")
    assert "Skipped float32 to float16 by SIMD" in dlt("bench", "cast", "--sizes", "4KiB").out


@pytest.fixture
def _small_ceiling(monkeypatch):
    monkeypatch.setattr("dltensor.bench.load._CEILING_BYTES", 1)
    monkeypatch.setattr("dltensor.bench.run.last_level_cache_nbytes", lambda: 1 << 14)


@pytest.mark.usefixtures("_small_ceiling")
def test_loading_ends_with_the_bottleneck(device, dlt):
    rows = results(dlt, "load", MODEL, "--device", device)
    assert {row["case"] for row in rows} == {"read", "mmap", "load", "first_touch", "copy"}
    assert (
        dlt("bench", "load", MODEL, "--device", device)
        .out.splitlines()[-1]
        .startswith("Bottleneck: ")
    )


@pytest.mark.usefixtures("_small_ceiling")
@pytest.mark.parametrize("calls", [syscalls.SUPPORTED | {"posix_fadvise"}, set()])
def test_a_file_that_stays_cached_is_never_called_cold(calls, dlt, monkeypatch):
    monkeypatch.setattr(syscalls, "SUPPORTED", calls)
    monkeypatch.setattr("os.posix_fadvise", lambda *_: None, raising=False)
    Path("m").write_bytes(MODEL.read_bytes())
    report = dlt("bench", "load", "m", "--json").json
    assert "cold" not in {row.get("cache") for row in report["results"]}
    assert [skip["case"] for skip in report["skipped"]] == ["cold read", "cold mmap", "cold load"]


def test_the_bare_command_draws_bars_and_states_its_method(dlt):
    outcome = dlt("bench", *SMALL)
    opening = outcome.out.split("\n\n")[1].splitlines()
    headings = ["memory", "first touch", "pool", "float32 to", "devices"]
    assert [line[:13].strip() for line in opening] == headings
    for words in ("Allocation on cpu", "Casts on one thread", "█", "memory group", "Method:"):
        assert words in outcome.out
    assert "under 4 times" in outcome.err


def test_an_opencl_device_that_is_the_cpu_says_so(dlt):
    is_cpu = backend_for(needs_device("opencl:0")).is_cpu
    assert ("opencl:0 (CPU)" in dlt("bench", "alloc", "--device", "opencl:0", *SMALL).out) == is_cpu


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_comparing_with_a_stored_run(encoding, dlt):
    Path("old.json").write_text(json.dumps(SCHEMA_1), encoding)
    args = ("copy", "--device", "cpu", "--threads", 1, "--compare", "old.json", *SMALL)
    (row,) = [row for row in results(dlt, *args) if row["compared"]]
    assert row["compared"]["speedup"] == 1e12 / row["median_ns"]
    outcome = dlt("bench", *args)
    assert ("against the old" in outcome.out, "differs in: cpu" in outcome.err) == (True, True)


@pytest.mark.parametrize(("name", "start"), [("p.png", b"\x89PNG"), ("p.svg", b"<?xml")])
def test_plots(name, start, dlt):
    pytest.importorskip("matplotlib")
    assert dlt("bench", "--device", "cpu", "--plot", name, *SMALL).code == 0
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("kind", "args", "words"),
    [
        ("device", ["copy", "--sizes", "900TiB"], "900 TiB will not fit"),
        ("usage", ["copy", "--sizes", "4KiB,big"], '"big" is not a size'),
        ("usage", ["copy", "--sizes", "0"], "at least 1"),
        ("device", ["--device", "cuda:99"], "not available"),
        ("damaged", ["--compare", MODEL], "not the output"),
        ("damaged", ["--compare", "old.json"], "it has no 'samples_ns'"),
        ("not_found", ["--compare", "gone.json"], "no such file"),
        ("usage", ["--plot", "p.gif"], ".png or .svg"),
        ("usage", ["load"], "PATH"),
        ("usage", ["convert"], "PATH"),
        ("usage", ["--max-slowdown", "2"], "needs --compare"),
        ("usage", ["--rounds", "0"], "1 or more"),
        ("usage", ["speed"], "alloc, copy"),
        ("usage", ["--density", "2"], "at most 1"),
    ],
)
def test_refusals_come_before_measuring(kind, args, words, refused, monkeypatch):
    monkeypatch.setattr(timing.Timer, "measure", lambda *_: pytest.fail("measured"))
    Path("old.json").write_text('{"results": [{}]}')
    assert words in refused(kind, "bench", *args)


def test_kinds_of_host_memory_are_one_copy(dlt):
    rows = results(dlt, "copy", "--sizes", "4KiB")
    assert "cpu_shared" not in {row[end] for row in rows for end in ("source", "target")}


@pytest.mark.parametrize(("factor", "most", "code"), [(1e-6, 2, 1), (1e-6, 1e9, 0), (1e6, 2, 0)])
def test_a_gate_for_ci(factor, most, code, dlt):
    args = ("bench", "cast", "--sizes", "4KiB", "--json")
    old = dlt(*args).json
    for row in old["results"]:
        assert len(row["rounds_ns"]) == 5
        row |= {key: [ns * factor for ns in row[key]] for key in ("rounds_ns", "samples_ns")}
    Path("old.json").write_text(json.dumps(old))
    outcome = dlt(*args, "--compare", "old.json", "--max-slowdown", most)
    assert (outcome.code, outcome.json["too_slow"]) == (code, bool(code))


def test_a_gate_that_compares_nothing_does_not_pass(refused):
    Path("old.json").write_text(json.dumps(SCHEMA_1))
    args = ("cast", "--sizes", "4KiB", "--compare", "old.json", "--max-slowdown", 2)
    assert "none of these cases" in refused("usage", "bench", *args)


def test_converting_the_users_file(dlt):
    np.save("m.npy", np.zeros((300, 100), "f4"))
    report = dlt("bench", "convert", "m.npy", "--sizes", "40000", "--json", "--rounds", 1).json
    rows = {(row["format"], row["codec"], row["case"]): row for row in report["results"]}
    assert {row["nbytes"] for row in rows.values()} == {40000}
    assert rows["npy", "none", "write"]["file_nbytes"] == 40128
    assert rows["npz", "gzip", "read"]["file_nbytes"] < 1000
    assert "scipy" in {skipped["case"] for skipped in report["skipped"]}


def test_markdown(dlt):
    lines = dlt("bench", "cast", "--sizes", "4KiB", "--markdown").out.splitlines()
    table = [line for line in lines if line.startswith("|")]
    assert (len(table), len({line.count("|") for line in table})) == (11, 1)
    assert table[2].startswith("| float32 to float16 | 4 KiB | ")


def test_devices_describes_the_processor(dlt):
    report = dlt("devices", "--json").json
    assert report["devices"][0]["dlpack"] == {"device_type": 1, "device_id": 0}
    assert report["cpu"]["cores"] >= 1
    assert "kDLCUDA 2,0" in dlt("devices").out
