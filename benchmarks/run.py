"""Runs every comparison, and prints the tables of docs/performance.md.

Name some scripts to run only those. Other options, such as --rounds 3, go to each script.
"""

import subprocess
import sys
from pathlib import Path

TITLES = {
    "convert": "Converting and listing",
    "casts": "float8 casts in memory",
    "pytorch": "PyTorch",
    "quantized": "GGUF",
    "onnx_models": "ONNX",
    "chunked": "HDF5 and Zarr",
    "sparse": "Sparse tensors",
    "text": "Text",
    "answers": "Statistics, diff, show and transposing",
    "remote": "Remote files and planning",
    "memory": "Peak memory",
    "scale": "Ten times the usual size",
    "tensors": "Tensors in memory",
    "bench": "The figures of `dlt bench`",
}

names = [word for word in sys.argv[1:] if word in TITLES] or list(TITLES)
options = [word for word in sys.argv[1:] if word not in TITLES]
missed = False
for name in names:
    print(f"\n## {TITLES[name]} (`{name}`)\n", flush=True)
    script = Path(__file__).with_name(f"{name}.py")
    missed |= bool(subprocess.run([sys.executable, "-u", script, *options]).returncode)
sys.exit(missed)
