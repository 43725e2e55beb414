"""Listing and dequantizing GGUF files, against the gguf package."""

from functools import partial
from pathlib import Path

from harness import DLT, benchmark, paired, python, run, timed, writing

MAKE = """
import sys, gguf, numpy as np
path, kind, tensors, tokens = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
kind, chance = gguf.GGMLQuantizationType[kind.upper()], np.random.default_rng(0)
writer = gguf.GGUFWriter(path, "llama")
if tokens:
    writer.add_token_list([f"token{number}" for number in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.add_token_merges([f"to ken{number}" for number in range(tokens)])
shape = gguf.quant_shape_to_byte_shape((int(sys.argv[5]), 4096), kind)
blocks = chance.integers(4, 60, shape, np.uint8)  # any two of these bytes are an ordinary scale
for number in range(tensors):
    writer.add_tensor(f"blk.{number}.weight", blocks, raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
"""
# Each side times the reading of every tensor into memory, on one thread.
OUR_VALUES = """
import sys, time, numpy
from contextlib import ExitStack
from dltensor.arrays.formulas import dequantize
from dltensor.formats.open import open_contents
from dltensor.formats.base import ReadOptions
from dltensor.engine.mover import Mover
entries = open_contents(sys.argv[1], ReadOptions(), ExitStack()).entries
started = time.perf_counter()
for name, entry in entries.items():
    Mover(1).read(name, dequantize(entry.data))
print(time.perf_counter() - started)
"""
PEER_VALUES = """
import sys, time, gguf
tensors = gguf.GGUFReader(sys.argv[1]).tensors
started = time.perf_counter()
for tensor in tensors:
    gguf.dequantize(tensor.data, tensor.tensor_type)
print(time.perf_counter() - started)
"""
PEER_CONVERSION = """
import sys, gguf
from safetensors.numpy import save_file
tensors = gguf.GGUFReader(sys.argv[1]).tensors
save_file({t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}, sys.argv[2])
"""
TENSORS = 32


with benchmark(__doc__) as (args, folder, report):
    model, out = folder / "model.gguf", folder / "out.safetensors"
    run(python(MAKE, model, "q8_0", 300, 150_000, 1))
    dump = partial(run, [Path(DLT[0]).with_name("gguf-dump"), model])
    runs = [run([*DLT, "inspect", model])], [dump()]  # once: the peer takes half a minute
    report.times("list 150,000 tokens and merges", "`gguf-dump`", runs, faster=10)

    every_run = []
    for dtype in ("q4_k", "q6_k", "q8_0"):
        run(python(MAKE, model, dtype, TENSORS, 0, args.mib * 64 // TENSORS))  # --mib as float32
        ours, peer = (partial(timed, python(code, model)) for code in (OUR_VALUES, PEER_VALUES))
        runs = paired(ours, peer, args.rounds)
        report.times(f"dequantize {dtype}, one thread", "gguf", runs, faster=3)
        ours = partial(writing, [*DLT, "convert", model], out)
        runs = paired(ours, partial(writing, python(PEER_CONVERSION, model), out), args.rounds)
        report.times(f"{dtype} to .safetensors", "gguf + safetensors", runs, faster=3)
        every_run += runs[0]
    report.peak("peak memory of those conversions", every_run, 128)
