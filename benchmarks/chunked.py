"""Compressed HDF5 and Zarr against h5py and zarr-python. Needs zarr."""

from functools import partial

from harness import DLT, benchmark, layers, paired, python, run, write_model, writing

# Each peer gets the chunks and filters that dlt chooses, and reads its input through a map.
TENSORS = """
import json, sys, numpy as np
def tensors(path):
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    for name, field in header.items():
        offset = start + field["data_offsets"][0]
        yield name, np.memmap(path, "f4", "r", offset, tuple(field["shape"]))
"""
H5PY_WRITE = f"""{TENSORS}
import h5py
with h5py.File(sys.argv[2], "w") as file:
    for name, values in tensors(sys.argv[1]):
        chunks = min(32, len(values)), 4096
        file.create_dataset(name, data=values, chunks=chunks, shuffle=True, compression=4)
"""
ZARR_WRITE = f"""{TENSORS}
import zarr
group, zstd = zarr.open_group(sys.argv[2], mode="w"), zarr.codecs.ZstdCodec(level=3, checksum=True)
for name, values in tensors(sys.argv[1]):
    group.create_array(name, data=values, chunks=(min(256, len(values)), 4096), compressors=zstd)
"""
READ = """
import sys, {module}
with open(sys.argv[2], "wb") as out:
    for _, array in {arrays}:
        array[...].tofile(out)
"""
H5PY_READ = READ.format(module="h5py", arrays="h5py.File(sys.argv[1]).items()")
ZARR_READ = READ.format(module="zarr", arrays="zarr.open_group(sys.argv[1], mode='r').arrays()")
CASES = [
    (".h5", "gzip:4", "h5py", H5PY_WRITE, 2, H5PY_READ),
    (".zarr", "zstd:3", "zarr-python", ZARR_WRITE, 1, ZARR_READ),
]


with benchmark(__doc__) as (args, folder, report):
    model, plain = folder / "model.safetensors", folder / "plain.safetensors"
    write_model(model, layers(8, args.mib // 4))  # the peers are slow
    every_run = []
    for suffix, codec, peer, peer_write, faster, peer_read in CASES:
        packed, compress = folder / f"packed{suffix}", [*DLT, "convert", "--compress", codec, model]
        ours = partial(writing, compress, packed)
        runs = paired(ours, partial(writing, python(peer_write, model), packed), args.rounds)
        report.times(f"write {suffix} with {codec}", peer, runs, faster=faster)
        every_run += runs[0]

        run([*compress, packed])
        ours = partial(writing, [*DLT, "convert", packed], plain)
        runs = paired(ours, partial(writing, python(peer_read, packed), plain), args.rounds)
        report.times(f"read {suffix} with {codec}", peer, runs, faster=1)
        every_run += runs[0]
    report.peak("peak memory of those", every_run, 128)
