import gc
import pickle
import runpy

import numpy as np
import pytest

import dltensor
from helpers import SAMPLES, assert_holds, assert_same_bits, read_all


def test_every_public_name_exists():
    assert all(getattr(dltensor, name).__doc__ for name in dltensor.__all__)
    assert not hasattr(dltensor, "Mover")


def test_open_is_a_lazy_mapping():
    with dltensor.open(SAMPLES / "tiny_model.safetensors") as file:
        tensor = file["layers.0.mlp.weight"]
        assert (tensor.shape, tensor.dtype, tensor.stype) == ((64, 16), "bfloat16", "dense")
        assert (tensor.nbytes, len(tensor), tensor[:8].dtype.name) == (2048, 64, "bfloat16")
        assert_same_bits(np.asarray(tensor)[3], tensor[3])
        assert (file.get("nope"), "nope" in file, len(file)) == (None, False, 14)
        with pytest.raises(KeyError, match="nearest: embed.weight"):
            file["embed.wieght"]
        for index in (64, (0, 0, 0), [1.5], True):
            with pytest.raises(IndexError):
                tensor[index]
    with pytest.raises(dltensor.UsageError, match="closed"):
        tensor[0]


@pytest.mark.parametrize(("file", "name"), [("survey.h5", "grid/month"), ("graph.npz", "labels")])
def test_a_tensor_keeps_its_file_open(file, name):
    tensor = dltensor.open(SAMPLES / file)[name]
    gc.collect()
    assert_same_bits(tensor[...], read_all(SAMPLES / file)[name])


def test_save_takes_any_layout():
    values = np.arange(24.0).reshape(2, 3, 4)
    tensors = {
        "reversed": values[::-1, :, ::-2],
        "fortran": np.asfortranarray(values),
        "broadcast": np.broadcast_to(values[0, 0], (3, 4)),
    }
    dltensor.save("out.npz", tensors | {"big": values.astype(">f8"), "list": [1.5]})
    assert_holds("out.npz", tensors | {"big": values, "list": np.array([1.5])})


def test_save_streams_tensors_from_an_open_file():
    with dltensor.open(SAMPLES / "graph.npz") as file:
        report = dltensor.save("out.h5", {"links": file["adjacency"]})
        assert report.tensors[0].stype == "csr"
        assert_holds("out.h5", {"links": file["adjacency"][...]})


@pytest.mark.parametrize(
    "tensors",
    [np.ones(2), {1: np.ones(2)}, {"a": "text"}, {"a": [[1], []]}, {"a": np.ma.masked_all(2)}],
)
@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")
def test_save_refuses_what_is_not_a_tensor(tensors):
    with pytest.raises(dltensor.DltError):
        dltensor.save("out.npz", tensors)


def test_errors_cross_process_boundaries():
    error = pickle.loads(pickle.dumps(dltensor.DamagedError("bad", "a.npz", "w")))
    assert (str(error), error.kind) == ('a.npz: "w": bad', "damaged")


def test_the_samples_are_what_their_script_makes(tmp_path):
    runpy.run_path(str(SAMPLES / "make.py"))["make"](tmp_path)
    made = list(tmp_path.iterdir())
    assert len(made) == 7
    for path in made:
        assert_holds(SAMPLES / path.name, read_all(path))


def test_what_is_missing_raises_what_python_would():
    dltensor.save("a.npz", {"x": np.ones(2)})
    with pytest.raises(FileNotFoundError) as no_file:
        dltensor.open("b.npz")
    with dltensor.open("a.npz") as file, pytest.raises(KeyError) as no_name:
        file["y"]
    assert not isinstance(no_file.value, KeyError)
    assert no_file.value.kind == no_name.value.kind == "not_found"
    assert str(pickle.loads(pickle.dumps(no_file.value))) == "b.npz: no such file"


def test_slips_that_would_pass_for_something_else():
    dltensor.save("a.npz", {"x": np.ones(2, "f4")})
    with pytest.raises(dltensor.UsageError, match="include is empty"):
        dltensor.load("a.npz", include=[])
    with pytest.raises(TypeError, match=".same"):
        bool(dltensor.diff("a.npz", "a.npz"))
    with pytest.raises(TypeError, match="^got an unexpected keyword argument 'to'"):
        dltensor.convert("a.npz", "b", to="torch")
    with pytest.raises(dltensor.UsageError, match="flatten"):
        dltensor.save("b.npz", {"model": {"x": np.ones(2)}})
    dtype = dltensor.load("a.npz")["x"].dtype
    assert [dtype == other for other in (np.float32, "f32", np.dtype("f4"))] == [True] * 3
    assert [dtype == other for other in (np.float64, "nonsense", None, 3, (1, 2))] == [False] * 5
