"""What the commands conclude, and how their screens fit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor_cli.terminal.screen import text_of, wrapped
from helpers import SAMPLES, on_a_terminal

MODEL = SAMPLES / "tiny_model.safetensors"


@pytest.fixture
def odd_model():
    chance = np.random.default_rng(0)
    tensors = {
        f"encoder.layer.{n}.attention.output.{part}.weight": chance.normal(0, n + 1, (60, 70))
        for n in range(3)
        for part in ("dense", "LayerNorm")
    }
    dense = [values for name, values in tensors.items() if "dense" in name]
    dense[0][41, 7], dense[1][[9, 3], [1, 50]], dense[2][59, 69] = -300, np.nan, np.inf
    tensors |= {"dead": np.zeros(5), "norm": np.ones(5), "ids": np.zeros(5, "i8")}
    tensors["pruned"] = np.where(chance.random((200, 200)) < 0.001, 1.0, 0)
    np.savez("m.npz", **{name: np.asfortranarray(values) for name, values in tensors.items()})


@pytest.mark.usefixtures("odd_model", "tiny_boxes")
def test_statistics_end_with_what_stands_out_and_where(dlt):
    found = dlt("inspect", "m.npz", "--stats", "--json").json["findings"]
    assert [(each["kind"], each["first_index"]) for each in found] == [
        ("nan", [3, 50]),
        ("inf", [59, 69]),
        ("outlier", [41, 7]),
        ("constant", None),
    ]
    lines = dlt("inspect", "m.npz", "--stats").out.splitlines()
    assert lines[-1] == '  "dead": all values are 0'
    assert 'dense.weight" at [41, 7]: -300 is 63 std from the mean' in lines[-2]
    assert "Nothing stands out" in dlt("inspect", "m.npz", "--stats", "-i", "norm").out
    problems = dlt("check", "m.npz", "--json").json["problems"]
    assert [problem["first_index"] for problem in problems] == [[3, 50], [59, 69]]
    assert "2 NaN in 4,200 values, the first NaN at [3, 50]" in problems[0]["message"]


@pytest.mark.parametrize("stype", ["csr", "csc", "coo", "row_sparse"])
def test_a_sparse_tensor_gives_its_stored_values_and_its_first_nan(stype, dlt):
    values = np.zeros((50, 40), "f4")
    values[np.arange(30) + 5, np.arange(30)[::-1]] = np.arange(1, 31)
    values[30, 4] = np.nan
    dltensor.save("m.npz", {"m": dltensor.MXTensor(values).tostype(stype)})
    assert dltensor.check("m.npz").problems[0].first_index == (30, 4)
    lines = dlt("show", "m.npz").out.splitlines()
    assert (lines[2].split(), len(lines)) == (["[5,", "29]", "1.0"], 23)
    found = dlt("show", "m.npz", "--all", "--json").json["stored_values"]
    assert found["indices"] == np.argwhere(values).tolist()


@pytest.mark.parametrize(
    ("key", "order"),
    [("max", "bca"), ("min", "cab"), ("absmax", "cba"), ("std", "cab"), ("nan", "d")],
)
def test_sorting_by_a_figure(key, order, dlt):
    np.savez("m.npz", d=[np.nan], a=[-1.0, 1], b=[5.0, 5], c=[-9.0, 2])
    tensors = dlt("inspect", "m.npz", "--sort", key, "--json").json["tensors"]
    assert "".join(tensor["name"] for tensor in tensors).startswith(order)


def test_plots_across_layers(dlt):
    pytest.importorskip("matplotlib")
    assert dlt("inspect", MODEL, "--sort", "max", "--plot", "p.svg").code == 0
    assert all(
        word in Path("p.svg").read_text() for word in ("layers.*.mlp.weight", "layer", "max")
    )
    quantized = SAMPLES / "tiny_model_fp8.safetensors"
    assert dlt("diff", MODEL, quantized, "--decode", "--ignore-dtype", "--plot", "d.svg").code == 1
    assert "relative L2 error" in Path("d.svg").read_text()
    assert "not written" in dlt("diff", MODEL, MODEL, "--plot", "none.svg").err
    np.savez("m.npz", **{"$odd{": np.ones(2), "nan": [np.nan]})
    assert dlt("inspect", "m.npz", "--plot", "bars.png")[::2] == (0, "")


def test_diff_says_a_repeated_finding_once(dlt):
    dltensor.convert(MODEL, "half.npz", dtype="f16")
    lines = [line.split() for line in dlt("diff", MODEL, "half.npz").out.splitlines()]
    assert [line[:4] for line in lines if "dtype" in line] == [
        ["5", "tensors", "dtype", "float32"],
        ["8", "tensors", "dtype", "bfloat16"],
    ]


def test_heat_maps_keep_an_outlier_and_use_the_datas_own_range(dlt):
    values = np.random.default_rng(0).normal(0, 0.02, (480, 780))
    values[100, 300] = -1.87
    np.save("w.npy", values)
    found = dlt("show", "w.npy", "--heatmap", "--json").json["heatmap"]
    assert found["statistic"] == "largest magnitude"
    assert np.array_equal(found["shown"], np.abs(values).reshape(24, 20, 78, 10).max((1, 3)))
    lines = dlt("show", "w.npy", "--heatmap", "--hist").out.splitlines()
    assert [(at, line.index("@")) for at, line in enumerate(lines[1:25]) if "@" in line] == [
        (5, 31)
    ]
    assert (lines[5].split()[-1], lines[25].split()[:2]) == ("80", ["^0", "^120"])
    assert "log scale" in lines[28]
    np.save("t.npy", np.linspace(-1, 27, 60).reshape(6, 10))
    shown = dlt("show", "t.npy", "--heatmap", "--hist").out
    assert re.search(r"\n-1 \[ .*@\] 27\n", shown)
    assert "log scale" not in shown


@pytest.mark.usefixtures("odd_model")
@pytest.mark.parametrize(
    "words",
    [
        "inspect m.npz --stats",
        "inspect m.npz --tree",
        "diff m.npz half.npz --ignore-dtype",
        "convert m.npz out.npz --dtype f32 -n",
        "check m.npz",
        "show m.npz 0.attention.output.dense --hist --heatmap",
        "formats",
        "devices",
    ],
)
def test_screens_fit_80_columns_with_one_line_for_each_row(words):
    dltensor.convert("m.npz", "half.npz", dtype="f16")
    lines = on_a_terminal(*words.split(), NO_COLOR="1").splitlines()
    assert len(lines) > 5
    assert max(len(line.rpartition("\r")[2]) for line in lines) <= 80
    assert not any(re.match(r" {20,}[-0-9]", line) for line in lines)


def test_long_lines_break_between_words():
    rows = wrapped(["  it ran at ", ("(0.154 GB/s)", "bold"), ", unbreakably-long-word"], 17)
    lines = ["".join(map(text_of, row)) for row in rows]
    assert lines == ["  it ran at", "    (0.154 GB/s),", "    unbreakably-long-word"]


def test_short_forms(dlt, refused):
    assert dlt(MODEL, "--tree") == dlt("inspect", MODEL, "--tree")
    assert "no such file" in refused("not_found", "absent.npz")
    assert dlt("help", "convert") == dlt("convert", "--help")
    assert not re.search(r"<str>|\{PATH|x>=", dlt("inspect", "--help").out)
    assert dlt("formats", "gguf").out.startswith("gguf: ")
    assert [row["name"] for row in dlt("formats", ".h5", "--json").json["formats"]] == ["hdf5"]
    assert "gguf" in refused("usage", "formats", "guf")
    assert dlt("show", MODEL, "EMBED").out.startswith("embed.weight: ")
    assert "one of these 4" in refused("usage", "show", MODEL, "mlp")


def test_quiet_leaves_warnings_errors_and_json(dlt):
    code, out, err = dlt("convert", MODEL, "out.npz", "--quiet")
    assert (code, out, err.startswith("warning: ")) == (0, "", True)
    assert dlt("-q", "check", MODEL) == (0, "", "")
    code, out, err = dlt("-q", "check", SAMPLES / "survey.h5")
    assert (code, out, "1 NaN" in err) == (1, "", True)
    assert dlt("inspect", "out.npz", "-q", "--json").json["format"] == "npz"
    assert dlt("inspect", "out.npz").out


@pytest.mark.parametrize("words", ["show m.npz em", "convert m.npz -i em", "diff m.npz b -x em"])
def test_tensor_names_are_completed(words):
    np.savez("m.npz", embed=[1], empty=[2], head=[3])
    asked = {"_DLT_COMPLETE": "complete_bash", "COMP_WORDS": f"dlt {words}"}
    asked["COMP_CWORD"] = str(len(words.split()))
    command = [Path(sys.executable).with_name("dlt")]
    done = subprocess.run(command, env=os.environ | asked, capture_output=True)
    assert done.stdout.split() == [b"embed", b"empty"]


def test_odd_values_and_names_mislead_nobody(dlt, refused):
    np.savez("m.npz", s=["text"], scale=[1e-320, 2e-320, 0])
    assert "not a tensor of numbers" in refused("usage", "show", "m.npz", "s")
    assert "|====@@@@    |" in dlt("show", "m.npz", "scale", "--heatmap").out
    marked = {"x@_FillValue": np.inf}
    dltensor.save("m.h5", {"x": np.array([1, np.inf, 2, -np.inf])}, metadata=marked)
    assert dltensor.inspect("m.h5", stats=True).findings[0].first_index == (3,)
