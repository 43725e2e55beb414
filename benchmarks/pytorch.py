"""PyTorch checkpoints: converting from and to `.pt`, and listing. Needs torch and safetensors."""

from functools import partial

from harness import DLT, benchmark, layers, paired, python, run, write_model, writing

SAVE = """
import sys, torch
from safetensors.torch import load_file
torch.save({name: t.clone() for name, t in load_file(sys.argv[1]).items()}, sys.argv[2])
"""
TORCH_ROUTE = """
import sys, torch
from safetensors.torch import save_file
save_file(torch.load(sys.argv[1], weights_only=True), sys.argv[2])
"""
SAVE_MANY = """
import sys, torch
torch.save({f"layers.{n}.bias": torch.ones(4) for n in range(int(sys.argv[1]))}, sys.argv[2])
"""


with benchmark(__doc__) as (args, folder, report):
    model, checkpoint = folder / "model.safetensors", folder / "model.pt"
    out, convert = folder / "out.safetensors", [*DLT, "convert"]
    write_model(model, layers(32, args.mib))
    run(python(SAVE, model, checkpoint))

    ours = partial(writing, [*convert, checkpoint], out)
    reads = paired(ours, partial(writing, python(TORCH_ROUTE, checkpoint), out), args.rounds)
    report.times(".pt to .safetensors", "`torch.load` + `save_file`", reads, faster=3)
    ours = partial(writing, [*convert, model], folder / "out.pt")
    writes = paired(ours, partial(writing, ["cp", model], out), args.rounds)
    report.times("to .pt", "`cp`", writes, at_most=2.5)
    report.peak("peak memory of those", reads[0] + writes[0], 128)

    listings = []
    for count in (100_000, 10_000):
        run(python(SAVE_MANY, count, path := folder / f"{count}.pt"))
        listings.append(partial(run, [*DLT, "inspect", "--json", path]))
    runs = paired(*listings, args.rounds)
    report.times("list 100,000 tensors of a .pt", "a tenth as many", runs, at_most=12)
