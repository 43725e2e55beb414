"""What `dlt diff` says of labels and of entries that are not tensors, and its figures."""

import h5py
import numpy as np
import pytest

import dltensor

VALUES = np.arange(4.0).reshape(2, 2)


def write(path, name="g/t", file=None, group=None, tensor=None, **others):
    with h5py.File(path, "w") as out:
        out.update({name: VALUES, "u": VALUES} | others)
        for node, attributes in ((out, file), (out["g"], group), (out[name], tensor)):
            node.attrs.update(attributes or {})


@pytest.mark.parametrize(
    ("labels", "key"),
    [
        ({"file": {"title": "run"}}, "title"),
        ({"group": {"operator": "day"}}, "g@operator"),
        ({"tensor": {"limit": np.nan}}, "g/t@limit"),
        ({"tensor": {"_ARRAY_DIMENSIONS": ["y", "x"]}}, "g/t@_ARRAY_DIMENSIONS"),
    ],
)
def test_a_label_on_one_side_is_listed(labels, key, dlt):
    write("a.h5", **labels)
    write("b.h5")
    for pair in (("a.h5", "b.h5"), ("b.h5", "a.h5")):
        report = dltensor.diff(*pair)
        assert report.same
        listed = report.different_metadata, report.unmatched_metadata
        assert listed == (([key], []) if "@" in key else ([], [key]))
        assert not dltensor.diff(*pair, strict=True).same
    assert dlt("diff", "a.h5", "b.h5").out.splitlines() == [
        "same tensors: 2 tensors compared; metadata differs",
        f"metadata {'differs' if '@' in key else 'on one side only'}: {key}",
    ]
    assert dlt("diff", "a.h5", "b.h5", "--strict").code == 1
    for copy in ("c.zarr", "c.safetensors"):
        dltensor.convert("a.h5", copy)
        assert dlt("diff", "a.h5", copy, "--strict")[:2] == (0, "same: 2 tensors compared\n")


@pytest.mark.parametrize("a", ["a.h5", "a.safetensors"])
def test_attributes_follow_their_tensor(a):
    write("a.h5", tensor={"units": "K", "long_name": "heat"})
    dltensor.convert("a.h5", "a.safetensors")
    write("b.h5", "g/heat", tensor={"units": "degC", "long_name": "heat"})
    assert dltensor.diff(a, "b.h5", rename="s/t$/heat/").different_metadata == ["g/heat@units"]
    assert dltensor.diff(a, "b.h5", include="u", strict=True).same


def test_a_list_of_one_number_is_that_number():
    write("a.h5", tensor={"scale_factor": [0.5], "valid_range": [0, 1]})
    write("b.h5", tensor={"scale_factor": 0.5, "valid_range": 0})
    assert dltensor.diff("a.h5", "b.h5").different_metadata == ["g/t@valid_range"]


def test_entries_that_are_not_tensors(dlt):
    write("a.h5", ids=["p"], notes=["p"], events=np.zeros(2, "i4,f4"))
    write("b.h5", notes=["q"], events=["p"])
    record = dlt("diff", "a.h5", "b.h5", "--json").json
    assert (record["same"], record["not_compared"]) == (True, ["ids"])
    assert record["different_others"] == [
        {"name": "events", "a": "records", "b": "strings"},
        {"name": "ids", "a": "strings", "b": None},
        {"name": "notes", "a": "'p' at [0]", "b": "'q'"},
    ]
    assert dlt("diff", "a.h5", "b.h5", "--strict", "-x", "events", "-x", "ids").code == 1
    assert dlt("diff", "a.h5", "b.h5", "--strict", "-x", "*s").code == 0


@pytest.mark.parametrize(
    ("a", "b", "relative_l2", "cosine"),
    [
        ([1.7e308, 1], [1.7e308, 1.7e308], 0.5**0.5, 0.5**0.5),
        ([1.7e308] * 40_000, [-1.7e308] * 40_000, 2, -1),
        ([5e-324, 0], [5e-324, 5e-324], 0.5**0.5, 0.5**0.5),
        ([1.7e308 + 1.7e308j], [1.7e308 + 0j], 1, 0.5**0.5),
        ([1e308], [1e-308], np.inf, 1),
    ],
    ids=range(5),
)
def test_figures_at_the_ends_of_float64(a, b, relative_l2, cosine):
    np.save("a.npy", a)
    np.save("b.npy", b)
    (found,) = dltensor.diff("a.npy", "b.npy").different
    assert (found.relative_l2, found.cosine) == pytest.approx((relative_l2, cosine))


def test_strings_of_another_shape_differ():
    zarr = pytest.importorskip("zarr")
    write("a.h5", ids=["p"])
    np.savez("b.npz", u=VALUES, ids=["p", "q"])
    zarr.open_group("c.zarr").create_array("ids", shape=(3,), dtype=str)
    for other, shape in (("b.npz", 2), ("c.zarr", 3)):
        (found,) = dltensor.diff("a.h5", other).different_others
        assert (found.a, found.b) == ("strings of shape 1", f"strings of shape {shape}")


def test_modules_with_the_same_weights_are_not_called_just_the_same():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2)
    torch.save(torch.nn.Sequential(layer, torch.nn.ReLU()), "a.pt")
    torch.save(torch.nn.Sequential(layer, torch.nn.Tanh()), "b.pt")
    assert dltensor.diff("a.pt", "b.pt").same
    assert not dltensor.diff("a.pt", "b.pt", strict=True).same
