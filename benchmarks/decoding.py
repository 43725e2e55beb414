"""Decoding quantized models, against the torch script that loads, dequantizes and saves."""

from harness import DLT, benchmark, paired_writing, python, run

MAKE = """
import json, sys, torch
from pathlib import Path
from safetensors.torch import save_file

scheme, folder, count, n = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), 4096
words = lambda *shape: torch.randint(-2**31, 2**31, shape).int()
tensors = {}
for name in (f"layers.{number}.proj" for number in range(count)):
    if scheme == "fp8":
        tensors[f"{name}.weight"] = (torch.randn(n, n) * 60).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale_inv"] = torch.rand(n // 128, n // 128) / 1000
    else:
        tensors[f"{name}.qweight"] = words(n // 8, n)
        tensors[f"{name}.qzeros"] = torch.full((n // 128, n // 8), 0x77777777).int()
        tensors[f"{name}.scales"] = (torch.rand(n // 128, n) / 100).half()
        tensors[f"{name}.g_idx"] = torch.arange(n).int() // 128
folder.mkdir()
save_file(tensors, folder / "model.safetensors")
settings = {"weight_block_size": [128, 128]} if scheme == "fp8" else {"bits": 4, "group_size": 128}
config = {"quantization_config": {"quant_method": scheme, **settings}}
(folder / "config.json").write_text(json.dumps(config))
"""

FP8 = """
import sys, torch
from safetensors.torch import load_file, save_file

stored, out = load_file(sys.argv[1] + "/model.safetensors"), {}
for name in (name for name in stored if name.endswith(".weight")):
    scale = stored[name + "_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    out[name] = (stored[name].float() * scale).bfloat16()
save_file(out, sys.argv[2])
"""

GPTQ = """
import sys, torch
from safetensors.torch import load_file, save_file

stored, out = load_file(sys.argv[1] + "/model.safetensors"), {}
shifts = torch.arange(0, 32, 4, dtype=torch.int32)
for name in (name[:-8] for name in stored if name.endswith(".qweight")):
    codes = (stored[name + ".qweight"][:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zeros = (stored[name + ".qzeros"][..., None] >> shifts & 15).flatten(1) + 1
    groups = stored[name + ".g_idx"].long()
    weight = (codes - zeros[groups]) * stored[name + ".scales"][groups].float()
    out[name + ".weight"] = weight.half().T.contiguous()
save_file(out, sys.argv[2])
"""

with benchmark(__doc__) as (args, folder, report):
    for scheme, dtype, script, target in [
        ("fp8", "bfloat16", FP8, 8),
        ("gptq", "float16", GPTQ, 12),
    ]:
        model, out, theirs = (folder / name for name in (scheme, "a.safetensors", "b.safetensors"))
        run(python(MAKE, scheme, model, args.mib // 64))
        ours, peer = [*DLT, "convert", model, "--dtype", dtype], python(script, model)
        run([*ours, out]), run([*peer, theirs]), run([*DLT, "diff", out, theirs])
        out.unlink(), theirs.unlink()
        runs = paired_writing(ours, peer, out, args.rounds)
        report.times(f"{scheme} to {dtype}", "torch", runs, faster=target)
        report.peak("peak memory of that", runs[0], 128)
