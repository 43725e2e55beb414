import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import kinds, random_bits, read_all, write_sparse_npz

torch = pytest.importorskip("torch")

# torch warns that sparse layouts are in beta, and that quantization and TorchScript are going.
pytestmark = pytest.mark.filterwarnings("ignore")


def raw(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1).view(torch.uint8)


def assert_equals(path, expected):
    found = read_all(path)
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (f"torch.{found[name].dtype}", found[name].shape) == (
            str(tensor.dtype),
            tensor.shape,
        )
        assert found[name].tobytes() == raw(tensor).numpy().tobytes(), name


def network():
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Flatten())
    net.register_buffer("mean", torch.rand(2))
    return net


def views():
    base, pairs = torch.randn(12, 10), torch.randn(4, 5, dtype=torch.complex64)
    return {
        "base": base,
        "transposed": base.T,
        "part": base[2:9:3, 1:],
        "column": base[:, 4],
        "windows": base.unfold(1, 4, 2),
        "expanded": base[3].expand(2, 5, 10),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conj": pairs.conj().T,
        "neg": pairs.clone().conj().imag,
        "both": torch._neg_view(pairs.conj()),
        "negated_integers": torch._neg_view(torch.arange(-2, 3, dtype=torch.int8)),
        "parameter": torch.nn.Parameter(base[5]),
        "scalar": base[1, 1],
        "empty": base[:0],
    }


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_views(protocol, zipped):
    tensors = views()
    torch.save(tensors, "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_equals("a.pt", tensors)
    dltensor.convert("a.pt", "b.pt")
    assert_equals("b.pt", tensors)


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_in_a_bare_pickle(protocol):
    tensors = views() | {"large": torch.randn(200, 500)}
    Path("a.pkl").write_bytes(pickle.dumps(tensors, protocol))
    assert_equals("a.pkl", tensors)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_and_its_optimizer(zipped):
    net = network()
    net.register_buffer("passing", torch.rand(2), persistent=False)
    net.append(net[0])
    root = {"net": net, "optimizer": torch.optim.Adam(net.parameters()).state_dict()}
    root["args"] = argparse.Namespace(device=torch.device("cuda:1"), dtype=torch.float16)
    torch.save(root, "a.pt", _use_new_zipfile_serialization=zipped)
    assert_equals("a.pt", net.state_dict(prefix="net."))
    with dltensor.open("a.pt") as file:
        assert [other.name for other in file.others] == ["net.passing"]
        assert file.metadata["optimizer.param_groups.0.betas"] == [0.9, 0.999]
        assert (file.metadata["args.device"], file.metadata["args.dtype"]) == (
            "cuda:1",
            "torch.float16",
        )


def test_torchscript():
    net = network().eval()
    net.plain = torch.ones(2)
    for made in (torch.jit.script(net), torch.jit.trace(net, torch.rand(1, 2, 2, 2))):
        made.save("a.pt")
        assert_equals("a.pt", torch.jit.load("a.pt").state_dict())
    torch.jit.freeze(torch.jit.script(layer := torch.nn.Linear(3, 2).eval())).save("frozen.pt")
    found = {values.tobytes() for values in read_all("frozen.pt").values()}
    assert found == {raw(weight).numpy().tobytes() for weight in layer.parameters()}


def test_a_file_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors := views(), "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_equals("a.pt", tensors)
    with dltensor.open("a.pt") as file:
        assert file["base"]._entry.data.checksum is None


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_quantized_tensors_are_read_as_torch_dequantizes_them(dtype):
    # From integers, since torch's kernels for float zero points crash on some processors.
    codes = torch.from_numpy(random_bits(dtype, (6, 70)))
    scales, zeros = torch.rand(6, dtype=torch.float64), torch.arange(6)
    per_channel = torch._make_per_channel_quantized_tensor
    tensors = {
        "whole": torch._make_per_tensor_quantized_tensor(codes, 0.0731, 3).T,
        "rows": per_channel(codes, scales, zeros, 0),
        "floats": per_channel(codes.T.contiguous(), scales.float(), zeros / 3, 1),
    }
    torch.save(tensors, "a.pt")
    expected = {name: tensors[name].dequantize() for name in ("whole", "rows")}
    assert_equals("a.pt", expected | {"floats": (codes.T.float() - zeros / 3) * scales.float()})


def test_what_cannot_be_read_is_listed_and_blocks_until_left_out(refused):
    unreadable = {
        "meta": torch.empty(2, 4, device="meta"),
        "blocks": torch.eye(4).to_sparse_bsr((2, 2)),
        "batches": torch.ones(2, 2, 2).to_sparse_csr(),
        "hybrid": torch.ones(2, 2, 2).to_sparse(2),
        "nibbles": torch._empty_affine_quantized((3, 3), dtype=torch.quint4x2),
    }
    torch.save(unreadable | {"w": torch.ones(2)}, "a.pt")
    with dltensor.open("a.pt") as file:
        for name, tensor in unreadable.items():
            assert file[name].shape == tensor.shape
            assert name in refused("unsupported", "convert", "a.pt", "b.pt", "-i", name)
    dltensor.convert("a.pt", "b.pt", exclude=list(unreadable))
    assert_equals("b.pt", {"w": torch.ones(2)})


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_dtype_and_we_read_it_back(mmap):
    names = sorted(t.name for t in FORMATS["torch"].dtypes if t.name != "complex32")
    tensors = {name: random_bits(name, (3, 4)) for name in names}
    tensors |= {"größe": np.array(1.5), "empty": np.ones((0, 3)), "tied": tensors["float32"]}
    dltensor.save("ours.pt", tensors)
    loaded = torch.load("ours.pt", weights_only=True, mmap=mmap)
    assert loaded["tied"].data_ptr() == loaded["float32"].data_ptr()
    torch.save(loaded, "theirs.pt")
    pairs, nibbles = loaded.pop("float4_e2m1fn"), tensors.pop("float4_e2m1fn")
    assert pairs.dtype == torch.float4_e2m1fn_x2
    codes = nibbles.view("u1")
    assert np.array_equal(pairs.view(torch.uint8), codes[:, ::2] | codes[:, 1::2] << 4)
    for name, values in tensors.items():
        assert (str(loaded[name].dtype), loaded[name].shape) == (
            f"torch.{values.dtype}",
            values.shape,
        )
        assert raw(loaded[name]).numpy().tobytes() == values.tobytes()
    again = read_all("theirs.pt")
    assert again.pop("float4_e2m1fn").tobytes() == nibbles.tobytes()
    assert {k: v.tobytes() for k, v in again.items()} == {
        k: v.tobytes() for k, v in tensors.items()
    }


def test_sparse_layouts_both_ways():
    dense = torch.randn(6, 5) * (torch.rand(6, 5) < 0.4) + 0.0
    tensors = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "repeats": torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0], (3,)),
        "nothing": torch.zeros(2, 3).to_sparse(),
        "rows": dense.to_sparse(1),
    }
    torch.save(tensors, "a.pt")
    assert_equals("a.pt", tensors)
    dltensor.convert("a.pt", "b.pt", exclude="rows")
    with torch.sparse.check_sparse_tensor_invariants():
        loaded = torch.load("b.pt", weights_only=True, mmap=True)
    for name, tensor in loaded.items():
        assert tensor.layout == tensors[name].layout
        assert torch.equal(tensor.to_dense(), tensors[name].to_dense())
    assert loaded["coo"].is_coalesced()
    assert not loaded["repeats"].is_coalesced()


def test_unsorted_csr_is_put_in_order():
    parts = {"data": [1.0, 2.0, 4.0], "indices": np.array([2, 0, 2], "u1"), "indptr": [0, 3]}
    write_sparse_npz("a.npz", "csr", (1, 3), **parts)
    assert kinds(dltensor.convert("a.npz", "b.pt")) == [("stype", "m")]
    with torch.sparse.check_sparse_tensor_invariants():
        assert torch.load("b.pt", weights_only=True)["m"].to_dense().tolist() == [[2, 0, 5]]
