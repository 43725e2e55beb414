"""Averaging and LoRA merging against torch scripts, and saving from a generator."""

from harness import DLT, benchmark, paired_writing, python, run, writing

MAKE = """
import json, sys, torch
from pathlib import Path
from safetensors.torch import save_file

folder, names = Path(sys.argv[1]), [f"layers.{n}.proj" for n in range(int(sys.argv[2]))]
random = lambda *shape: (torch.randn(shape) * 0.02).bfloat16()
for model in "ab":
    save_file({f"{n}.weight": random(4096, 4096) for n in names}, folder / f"{model}.safetensors")
(folder / "lora").mkdir()
factors = {f"base_model.model.{n}.lora_A.weight": random(16, 4096) for n in names}
factors |= {f"base_model.model.{n}.lora_B.weight": random(4096, 16) for n in names}
save_file(factors, folder / "lora/adapter_model.safetensors")
config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": ["proj"]}
(folder / "lora/adapter_config.json").write_text(json.dumps(config))
"""

AVERAGE = """
import sys
from safetensors.torch import load_file, save_file

a, b = load_file(sys.argv[1]), load_file(sys.argv[2])
save_file({name: ((a[name].float() + b[name].float()) / 2).bfloat16() for name in a}, sys.argv[3])
"""

LORA = """
import sys
from safetensors.torch import load_file, save_file

base, lora = load_file(sys.argv[1]), load_file(sys.argv[2] + "/adapter_model.safetensors")
for name in base:
    a, b = (lora[f"base_model.model.{name[:-7]}.lora_{f}.weight"].float() for f in "AB")
    base[name] = (base[name].float() + 2 * (b @ a)).bfloat16()
save_file(base, sys.argv[3])
"""

GENERATOR = """
import sys, numpy as np, dltensor
made = ((f"t{n}", np.full((4096, 4096), n, "float32")) for n in range(int(sys.argv[1])))
dltensor.save(sys.argv[2], made)
"""

with benchmark(__doc__) as (args, folder, report):
    run(python(MAKE, folder, args.mib // 64))
    a, b, out = (folder / f"{name}.safetensors" for name in ("a", "b", "out"))
    lora = folder / "lora"
    for job, flags, peer, target in [
        ("average of two", [a, b, "--average"], python(AVERAGE, a, b), 5),
        ("merge a LoRA of rank 16", [a, "--lora", lora], python(LORA, a, lora), 3),
    ]:
        ours = [*DLT, "convert", *flags, "-o"]
        runs = paired_writing(ours, peer, out, args.rounds)
        report.times(job, "torch", runs, faster=target)
        report.peak("peak memory of that", runs[0], 160)
    saved = [
        writing(python(GENERATOR, args.mib // 128), folder / f"out.{suffix}")
        for suffix in ("safetensors", "h5", "zarr")
    ]
    report.peak(f"save {args.mib // 2} MiB from a generator, 64 MiB at a time", saved, 300)
