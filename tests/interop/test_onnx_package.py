"""The onnx package reads what we write, and we read what it writes."""

import os
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import DTYPE_NAMES, assert_holds, assert_same_bits, numpy_dtype, random_bits

onnx = pytest.importorskip("onnx")
helper, numpy_helper = onnx.helper, onnx.numpy_helper

NAMES = [name for name in DTYPE_NAMES if name in FORMATS["onnx"].dtypes]


def code_of(name):
    try:
        return helper.np_dtype_to_tensor_dtype(numpy_dtype(name))
    except (KeyError, ValueError):
        pytest.skip(f"this onnx has no {name}")


def model_of(initializers=(), nodes=(), **options):
    return helper.make_model(helper.make_graph(nodes, "g", [], [], initializers, **options))


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", NAMES)
def test_a_lone_tensor_is_written_as_onnx_writes_it(name):
    code_of(name)
    for shape in [(), (3, 0), (7, 43)]:
        values = random_bits(name, shape)
        dltensor.save("out.pb", {"w": values}, force=True)
        theirs = numpy_helper.from_array(values, "w")
        assert Path("out.pb").read_bytes() == theirs.SerializeToString()
        assert_same_bits(numpy_helper.to_array(onnx.load_tensor("out.pb")), values)
        assert_holds("out.pb", {"w": values})


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", NAMES)
def test_typed_fields(name):
    values = random_bits(name, (7, 43))
    with np.errstate(invalid="ignore"):
        values[values != values] = 1  # a NaN's payload does not survive a Python float
        tensor = helper.make_tensor("w", code_of(name), values.shape, values)
    assert not tensor.raw_data
    onnx.save(model_of([tensor]), "m.onnx")
    dltensor.convert("m.onnx", "out.npz")
    assert_holds("out.npz", {"w": numpy_helper.to_array(tensor)})


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(one_file):
    tensors = {"a/b:0": random_bits("float16", (40, 30)), "n": random_bits("int4", (2501,))}
    tensors["small"] = np.float32([1])
    constant = random_bits("int64", (300,))
    nodes = [helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(constant, "k"))]
    model = model_of([numpy_helper.from_array(v, name) for name, v in tensors.items()], nodes)
    onnx.save(
        model,
        "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        convert_attribute=True,
    )
    assert len(os.listdir()) == (2 if one_file else 4)
    assert_holds("m.onnx", tensors | {"c": constant})


def test_constants_subgraphs_functions_and_sparse():
    def constant(name, **value):
        return helper.make_node("Constant", [], [name], **value)

    def branch(value):
        return helper.make_graph([], "b", [], [], [numpy_helper.from_array(np.int8(value), "w")])

    parts = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([2]))
    sparse, many = helper.make_sparse_tensor(*parts, [2, 2]), np.arange(-20_000, 20_000)
    nodes = [
        constant("ints", value_ints=many.tolist()),
        constant("floats", value_floats=(many / 2).tolist()),
        constant("thin", sparse_value=sparse),
        helper.make_node("If", ["x"], ["y"], then_branch=branch(1), else_branch=branch(2)),
    ]
    model = model_of(nodes=nodes, sparse_initializer=[sparse])
    body = [constant("half", value_float=0.5), constant("zero", value_int=0)]
    model.functions.append(helper.make_function("local", "F", [], ["half"], body, []))
    helper.set_model_props(model, {"author": "größe"})
    onnx.save(model, "m.onnx")
    dense = np.float32([[0, 0], [5, 0]])
    expected = {"ints": many, "floats": np.float32(many / 2), "thin": dense, "s": dense}
    expected |= {"y.then_branch.w": np.int8(1), "y.else_branch.w": np.int8(2)}
    assert_holds("m.onnx", expected | {"half": np.float32(0.5), "zero": np.int64(0)})
    with dltensor.open("m.onnx") as file:
        assert file.metadata["author"] == "größe"
        assert file.metadata["opset_import"] == {"ai.onnx": onnx.defs.onnx_opset_version()}


@pytest.mark.skipif(not os.environ.get("DLT_TEST_HUB"), reason="set DLT_TEST_HUB=1 to download")
def test_a_published_model():
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graph = onnx.load(path).graph
    expected = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                suffix = "" if node.op_type == "Constant" else f".{attribute.name}"
                expected[node.output[0] + suffix] = attribute.t
    assert_holds(path, {name: numpy_helper.to_array(t) for name, t in expected.items()})
