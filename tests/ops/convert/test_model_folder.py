"""A model folder in gives a folder that its library can load."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_holds, kinds, read_all

WEIGHTS = {"a.weight": np.arange(32, dtype="f4").reshape(4, 8), "b.weight": np.ones(8, "f4")}


def files(folder):
    return {p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file()}


def put(texts):
    for name, content in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@pytest.fixture(autouse=True)
def _model(_in_an_empty_folder):
    config = {"torch_dtype": "float32", "text_config": {"torch_dtype": "float32"}}
    put({"m/config.json": config, "m/tokenizer.model": "t", "m/more/chat.jinja": "c"})
    dltensor.save("m/pytorch_model.bin", WEIGHTS)


def test_side_files_come_along_and_other_weights_do_not():
    put({"m/.git/objects/0a": "x", "m/original/params.json": "{}", "m/tf_model.h5": "x"})
    report = dltensor.convert("m", "out/", dtype="f16", verify=True)
    assert files("out") == {
        "config.json",
        "tokenizer.model",
        "more/chat.jinja",
        "model.safetensors",
    }
    assert (report.outputs, len(report.side_files)) == (["out/model.safetensors"], 3)
    assert config_of("out") == {"torch_dtype": "float16", "text_config": {"torch_dtype": "float16"}}
    assert_holds("out", {name: values.astype("f2") for name, values in WEIGHTS.items()})


def test_a_file_or_no_side_files_gives_the_weights_alone(dlt):
    Path("out").mkdir()
    assert dlt("convert", "m", "out", "--no-side-files").code == 0
    assert dlt("convert", "m", "out/w.npz").code == 0
    assert files("out") == {"model.safetensors", "w.npz"}


def test_a_failed_job_leaves_no_folder(refused):
    refused("overflow", "convert", "m", "out/", "--cast", "a.*=float4_e2m1fn")


def test_force_replaces_the_weights_and_mends_only_the_config(refused):
    dltensor.convert("m", "out/", shard_size=100)
    put({"out/tokenizer.model": "mine", "out/config.json": {"torch_dtype": "float32", "mine": 1}})
    refused("exists", "convert", "m", "out/", "--dtype", "f16")
    dltensor.convert("m", "out/", dtype="f16", force=True)
    assert files("out") == files("m") - {"pytorch_model.bin"} | {"model.safetensors"}
    assert config_of("out") == {"torch_dtype": "float16", "mine": 1}
    assert Path("out/tokenizer.model").read_text() == "mine"


def test_links_of_a_cache_become_files():
    shutil.copytree("m", "blobs")
    Path("snapshot").mkdir()
    for name in ("config.json", "pytorch_model.bin", "tokenizer.model"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    dltensor.convert("snapshot", "out/", dtype="f16")
    assert config_of("blobs") == config_of("m")
    shutil.rmtree("blobs")
    assert files("out") == {"config.json", "model.safetensors", "tokenizer.model"}


def test_a_web_server_gives_the_side_files_that_are_known_by_name(web):
    dltensor.convert(f"{web.url}/m/", "out/")
    assert files("out") == {"config.json", "model.safetensors", "tokenizer.model"}


def test_an_adapter_keeps_its_name():
    put({"a/adapter_config.json": {"peft_type": "LORA"}})
    dltensor.save("a/adapter_model.bin", WEIGHTS)
    dltensor.convert("a", "out/")
    assert files("out") == {"adapter_config.json", "adapter_model.safetensors"}


def test_a_pipeline_is_done_part_by_part_and_takes_a_kohya_adapter():
    index = {
        "unet": ["diffusers", "U"],
        "text_encoder": ["transformers", "C"],
        "scheduler": ["d", "S"],
    }
    put({"p/model_index.json": index, "p/scheduler/scheduler_config.json": {}})
    put({"p/unet/config.json": {}, "p/text_encoder/config.json": {"dtype": "float32"}})
    dltensor.save("p/unet/diffusion_pytorch_model.bin", WEIGHTS)
    dltensor.save("p/text_encoder/model.safetensors", WEIGHTS)
    factors = {
        "lora_down.weight": np.ones((1, 8)),
        "lora_up.weight": np.ones((4, 1)),
        "alpha": np.array(2),
    }
    dltensor.save("k.safetensors", {f"lora_unet_a.{k}": v for k, v in factors.items()})
    dltensor.convert("p", "out/", dtype="f16", lora="k.safetensors")
    assert files("out") == {name.replace(".bin", ".safetensors") for name in files("p")}
    assert config_of("out/text_encoder") == {"dtype": "float16"}
    assert [read_all(f"out/{part}")["a.weight"][0, 1] for part in ("unet", "text_encoder")] == [
        3,
        1,
    ]


def test_from_gguf_to_gguf_vectors_keep_their_type():
    dltensor.save("in.gguf", WEIGHTS)
    assert ("not_cast", "b.weight") in kinds(dltensor.convert("in.gguf", "out.gguf", dtype="f16"))
    assert_holds("out.gguf", WEIGHTS | {"a.weight": WEIGHTS["a.weight"].astype("f2")})
