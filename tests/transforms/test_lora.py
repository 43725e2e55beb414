"""Adapters are merged by PEFT's rules, worked out here in float64."""

import json
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.kernels import native
from helpers import assert_same_bits, kinds, read_all
from quantizers import BF16, write_model


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


W, A, B = normal(0, 70, 70), normal(1, 3, 70), normal(2, 70, 3)
PRODUCT = B.astype("f8") @ A
FACTORS = {"fc.lora_A.weight": A, "fc.lora_B.weight": B}


def adapter(tensors=FACTORS, folder="a", **settings):
    Path(folder).mkdir()
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    dltensor.save(f"{folder}/adapter_model.safetensors", named)
    config = {"peft_type": "LORA", "lora_alpha": 6} | settings
    Path(folder, "adapter_config.json").write_text(json.dumps(config))


def merged(base, lora="a", **options):
    dltensor.save("base.pt", base, force=True)
    report = dltensor.convert("base.pt", "out.npz", lora=lora, verify=True, force=True, **options)
    return read_all("out.npz"), report


def assert_near(found, want):
    np.testing.assert_allclose(found, want, rtol=0, atol=1e-6 * np.abs(want).max())


@pytest.mark.parametrize(
    ("settings", "delta"),
    [
        ({}, 2 * PRODUCT),
        ({"use_rslora": True}, 6 / 3**0.5 * PRODUCT),
        ({"alpha_pattern": {"c": 30, "f.": 9}}, 3 * PRODUCT),
        ({"fan_in_fan_out": True}, 2 * PRODUCT.T),
    ],
)
def test_the_settings_give_the_scale_and_the_side(settings, delta):
    adapter(**settings)
    assert_near(merged({"fc.weight": W})[0]["fc.weight"], W + delta)


def test_the_bytes_depend_on_neither_boxes_nor_kernels(request, monkeypatch):
    adapter()
    want = merged({"fc.weight": W})[0]["fc.weight"]
    request.getfixturevalue("tiny_boxes")
    for kernels in native.available():
        monkeypatch.setenv("DLT_KERNELS", kernels)
        assert_same_bits(merged({"fc.weight": W}, threads=3)[0]["fc.weight"], want)


@pytest.mark.parametrize("is_turned", [False, True])
def test_dora_sets_the_norms(is_turned):
    norms = np.abs(normal(3, 70))
    adapter(FACTORS | {"fc.lora_magnitude_vector": norms}, use_dora=True, fan_in_fan_out=is_turned)
    sums = (W.T if is_turned else W) + 2 * PRODUCT
    want = sums * (norms / np.linalg.norm(sums, axis=1))[:, None]
    assert_near(merged({"fc.weight": W})[0]["fc.weight"], want.T if is_turned else want)


def test_embeddings_convolutions_biases_and_saved_modules():
    adapter({
        "e.lora_embedding_A": A, "e.lora_embedding_B": B[:5], "e.base_layer.weight": W[:, :5],
        "c.lora_A.weight": A.reshape(3, 7, 5, 2), "c.lora_B.weight": B.reshape(70, 3, 1, 1),
        "c.lora_B.bias": W[0], "score.weight": W[:2],
    })  # fmt: skip
    base = {"e.weight": W[:, 5:10], "c.weight": W.reshape(70, 7, 5, 2), "c.bias": W[1]}
    found, report = merged(base)
    assert_near(found["e.weight"], W[:, :5] + 2 * PRODUCT[:5].T)
    assert_near(found["c.weight"], (W + 2 * PRODUCT).reshape(70, 7, 5, 2))
    assert_near(found["c.bias"], W[1] + 2 * W[0])
    assert_same_bits(found["score.weight"], W[:2])
    assert ("compatibility", "score.weight") in kinds(report)


