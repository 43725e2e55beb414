"""Runs every comparison, and prints each against its target.

Name some scripts to run only those. Other options, such as --rounds 3, go to each script.
"""

import subprocess
import sys
from pathlib import Path

TITLES = {
    "floor": "Against a bare C loop",
    "convert": "Converting and listing",
    "casts": "float8 casts in memory",
    "pytorch": "PyTorch",
    "quantized": "GGUF",
    "decoding": "Quantized models",
    "surgery": "Averaging and LoRA",
    "ranks": "Distributed checkpoints",
    "onnx_models": "ONNX",
    "chunked": "HDF5 and Zarr",
    "labelled": "NetCDF and Parquet",
    "sparse": "Sparse tensors",
    "text": "Text",
    "answers": "Statistics, diff, show and transposing",
    "awkward": "Awkward shapes and small things",
    "remote": "Remote files and planning",
    "memory": "Peak memory",
    "scale": "Ten times the usual size",
    "tensors": "Tensors in memory",
    "bench": "The figures of `dlt bench`",
}

MACHINE = """
import importlib.metadata
from dltensor.bench.machine import describe_machine
m = describe_machine([])
print(
    f"{m['cores']} cores ({m['cpu']}, {m['kernels']}), {m['memory_nbytes'] / 2**30:.0f} GiB,",
    f"{m['system']}; Python {m['python']}, numpy {m['numpy']},",
    f"torch {importlib.metadata.version('torch')}.",
)
"""
METHOD = "A result is the median of the ratios of paired rounds, with their range."

subprocess.run([sys.executable, "-c", MACHINE], check=True)
print(METHOD)
names = [word for word in sys.argv[1:] if word in TITLES] or list(TITLES)
options = [word for word in sys.argv[1:] if word not in TITLES]
missed = False
for name in names:
    print(f"\n## {TITLES[name]} (`{name}`)\n", flush=True)
    script = Path(__file__).with_name(f"{name}.py")
    missed |= bool(subprocess.run([sys.executable, "-u", script, *options]).returncode)
sys.exit(missed)
