"""The manual's examples run, and it names all that is public."""

import os
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor_cli.main import COMMANDS
from helpers import ROOT, SAMPLES, assert_same_bits, numpy_dtype, read_all

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def _samples():
    os.symlink(SAMPLES, "sample_data")


def sample(name, dtype=None):
    """A sample's tensors, with its floats cast by numpy."""
    tensors = read_all(SAMPLES / name)
    floats = [key for key, values in tensors.items() if dtype and values.dtype.kind in "fV"]
    return tensors | {key: tensors[key].astype(numpy_dtype(dtype)) for key in floats}


def like(tensors):
    """For random values, of which only the dtype and shape can be known."""
    return {name: (values.dtype, values.shape) for name, values in tensors.items()}


def expected_outputs():
    """What each file must hold that an example writes."""
    model, net = sample("tiny_model.safetensors"), sample("convnet-0003.params")
    wide, survey = sample("tiny_model.safetensors", "float32"), sample("survey.h5", "bfloat16")
    january = sample("survey.h5")["grid/temperature"][0].T
    links, layer = sample("graph.npz")["adjacency"].astype("f8"), (np.dtype("f4"), (8, 64))
    norms = {name: values for name, values in wide.items() if "norm" in name}
    plain = sample("survey.h5")
    return {
        "mean.safetensors": model,
        "twice.h5": {name: np.concatenate([values, values]) for name, values in plain.items()},
        "edited.safetensors": {
            "fused": np.concatenate([model[f"layers.0.{n}.weight"] for n in ("attention", "mlp")]),
            "head": model["embed.weight"][:80].T.astype("f2"),
            "norm": model["layers.0.norm.weight"] + 1,
        },
        "convnet.npz": net,
        "net.h5": {name.partition(":")[2]: values for name, values in net.items()},
        "layer.safetensors": {
            "w": (numpy_dtype("bfloat16"), (1024, 768)),
            "b": (np.dtype("f4"), (768,)),
            "step": (np.dtype("i8"), ()),
        },
        "stand_in.npz": like(model),
        "survey.npz": survey,
        "both.h5": {"t": survey["grid/temperature"], "b": np.ones(3)},
        "net.params": {"arg:w": np.full((4, 6), 0.5, "f4"), "aux:mean": np.zeros(6, "f4")},
        "half.pt": sample("tiny_model.safetensors", "float16") | norms,
        "half": sample("tiny_model.safetensors", "bfloat16"),
        "last.ckpt": {"state_dict.fc.weight": layer, "optimizer.0.exp_avg": layer},
        "weights.safetensors": {"fc.weight": layer},
        "weights.gguf": {"fc.weight": layer},
        "sharded": model,
        "everything.h5": model | {"fc.weight": layer},
        "january.csv": {"january": january.astype("f8")},
        "january.raw": january.astype("f4").tobytes(),
        "arrays": {name: values for name, values in wide.items() if ".mlp." in name},
        **{name: {"links": links} for name in ("links.mtx", "links.npz", "links.mat")},
    }


def assert_outputs_are_right():
    outputs, expected = set(os.listdir()) - {"sample_data"}, expected_outputs()
    assert outputs <= expected.keys(), "say in expected_outputs what the new example writes"
    for path in outputs:
        if isinstance(expected[path], bytes):
            assert Path(path).read_bytes() == expected[path]
            continue
        found = read_all(path)
        assert found.keys() == expected[path].keys(), path
        for name, values in expected[path].items():
            if isinstance(values, tuple):
                assert like(found)[name] == values
            else:
                assert_same_bits(found[name], values)
    return outputs


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page):
    exec(code := "\n".join(blocks(page, "python")), {})
    assert assert_outputs_are_right() >= set(re.findall(r'save\("([^"]+)"', code))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda p: p.name)
def test_shell_examples_run(page, dlt):
    for line in re.findall(r"^dlt (.*)", "\n".join(blocks(page, "sh")), re.M):
        outcome = dlt(*shlex.split(line))
        assert outcome.code == 0, outcome.err
        for written in re.findall(r"^wrote (\S+):", outcome.out, re.M):
            assert Path(written).parts[0] in os.listdir()
    assert_outputs_are_right()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_generated_tables_and_screens_are_fresh(page):
    fresh = runpy.run_path(str(ROOT / "docs" / "generate.py"))["fresh"]
    assert page.read_text("utf-8") == fresh(page), "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        text = (page.parent / path if path else page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


def test_everything_public_is_documented():
    api, commands = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("python.md", "commands.md")
    )
    assert [name for name in dltensor.__all__ if not re.search(rf"`{name}\b", api)] == []
    assert [name for name in COMMANDS if f"`dlt {name}" not in commands] == []
