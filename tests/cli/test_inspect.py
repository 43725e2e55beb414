import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor_cli.render.folding import fold, shortened
from helpers import SAMPLES, on_a_terminal


def test_the_summary_comes_first(dlt):
    lines = dlt("inspect", SAMPLES / "tiny_model.safetensors").out.splitlines()
    assert [" ".join(line.split()) for line in lines[2:6]] == [
        "tensors 14, with 8,800 parameters",
        "dtypes bfloat16 14 KiB, float32 6.25 KiB, int64 256 B",
        "metadata format = pt",
        "step = 1200",
    ]
    assert "layers.[0-3].mlp.weight 4 bfloat16 64x16 8 KiB" in [" ".join(x.split()) for x in lines]


def test_all_unfolds(dlt):
    assert "layers.2.mlp.weight" in dlt("inspect", SAMPLES / "tiny_model.safetensors", "--all").out


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["l.10.w", "l.9.w", "l.11.w", "l.3.w"], ["l.[3,9-11].w"]),
        (["l.0.e.0", "l.0.e.1", "l.1.e.0", "l.1.e.1"], ["l.[0-1].e.[0-1]"]),
        (["l.0.e.0", "l.0.e.1", "l.1.e.0"], ["l.[0-1].e.0", "l.0.e.1"]),
        (["a", "b1"], ["a", "b1"]),
    ],
)
def test_a_folded_label_names_exactly_its_members(names, labels):
    assert [found.label for found in fold((name, 0) for name in names)] == labels


def test_layers_fold_only_where_they_agree(dlt):
    shapes = {0: (2, "f4"), 1: (2, "f4"), 2: (3, "f4"), 3: (2, "f2"), 4: (2, "f4")}
    dltensor.save("m.npz", {f"l.{n}": np.ones(*shape) for n, shape in shapes.items()})
    assert re.findall(r"^l\S+", dlt("inspect", "m.npz").out, re.M) == ["l.[0-1,4]", "l.2", "l.3"]


def test_marks(dlt):
    assert "5 (3 arg, 2 aux)" in dlt("inspect", SAMPLES / "convnet-0003.params").out
    assert re.search(r"csr, \d+ values \([\d.]+%\)", dlt("inspect", SAMPLES / "graph.npz").out)
    shared = np.ones(4)
    dltensor.save("tied.h5", {"embed": shared, "head": shared})
    shown = dlt("inspect", "tied.h5").out
    assert "2 (1 tied), with 4 parameters" in shown
    assert "tied to embed" in shown
    np.savez("mixed.npz", labels=["a"])
    assert re.search(r"labels +strings", dlt("inspect", "mixed.npz").out)


def test_json_has_one_line_for_each_path_even_after_a_failure(dlt):
    np.save("x.npy", np.ones((2, 3), "f2"))
    outcome = dlt("inspect", "gone", "x.npy", "--json")
    failure, report = (outcome._replace(out=line).json for line in outcome.out.splitlines())
    assert (outcome.code, failure["path"], failure["error"]["kind"]) == (2, "gone", "not_found")
    tensor = {"name": "x", "dtype": "float16", "shape": [2, 3], "stype": "dense", "nbytes": 12}
    tensor |= {"dims": None, "attributes": {}}
    expected = {"schema": 1, "path": "x.npy", "format": "npy", "metadata": {}, "others": []}
    assert report.items() >= (expected | {"tensors": [tensor]}).items()


def test_a_large_model_fits_one_screen():
    parts = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm"]
    parts += ["post_attention_layernorm"]
    names = [f"model.language_model.layers.{n}.{part}.weight" for n in range(34) for part in parts]
    dltensor.save("m.safetensors", {name: np.ones((12, 16), "f4") for name in names})
    lines = on_a_terminal("inspect", "m.safetensors", NO_COLOR="1").splitlines()
    assert (len(lines) <= 24, max(map(len, lines)) <= 80) == (True, True)
    assert "model.language_model.layers.[0-33]." in lines


def test_text_from_a_file_stays_text(dlt):
    name = "\x1b[2J[red]a\nb\u202e"
    dltensor.save("m.safetensors", {name: np.ones(1)}, metadata={"\x07": "\x1b]0;title"})
    coloured = on_a_terminal("inspect", "m.safetensors")
    assert "\x1b[1m" in coloured
    for shown in (dlt("inspect", "m.safetensors").out, re.sub(r"\x1b\[[\d;]*m", "", coloured)):
        assert r"\x1b[2J[red]a\nb\u202e" in shown
        assert not set(shown) & set("\x1b\x07\u202e")


def test_piped_output_is_never_cut(dlt):
    dltensor.save("m.safetensors", {"n" * 300: np.ones(1)}, metadata={"key": "v" * 300})
    shown = dlt("inspect", "m.safetensors").out
    assert ("n" * 300 + "  float64" in shown, "v" * 300 in shown) == (True, True)


@pytest.mark.parametrize("name", ["tiny_model.safetensors", "sparse.params", "x.npy"])
def test_listing_imports_no_numpy(name):
    np.save("x.npy", np.eye(2))
    dltensor.convert("x.npy", "sparse.params", stype="csr")
    path = name if Path(name).exists() else SAMPLES / name
    command = [sys.executable, "-X", "importtime", "-m", "dltensor_cli", "inspect", path]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "dltensor.formats.registry" in imports
    assert not re.search(r"\| +(numpy|h5py|ml_dtypes)\b", imports)


def test_one_long_name_does_not_widen_every_row(dlt):
    dltensor.save("m.npz", {"short": np.ones(1), **{f"c{n * 3}": np.ones(2) for n in range(99)}})
    short, folded = dlt("inspect", "m.npz").out.splitlines()[-2:]
    assert len(short) < 40
    assert shortened(folded).split()[:2] == ["c[0,3,6,...,294]", "99"]