def test_adapters_apply_in_order_with_one_rounding(dlt):
    adapter()
    kohya = {"lora_down.weight": A, "lora_up.weight": B, "alpha": np.array(1.5, "f2")}
    dltensor.save("k.safetensors", {f"lora_unet_to_fc.{k}": v for k, v in kohya.items()})
    dltensor.save("base.npz", {"model.to.fc.weight": W.astype(BF16)})
    assert (
        dlt(
            "convert",
            "base.npz",
            "out.npz",
            "--lora",
            "k.safetensors:-2",
            "--lora",
            "k.safetensors:3",
        ).code
        == 0
    )
    want = W.astype(BF16).astype("f8") + 0.5 * PRODUCT
    found = read_all("out.npz")["model.to.fc.weight"]
    assert found.dtype == BF16
    np.testing.assert_allclose(found.astype("f8"), want, rtol=2**-8, atol=1e-5)


def test_a_quantized_base_is_decoded():
    want = write_model("q", "nf4")
    adapter({"m.lora_A.weight": np.ones((2, 96), "f4"), "m.lora_B.weight": np.ones((32, 2), "f4")})
    dltensor.convert("q", "out/", lora=("a", 0.5))
    assert_same_bits(read_all("out")["m.weight"], (want + 3).astype(BF16))
    assert "quantization_config" not in Path("out/config.json").read_text()


@pytest.mark.parametrize("adapted", ["embed_tokens", "lm_head"])
def test_weights_that_an_adapter_parts_are_untied(adapted):
    dltensor.save("m/", {"model.embed_tokens.weight": W})
    Path("m/config.json").write_text('{"architectures": ["TinyForCausalLM"]}')
    names = {"embed_tokens": "model.embed_tokens", "lm_head": "lm_head"}
    adapter({name.replace("fc", names[adapted]): values for name, values in FACTORS.items()})
    assert ("untied", "lm_head.weight") in kinds(dltensor.convert("m", "out/", lora="a"))
    for module, name in names.items():
        assert_near(read_all("out")[f"{name}.weight"], W + 2 * PRODUCT * (module == adapted))
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] is False


def test_a_tie_that_the_adapter_leaves_alone_stays():
    dltensor.save("m/", {"model.embed_tokens.weight": W, "fc.weight": W * 2})
    Path("m/config.json").write_text('{"architectures": ["TinyForCausalLM"]}')
    adapter()
    assert len(dltensor.convert("m", "out/", lora="a").tensors) == 2


@pytest.mark.parametrize(
    ("more", "kind", "words"),
    [
        ({"gone.lora_A.weight": A, "gone.lora_B.weight": B}, "usage", "no weight"),
        (
            {"fc.lora_A.weight": A[:, :9]},
            "usage",
            '70x3 and 3x9 do not fit "fc.weight", which is 70x70',
        ),
        ({"fc.lora_E": A}, "unsupported", "lora_E"),
    ],
)
def test_what_fits_no_weight_is_an_error_that_x_settles(more, kind, words, refused):
    adapter(FACTORS | more)
    dltensor.save("base.npz", {"fc.weight": W})
    message = refused(kind, "convert", "base.npz", "out.npz", "--lora", "a")
    assert (words in message, "-x" in message) == (True, True)
    assert list(merged({"fc.weight": W}, exclude="base_model.*")[0]) == ["fc.weight"]


@pytest.mark.parametrize(
    "settings",
    [{"init_lora_weights": "pissa_niter_4"}, {"peft_type": "IA3"}, {"target_parameters": ["x"]}],
)
def test_adapters_that_a_sum_would_get_wrong_are_refused(settings):
    adapter(**settings)
    with pytest.raises(dltensor.UnsupportedError):
        merged({"fc.weight": W})


def test_a_missing_alpha_is_warned_of():
    adapter()
    Path("a/adapter_config.json").unlink()
    found, report = merged({"fc.weight": W})
    assert_near(found["fc.weight"], W + PRODUCT)
    assert ("compatibility", "fc.weight") in kinds(report)


def test_workers_merge_as_the_client_does():
    pytest.importorskip("distributed")
    want = write_model("q", "gptq")
    adapter({"m.lora_A.weight": np.ones((2, 96), "f4"), "m.lora_B.weight": np.ones((32, 2), "f4")})
    dltensor.convert(
        ["q", "q"], "out/", lora="a", average=True, shard_size="1MB", scheduler="local"
    )
    assert_same_bits(read_all("out")["m.weight"], (want + 6).astype(BF16))
