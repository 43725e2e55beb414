"""Quantized weights with random codes, laid out in numpy as each library lays them out.

A maker takes a generator and the weight's shape. It gives the stored tensors of the module `m`,
the `quantization_config`, and the float32 weight that they mean.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import dltensor

FP8, BF16 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.bfloat16)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")


def stream(codes, bits, word="i4"):
    """Packs the last axis from the lowest bit upward, padded to whole words."""
    spread = (codes.astype("u1")[..., None] >> np.arange(bits, dtype="u1")) & 1
    spread = spread.reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -spread.shape[-1] % (8 * np.dtype(word).itemsize))]
    return np.ascontiguousarray(np.packbits(np.pad(spread, padding), -1, "little")).view(word)


def spread_over(scales, block, shape):
    for axis, side in enumerate(block):
        scales = scales.repeat(side, axis)
    return scales[tuple(map(slice, shape))].astype("f4")


def scales_for(chance, shape, block, dtype="f4"):
    counts = [-(-dim // side) for dim, side in zip(shape, block, strict=True)]
    scales = chance.uniform(0.001, 0.01, counts).astype(dtype)
    return scales, spread_over(scales, block, shape)


def fp8(chance, shape, block=(16, 48)):
    codes = (chance.integers(0, 127, shape) + 128 * chance.integers(0, 2, shape)).astype("u1")
    scales, each = scales_for(chance, shape, block)
    stored = {"weight": codes.view(FP8), "weight_scale_inv": scales}
    config = {"quant_method": "fp8", "weight_block_size": list(block)}
    return stored, config, codes.view(FP8).astype("f4") * each


def fp8_rows(chance, shape):
    stored, _, want = fp8(chance, shape, (1, shape[1]))
    stored["weight_scale"] = stored.pop("weight_scale_inv")
    return stored | {"input_scale": np.ones(1, "f4")}, {"quant_method": "fbgemm_fp8"}, want


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def packed(chance, shape, bits=4):
    codes, zeros = (chance.integers(0, 1 << bits, s) for s in (shape, (shape[0], shape[1] // 32)))
    scales, groups = scales_for(chance, shape, (1, 32), BF16)[0], chance.permutation(shape[1]) // 32
    stored = {
        "weight_packed": stream(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": stream(zeros.T, bits).T,
        "weight_g_idx": groups.astype("i4"),
        "weight_shape": np.array(shape),
    }
    config = compressed(num_bits=bits, strategy="group", group_size=32, symmetric=False)
    return stored, config, (codes - zeros[:, groups]).astype("f4") * scales[:, groups].astype("f4")


def int8(chance, shape):
    codes = chance.integers(-128, 128, shape).astype("i1")
    scales, each = scales_for(chance, shape, shape, "f2")
    stored = {"weight": codes, "weight_scale": scales.reshape(1)}
    return stored, compressed(num_bits=8, strategy="tensor"), codes * each


def nvfp4(chance, shape):
    codes, whole = chance.integers(0, 16, shape), np.array([37.5], "f4")
    scales = chance.uniform(1, 400, (shape[0], shape[1] // 16)).astype(FP8)
    stored = {"weight_packed": stream(codes, 4, "u1"), "weight_scale": scales}
    config = compressed(num_bits=4, strategy="tensor_group", group_size=16)
    each = spread_over(scales.astype("f4") / whole, (1, 16), shape)
    return stored | {"weight_global_scale": whole}, config, E2M1[codes] * each


def gptq(chance, shape, bits=4, version="gptq"):
    codes, zeros = (chance.integers(0, 1 << bits, s) for s in (shape, (shape[0], shape[1] // 32)))
    scales, groups = scales_for(chance, shape, (1, 32), "f2")[0], chance.permutation(shape[1]) // 32
    words = stream((zeros.T - (bits == 3 and version == "gptq")) % (1 << bits), bits)
    if version == "gptq" and bits != 3:
        words = (words.view("u4") - np.uint32(0xFFFFFFFF // ((1 << bits) - 1))).view("i4")
    stored = {"qweight": stream(codes, bits).T, "qzeros": words, "scales": scales.T}
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": version}
    want = (codes - zeros[:, groups]).astype("f4") * scales[:, groups].astype("f4")
    return stored | {"g_idx": groups.astype("i4")}, config, want


def awq(chance, shape):
    codes, zeros = (chance.integers(0, 16, s) for s in (shape, (shape[0], shape[1] // 32)))
    scales, each = scales_for(chance, shape, (1, 32), "f2")

    def shuffled(fields):
        words = fields.T.reshape(fields.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return stream(words.reshape(fields.shape[1], -1), 4)

    stored = {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    return stored, config, (codes - zeros.repeat(32, 1)).astype("f4") * each


def nf4(chance, shape):
    size = shape[0] * shape[1]
    codes, levels = chance.integers(0, 16, size), chance.uniform(-1, 1, 16).astype("f4")
    inner, table = chance.integers(0, 256, -(-size // 64)), chance.uniform(0, 1, 256).astype("f4")
    outer, each = scales_for(chance, inner.shape, (8,))
    state = {"blocksize": 64, "shape": shape, "nested_blocksize": 8, "nested_offset": 0.25}
    stored = {
        "weight": (codes[::2] << 4 | codes[1::2]).astype("u1").reshape(-1, 1),
        "weight.absmax": inner.astype("u1"),
        "weight.quant_map": levels,
        "weight.nested_absmax": outer,
        "weight.nested_quant_map": table,
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), "u1"),
    }
    want = levels[codes] * spread_over(table[inner] * each + np.float32(0.25), (64,), (size,))
    return stored, {"quant_method": "bitsandbytes"}, want.reshape(shape)


def llm_int8(chance, shape):
    codes, most = chance.integers(-127, 128, shape).astype("i1"), chance.random(shape[0], "f4")
    stored = {"weight": codes, "SCB": most, "weight_format": np.zeros((), "u1")}
    return stored, {"load_in_8bit": True}, codes * (most / np.float32(127))[:, None]


def mlx(chance, shape, bits=5):
    codes = chance.integers(0, 1 << bits, shape)
    (scales, each), (biases, added) = (scales_for(chance, shape, (1, 32), "f2") for _ in range(2))
    stored = {"weight": stream(codes, bits, "u4"), "scales": scales, "biases": biases}
    config = {"bits": 4, "group_size": 64, "m": {"bits": bits, "group_size": 32}}
    return stored, config, codes.astype("f4") * each + added


def mxfp4(chance, shape):
    codes, powers = (
        chance.integers(0, 16, (2, *shape)),
        chance.integers(120, 125, (2, shape[0], shape[1] // 32)),
    )
    blocks = stream(codes, 4, "u1").reshape(*powers.shape, 16)
    want = E2M1[codes] * spread_over(np.exp2(powers - 127.0), (1, 1, 32), codes.shape)
    stored = {"weight_blocks": blocks, "weight_scales": powers.astype("u1")}
    return stored, {"quant_method": "mxfp4"}, want.transpose(0, 2, 1)


MAKERS = {
    **{maker.__name__: maker for maker in (fp8, fp8_rows, packed, int8, nvfp4, gptq, awq)},
    **{maker.__name__: maker for maker in (nf4, llm_int8, mlx, mxfp4)},
    **{f"packed{n}": lambda *args, n=n: packed(*args, n) for n in (2, 3, 8)},
    **{f"gptq{n}": lambda *args, n=n: gptq(*args, n) for n in (2, 3, 8)},
    "gptq_v2": lambda *args: gptq(*args, 4, "gptq_v2"),
    **{f"mlx{n}": lambda *args, n=n: mlx(*args, n) for n in (4, 6)},
}


def write_model(folder, maker, shape=(32, 96), edit=dict, module="m", **config):
    """Writes a folder with the one weight and a norm. Returns the weight meant."""
    stored, settings, want = MAKERS[maker](np.random.default_rng(0), shape)
    tensors = {f"{module}.{name}": values for name, values in edit(stored).items()}
    Path(folder).mkdir()
    dltensor.save(f"{folder}/model.safetensors", tensors | {"norm": np.ones(4, BF16)})
    key = "quantization" if maker.startswith("mlx") else "quantization_config"
    whole = {"model_type": "tiny", "dtype": "bfloat16", key: settings | config.pop("settings", {})}
    Path(folder, "config.json").write_text(json.dumps(whole | config))
    return want
