"""Quantized weights decode to what numpy makes of their formulas, to the bit."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

import dltensor
from dltensor.files.source import LocalFile
from dltensor.kernels import native
from helpers import assert_holds, assert_same_bits, kinds, read_all
from quantizers import BF16, FP8, MAKERS, stream, write_model


@pytest.fixture(params=native.available())
def kernels(request, monkeypatch):
    monkeypatch.setenv("DLT_KERNELS", request.param)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("maker", MAKERS)
def test_each_scheme_is_decoded_and_rounded_once(maker):
    want = write_model("in", maker, (32, 2112))  # rows longer than the C loop's run
    report = dltensor.convert("in", "f32.npz", decode=True, exclude="norm")
    assert_holds("f32.npz", {"m.weight": want})
    assert ("decoded", "m.weight") in kinds(report)
    for dtype in ("float16", "bfloat16"):
        dltensor.convert("in", f"{dtype}.npz", dtype=dtype, verify=True)
        assert_same_bits(read_all(f"{dtype}.npz")["m.weight"], want.astype(dtype))


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("maker", MAKERS)
def test_any_slice_is_right(maker):
    want = write_model("in", maker)

    @settings(max_examples=15)
    @given(basic_indices(want.shape))
    def check(index):
        assert_same_bits(file["m.weight"][index], want[index])

    with dltensor.open("in", decode=True) as file:
        check()


@pytest.mark.parametrize("maker", ["fp8", "gptq", "nf4"])
def test_a_slice_reads_only_its_own_codes(maker, monkeypatch):
    want, read, real = write_model("in", maker, (2048, 2048)), [], LocalFile.read_into
    with dltensor.open("in", decode=True) as file:
        monkeypatch.setattr(LocalFile, "read_into", lambda *a: read.append(len(a[2])) or real(*a))
        assert_same_bits(file["m.weight"][100:102], want[100:102])
    assert sum(read) < Path("in/model.safetensors").stat().st_size / 5  # short gaps are read over


def test_inspect_counts_what_is_meant_and_copies_keep_what_is_stored(dlt):
    write_model("in", "gptq", architectures=["TinyForCausalLM"])
    record = dlt("inspect", "in", "--json").json
    assert (record["architecture"], record["parameters"]) == ("TinyForCausalLM", 32 * 96 + 4)
    assert [(e["name"], e["scheme"], e["shape"]) for e in record["encodings"]] == [
        ("m.weight", "gptq", [32, 96])
    ]
    assert "1 tensor as gptq" in dlt("inspect", "in").out
    assert "--decode" in dlt("inspect", "in", "--stats").err
    dltensor.convert("in", "copy.safetensors")
    assert_holds("copy.safetensors", read_all("in"))
    dltensor.convert("in", "stored.npz", stored=True, dtype="f32")
    assert_same_bits(read_all("stored.npz")["m.qweight"], read_all("in")["m.qweight"])


def test_every_job_decodes(dlt, web):
    want = write_model("in", "fp8")
    dltensor.save("float.safetensors", {"m.weight": want * 2, "norm": np.zeros(4, BF16)})
    assert_same_bits(dltensor.load("in", dtype="f32")["m.weight"].data(), want)
    assert dltensor.check("in", decode=True).whole == ["m.weight", "norm"]
    report = dltensor.diff(f"{web.url}/in/", "float.safetensors", decode=True, exclude="norm")
    assert report.relative_l2 == pytest.approx(0.5)
    shown = dlt("show", "in", "m.weight", "--decode", "--slice", "3,:4", "--json").json
    assert_same_bits(np.array(shown["values"], "f4"), want[3, :4])


SCALES = {
    "fp8": "weight_scale_inv",
    "packed": "weight_scale",
    "int8": "weight_scale",
    "nvfp4": "weight_global_scale",
    "gptq": "scales",
    "awq": "qzeros",
    "nf4": "weight.absmax",
    "llm_int8": "SCB",
    "mlx": "biases",
    "mxfp4": "weight_scales",
}


@pytest.mark.parametrize("is_absent", [True, False])
@pytest.mark.parametrize(("maker", "part"), SCALES.items())
def test_a_missing_or_misshapen_part_is_refused(maker, part, is_absent, refused):
    def spoil(stored):
        old = stored.pop(part)
        return stored if is_absent else stored | {part: np.concatenate([old, old], -1)}

    write_model("in", maker, edit=spoil)
    message = refused("damaged", "convert", "in", "out.safetensors", "--dtype", "bf16")
    assert '"m.weight"' in message
    assert "--stored" in message


@pytest.mark.parametrize(
    ("maker", "changed", "word"),
    [
        ("fp8", {"quant_method": "lattice9"}, "lattice9"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("packed", {"format": "marlin-24"}, "marlin-24"),
        ("packed", {"transform_config": {"u": 1}}, "rotated"),
    ],
)
def test_an_unknown_variant_is_refused(maker, changed, word, refused):
    write_model("in", maker, settings=changed)
    assert word in refused("unsupported", "convert", "in", "out.npz", "--dtype", "f32")
    assert dltensor.convert("in", "copy.npz").tensors


@pytest.mark.parametrize("maker", MAKERS)
def test_without_a_config_only_what_shapes_settle_is_decoded(maker, refused):
    want = write_model("in", maker)
    Path("in/config.json").unlink()
    if maker == "fp8" or maker.startswith(("gptq", "mlx")):
        assert "config.json" in refused("unsupported", "convert", "in", "out.npz", "--decode")
    else:
        dltensor.convert("in", "out.npz", decode=True)
        assert_same_bits(read_all("out.npz")["m.weight"], want)


def test_a_part_that_is_left_out_is_refused(refused):
    write_model("in", "fp8")
    job = ("convert", "in", "out.npz", "--dtype", "f32", "-x", "*scale*")
    assert "--stored" in refused("usage", *job)


def test_a_group_that_does_not_exist_is_damage(refused):
    write_model("in", "gptq", edit=lambda stored: stored | {"g_idx": stored["g_idx"] + 1})
    assert "the group 3" in refused("damaged", "convert", "in", "out.npz", "--decode")


@pytest.mark.usefixtures("kernels")
def test_overflow_is_noticed_in_the_fused_pass(refused):
    def enlarged(stored):
        return stored | {"weight_scale_inv": stored["weight_scale_inv"] * 1e5}

    write_model("in", "fp8", edit=enlarged)
    assert "m.weight" in refused("overflow", "convert", "in", "out.npz", "--dtype", "f16")
    dltensor.convert("in", "out.npz", dtype="f16", overflow="saturate")
    assert np.abs(read_all("out.npz")["m.weight"]).max() == 65504


@pytest.mark.parametrize("maker", ["nf4", "gptq", "llm_int8"])
@pytest.mark.parametrize("model", ["gpt2", "gpt_bigcode"])
def test_a_conv1d_is_transposed_back(maker, model):
    want = write_model("in", maker, module="h.0.c_fc", model_type=model)
    dltensor.convert("in", "out.npz", decode=True)
    assert_same_bits(read_all("out.npz")["h.0.c_fc.weight"], want.T if model == "gpt2" else want)


def test_tensors_that_only_look_like_parts_pass():
    tensors = {f"a.{name}": np.ones((8, 2), "f4") for name in ("weight", "weight_scale", "scales")}
    dltensor.save("in.safetensors", tensors | {"b.weight": np.ones((2, 2), FP8)})
    assert dltensor.inspect("in.safetensors").model.encodings == []


def onnx_model(op_type, tensors, inputs, **attributes):
    onnx = pytest.importorskip("onnx")
    node = onnx.helper.make_node(op_type, inputs, ["y"], **attributes)
    stored = [onnx.numpy_helper.from_array(values, name) for name, values in tensors.items()]
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [output], stored))
    onnx.save(model, "m.onnx")
    dltensor.convert("m.onnx", "out.npz", decode=True)
    return model


@pytest.mark.parametrize(
    ("dtype", "scales", "attributes"),
    [
        ("i1", (), {}),
        ("u1", (6,), {"axis": 0}),
        ("i2", (8,), {"axis": -1}),
        ("u1", (2, 8), {"axis": 0, "block_size": 4}),
    ],
)
def test_dequantize_linear_is_what_onnx_computes(dtype, scales, attributes):
    chance = np.random.default_rng(0)
    tensors = {
        "w_quantized": chance.integers(0, 100, (6, 8)).astype(dtype),
        "w_scale": np.asarray(chance.random(scales), "f4"),
        "w_zero_point": np.asarray(chance.integers(0, 100, scales), dtype),
    }
    model = onnx_model("DequantizeLinear", tensors, list(tensors), **attributes)
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(model)
    assert_holds("out.npz", {"w": evaluator.run(None, {})[0]})


def test_matmul_n_bits_is_cut_and_transposed():
    chance = np.random.default_rng(0)
    codes, scales = chance.integers(0, 16, (5, 48)), chance.random((5, 3), "f4")
    tensors = {"w_Q4": stream(codes, 4, "u1").reshape(5, 3, 8), "w_scales": scales.ravel()}
    onnx_model("MatMulNBits", tensors, ["x", *tensors], K=40, N=5, bits=4, block_size=16)
    assert_holds("out.npz", {"w": ((codes - 8).astype("f4") * scales.repeat(16, 1))[:, :40].T})


def test_comfys_shapes_are_restored():
    values = np.arange(512, dtype="f2").reshape(2, 256)
    dltensor.save("in.gguf", {"w": values}, metadata={"comfy.gguf.orig_shape.w": [8, 4, 16]})
    assert "--decode" in dltensor.inspect("in.gguf").warnings[0]
    assert kinds(dltensor.convert("in.gguf", "out.safetensors", decode=True)) == [("decoded", "w")]
    assert_holds("out.safetensors", {"w": values.astype("f4").reshape(8, 4, 16)})


def test_paddles_bfloat16_is_decoded():
    import pickle

    values = np.array([1.5, -3], BF16)
    Path("m.pdparams").write_bytes(pickle.dumps({"w": values.view("u2")}))
    dltensor.convert("m.pdparams", "out.npz", dtype="f32")
    assert_holds("out.npz", {"w": values.astype("f4")})


def test_a_decoded_folder_has_a_true_config():
    write_model("in", "gptq")
    Path("in/quantize_config.json").write_text("{}")
    dltensor.convert("in", "out/", dtype="f16")
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "config.json",
        "model.safetensors",
    ]
    assert json.loads(Path("out/config.json").read_text()) == {
        "model_type": "tiny",
        "dtype": "float16",
    }
    dltensor.convert("in", "shards/", shard_size=500)
    assert Path("shards/config.json").read_bytes() == Path("in/config.json").read_bytes()
