"""Joining the ranks of a distributed checkpoint, against torch's own conversion."""

import shutil

from harness import DLT, benchmark, paired_writing, python, run

SAVE = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

folder, axis, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def save(rank):
    dist.init_process_group("gloo", f"file://{folder}.{axis}", rank=rank, world_size=8)
    mesh, shape = init_device_mesh("cpu", (8,)), [(512, 4096), (4096, 512)][axis]
    shard = lambda: DTensor.from_local(torch.randn(shape), mesh, [Shard(axis)])
    dcp.save({f"layers.{n}.weight": shard() for n in range(count)}, checkpoint_id=folder)
    dist.destroy_process_group()

torch.multiprocessing.start_processes(save, nprocs=8, start_method="fork")
os.sync()
"""

JOIN = """
import os, sys, torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

dcp_to_torch_save(sys.argv[1], between := sys.argv[2] + ".pt")
save_file(torch.load(between, mmap=True), sys.argv[2])
os.remove(between)
"""

# A listing reads no values, so the ranks' files are holes of the right size.
INDEX = """
import os, pickle, sys, torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint import metadata as m

folder, ranks, tensors, places = sys.argv[1], range(int(sys.argv[2])), {}, {}
os.mkdir(folder)
for n in range(300):
    chunks = [m.ChunkStorageMetadata(torch.Size([4 * r, 0]), torch.Size([4, 8])) for r in ranks]
    size = torch.Size([4 * len(ranks), 8])
    tensors[f"t{n}"] = m.TensorStorageMetadata(m.TensorProperties(torch.float32), size, chunks)
    for r in ranks:
        place = _StorageInfo(f"__{r}_0.distcp", n << 11, 2048)
        places[m.MetadataIndex(f"t{n}", [4 * r, 0], r)] = place
with open(f"{folder}/.metadata", "wb") as file:
    pickle.dump(m.Metadata(tensors, storage_data=places), file)
for r in ranks:
    with open(f"{folder}/__{r}_0.distcp", "wb") as file:
        file.truncate(300 << 11)
"""

with benchmark(__doc__) as (args, folder, report):
    saved, out = folder / "step", folder / "out.safetensors"
    for axis, along in enumerate(["rows", "columns"]):
        run(python(SAVE, saved, axis, args.mib // 64))
        ours, peer = [*DLT, "convert", saved], python(JOIN, saved)
        runs = paired_writing(ours, peer, out, args.rounds)
        report.times(f"8 ranks cut along {along}", "torch", runs, faster=4)
        report.peak("peak memory of that", runs[0], 128)
        shutil.rmtree(saved)

    def listing(count):
        run(python(INDEX, folder / str(count), count))
        limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
        return [run([*limited, *DLT, "inspect", folder / str(count)])]

    job = "list 1,024 ranks of 300 tensors, under `ulimit -n 256`"
    report.times(job, "an eighth as many", (listing(1024), listing(128)), at_most=10)
