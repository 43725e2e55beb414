"""ONNX models against the onnx package, which loads a whole file to list it. Needs onnx."""

from functools import partial

from harness import DLT, benchmark, paired, python, run, writing

MAKE = """
import sys, numpy as np, onnx
from onnx import helper, numpy_helper
kind, count, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
weights, nodes = [], []
values = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
for at in range(count):
    if kind == "raw":
        weights.append(numpy_helper.from_array(values, f"w{at}"))
    elif kind == "varints":
        weights.append(onnx.TensorProto(name=f"w{at}", data_type=10, dims=values.shape))
        weights[-1].int32_data.extend(values.astype("f2").view("u2").tolist())
    else:
        settings = {"kernel_shape": [3, 3], "pads": [1] * 4, "group": 1} if at % 2 else {}
        inputs, outputs = [f"/layer{at}/out", "w"], [f"/layer{at + 1}/out"]
        nodes.append(helper.make_node("Conv", inputs, outputs, f"/layer{at}/Conv", **settings))
onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], weights)), path)
"""
LIST = """
import sys, onnx
graph = onnx.load(sys.argv[1]).graph
print([t.name for t in graph.initializer])
print([n.output[0] for n in graph.node if any(a.HasField("t") for a in n.attribute)])
"""
CONVERT = """
import sys, onnx, numpy as np
weights = onnx.load(sys.argv[1]).graph.initializer
np.savez(sys.argv[2], **{t.name: onnx.numpy_helper.to_array(t) for t in weights})
"""

with benchmark(__doc__) as (args, folder, report):
    model, out = folder / "model.onnx", folder / "out.npz"
    count = max(1, min(args.mib, 1024) // 4)  # a model must stay under protobuf's 2 GiB
    listings = partial(run, [*DLT, "inspect", model]), partial(run, python(LIST, model))
    conversions = [[*DLT, "convert", model], python(CONVERT, model)]

    for kind, title in (("raw", "raw float32"), ("varints", "float16 in varints")):
        run(python(MAKE, kind, count, model))
        listed = paired(*listings, args.rounds)
        report.times(f"list {title}", "onnx", listed, faster=1)
        converted = paired(*(partial(writing, job, out) for job in conversions), args.rounds)
        report.times(f"convert {title}", "onnx + numpy", converted, at_most=1)
        report.peak("peak memory of those", listed[0] + converted[0], 128)

    run(python(MAKE, "nodes", 100_000, model))
    report.times("list 100,000 nodes", "onnx", paired(*listings, args.rounds), at_most=2)
